"""The rows of each query in the order of their scores, and how good that order is."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fieldwise.objectives.base import Observed

TOP = 10  # the depth of the NDCG, unless another is asked for


def _run_starts(is_new: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.r_[True, is_new])


@dataclass(frozen=True)
class Queries:
    """A row is relevant if its grade is above 0. No metric depends on the order in which tied rows were given."""

    order: np.ndarray  # by query, then by falling score, then by rising grade
    grades: np.ndarray  # in that order, like the next two
    query: np.ndarray
    ranks: np.ndarray  # from 0
    starts: np.ndarray  # of the queries
    tie_starts: np.ndarray  # of the runs of equal scores
    weights: np.ndarray  # of the queries: the mean of their rows', or 0 without a relevant row

    @classmethod
    def of(cls, scores: np.ndarray, observed: Observed) -> Queries:
        assert observed.groups is not None
        order = np.lexsort((observed.targets, -scores, observed.groups))
        groups, scores, grades = observed.groups[order], scores[order], observed.targets[order].astype(float)
        is_new = groups[1:] != groups[:-1]
        starts, query = _run_starts(is_new), np.r_[0, np.cumsum(is_new)]
        weights = np.bincount(query, observed.weights[order]) / np.bincount(query)
        weights *= np.maximum.reduceat(grades, starts) > 0
        ranks, tie_starts = np.arange(len(order)) - starts[query], _run_starts(is_new | (scores[1:] != scores[:-1]))
        return cls(order, grades, query, ranks, starts, tie_starts, weights)

    def _over_ties(self, per_run: np.ndarray) -> np.ndarray:
        return np.repeat(per_run, np.diff(self.tie_starts, append=len(self.order)))

    def ndcg(self, top: int) -> np.ndarray:
        """Gains are 2^grade − 1. Tied rows share their discounts, which gives the mean over their orders."""
        gains, discounts = 2**self.grades - 1, (self.ranks < top) / np.log2(self.ranks + 2)
        tie_sizes = np.diff(self.tie_starts, append=len(gains))
        shared = self._over_ties(np.add.reduceat(discounts, self.tie_starts) / tie_sizes)
        ideal = np.bincount(self.query, gains[np.lexsort((-gains, self.query))] * discounts)
        return np.bincount(self.query, gains * shared) / np.where(ideal > 0, ideal, 1)

    def average_precision(self) -> np.ndarray:
        """Tied rows all have the precision at the last of them."""
        is_relevant = self.grades > 0
        n_found = np.cumsum(is_relevant, dtype=np.int64)
        n_found -= (n_found - is_relevant)[self.starts][self.query]
        tie_ends = np.r_[self.tie_starts[1:], len(n_found)] - 1
        precisions = self._over_ties((n_found / (self.ranks + 1))[tie_ends])
        return np.bincount(self.query, precisions * is_relevant) / np.maximum(np.bincount(self.query, is_relevant), 1)

    def reciprocal_rank(self) -> np.ndarray:
        """A relevant row comes after the irrelevant ones that it is tied with."""
        return np.maximum.reduceat((self.grades > 0) / (self.ranks + 1), self.starts)

    def mean(self, values: np.ndarray) -> float | None:
        return float(np.average(values, weights=self.weights)) if self.weights.any() else None

    def by_row(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives each row, in the order given, its query's value and an equal share of its query's weight."""
        query = np.empty_like(self.query)
        query[self.order] = self.query
        return values[query], (self.weights / np.bincount(query))[query]
