"""The gradient solver for the FM, and for the linear model as an FM whose factors stay zero."""

from collections.abc import Callable

import numpy as np

from fieldwise.kernels import hashing
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.sgd import fm
from fieldwise.kernels.sgd.updates import FACTOR_ACCUMULATOR, WEIGHT, Step, TrainingRows
from fieldwise.kernels.simd import Lanes
from fieldwise.models.factorization import Factorization
from fieldwise.models.scorer import Scorer
from fieldwise.rows import Rows
from fieldwise.training.data.problem import Problem
from fieldwise.training.solvers.base import Solver
from fieldwise.training.solvers.sgd.multiclass import MulticlassSolver
from fieldwise.training.solvers.sgd.solver import INITIAL_LENGTH, GradientSolver, cuts_of

_ENTRIES_PER_GROUP = 8  # With fewer, adding up the groups' partial sums costs more than making them.
_MOST_GROUPS = 16  # Every thread adds up all groups' sums, so more would not shorten an epoch.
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
    largest_batch = 32

    @classmethod
    def suited_to(cls, problem: Problem) -> type[Solver]:
        return MulticlassFMSolver if problem.objective.n_outputs > 1 else cls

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

    def _allocate(self) -> None:
        self.factors = aligned_zeros(self.n_features, self.k)

    def _draw(self, features: np.ndarray) -> None:
        k = self.settings.n_factors
        scale = INITIAL_LENGTH / np.sqrt(max(k, 1))
        hashing.draw_factors(features, np.uint64(self.settings.random_state), scale, k, self.factors[:, None])

    def _vectors(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(self.factors[:, None], self.scalars[:, FACTOR_ACCUMULATOR])]

    def _tables(self) -> list[np.ndarray]:
        return [*super()._tables(), self.factors]

    def finish(self) -> Scorer:
        weights = self.scalars[None, :, WEIGHT].copy()
        return Factorization(self.bias[:1].copy(), weights, self.factors[None, :, None], self.settings.n_factors)

    def _grouped(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        cuts = cuts_of(rows, rows.features, self.bounds)
        if cuts is None:
            return self._grouped(rows.sorted_by(rows.features))
        return rows, cuts

    def _kernel_for_threads(
        self, step: Step, most_threads: int
    ) -> tuple[int, Callable[[TrainingRows, np.ndarray, np.ndarray, int], None]]:
        n_groups = len(self.bounds) - 1
        n_threads = min(most_threads, n_groups)
        partials = aligned_zeros(2 * n_groups, max(step.batch, self.largest_batch) * (self.k + 2))

        def train(rows: TrainingRows, bias: np.ndarray, arrivals: np.ndarray, thread: int) -> None:
            groups = thread * n_groups // n_threads, (thread + 1) * n_groups // n_threads
            scratch = aligned_zeros(step.batch, self.k + 4), aligned_zeros(5 * fm.RUN), *self._loss_scratch(step)
            parameters = self.factors, self.scalars, self.duals, bias
            fm.train(rows, *parameters, step, Lanes(self.k), *groups, partials, *scratch, arrivals, thread)

        return n_threads, train


class MulticlassFMSolver(MulticlassSolver, FMSolver):
    pass
