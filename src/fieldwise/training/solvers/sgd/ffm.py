"""The gradient solver for the FFM."""

from functools import cache, partial

import numpy as np

from fieldwise.kernels import ragged
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.sgd import ffm, ffm_tiles
from fieldwise.kernels.sgd.field_blocks import side_of
from fieldwise.kernels.sgd.updates import RUN
from fieldwise.kernels.simd import Lanes
from fieldwise.limits import MAX_FEATURES, require_memory
from fieldwise.rows import Rows
from fieldwise.training.data.problem import Problem
from fieldwise.training.solvers.base import Solver
from fieldwise.training.solvers.sgd.multiclass import MulticlassSolver
from fieldwise.training.solvers.sgd.solver import Call, GradientSolver, Work, batch_of

_FEWEST_GROUPS_FOR_TILES = 3  # Fewer make too few tiles to share, and rows that are short enough to send.


def shared_tiles(n_groups: int, per_stripe: int, n_parts: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives the tiles (p, q), and where each part's start. Those between the same two stripes follow each other."""
    tiles = np.column_stack(np.tril_indices(n_groups))
    left, right = tiles.T // per_stripe
    tiles = tiles[np.lexsort((right, left, left == right))]
    squares = np.concatenate([[0], np.cumsum(1 + (tiles[:, 0] != tiles[:, 1]))])
    wanted = np.linspace(0, squares[-1], n_parts + 1)
    return tiles, np.searchsorted((squares[:-1] + squares[1:]) / 2, wanted)


class FFMSolver(GradientSolver):
    """The factors lie in *stripes*, each with every feature's vectors towards some groups of fields.

    A core prefetches the memory beside what it reads, and so would take its neighbour's tiles if they lay together.
    One thread is quickest with one stripe. The number of stripes changes no result.
    """

    is_field_aware = True
    default_factors, factor_grid = 4, (4, 16)  # A feature has that many for every field.

    @classmethod
    def suited_to(cls, problem: Problem) -> type[Solver]:
        return MulticlassFFMSolver if problem.objective.n_outputs > 1 else cls

    @property
    def _n_spares(self) -> int:
        """One of zeros for each slot, which stands in where its field is empty."""
        return self.n_fields + side_of(self.k)

    def _allocate(self, counts: np.ndarray) -> None:
        self.side = side_of(self.k)
        self.n_groups = -(-self.n_fields // self.side)
        n_threads = self.settings.n_threads if self.n_groups >= _FEWEST_GROUPS_FOR_TILES else 1
        per_stripe = -(-self.n_groups // int(np.ceil(np.sqrt(2 * n_threads - 1))))  # s stripes make s² / 2 pairs
        shape = -(-self.n_groups // per_stripe), self.ownership.n_features, per_stripe * self.side, self.k
        self.factors = aligned_zeros(*shape)
        self._whole_tables.extend(self.factors)
        stripes, places = np.divmod(np.arange(self.n_groups), per_stripe)
        towards = stripes * self.factors[0].size + places * self.side * self.k
        self.layout = ffm.Layout(self.factors[0, 0].size, towards)
        self.tiles = cache(partial(shared_tiles, self.n_groups, per_stripe))

    def _vectors(self) -> list[tuple[slice, np.ndarray]]:
        n = self.factors.shape[2]
        return [
            (np.s_[first : first + n], stripe[: self.n_features, : self.n_fields - first])
            for first, stripe in zip(range(0, self.n_fields, n), self.factors, strict=True)
        ]

    def _arranged(self, rows: Rows) -> tuple[Rows, bool]:
        """Also tells whether tiles can take the rows: no field has two entries in a row, or a feature of another."""
        rows, ranges = rows.sorted_by(rows.fields), np.tile(np.array([MAX_FEATURES, -1], np.int32), (self.n_fields, 1))
        has_no_lists = ragged.survey_fields(rows.offsets, rows.features, rows.fields, ranges)
        lowest, highest = ranges[np.argsort(ranges[:, 0])].T
        return rows, has_no_lists and bool((highest[:-1] < lowest[1:]).all())

    def has_tiles(self, call: Call) -> bool:
        return call.facts and self.n_groups >= _FEWEST_GROUPS_FOR_TILES

    def _work(self, call: Call) -> Work:
        by_tiles = self.has_tiles(call)
        kernel, shared = (ffm_tiles.train, self._for_tiles(call)) if by_tiles else (ffm.train, self._for_owners(call))

        def train(thread: int, team: np.ndarray) -> None:
            own = self._own_scratch(call.longest_batch)
            kernel(call.rows, call.offsets, *self._parameters, call.step, Lanes(self.k), *shared, *own, team, thread)

        return train

    def _for_owners(self, call: Call) -> tuple[object, ...]:
        n_slots, n_rows = self.n_groups * self.side, call.longest_batch
        require_memory(
            4 * n_rows * n_slots**2 * self.k,
            f"A batch of {n_rows:,} rows with {self.n_fields:,} fields",
            "Use fewer fields or factors, shorter queries, or an FM.",
        )
        places, partners = np.arange(n_slots) * n_slots * self.k, aligned_zeros(n_rows, n_slots**2 * self.k)
        return Lanes(self.side * self.k), self.layout, places, partners, batch_of(n_rows), self._queues(call)

    def _for_tiles(self, call: Call) -> tuple[object, ...]:
        (groups, starts), n_rows = self.tiles(call.n_parts), call.longest_batch
        groups, sums = np.hstack([groups, self.layout.towards[groups]]), np.zeros((call.n_parts, 2 * n_rows + 16))
        # An odd number of cache lines, as a power of two would crowd one set of the cache.
        shape = 2 * self.n_groups, (-(-(n_rows * self.side + RUN) // 16) | 1) * 16
        numbers = aligned_zeros(*shape).view(np.int32), aligned_zeros(shape[0], 2 * shape[1]).view(np.int64)
        slots = ffm_tiles.Slots(*numbers, *aligned_zeros(4, *shape))
        return (
            ffm_tiles.Tiles(np.ascontiguousarray(groups), starts, sums, self.layout.stride, self.n_features),
            slots,
            batch_of(n_rows),
        )


class MulticlassFFMSolver(MulticlassSolver):
    is_field_aware = True
    default_factors, factor_grid = FFMSolver.default_factors, FFMSolver.factor_grid
