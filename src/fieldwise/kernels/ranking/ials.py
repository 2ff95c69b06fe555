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
from fieldwise.kernels.ranking.products import product
from fieldwise.kernels.ranking.vectors import LANES, maximum, outer
from fieldwise.kernels.simd import address, load, prefetch, store, total

_SQUARE = LANES * LANES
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


@kernel
def split_into_blocks(vectors: np.ndarray, blocks: np.ndarray) -> None:
    """Sets blocks[b, r] to block b of row r, so that all that a step reads of the other side lies together."""
    for row in range(len(vectors)):
        for block in range(len(blocks)):
            store(address(blocks[block], row), load(address(address(vectors, row), block * LANES), LANES))


@inline
def _add_to_scores(pairs: Pairs, row: int, change: Any, others: Any) -> None:
    partners, scores = address(pairs.partners, 0), address(pairs.scores, 0)
    for pair in range(pairs.offsets[row], pairs.offsets[row + 1]):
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


@kernel
def update_rows(
    pairs: Pairs,
    vectors: np.ndarray,
    penalties: np.ndarray,
    blocks: np.ndarray,
    gram: np.ndarray,
    n_passes: int,
    scratch: np.ndarray,
) -> None:
    """Steps each block of each of `vectors`, `n_passes` times. Their number is a multiple of LANES.

    `blocks` is the other side, and `gram` its G, both as `split_into_blocks` gives them. `scratch` has the shape
    (LANES + 3, LANES, LANES).
    """
    gradients, hessian, system = scratch[0], address(scratch, 1), address(scratch, 2)
    pairs.scores[pairs.offsets[0] : pairs.offsets[-1]] = 0
    for block in range(len(blocks)):
        for row in range(len(vectors)):
            _add_to_scores(
                pairs, row, load(address(address(vectors, row), block * LANES), LANES), address(blocks, block)
            )

    for step in range(n_passes * len(blocks)):
        block = step % len(blocks)
        others, start, gram_columns = address(blocks, block), block * LANES, gram[block]
        for first in range(0, len(vectors), LANES):
            product(vectors[first : first + LANES], gram_columns, gradients)
            for lane in range(LANES):
                row, gradient = first + lane, address(gradients, lane)
                penalty, factors = penalties[row], address(address(vectors, row), start)
                _add_pairs(pairs, row, others, address(gram_columns, start), gradient, hessian)
                for i in range(LANES):
                    for j in range(i):
                        _at(system, i, j)[lane] = hessian[i * LANES + j]
                    _at(system, i, i)[lane] = hessian[i * LANES + i] + penalty
                    _at(system, LANES, i)[lane] = -(gradient[i] + penalty * factors[i])
            _solve(system)
            for i in range(LANES):
                for lane in range(LANES):
                    address(gradients, lane)[i] = _at(system, LANES, i)[lane]
            for lane in range(LANES):
                change, factors = load(address(gradients, lane), LANES), address(address(vectors, first + lane), start)
                store(factors, load(factors, LANES) + change)
                _add_to_scores(pairs, first + lane, change, others)
