"""AdaGrad, SGD and FTRL: what the FM and FFM solvers share. docs/internals/gradient-solvers.md has the maths."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels import ragged
from fieldwise.kernels.memory import aligned_zeros, padded
from fieldwise.kernels.sgd.lambdas import QueryScratch, scratch_for, starts_of
from fieldwise.kernels.sgd.updates import DECAY, WEIGHT, WEIGHT_ACCUMULATOR, Step, TrainingRows
from fieldwise.kernels.team import run_together
from fieldwise.limits import MAX_QUERY_ROWS, require_memory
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

INITIAL_LENGTH = 0.1  # of a new vector
_PATIENT_STEPS = 10_000  # small vectors take some steps to grow, however few rows an epoch has
_WORK_PER_CALL = 2**27  # floats stepped in one kernel call: some 50 ms, after which Ctrl-C is heard
_FEWEST_ROWS_PER_CALL = 64  # The first calls are this short, as the batch is sized anew for each.
_WORK_PER_BARRIER = 2**12  # floats that each thread must step in a batch to pay for the barrier
_WORK_PER_START = 2**23  # and in a call, to pay for starting it
# What an epoch costs with its validation, in nanoseconds as timed on one machine.
_WORK_PER_ROW, _WORK_PER_ENTRY, _WORK_PER_CACHED_FLOAT, _WORK_PER_FLOAT = 90, 14, 0.2, 0.6
_FLOATS_IN_CACHE = 2**21
_WORK_PER_CLASS, _COST_OF_SHARED_VECTORS = 16, 2  # an exponential; and that kernel's steps beside the others'
_FROZEN = 1e24  # an accumulator with which no step moves a vector
_STRENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
_RATES = (0.0001, 0.0003, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.2)
_DROPOUT_LENGTH = 2**13  # of the mask that entries use in turn: small enough to stay in the cache
_LARGEST_SANE_SCORE = 1e4  # Scores are log odds or standard deviations, so a mean beyond this has diverged.

Features = np.ndarray | slice


class GradientSolver(Solver):
    """A subclass lays out the factors and calls its kernel."""

    largest_batch: int
    bounds: np.ndarray  # between the groups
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
        require_memory(
            self.n_features * (32 + 8 * (problem.objective.n_outputs + self.n_vectors * self.k)),
            f"A model of {self.n_features:,} features with {self.n_vectors * settings.n_factors:,} factors each",
            "Use fewer factors, an FM instead of an FFM, or a higher min_count or a hash_size on its largest columns.",
        )
        counts = problem.train.counts(self.n_features, self.n_fields)
        self.scalars = aligned_zeros(self.n_features, 4)
        self.scalars[:, 1:3] = 1
        self.duals = aligned_zeros(self.n_features * (settings.solver == "ftrl"), 2)
        self.bias = self._first_bias()  # its value, and then its accumulator
        self.counts, self.n_steps = np.zeros(self.n_features, np.float32), 0
        self.bounds = self._group_bounds(counts)
        self._allocate()
        if start is not None:
            self._adopt(start)
        # A feature that training never meets keeps a zero vector.
        self._draw(np.flatnonzero((counts > 0) & (self.counts == 0)))
        self._vectorless = problem.vectorless_features()
        self._freeze_vectorless()
        self.counts += counts
        self.scalars[:, DECAY] = 1 / np.sqrt(np.maximum(self.counts, 1))
        self._set_decay()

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

    def _freeze_vectorless(self) -> None:
        for vectors, accumulators in self._vectors():
            vectors[self._vectorless], accumulators[self._vectorless] = 0, _FROZEN

    @abstractmethod
    def _group_bounds(self, counts: np.ndarray) -> np.ndarray:
        """Split the features, or the fields, into the groups that threads own."""

    @abstractmethod
    def _allocate(self) -> None:
        """Make zero factors."""

    @abstractmethod
    def _draw(self, features: np.ndarray) -> None: ...

    def _set_decay(self) -> None:
        """Copy the features' DECAY to wherever else the kernel wants it."""

    @abstractmethod
    def _vectors(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Views of the factors, as runs of shape (features, vectors, k), each with its accumulators."""

    @abstractmethod
    def _grouped(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """The rows with their entries in order of group, and the cuts between the groups."""

    @abstractmethod
    def _kernel_for_threads(
        self, step: Step, most_threads: int
    ) -> tuple[int, Callable[[TrainingRows, np.ndarray, np.ndarray, int], None]]:
        """How many threads to use, and what each calls with the rows, its bias, the barrier and its number."""

    def _adopt(self, start: Model) -> None:
        old, state, moved = start.scorer, start.optimizer, self.problem.moved
        assert moved is not None
        kept: Any = np.flatnonzero(moved >= 0)
        at, first = moved[kept], 0
        self.bias[0], weights, factors = self._parameters_of(old)
        self._weights[at] = weights[kept]
        self.scalars[at, WEIGHT_ACCUMULATOR], self.counts[at] = (state["weight_sums"][kept], state["counts"][kept])
        self.bias[1], self.n_steps = state["bias_sum"], state["n_steps"]
        if len(self.duals):
            self.duals[at] = state["duals"][kept]
        for (vectors, accumulators), sums in zip(self._vectors(), state["factor_sums"], strict=True):
            vectors[at], accumulators[at] = factors[kept, first : first + vectors.shape[1]], sums[kept]
            first += vectors.shape[1]

    def _parameters_of(self, scorer: Scorer) -> tuple[Any, np.ndarray, np.ndarray]:
        """Gives a scorer's bias, weights and factors in the shapes that they have here."""
        assert isinstance(scorer, Factorization)
        return scorer.bias[0], scorer.weights[0, :, None], scorer.factors[0]

    def optimizer(self) -> dict[str, Any]:
        return {
            "counts": self.counts,
            "weight_sums": self.scalars[:, WEIGHT_ACCUMULATOR].copy(),
            "factor_sums": [accumulators.copy() for _, accumulators in self._vectors()],
            "bias_sum": self.bias[1].tolist(),
            "duals": self.duals,
            "n_steps": self.n_steps,
        }

    def state(self) -> dict[str, Any]:
        return {"tables": self._tables(), "n_steps": self.n_steps}

    def restore(self, state: dict[str, Any]) -> None:
        self.n_steps = state["n_steps"]
        for table, saved in zip(self._tables(), state["tables"], strict=True):
            table[:] = saved

    def _tables(self) -> list[np.ndarray]:
        """Every array that training changes."""
        return [self.bias, self.scalars, self.duals]

    def _copy(self, features: Features) -> Scorer:
        weights = self.scalars[features, WEIGHT]
        n_fields = self.n_fields if self.is_field_aware else None
        copy, first = Factorization.zeros(len(weights), self.settings.n_factors, n_fields), 0
        copy.bias[0], copy.weights[0] = self.bias[WEIGHT], weights
        for vectors, _ in self._vectors():
            copy.factors[0, :, first : first + vectors.shape[1]] = vectors[features]
            first += vectors.shape[1]
        return copy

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

    def _step(self) -> Step:
        """A batch is scored before any of its steps is made, so it is small for as long as steps are large."""
        settings = self.settings
        rate = settings.learning_rate / np.sqrt(self._bias_accumulator())
        objective = self.problem.objective
        batch = int(np.clip(1 / (rate * objective.curvature * (self.width + 1) * 2), 1, self.largest_batch))
        adaptive, per_factor = settings.solver != "sgd", 1 / max(settings.n_factors, 1)
        floats = (
            objective.kernel_parameter,
            settings.learning_rate,
            adaptive,
            per_factor,
            settings.l2,
            settings.linear_l2,
            settings.l1,
        )
        return Step(objective.kernel_loss, batch, *map(np.float32, floats))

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
        return float((self._losses(scores, chunk, order) * chunk.weights.take(order)).sum(dtype=float))

    def _losses(self, scores: np.ndarray, chunk: Examples, order: np.ndarray) -> np.ndarray:
        """Gives the rows' losses from what the kernel wrote for them."""
        groups = None if chunk.groups is None else chunk.groups.take(order)
        return self.problem.objective.score_losses(scores, chunk.targets.take(order), groups)

    def end_epoch(self, number: int) -> None:
        self._freeze_vectorless()
        with np.errstate(all="ignore"):  # a sum is finite only if every term is
            if not all(np.isfinite(np.einsum("i->", table.ravel())) for table in self._tables()):
                raise Diverged.at(self.settings.learning_rate)

    def blocks(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """What steps change, for workers to merge: the weights as one more run, and then `_vectors`."""
        return [(self._weights[:, None], self.scalars[:, WEIGHT_ACCUMULATOR]), *self._vectors()]

    def _step_rows(self, chunk: Examples, order: np.ndarray, dropout: np.ndarray, progress: Progress) -> np.ndarray:
        layout = type(self), self.n_features, self.n_fields, *self.bounds
        if layout not in chunk.groupings:
            chunk.rows.check(self.n_features, self.n_fields)
            chunk.groupings[layout] = self._grouped(chunk.rows)
        rows, cuts = chunk.groupings[layout]
        scores, row_work = np.empty(len(order), np.float32), self.width * self.n_vectors * (self.k + 4)
        base_scores = np.empty(0, np.float32) if chunk.base_scores is None else chunk.base_scores.ravel()
        entries, outcomes = (cuts, rows.features, rows.fields, rows.values), (chunk.targets, chunk.weights, base_scores)
        groups = chunk.groups if self.problem.objective.needs_groups else None
        queries = None if groups is None else query_starts(groups.take(order))
        start = 0
        while start < len(order):
            step = self._step()
            stop = min(
                start + int(max(min(self.n_steps, _WORK_PER_CALL / row_work), _FEWEST_ROWS_PER_CALL)), len(order)
            )
            if queries is None:
                batch_starts = np.append(np.arange(0, stop - start, step.batch), stop - start)
            else:
                batch_starts = queries[np.searchsorted(queries, start) : np.searchsorted(queries, stop) + 1] - start
                stop, step = start + batch_starts[-1], step._replace(batch=int(np.diff(batch_starts).max()))
            work = (stop - start) * row_work
            paid_for = min(work / (len(batch_starts) - 1) // _WORK_PER_BARRIER, work // _WORK_PER_START)
            some = TrainingRows(*entries, *outcomes, order[start:stop], batch_starts, dropout, scores[start:stop])
            self._run(some, step, int(np.clip(paid_for, 1, self.settings.n_threads)))
            if not np.abs(some.scores).mean() < _LARGEST_SANE_SCORE:
                raise Diverged.at(self.settings.learning_rate)
            progress.advance(len(some.order))
            self.n_steps, start = self.n_steps + len(some.order), stop
        return scores

    def _run(self, rows: TrainingRows, step: Step, most_threads: int) -> None:
        """Each thread steps a copy of the bias, in a cache line of its own, and all copies stay equal."""
        n_threads, train = self._kernel_for_threads(step, most_threads)
        biases = [aligned_zeros(*self.bias.shape) for _ in range(n_threads)]
        for bias in biases:
            bias[:] = self.bias
        run_together(lambda thread, arrivals: train(rows, biases[thread], arrivals, thread), n_threads)
        self.bias[:] = biases[0]

    def _loss_scratch(self, step: Step) -> tuple[np.ndarray, QueryScratch | None]:
        """Makes one thread's `outputs` and `query`, for `batch_gradients`."""
        return aligned_zeros(2, step.batch), scratch_for(step.batch) if self.problem.objective.needs_groups else None


def query_starts(groups: np.ndarray) -> np.ndarray:
    starts = starts_of(groups)
    if (n_rows := np.diff(starts).max()) > MAX_QUERY_ROWS:
        raise FieldwiseError(
            f"A query has {n_rows:,} rows; the limit is {MAX_QUERY_ROWS:,}. Check that group names the queries."
        )
    return starts


def cuts_of(rows: Rows, keys: np.ndarray, bounds: np.ndarray) -> np.ndarray | None:
    """Where each row's `keys` reach each of `bounds`. None if some row's groups are out of order."""
    cuts = np.empty((len(rows), len(bounds)), np.int64)
    return cuts if ragged.cut_rows(rows.offsets, keys, bounds, cuts) else None
