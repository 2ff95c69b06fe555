"""The gradient solver for the FFM."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

import numpy as np

from fieldwise.kernels import hashing
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.sgd import ffm
from fieldwise.kernels.sgd.field_blocks import side_of
from fieldwise.kernels.sgd.updates import DECAY, Step, TrainingRows
from fieldwise.kernels.simd import Lanes
from fieldwise.rows import Rows
from fieldwise.training.data.problem import Problem
from fieldwise.training.solvers.base import Solver
from fieldwise.training.solvers.sgd.multiclass import MulticlassSolver
from fieldwise.training.solvers.sgd.solver import INITIAL_LENGTH, GradientSolver, cuts_of

_FIELDS_PER_GROUP = 20  # so that the two sides of a row's tile stay in the first-level cache


class FFMSolver(GradientSolver):
    largest_batch = 8
    is_field_aware = True
    default_factors, factor_grid = 4, (4, 16)  # A feature has that many for every field.

    @classmethod
    def suited_to(cls, problem: Problem) -> type[Solver]:
        return MulticlassFFMSolver if problem.objective.n_outputs > 1 else cls

    def _group_bounds(self, counts: np.ndarray) -> np.ndarray:
        """Groups are equal runs of fields. Fields that share features stay in one, so that each has one owner."""
        n_groups = max(round(self.n_fields / _FIELDS_PER_GROUP), 1 + (self.n_fields >= 16))
        starts = np.append(np.flatnonzero(~self.problem.encoder.tied_fields()), self.n_fields)
        return np.unique(starts[np.searchsorted(starts, np.linspace(0, self.n_fields, n_groups + 1).round())])

    def _allocate(self) -> None:
        n_groups, side = len(self.bounds) - 1, side_of(self.k)
        self.n_slots = -(-int(np.diff(self.bounds).max()) // side) * side
        shape = n_groups, self.n_features + n_groups * self.n_slots
        self.table, self.block_states = (
            aligned_zeros(*shape, -(-self.n_slots * self.k // 8) * 8),
            aligned_zeros(*shape, 2),
        )
        self.block_states[:, :, 0] = 1

    def _draw(self, features: np.ndarray) -> None:
        k = self.settings.n_factors
        scale = INITIAL_LENGTH / np.sqrt(max(k, 1))
        for group, (vectors, _) in enumerate(self._vectors()):
            hashing.draw_factors(features, np.uint64(self.settings.random_state + (group << 32)), scale, k, vectors)

    def _set_decay(self) -> None:
        self.block_states[:, : self.n_features, 1] = self.scalars[:, DECAY]

    def _vectors(self) -> list[tuple[np.ndarray, np.ndarray]]:
        real = np.s_[: self.n_features]  # The spare blocks follow.
        return [
            (
                self.table[group, real, : n * self.k].reshape(self.n_features, n, self.k),
                self.block_states[group, real, 0],
            )
            for group, n in enumerate(np.diff(self.bounds))
        ]

    def _tables(self) -> list[np.ndarray]:
        return [*super()._tables(), self.table, self.block_states]

    def _grouped(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        rows = rows.sorted_by(rows.fields)
        cuts = cuts_of(rows, rows.fields, self.bounds)
        assert cuts is not None
        if len(rows.features) < self.n_fields:  # The kernel looks that far ahead.
            rows = replace(rows, features=np.pad(rows.features, (0, self.n_fields)))
        return rows, cuts

    def _kernel_for_threads(
        self, step: Step, most_threads: int
    ) -> tuple[int, Callable[[TrainingRows, np.ndarray, np.ndarray, int], None]]:
        groups = range(len(self.table))
        tiles = [*combinations(groups, 2), *zip(groups, groups, strict=True)]
        shares: list[list[tuple[int, int, int]]] = [[] for _ in range(min(most_threads, len(tiles)))]
        for number, (a, b) in enumerate(tiles):
            min(shares, key=lambda share: sum(1 + (a != b) for a, b, _ in share)).append((a, b, number))
        partials = aligned_zeros(2 * len(tiles), -(-step.batch // 16) * 16)  # in whole cache lines
        tables = ffm.Tables(
            self.bounds, self.n_features + self.n_slots * np.array(groups), self.table, self.block_states
        )

        def train(rows: TrainingRows, bias: np.ndarray, arrivals: np.ndarray, thread: int) -> None:
            own_tiles, shape = np.array(shares[thread]), (6, self.n_slots + 8)
            scratch = np.zeros(shape, np.int64), aligned_zeros(*shape), aligned_zeros(step.batch, len(own_tiles))
            parameters = tables, self.scalars, self.duals, bias
            ffm.train(
                rows,
                *parameters,
                step,
                Lanes(self.k),
                own_tiles,
                partials,
                *scratch,
                *self._loss_scratch(step),
                arrivals,
                thread,
            )

        return len(shares), train


class MulticlassFFMSolver(MulticlassSolver, FFMSolver):
    pass
