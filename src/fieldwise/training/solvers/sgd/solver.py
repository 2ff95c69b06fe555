"""AdaGrad, SGD and FTRL: what the FM and FFM solvers share. docs/internals/gradient-solvers.md has the maths."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels import hashing
from fieldwise.kernels.crowding import Crowding
from fieldwise.kernels.memory import aligned_zeros, padded
from fieldwise.kernels.sgd.lambdas import QueryScratch, scratch_for
from fieldwise.kernels.sgd.owners import Queues
from fieldwise.kernels.sgd.updates import (
    DECAY,
    FACTOR_ACCUMULATOR,
    RUN_FLOATS,
    WEIGHT,
    WEIGHT_ACCUMULATOR,
    Batch,
    Parameters,
    Step,
    TrainingRows,
)
from fieldwise.kernels.team import run_each, run_together
from fieldwise.limits import require_memory
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.scorer import Scorer
from fieldwise.objectives import Objective
from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings, Stream
from fieldwise.training.solvers.base import Diverged, Grid, Solver
from fieldwise.training.solvers.sgd import batches
from fieldwise.training.solvers.sgd.ownership import MOST_OWNERS, Ownership

INITIAL_LENGTH = 0.1  # of a new vector
_PATIENT_STEPS = 10_000  # small vectors take some steps to grow, however few rows an epoch has
_WORK_PER_CALL = 2**29  # floats stepped in one kernel call: some 0.2 s on one thread, after which Ctrl-C is heard
_FEWEST_ROWS_PER_CALL = 64  # The first calls are this short, as the batch is sized anew for each.
_WORK_PER_BARRIER = 2**13  # floats that each thread must step in a batch to pay for the barriers
_WORK_PER_START = 2**20  # and in a call, to pay for starting it
_ENTRIES_AHEAD = 32  # how far parameters are prefetched: about a cache miss's time
_PIECE = 2**15  # rows or features that one thread takes at a time, outside the kernels
# What an epoch costs with its validation, in nanoseconds as timed on one machine.
_WORK_PER_ROW, _WORK_PER_ENTRY, _WORK_PER_CACHED_FLOAT, _WORK_PER_FLOAT = 90, 14, 0.2, 0.6
_FLOATS_IN_CACHE = 2**21
_WORK_PER_CLASS, _COST_OF_SHARED_VECTORS = 16, 2  # an exponential; and that kernel's steps beside the others'
_FROZEN = 1e24  # an accumulator with which no step moves a vector
_STRENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
_RATES = (0.0001, 0.0003, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.2)
_DROPOUT_LENGTH = 2**13  # of the mask that entries use in turn: small enough to stay in the cache
_LARGEST_SANE_SCORE = 1e4  # Scores are log odds or standard deviations, so a mean beyond this has diverged.

Features = np.ndarray | slice  # some, or all
Work = Callable[[int, np.ndarray], None]  # what each thread calls, with its number and the team


@dataclass(frozen=True)
class Call:
    """Some batches of a chunk, for one call of a kernel."""

    rows: TrainingRows
    offsets: np.ndarray
    facts: Any  # as `_arranged` gave them
    most_entries: Callable[[], np.ndarray]
    step: Step
    longest_batch: int
    n_parts: int


def pieces(length: int) -> list[slice]:
    return [np.s_[start : start + _PIECE] for start in range(0, length, _PIECE)]


class GradientSolver(Solver):
    """A subclass calls its kernel."""

    is_field_aware = False
    default_factors = 16
    factor_grid: tuple[int, ...] = (4, 16, 64)
    parallelism = "merging"

    def __init__(self, problem: Problem, settings: Resolved, start: Model | None = None) -> None:
        super().__init__(problem, settings)
        self.n_features, self.n_fields = problem.n_features, len(problem.encoder.field_names)
        self.patience = int(np.clip(_PATIENT_STEPS // problem.train.n_rows, 2, 10))
        self.n_vectors = self.n_fields if self.is_field_aware else 1  # for each feature
        self.k = padded(settings.n_factors)
        self.width = max(problem.width, 1)
        self.largest_batch = batches.largest_batch(problem.train.n_rows, self._row_floats)
        require_memory(
            self.n_features * (32 + 8 * (problem.objective.n_outputs + self.n_vectors * self.k)),
            f"A model of {self.n_features:,} features with {self.n_vectors * settings.n_factors:,} factors each",
            "Use fewer factors, an FM instead of an FFM, or a higher min_count or a hash_size on its largest columns.",
        )
        counts = problem.train.counts(self.n_features, self.n_fields)
        self.ownership = Ownership(counts, self.n_features + self._n_spares, min(settings.n_threads, MOST_OWNERS))
        self._crowding, self._whole_tables = Crowding(), list[np.ndarray]()
        self.scalars = self._table(4)
        self.scalars[:, 1:3] = 1
        self.duals = self._table(2) if settings.solver == "ftrl" else aligned_zeros(0, 2)
        self.bias = self._first_bias()  # its value, and then its accumulator
        self.counts, self.n_steps = np.zeros(self.n_features, np.float32), 0
        self._allocate(counts)
        if start is not None:
            self._adopt(start)
        # A feature that training never meets keeps a zero vector.
        self._draw(np.flatnonzero((counts > 0) & (self.counts == 0)))
        self._vectorless = problem.vectorless_features()
        self._freeze_vectorless()
        self.counts += counts
        self.scalars[:, DECAY] = 1 / np.sqrt(np.maximum(self.counts, 1))

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        if settings.l1 and settings.solver not in (AUTO, "ftrl"):
            raise FieldwiseError(f"l1 needs the ftrl solver, not {settings.solver}. Choose that, or remove l1.")

    @classmethod
    def lacks(cls, settings: Settings, objective: Objective, has_base_scores: bool, has_vectorless: bool) -> str | None:
        is_ftrl = settings.solver == "ftrl" or settings.l1
        return "several classes" if is_ftrl and objective.n_outputs > 1 else None

    @classmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        # A row's entries all step at once, and their steps add up in its score. Plain SGD's do not shrink.
        rate = min((0.15 if settings.solver == "sgd" else 0.8) / max(problem.width, 5), 0.15)
        is_searched = AUTO in (settings.n_factors, settings.learning_rate, settings.l2)
        return {
            "solver": "ftrl" if settings.l1 else "adagrad",
            "n_factors": cls.default_factors,
            "learning_rate": float(f"{rate:.1g}"),
            "l2": 0.3,
            "linear_l2": 3.0 if settings.l2 == AUTO else settings.l2,
            "dropout": 0.1 if is_searched and settings.n_factors else 0.0,
            "max_epochs": 50 if problem.valid and settings.early_stopping else 20,
        }

    @classmethod
    def grids(cls, given: Settings) -> dict[str, Grid]:
        grids = {
            "l2": Grid(_STRENGTHS),
            "learning_rate": Grid(_RATES),
            "dropout": Grid((0.0, 0.1, 0.25, 0.5)),
            "n_factors": Grid(cls.factor_grid, least_gain=2e-3),  # More factors must pay for their time and size.
        }
        if given.l2 == AUTO:  # Otherwise it follows l2.
            grids["linear_l2"] = Grid(_STRENGTHS)
        return {name: grid for name, grid in grids.items() if getattr(given, name) == AUTO}

    @classmethod
    def row_work(cls, problem: Problem, settings: Resolved) -> float:
        n_vectors = len(problem.encoder.field_names) if cls.is_field_aware else 1
        k, more_classes = padded(settings.n_factors), problem.objective.n_outputs - 1
        n_floats = n_vectors * k * (_COST_OF_SHARED_VECTORS if more_classes else 1) + more_classes
        is_cached = problem.n_features * n_vectors * k <= _FLOATS_IN_CACHE
        per_entry = _WORK_PER_ENTRY + n_floats * (_WORK_PER_CACHED_FLOAT if is_cached else _WORK_PER_FLOAT)
        return _WORK_PER_ROW + more_classes * (k + _WORK_PER_CLASS) + problem.width * per_entry

    def _first_bias(self) -> np.ndarray:
        return np.array([self.problem.constant, 1], np.float32)

    @property
    def _weights(self) -> np.ndarray:
        """A view of the weights, of shape (features, outputs)."""
        return self.scalars[:, WEIGHT, None]

    @property
    def _n_spares(self) -> int:
        """The features past the real ones that the kernel needs for itself."""
        return 0

    def _table(self, *shape: int) -> np.ndarray:
        """Makes zeros with a row for each feature. Kernels reach past its end, to the spare features."""
        self._whole_tables.append(aligned_zeros(self.ownership.n_features, *shape))
        return self._whole_tables[-1][: self.n_features]

    def _allocate(self, counts: np.ndarray) -> None:
        """Makes zero factors, in the kernel's own layout."""
        self.factors = self._table(self.n_vectors, self.k)

    def _vectors(self) -> list[tuple[slice, np.ndarray]]:
        """Gives views of the factors, as (features, vectors, k), each after the place of its vectors among all."""
        return [(np.s_[0 : self.n_vectors], self.factors)]

    def _freeze_vectorless(self) -> None:
        self.scalars[self._vectorless, FACTOR_ACCUMULATOR] = _FROZEN
        for _, vectors in self._vectors():
            vectors[self._vectorless] = 0

    def _draw(self, features: np.ndarray) -> None:
        k, seed = self.settings.n_factors, np.uint64(self.settings.random_state)
        scale = INITIAL_LENGTH / np.sqrt(max(k, 1))

        def draw(piece: slice) -> None:
            for place, vectors in self._vectors():
                hashing.draw_factors(features[piece], seed, scale, k, place.start, vectors)

        run_each(draw, pieces(len(features)), self.settings.n_threads)

    def _arranged(self, rows: Rows) -> tuple[Rows, Any]:
        """Gives the rows with their entries in the kernel's order, and whatever else `_work` needs to know of them."""
        return rows.sorted_by(rows.fields) if self.is_field_aware else rows, None

    @abstractmethod
    def _work(self, call: Call) -> Work: ...

    def _adopt(self, start: Model) -> None:
        old, state, moved = start.scorer, start.optimizer, self.problem.moved
        assert moved is not None
        kept: Any = np.flatnonzero(moved >= 0)
        at = moved[kept]
        self.bias[0], weights, factors = self._parameters_of(old)
        self._weights[at] = weights[kept]
        self.scalars[at, WEIGHT_ACCUMULATOR], self.counts[at] = (state["weight_sums"][kept], state["counts"][kept])
        self.bias[1], self.n_steps = state["bias_sum"], state["n_steps"]
        if len(self.duals):
            self.duals[at] = state["duals"][kept]
        for place, vectors in self._vectors():
            vectors[at] = factors[kept, place]
        # Version 0.1 kept one of these for each group of an FFM's fields.
        self.scalars[at, FACTOR_ACCUMULATOR] = np.mean(state["factor_sums"], 0)[kept]

    def _parameters_of(self, scorer: Scorer) -> tuple[Any, np.ndarray, np.ndarray]:
        """Gives a scorer's bias, weights and factors in the shapes that they have here."""
        assert isinstance(scorer, Factorization)
        return scorer.bias[0], scorer.weights[0, :, None], scorer.factors[0]

    def optimizer(self) -> dict[str, Any]:
        return {
            "counts": self.counts,
            "weight_sums": self.scalars[:, WEIGHT_ACCUMULATOR].copy(),
            "factor_sums": [self.scalars[:, FACTOR_ACCUMULATOR].copy()],
            "bias_sum": self.bias[1].tolist(),
            "duals": self.duals,
            "n_steps": self.n_steps,
        }

    def state(self) -> dict[str, Any]:
        runs = self._vectors()
        factors = runs[0][1] if len(runs) == 1 else self._copied_factors(np.s_[:])
        return {"tables": self._tables(), "factors": factors, "n_steps": self.n_steps}

    def restore(self, state: dict[str, Any]) -> None:
        self.n_steps = state["n_steps"]
        for table, saved in zip(self._tables(), state["tables"], strict=True):
            table[:] = saved
        for place, vectors in self._vectors():
            vectors[:] = state["factors"][:, place]

    def _tables(self) -> list[np.ndarray]:
        """Every array that training changes, but for the factors, whose layout may follow the number of threads."""
        return [self.bias, self.scalars, self.duals]

    def _copied_factors(self, features: Features) -> np.ndarray:
        copy = aligned_zeros(self.n_features if isinstance(features, slice) else len(features), self.n_vectors, self.k)

        def fill(piece: slice) -> None:
            for place, vectors in self._vectors():
                copy[piece, place] = vectors[piece if isinstance(features, slice) else features[piece]]

        run_each(fill, pieces(len(copy)), self.settings.n_threads)
        return copy

    def _copy(self, features: Features) -> Scorer:
        weights, factors = self.scalars[None, features, WEIGHT].copy(), self._copied_factors(features)[None]
        return Factorization(self.bias[:1].copy(), weights, factors, self.settings.n_factors, self.is_field_aware)

    def scorer(self) -> Scorer:
        return self._copy(np.s_[:])

    def score(self, rows: Rows) -> np.ndarray:
        """Copies only the features that the rows have."""
        if rows.blocks:
            return super().score(rows)
        numbers = np.zeros(self.n_features, np.int32)
        numbers[rows.features] = 1
        used = np.flatnonzero(numbers)
        numbers[used] = np.arange(len(used))
        return self._copy(used).score(replace(rows, features=numbers[rows.features]), self.settings.n_threads)

    def _bias_accumulator(self) -> float:
        return float(self.bias[1])

    @property
    def _row_floats(self) -> float:
        """What stepping a row costs, in floats. An FFM goes through the pairs of all fields, empty or not."""
        return max(self.width, self.n_vectors) * (self.n_vectors * self.k + 3 + self.problem.objective.n_outputs)

    def _batch_size(self) -> int:
        """A batch is scored before any of its steps is made, so it is small for as long as steps are large."""
        rate = self.settings.learning_rate / np.sqrt(self._bias_accumulator())
        stable = 1 / (rate * self.problem.objective.curvature * (self.width + 1) * 2)
        return int(np.clip(stable, 1, self.largest_batch))

    def _step(self) -> Step:
        settings, objective = self.settings, self.problem.objective
        adaptive, per_factor = settings.solver != "sgd", 1 / max(settings.n_factors, 1)
        penalties = settings.l2, settings.linear_l2, settings.l1
        floats = objective.kernel_parameter, settings.learning_rate, adaptive, per_factor, *penalties
        return Step(objective.kernel_loss, int(_ENTRIES_AHEAD // self.width + 1), *map(np.float32, floats))

    def epoch(self, number: int, progress: Progress) -> float:
        rng = self.settings.random(Stream.EPOCH, number)
        loss = weight = 0.0
        for chunk, order in self.problem.train.shuffled(rng):
            loss += self.learn(chunk, order, rng, progress)
            weight += chunk.weights.sum(dtype=float)
        self.end_epoch(number)
        return loss / (weight or 1)

    def learn(self, chunk: Examples, order: np.ndarray, rng: np.random.Generator, progress: Progress) -> float:
        """One step for each of the rows `order`. Returns their total loss."""
        dropout = self.settings.dropout
        kept = rng.random(_DROPOUT_LENGTH if dropout else 1) >= dropout
        scores = self._step_rows(chunk, order, (kept / (1 - dropout)).astype(np.float32), progress)

        def summed(piece: slice) -> float:
            rows = order[piece]
            return float((self._losses(scores[piece], chunk, rows) * chunk.weights.take(rows)).sum(dtype=float))

        return sum(
            run_each(summed, pieces(len(order)) if chunk.groups is None else [np.s_[:]], self.settings.n_threads)
        )

    def _losses(self, scores: np.ndarray, chunk: Examples, order: np.ndarray) -> np.ndarray:
        """Gives the rows' losses from what the kernel wrote for them."""
        groups = None if chunk.groups is None else chunk.groups.take(order)
        return self.problem.objective.score_losses(scores, chunk.targets.take(order), groups)

    def end_epoch(self, number: int) -> None:
        self._freeze_vectorless()
        tables = [*self._tables(), self.factors]
        runs = [run for table in tables for run in np.array_split(table.ravel(), table.size // _WORK_PER_START + 1)]
        if not all(run_each(_is_finite, runs, self.settings.n_threads if len(runs) > len(tables) else 1)):
            raise Diverged.at(self.settings.learning_rate)

    def blocks(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """What steps change, for workers to merge: the weights and the factors, each with their accumulators."""
        factors = [(vectors, self.scalars[:, FACTOR_ACCUMULATOR]) for _, vectors in self._vectors()]
        return [(self._weights[:, None], self.scalars[:, WEIGHT_ACCUMULATOR]), *factors]

    def _arrangement(self) -> Hashable:
        """Tells apart the solvers that arrange the same rows differently."""
        return type(self), self.n_fields, self.n_features, self.ownership.key

    def _step_rows(self, chunk: Examples, order: np.ndarray, dropout: np.ndarray, progress: Progress) -> np.ndarray:
        """Gives each row's score before its step."""
        if (key := self._arrangement()) not in chunk.groupings:
            chunk.rows.check(self.n_features, self.n_fields)
            rows, facts = self._arranged(chunk.rows)
            rows = replace(rows, features=self.ownership.renamed(rows.features))
            chunk.groupings[key] = rows, facts, cache(partial(batches.most_entries, rows.offsets))  # type: ignore[assignment]
        rows, facts, most_entries = chunk.groupings[key]  # type: ignore[misc]
        base_scores = np.empty(0, np.float32) if chunk.base_scores is None else chunk.base_scores.ravel()
        groups = chunk.groups if self.problem.objective.needs_groups else None
        queries = None if groups is None else batches.query_starts(groups.take(order))
        entries = rows.features, rows.fields, rows.values
        outcomes = chunk.targets, chunk.weights, base_scores, np.empty(0, np.uint64) if groups is None else groups
        scores, step, start = np.empty(len(order), np.float32), self._step(), 0
        while start < len(order):
            n_rows = int(max(min(self.n_steps, _WORK_PER_CALL / self._row_floats), _FEWEST_ROWS_PER_CALL))
            starts = batches.batch_starts(start, min(start + n_rows, len(order)), self._batch_size(), queries)
            stop, n_parts = int(starts[-1]), self._n_parts(starts)
            parts = batches.part_starts(starts, n_parts, queries) - start
            some = TrainingRows(*entries, *outcomes, order[start:stop], parts, dropout, scores[start:stop])
            self._run(Call(some, rows.offsets, facts, most_entries, step, int(np.diff(starts).max()), n_parts))
            if not np.abs(some.scores).mean() < _LARGEST_SANE_SCORE:
                raise Diverged.at(self.settings.learning_rate)
            progress.advance(stop - start)
            self.n_steps, start = self.n_steps + stop - start, stop
        return scores

    def _n_parts(self, batch_starts: np.ndarray) -> int:
        """Gives the number of threads that these batches pay for."""
        work = (batch_starts[-1] - batch_starts[0]) * self._row_floats
        paid_for = min(work / (len(batch_starts) - 1) / _WORK_PER_BARRIER, work / _WORK_PER_START)
        return self._crowding.usable(max(min(round(paid_for), self.settings.n_threads, MOST_OWNERS), 1))

    def _run(self, call: Call) -> None:
        with self.ownership.under_aliases(self._whole_tables), self._crowding.watching(call.n_parts):
            run_together(self._work(call), call.n_parts)

    def _queues(self, call: Call) -> Queues:
        most_entries = call.most_entries()
        room = most_entries[min(np.diff(call.rows.starts).max(), len(most_entries)) - 1]
        return self.ownership.queues(call.n_parts, int(room))

    @property
    def _parameters(self) -> tuple[Parameters, np.ndarray | None]:
        return Parameters(self.bias, self.scalars, self.factors.ravel()), self.duals if len(self.duals) else None

    def _own_scratch(self, n_rows: int) -> tuple[np.ndarray, QueryScratch | None]:
        """Makes what one thread needs to size a run of steps, and to find the gradients of a query."""
        return aligned_zeros(RUN_FLOATS), scratch_for(n_rows) if self.problem.objective.needs_groups else None


def batch_of(n_rows: int) -> Batch:
    return Batch(aligned_zeros(n_rows), aligned_zeros(n_rows), aligned_zeros(n_rows, 4))


def _is_finite(numbers: np.ndarray) -> bool:
    with np.errstate(all="ignore"):  # A sum is finite only if every term is.
        return bool(np.isfinite(np.einsum("i->", numbers)))
