"""Rows as Gibbs sampling and ALS read them: by feature, and with each row of a block stored once."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.kernels.gibbs.blocks import N_STATISTICS, SharedRows, sweep_block
from fieldwise.kernels.gibbs.columns import Columns, Sweep
from fieldwise.kernels.gibbs.features import find_runs, summarize, sweep_features
from fieldwise.kernels.gibbs.tiles import TILE
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.simd import Lanes
from fieldwise.kernels.team import run_each, run_together
from fieldwise.limits import MAX_FIELDS
from fieldwise.models.factorization import Factorization
from fieldwise.rows import Rows, offsets_of, side_by_side

ENTRIES_PER_THREAD = 2**13  # fewer do not pay for a thread, or for a barrier
_FEATURE_COST = 16  # what drawing a feature costs beside its rows, in entries
_SCORING_SPEEDUP = 8  # an entry is scored about this many times as fast as it is swept


def n_lanes(n_factors: int) -> int:
    """Counts the floats in a row that has room for a weight, the factors and a residual."""
    return _whole_tiles(n_factors + 2)


def factorization_of(biases: Any, parameters: np.ndarray) -> Factorization:
    """Makes the FM from `parameters` of shape (draws, features, 1 + k)."""
    n_draws, n_features, width = parameters.shape
    model = Factorization.zeros(n_features, width - 1, n_draws=n_draws)
    model.bias[:], model.weights[:] = biases, parameters[..., 0]
    model.factors[:, :, 0, : width - 1] = parameters[..., 1:]
    return model


def _whole_tiles(n: Any) -> Any:
    return -(-n // TILE) * TILE


def _shares(work: np.ndarray, n_parts: int) -> np.ndarray:
    """Gives bounds that cut items into parts of even work, from its running total, which starts before them."""
    middles = (work[:-1] + work[1:]) / 2
    even_cuts = np.linspace(work[0], work[-1], n_parts + 1)[1:-1]
    return np.concatenate([[0], np.searchsorted(middles, even_cuts), [len(middles)]])


def _columns(rows: Rows, n_features: int) -> Columns:
    both = np.empty(len(rows.values), np.complex64)  # so that one pass adds up a row's repeats of x and of x²
    with np.errstate(over="ignore"):  # the chain reports it
        both.real, both.imag = rows.values, rows.values**2
    matrix = sparse.csr_array((both, rows.features, rows.offsets), (len(rows), n_features)).tocsc()
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    values, squares = matrix.data.real.copy(), matrix.data.imag.copy()
    return Columns(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), values, squares)


class Design:
    """Holds rows in which a stand-in feature, numbered after the real ones, takes the place of each row of a block."""

    def __init__(self, rows: Rows, n_features: int, n_factors: int, n_threads: int) -> None:
        rows.check(n_features, MAX_FIELDS)
        self.n_features, self.n_factors, self.lanes = n_features, n_factors, Lanes(n_lanes(n_factors))
        self.pools: list[tuple[Rows, int]] = []  # each with its first stand-in
        parts, first = [(replace(rows, blocks=()), 0, 0)], n_features
        for block in rows.blocks:
            used, index = np.unique(block.index, return_inverse=True)
            self.pools.append((side_by_side([(block.pool.take(used), block.first_feature, block.first_field)]), first))
            parts.append((Rows.of(index), first, 0))
            first += len(used)
        self.rows = side_by_side(parts) if rows.blocks else rows
        self.n_threads = int(np.clip(len(self.rows.features) // ENTRIES_PER_THREAD, 1, n_threads))
        self.table = aligned_zeros(first, self.lanes.count)
        self.cache = aligned_zeros(len(rows), self.lanes.count)
        self.is_factor = np.zeros(self.lanes.count, np.float32)
        self.is_factor[1 : n_factors + 1] = 1

    @property
    def parameters(self) -> np.ndarray:
        """Gives a view with each feature's weight, and then its factors."""
        return self.table[: self.n_features, : self.n_factors + 1]

    def score(self, roots: np.ndarray) -> np.ndarray:
        """Gives the rows' scores without a bias, and readies a sweep in which the rows weigh the squares of `roots`."""
        for pool, first in self.pools:
            stand_ins = self.table[first : first + len(pool)]
            stand_ins[:, 0] = self._summarize(pool, np.ones(len(pool), np.float32), stand_ins)
        return self._summarize(self.rows, roots, self.cache)

    def _summarize(self, rows: Rows, roots: np.ndarray, out: np.ndarray) -> np.ndarray:
        scores = np.empty(len(rows), np.float32)

        def fill(span: tuple[int, int]) -> None:
            part = slice(*span)
            entries = rows.offsets[part.start :], rows.features, rows.values
            summarize(*entries, self.table, self.is_factor, roots[part], self.lanes, out[part], scores[part])

        n_threads = int(np.clip(len(rows.features) // (_SCORING_SPEEDUP * ENTRIES_PER_THREAD), 1, self.n_threads))
        run_each(fill, pairwise(np.linspace(0, len(rows), n_threads + 1, dtype=int)), n_threads)
        return scores


class TrainingDesign(Design):
    """Adds what a sweep of the parameters needs. `groups` gives the prior of each feature."""

    def __init__(self, rows: Rows, groups: np.ndarray, n_factors: int, n_threads: int) -> None:
        self.groups, n_features = groups.astype(np.int32), len(groups)
        super().__init__(rows, n_features, n_factors, n_threads)
        self.columns = _columns(self.rows, len(self.table))
        lengths = np.diff(self.columns.offsets)
        self.blocks = [self._shared(pool, first, lengths) for pool, first in self.pools]
        self.stages = self._stages(lengths[:n_features])
        # Memory is taken only when it is first written, so a thread pays for no more than its largest feature.
        sizes = [lengths[:n_features].max(initial=0)] * self.n_threads
        sizes[0] = max(sizes[0], *(block.places[-1] for block in self.blocks), 0)
        self._gathered = [aligned_zeros(self.lanes.count + 1, size + 2 * TILE) for size in sizes]
        self._small = [aligned_zeros(TILE + 2, self.lanes.count) for _ in sizes]

    def column_sums(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives for each feature the sums of weight and of weight · x² over the rows that have it."""

        def sums(columns: Columns, row_weights: np.ndarray) -> np.ndarray:
            shape = len(columns.offsets) - 1, len(row_weights)
            entries = np.ones_like(columns.squares), columns.squares
            return np.array(
                [sparse.csr_array((x, columns.rows, columns.offsets), shape) @ row_weights for x in entries]
            )

        found = sums(self.columns, weights.astype(float))
        for block in self.blocks:
            in_block = sums(block.columns, found[0, block.first_stand_in :][: len(block.places) - 1])
            found[:, block.first_feature :][:, : in_block.shape[1]] += in_block
        return found[0, : self.n_features], found[1, : self.n_features]

    def _shared(self, pool: Rows, first_stand_in: int, lengths: np.ndarray) -> SharedRows:
        first = int(pool.features.min(initial=self.n_features))
        from_zero = replace(pool, features=pool.features - np.int32(first))
        places = offsets_of(_whole_tiles(lengths[first_stand_in : first_stand_in + len(pool)]))
        return SharedRows(_columns(from_zero, from_zero.features.max(initial=0) + 1), first, first_stand_in, places)

    def _stages(self, lengths: np.ndarray) -> np.ndarray:
        """Threads split each large run of features that share no row. Thread 0 takes whatever lies between."""
        starts_run = np.zeros(self.n_features, bool)
        find_runs(self.columns, np.zeros(len(self.rows), np.int32), starts_run)
        runs = np.concatenate([[0], np.flatnonzero(starts_run), [self.n_features]])
        work = offsets_of(lengths + _FEATURE_COST * (lengths > 0))
        stages, done = [], 0
        is_worth_splitting = (np.diff(work[runs]) >= ENTRIES_PER_THREAD) & (np.diff(runs) > 1)
        for run in np.flatnonzero(is_worth_splitting):
            start, stop = runs[run : run + 2]
            if start > done:
                stages.append([done] + [start] * self.n_threads)
            stages.append(start + _shares(work[start : stop + 1], self.n_threads))
            done = stop
        return np.array([*stages, [done] + [self.n_features] * self.n_threads], np.int64)

    def rescale(self, scale: float) -> None:
        """Multiplies every score by `scale`, after `score` and before `sweep`."""
        factors = np.where(self.is_factor, np.float32(scale**0.5), np.float32(1))
        self.cache *= factors
        factors[0] = scale
        self.table *= factors

    def sweep(self, residuals: np.ndarray, means: np.ndarray, precisions: np.ndarray, noise: np.ndarray) -> None:
        """Draws every weight and factor once, after `score`. The `residuals` are multiplied by its roots."""
        self.cache[:, -1] = residuals
        means, precisions = np.ascontiguousarray(means, np.float32), np.ascontiguousarray(precisions, np.float32)
        sweep = Sweep(self.table, self.cache, self.is_factor, self.groups, means, precisions, noise)
        run_together(partial(self._sweep_features, sweep), self.n_threads)
        for block in self.blocks:
            n_rows = len(block.places) - 1
            scratch = np.empty((n_rows, N_STATISTICS)), aligned_zeros(n_rows, self.lanes.count)
            bounds = _shares(block.places, self.n_threads)
            run_together(partial(self._sweep_block, sweep, block, bounds, scratch), self.n_threads)

    def _sweep_features(self, sweep: Sweep, thread: int, team: np.ndarray) -> None:
        scratch = self._small[thread], self._gathered[thread]
        sweep_features(self.columns, sweep, self.lanes, self.stages, *scratch, team, thread)

    def _sweep_block(
        self, sweep: Sweep, block: SharedRows, bounds: np.ndarray, shared: tuple, thread: int, team: np.ndarray
    ) -> None:
        scratch = self._small[thread], self._gathered[0], *shared
        sweep_block(self.columns, block, sweep, self.lanes, bounds, *scratch, team, thread)
