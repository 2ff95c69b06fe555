"""Implicit alternating least squares, by the block updates of iALS++ (Rendle, Krichene, Zhang and Koren 2021).

A row is a user or an item, and its partners are those of the other side that it has met. With their vectors y, their
confidences 1 + e, and G = Σ y yᵀ over the whole other side, the row's vector x has the loss

    Σ [(1 + e) (1 − ⟨x, y⟩)² − ⟨x, y⟩²] + xᵀ G x + λ |x|²

A Newton step on a block of LANES factors minimises this exactly over that block:

    gradient / 2 = Σ (e ⟨x, y⟩ − 1 − e) y + G x + λ x          Hessian / 2 = Σ e y yᵀ + G + λ I

The scores ⟨x, y⟩ are kept up to date, so a step reads one cache line of each partner. LANES rows are solved at once,
one in each lane. No row's result depends on another's, so the bits do not depend on how threads share the rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.ranking.products import product
from fieldwise.kernels.ranking.vectors import LANES, maximum, outer, transpose
from fieldwise.kernels.simd import address, load, prefetch, store, total

PANEL = 4 * LANES  # factors for which G x is found at once, since a wide product is twice as fast as a narrow one
_SQUARE = LANES * LANES
_SPACED_SQUARE = _SQUARE + LANES  # Hessians 2ⁿ floats apart would collide in the cache
_AHEAD = 24  # pairs: a partner's cache line arrives in about the time that these take
# Added to the Hessian's diagonal alone, in proportion and outright. Steps then stay finite with no penalty, in spite
# of float32's rounding, and the solution is unchanged.
_DAMPING, _LEAST_PIVOT = np.float32(1e-4), np.float32(1e-9)


class Pairs(NamedTuple):
    """Row r has the pairs `offsets[r]` up to `offsets[r + 1]`."""

    offsets: np.ndarray
    partners: np.ndarray
    confidences: np.ndarray  # e, which is what a pair has beyond the 1 of every pair
    scores: np.ndarray  # out


class OtherSide(NamedTuple):
    blocks: np.ndarray  # its vectors, as `split_into_blocks` gives them
    gram: np.ndarray  # G
    gram_squares: np.ndarray  # (blocks, LANES, LANES): those on G's diagonal


class Scratch(NamedTuple):
    products: np.ndarray  # (rows, PANEL) of G x
    steps: np.ndarray
    hessians: np.ndarray
    system: np.ndarray


def scratch_for(n_rows: int) -> Scratch:
    shapes = (n_rows, PANEL), (_SQUARE,), (LANES * _SPACED_SQUARE,), ((LANES + 1) * _SQUARE,)
    return Scratch(*(aligned_zeros(*shape) for shape in shapes))


@kernel
def split_into_blocks(vectors: np.ndarray, blocks: np.ndarray) -> None:
    """Sets blocks[b, r] to block b of row r, so that all that a step reads of the other side lies together."""
    for row in range(len(vectors)):
        for block in range(len(blocks)):
            store(address(blocks[block], row), load(address(address(vectors, row), block * LANES), LANES))


@inline
def _add_to_scores(pairs: Pairs, row: int, change: Any, others: Any, is_first_use: bool) -> None:
    partners, scores = address(pairs.partners, 0), address(pairs.scores, 0)
    last = len(pairs.partners) - 1
    for pair in range(pairs.offsets[row], pairs.offsets[row + 1]):
        if is_first_use:
            prefetch(address(others, np.int64(partners[min(pair + 2 * _AHEAD, last)]) * LANES))
        scores[pair] += total(change * load(address(others, np.int64(partners[pair]) * LANES), LANES))


@inline
def _add_pairs(pairs: Pairs, row: int, others: Any, gram: Any, gradient: Any, hessian: Any) -> None:
    """Adds the row's pairs to its `gradient`, and sets its `hessian` to theirs plus `gram`."""
    partners, scores, confidences = address(pairs.partners, 0), address(pairs.scores, 0), address(pairs.confidences, 0)
    first_order, second_order, last = load(gradient, LANES), load(gram, _SQUARE), len(pairs.partners) - 1
    for pair in range(pairs.offsets[row], pairs.offsets[row + 1]):
        prefetch(address(others, np.int64(partners[min(pair + _AHEAD, last)]) * LANES))
        partner, confidence = address(others, np.int64(partners[pair]) * LANES), confidences[pair]
        vector = load(partner, LANES)
        first_order = first_order + vector * (confidence * scores[pair] - confidence - np.float32(1))
        second_order = second_order + outer(partner, vector * confidence)
    store(gradient, first_order)
    store(hessian, second_order)


@inline
def _at(system: Any, i: int, j: int) -> Any:
    return address(system, (i * LANES + j) * LANES)


