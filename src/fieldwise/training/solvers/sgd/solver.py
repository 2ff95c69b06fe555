"""AdaGrad, SGD and FTRL: what the FM and FFM solvers share. docs/models.md states the objective."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.kernels import ragged
from fieldwise.kernels.memory import aligned_zeros, padded
from fieldwise.kernels.sgd.updates import DECAY, WEIGHT, WEIGHT_ACCUMULATOR, Step, TrainingRows
from fieldwise.kernels.team import run_together
from fieldwise.limits import require_memory
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Resolved, Settings, Stream
from fieldwise.training.solvers.base import Diverged, Grid, Solver

INITIAL_LENGTH = 0.1  # of a new vector
_PATIENT_STEPS = 10_000  # small vectors take some steps to grow, however few rows an epoch has
_WORK_PER_CALL = 2**27  # floats stepped in one kernel call: some 50 ms, after which Ctrl-C is heard
_WORK_PER_BARRIER = 2**12  # floats that each thread must step in a batch to pay for the barrier
_WORK_PER_START = 2**23  # and in a call, to pay for starting it
_WORK_PER_ROW, _WORK_PER_ENTRY = 100, 16  # what each costs beside its vectors, in floats stepped
_STRENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
_RATES = (0.0001, 0.0003, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6)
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
            self.n_features * (40 + 8 * self.n_vectors * self.k),
            f"A model of {self.n_features:,} features with {self.n_vectors * settings.n_factors:,} factors each",
            "Use fewer factors, an FM instead of an FFM, or a higher min_count or a hash_size on its largest columns.",
        )
        counts = problem.train.counts(self.n_features, self.n_fields)
        self.scalars = aligned_zeros(self.n_features, 4)
        self.scalars[:, 1:3] = 1
        self.duals = aligned_zeros(self.n_features * (settings.solver == "ftrl"), 2)
        self.bias = np.array([problem.objective.constant_score(problem.mean), 1], np.float32)
        self.counts, self.n_steps = np.zeros(self.n_features, np.float32), 0
        self._allocate(counts)
        if start is not None:
            self._adopt(start)
        # A feature that training never meets keeps a zero vector.
        self._draw(np.flatnonzero((counts > 0) & (self.counts == 0)))
        self.counts += counts
        self.scalars[:, DECAY] = 1 / np.sqrt(np.maximum(self.counts, 1))
        self._set_decay()

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        if settings.l1 and settings.solver not in (AUTO, "ftrl"):
            raise FieldwiseError(f"l1 needs the ftrl solver, not {settings.solver}. Choose that, or remove l1.")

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
        return _WORK_PER_ROW + problem.width * (n_vectors * padded(settings.n_factors) + _WORK_PER_ENTRY)

    @abstractmethod
    def _allocate(self, counts: np.ndarray) -> None:
        """Make zero factors, and split the features into the groups that threads own."""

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
        assert isinstance(old, Factorization) and moved is not None
        kept: Any = np.flatnonzero(moved >= 0)
        at, first = moved[kept], 0
        self.scalars[at, WEIGHT], self.bias[WEIGHT] = old.weights[0, kept], old.bias[0]
        self.scalars[at, WEIGHT_ACCUMULATOR], self.counts[at] = (state["weight_sums"][kept], state["counts"][kept])
        self.bias[WEIGHT_ACCUMULATOR], self.n_steps = state["bias_sum"], state["n_steps"]
        if len(self.duals):
            self.duals[at] = state["duals"][kept]
        for (vectors, accumulators), sums in zip(self._vectors(), state["factor_sums"], strict=True):
            vectors[at], accumulators[at] = old.factors[0, kept, first : first + vectors.shape[1]], sums[kept]
            first += vectors.shape[1]

    def optimizer(self) -> dict[str, Any]:
        return {
            "counts": self.counts,
            "weight_sums": self.scalars[:, WEIGHT_ACCUMULATOR].copy(),
            "factor_sums": [accumulators.copy() for _, accumulators in self._vectors()],
            "bias_sum": float(self.bias[WEIGHT_ACCUMULATOR]),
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

    def _copy(self, features: Features) -> Factorization:
        weights = self.scalars[features, WEIGHT]
        n_fields = self.n_fields if self.is_field_aware else None
        copy, first = Factorization.zeros(len(weights), self.settings.n_factors, n_fields), 0
        copy.bias[0], copy.weights[0] = self.bias[WEIGHT], weights
        for vectors, _ in self._vectors():
            copy.factors[0, :, first : first + vectors.shape[1]] = vectors[features]
            first += vectors.shape[1]
        return copy

    def scorer(self) -> Factorization:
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

    def _step(self) -> Step:
        """A batch is scored before any of its steps is made, so it is small for as long as steps are large."""
        settings = self.settings
        rate = settings.learning_rate / np.sqrt(float(self.bias[WEIGHT_ACCUMULATOR]))
        objective = self.problem.objective
        batch = int(np.clip(1 / (rate * objective.curvature * (self.width + 1) * 2), 1, self.largest_batch))
        adaptive, per_factor = settings.solver != "sgd", 1 / max(settings.n_factors, 1)
        floats = settings.learning_rate, adaptive, per_factor, settings.l2, settings.linear_l2, settings.l1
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
        losses = self.problem.objective.score_losses(scores, chunk.targets.take(order))
        return float((losses * chunk.weights.take(order)).sum(dtype=float))

    def end_epoch(self, number: int) -> None:
        with np.errstate(all="ignore"):  # a sum is finite only if every term is
            if not all(np.isfinite(np.einsum("i->", table.ravel())) for table in self._tables()):
                raise Diverged.at(self.settings.learning_rate)

    def blocks(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """What steps change, for workers to merge: the weights as one more run, and then `_vectors`."""
        return [(self.scalars[:, None, WEIGHT, None], self.scalars[:, WEIGHT_ACCUMULATOR]), *self._vectors()]

    def _step_rows(self, chunk: Examples, order: np.ndarray, dropout: np.ndarray, progress: Progress) -> np.ndarray:
        layout = type(self), self.n_features, self.n_fields, *self.bounds
        if layout not in chunk.groupings:
            chunk.rows.check(self.n_features, self.n_fields)
            chunk.groupings[layout] = self._grouped(chunk.rows)
        rows, cuts = chunk.groupings[layout]
        scores, row_work = np.empty(len(order), np.float32), self.width * self.n_vectors * (self.k + 4)
        everything = TrainingRows(
            cuts, rows.features, rows.fields, rows.values, chunk.targets, chunk.weights, order, dropout, scores
        )
        start = 0
        while start < len(order):
            stop = min(start + int(max(min(self.n_steps, _WORK_PER_CALL / row_work), 64)), len(order))
            step = self._step()
            paid_for = min(step.batch * row_work // _WORK_PER_BARRIER, (stop - start) * row_work // _WORK_PER_START)
            most_threads = int(np.clip(paid_for, 1, self.settings.n_threads))
            self._run(everything._replace(order=order[start:stop], scores=scores[start:stop]), step, most_threads)
            if not np.abs(scores[start:stop]).mean() < _LARGEST_SANE_SCORE:
                raise Diverged.at(self.settings.learning_rate)
            progress.advance(stop - start)
            self.n_steps, start = self.n_steps + stop - start, stop
        return scores

    def _run(self, rows: TrainingRows, step: Step, most_threads: int) -> None:
        n_threads, train = self._kernel_for_threads(step, most_threads)
        biases = aligned_zeros(n_threads, 32)
        biases[:, :2] = self.bias
        run_together(lambda thread, arrivals: train(rows, biases[thread], arrivals, thread), n_threads)
        self.bias[:] = biases[0, :2]


def cuts_of(rows: Rows, keys: np.ndarray, bounds: np.ndarray) -> np.ndarray | None:
    """Where each row's `keys` reach each of `bounds`. None if some row's groups are out of order."""
    cuts = np.empty((len(rows), len(bounds)), np.int64)
    return cuts if ragged.cut_rows(rows.offsets, keys, bounds, cuts) else None
