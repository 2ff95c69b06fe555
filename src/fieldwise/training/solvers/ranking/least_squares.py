"""The two sides of implicit ALS, and the solve of one against the other. kernels/ranking/ials.py has the maths."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.ranking import ials
from fieldwise.kernels.ranking.products import multiply
from fieldwise.kernels.ranking.vectors import LANES, padded, spaced_zeros
from fieldwise.kernels.team import run_each
from fieldwise.rows import Rows, offsets_of

_ROWS_PER_GRAM = 4096  # float32 sums of this many terms keep about five digits; these are then added in float64
_GRAMS_AT_A_TIME = 32  # which bounds the memory of those not yet added
_WORK_PER_CALL = 2**21  # pairs: enough to reuse a block of the other side, and few enough for Ctrl-C to be heard
_ROW_WORK = 24  # a row's own solve takes as long as this many pairs


def gram_of(vectors: np.ndarray, n_threads: int = 1) -> np.ndarray:
    """Gives Σ y yᵀ, with the same bits at any thread count."""
    k = vectors.shape[1]

    def of_rows(first: int) -> np.ndarray:
        some, out = vectors[first : first + _ROWS_PER_GRAM], aligned_zeros(k, k)
        for start in range(0, k, 4 * LANES):  # the upper triangle, by panels as wide as the widest tile
            stop = min(start + 4 * LANES, k)
            multiply(some[:, :stop].T, some[:, start:stop], out[:stop, start:stop])
        return out

    firsts, upper = range(0, len(vectors), _ROWS_PER_GRAM), np.zeros((k, k))
    for start in range(0, len(firsts), _GRAMS_AT_A_TIME):
        upper = sum(run_each(of_rows, firsts[start : start + _GRAMS_AT_A_TIME], n_threads), upper)
    return np.triu(upper) + np.triu(upper, 1).T


def penalties_of(masses: Any, mean_mass: float, l2: float, exponent: float) -> Any:
    """Gives each row's λ. Its mass is its total confidence, over all of the other side, met or not."""
    return l2 * (masses / mean_mass) ** exponent


@dataclass
class Side:
    """All users or all items. Empty rows and zero factors pad both dimensions of `vectors` to a multiple of LANES."""

    pairs: Rows  # each row's partners, and as values the confidences beyond 1
    vectors: np.ndarray
    penalties: np.ndarray

    @classmethod
    def of(cls, pairs: Rows, n_factors: int, penalties: np.ndarray) -> Side:
        n_rows = padded(len(pairs))
        offsets = np.pad(pairs.offsets, (0, n_rows - len(pairs)), "edge")
        return cls(
            Rows(offsets, pairs.features, pairs.fields, pairs.values),
            aligned_zeros(n_rows, padded(n_factors)),
            np.pad(penalties, (0, n_rows - len(pairs))).astype(np.float32),
        )

    def take(self, rows: np.ndarray) -> Side:
        some = Side.of(self.pairs.take(rows), self.vectors.shape[1], self.penalties[rows])
        some.vectors[: len(rows)] = self.vectors[rows]
        return some

    @cached_property
    def _blocks(self) -> np.ndarray:
        return aligned_zeros(self.vectors.shape[1] // LANES, len(self.vectors), LANES)

    def _held_fixed(self, gram: np.ndarray) -> ials.OtherSide:
        ials.split_into_blocks(self.vectors, self._blocks)
        spaced = spaced_zeros(*gram.shape)
        spaced[:] = gram
        squares = np.stack([spaced[at : at + LANES, at : at + LANES] for at in range(0, len(gram), LANES)])
        return ials.OtherSide(self._blocks, spaced, squares)

    def _spans(self, n_threads: int) -> list[tuple[int, int]]:
        """Cuts the rows into runs of about equal work, the same number for each thread."""
        work = offsets_of(np.diff(self.pairs.offsets[::LANES]) + LANES * _ROW_WORK)
        n_spans = n_threads * -(-work[-1] // (n_threads * _WORK_PER_CALL))
        cuts = np.unique(np.searchsorted(work, np.linspace(0, work[-1], n_spans + 1))) * LANES
        return list(zip(cuts[:-1].tolist(), cuts[1:].tolist(), strict=True))

    def solve(self, other: Side, gram: np.ndarray, n_passes: int, n_threads: int) -> np.ndarray:
        """Steps every block of every row against `other`, whose Gramian is `gram`. Returns each pair's new score."""
        self.pairs.check(len(other.vectors), 1)
        fixed = other._held_fixed(gram)
        scores = np.empty(len(self.pairs.features), np.float32)

        def update(span: tuple[int, int]) -> None:
            start, stop = span
            pairs = ials.Pairs(self.pairs.offsets[start : stop + 1], self.pairs.features, self.pairs.values, scores)
            vectors, penalties = self.vectors[start:stop], self.penalties[start:stop]
            ials.update_rows(pairs, vectors, penalties, fixed, n_passes, ials.scratch_for(stop - start))

        run_each(update, self._spans(n_threads), n_threads)
        return scores

    def penalty(self) -> float:
        """Gives Σ λ |x|²."""
        return float((self.penalties * np.einsum("ij,ij->i", self.vectors, self.vectors)).sum(dtype=float))