@kernel
def _solve(system: Any) -> None:
    """Solves one system in each lane by Cholesky's method.

    Rows 0 to LANES − 1 of `system` hold the lower triangle, and row LANES the right side, which becomes the solution.
    """
    for j in range(LANES):
        diagonal = load(_at(system, j, j), LANES)
        pivot, damping = diagonal, diagonal * _DAMPING + _LEAST_PIVOT
        for m in range(j):
            pivot = pivot - load(_at(system, j, m), LANES) * load(_at(system, j, m), LANES)
        inverse = np.float32(1) / math.sqrt(maximum(pivot + damping, damping))
        store(_at(system, j, j), inverse)
        for i in range(j + 1, LANES + 1):  # Taking in the right side as a last row does the forward substitution.
            entry = load(_at(system, i, j), LANES)
            for m in range(j):
                entry = entry - load(_at(system, i, m), LANES) * load(_at(system, j, m), LANES)
            store(_at(system, i, j), entry * inverse)
    for j in range(LANES - 1, -1, -1):
        solved = load(_at(system, LANES, j), LANES) * load(_at(system, j, j), LANES)
        store(_at(system, LANES, j), solved)
        for m in range(j):
            store(_at(system, LANES, m), load(_at(system, LANES, m), LANES) - solved * load(_at(system, j, m), LANES))


@inline
def _step_tile(
    pairs: Pairs, first: int, factors: Any, k: int, penalties: Any, others: Any, gram: Any, scratch: Scratch
) -> None:
    """Steps one block of the LANES rows from `first` on. `scratch.steps` holds their G x, and then their changes."""
    steps, hessians, system = address(scratch.steps, 0), address(scratch.hessians, 0), address(scratch.system, 0)
    for lane in range(LANES):
        step = address(steps, lane * LANES)
        store(step, load(step, LANES) + load(address(factors, lane * k), LANES) * penalties[lane])
        _add_pairs(pairs, first + lane, others, gram, step, address(hessians, lane * _SPACED_SQUARE))
    for i in range(LANES):
        transpose(address(hessians, i * LANES), _SPACED_SQUARE, _at(system, i, 0), LANES)
        store(_at(system, i, i), load(_at(system, i, i), LANES) + load(penalties, LANES))
    transpose(steps, LANES, _at(system, LANES, 0), LANES)
    _solve(system)
    transpose(_at(system, LANES, 0), LANES, steps, LANES)
    for lane in range(LANES):
        change, block = load(address(steps, lane * LANES), LANES) * np.float32(-1), address(factors, lane * k)
        store(address(steps, lane * LANES), change)
        store(block, load(block, LANES) + change)
        _add_to_scores(pairs, first + lane, change, others, False)


@inline
def _follow_changes(changes: Any, gram: np.ndarray, start: int, later: int, products: Any) -> None:
    """Brings a tile's G x at the block `later` up to date with its changes at the block `start`."""
    for lane in range(LANES):
        out = address(products, lane * PANEL)
        updated = load(out, LANES)
        for i in range(LANES):
            updated = updated + load(address(address(gram, start + i), later), LANES) * changes[lane * LANES + i]
        store(out, updated)


@kernel
def update_rows(
    pairs: Pairs, vectors: np.ndarray, penalties: np.ndarray, other: OtherSide, n_passes: int, scratch: Scratch
) -> None:
    """Steps each block of each of `vectors`, `n_passes` times. Their number is a multiple of LANES."""
    (n_rows, k), steps = vectors.shape, address(scratch.steps, 0)
    pairs.scores[pairs.offsets[0] : pairs.offsets[-1]] = 0
    for start in range(0, k, LANES):
        for row in range(n_rows):
            prefetch(address(address(vectors, min(row + LANES, n_rows - 1)), start))
            block = load(address(address(vectors, row), start), LANES)
            _add_to_scores(pairs, row, block, address(other.blocks, start // LANES), True)

    for step in range(n_passes * k // LANES):
        start = step * LANES % k
        panel, panel_end = start - start % PANEL, min(start - start % PANEL + PANEL, k)
        if start == panel:
            product(vectors, other.gram[:, panel:panel_end], scratch.products[:, : panel_end - panel])
        others, gram = address(other.blocks, start // LANES), address(other.gram_squares, start // LANES)
        for first in range(0, n_rows, LANES):
            products, factors = address(scratch.products, first), address(address(vectors, first), start)
            for lane in range(LANES):
                store(address(steps, lane * LANES), load(address(products, lane * PANEL + start - panel), LANES))
                prefetch(address(factors, (LANES + lane) * k))
            _step_tile(pairs, first, factors, k, address(penalties, first), others, gram, scratch)
            for later in range(start + LANES, panel_end, LANES):
                _follow_changes(steps, other.gram, start, later, address(products, later - panel))
