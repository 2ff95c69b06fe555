"""The gradient solver for the FM, and for the linear model as an FM whose factors stay zero."""

from collections.abc import Hashable
from functools import partial

import numpy as np

from fieldwise.kernels import ragged
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.sgd import fm
from fieldwise.kernels.sgd.updates import WEIGHT
from fieldwise.kernels.simd import Lanes
from fieldwise.models.factorization import Factorization
from fieldwise.models.scorer import Scorer
from fieldwise.rows import Rows
from fieldwise.training.data.problem import Problem
from fieldwise.training.solvers.base import Solver
from fieldwise.training.solvers.sgd.multiclass import MulticlassSolver
from fieldwise.training.solvers.sgd.solver import Call, GradientSolver, Work, batch_of

_ENTRIES_PER_GROUP = 8  # With fewer, adding up the groups' partial sums costs more than making them.
_MOST_GROUPS = 16  # Each takes a column of cuts as long as the rows, and more threads do without groups.
_MOST_ROWS_BY_GROUPS = 256  # Groups read a batch's rows twice, and queues once: more would have left the cache.
_ENTRIES_IN_CACHE = 2**17  # a feature that comes less often than once in so many has left the cache
_COST_OF_A_MISS = 3  # beside a step on a cached feature


def _whole_entries(counts: np.ndarray, width: float) -> np.ndarray:
    """The features below which the mean row has 0, 1, 2… entries.

    In encoded one-hot rows these are the columns' starts. A group then has as many entries in every row, and the
    CPU foresees where its loops end.
    """
    below = np.concatenate([[0], np.cumsum(counts)])
    return np.searchsorted(below, below[-1] * (np.arange(int(width)) / width - 1e-12))


class FMSolver(GradientSolver):
    @classmethod
    def suited_to(cls, problem: Problem) -> type[Solver]:
        return MulticlassSolver if problem.objective.n_outputs > 1 else cls

    def _group_bounds(self, counts: np.ndarray) -> np.ndarray:
        """Groups are ranges of features with equal shares of the work, and whole columns where possible."""
        n_groups = 2 ** int(np.log2(np.clip(self.width / _ENTRIES_PER_GROUP, 1, _MOST_GROUPS)))
        is_cached = counts * _ENTRIES_IN_CACHE > counts.sum()
        shares = np.concatenate([[0], np.cumsum(counts * np.where(is_cached, 1, _COST_OF_A_MISS))])
        wanted = shares[-1] * np.arange(1, n_groups) / n_groups
        starts = self.problem.column_starts()
        if len(starts) < n_groups:
            starts = _whole_entries(counts, self.width)
        inner = starts[np.abs(shares[starts] - wanted[:, None]).argmin(1)]
        return np.concatenate([[0], inner, [self.n_features]]).astype(np.int64)

    def _allocate(self, counts: np.ndarray) -> None:
        super()._allocate(counts)
        self.bounds = self._group_bounds(counts)

    def _arrangement(self) -> Hashable:
        return super()._arrangement(), *self.bounds

    def _arranged(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """Gives the rows with their entries in order of group, and the cuts between the groups."""
        cuts = np.empty((len(rows), len(self.bounds)), np.int64)
        if ragged.cut_rows(rows.offsets, rows.features, self.bounds, cuts):
            return rows, cuts
        return self._arranged(rows.sorted_by(rows.features))

    def finish(self) -> Scorer:
        weights = self.scalars[None, :, WEIGHT].copy()
        return Factorization(self.bias[:1].copy(), weights, self.factors[None], self.settings.n_factors)

    def has_whole_groups(self, call: Call) -> bool:
        """Tells whether each part owns some groups, and so needs no queues."""
        n_groups = len(self.bounds) - 1
        return n_groups > 1 and n_groups % call.n_parts == 0 and self.largest_batch <= _MOST_ROWS_BY_GROUPS

    def _work(self, call: Call) -> Work:
        n_groups, n_rows = len(self.bounds) - 1, -(-call.longest_batch // 16) * 16  # in whole cache lines
        groups = fm.Groups(call.facts, aligned_zeros(n_groups, n_rows * (self.k + 2)), aligned_zeros(n_rows, self.k))
        shared = call.rows, *self._parameters, call.step, Lanes(self.k), groups, batch_of(n_rows)
        if self.has_whole_groups(call):
            train = partial(fm.train_by_groups, *shared)
        else:
            train = partial(fm.train_by_queues, *shared, self._queues(call))
        return lambda thread, team: train(*self._own_scratch(n_rows), team, thread)
