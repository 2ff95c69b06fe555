"""What one worker holds and does. There is no Ray here.

Arrays in the arguments may be read-only and shared with other workers, so whatever is to change is copied first.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fieldwise.distributed.sgd.replica import Patch, Replica, replica_of
from fieldwise.distributed.sgd.rounds import rows_by_round
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.features.vocabulary import Growth
from fieldwise.kernels.team import run_each
from fieldwise.models.model import Model
from fieldwise.objectives import Objective
from fieldwise.rows import Rows
from fieldwise.tables.spool import Spooled
from fieldwise.tables.table import Batch
from fieldwise.training import registry
from fieldwise.training.backend import Backend, background_of
from fieldwise.training.data import interactions
from fieldwise.training.data.dataset import Dataset, Examples, Piece, Store
from fieldwise.training.data.order import Noticed, notice
from fieldwise.training.data.passes import Observers, Passes, columns_observed
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.scaling import Totals
from fieldwise.training.data.splits import Split
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Resolved, Settings, Stream
from fieldwise.training.solvers.base import predict_constant, summed_loss
from fieldwise.training.solvers.sgd.solver import GradientSolver
from fieldwise.training.tuning import search
from fieldwise.training.tuning.choice import Choice

S = TypeVar("S", bound=Settings)


class WorkerLost(Exception):
    """A worker was asked for what it had before it was replaced."""


@dataclass(frozen=True, kw_only=True)
class PlacedPiece(Piece):
    worker: int


EncodedPart = tuple[list[PlacedPiece], list[PlacedPiece], Totals, bytes]  # kept, held out, their totals and a digest


@dataclass(frozen=True)
class Holding:
    """One worker's pieces of a data set, and the scaling to read them with."""

    pieces: list[Piece]
    rescale: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Counted(Dataset):
    """The sizes and counts of all workers' rows. Solvers made from it agree on their start, L2 and groups."""

    def __init__(self, whole: Dataset, counts: np.ndarray) -> None:
        self.n_rows, self.n_entries, self._counts = whole.n_rows, whole.n_entries, counts

    def counts(self, n_features: int, n_fields: int) -> np.ndarray:
        return self._counts

    def chunks(self, rng: np.random.Generator | None = None) -> Iterator[Examples]:
        return iter(())


class _OwnRows(Dataset):
    """A worker's rows, of which there may be none. They are counted once, for the driver and for the replica."""

    _counts: np.ndarray | None = None

    def counts(self, n_features: int, n_fields: int) -> np.ndarray:
        if self._counts is None:
            self._counts = super().counts(n_features, n_fields)
        return self._counts

    def chunks(self, rng: np.random.Generator | None = None) -> Iterator[Examples]:
        return super().chunks(rng) if self.pieces else iter(())


def gradient_solver(problem: Problem, settings: Resolved) -> GradientSolver:
    solver = registry.solver(problem, settings)
    assert isinstance(solver, GradientSolver)
    return solver


class Shard:
    def __init__(self, worker: int, n_workers: int, n_threads: int) -> None:
        self.worker, self.n_workers, self.n_threads = worker, n_workers, n_threads
        self._store = Store()
        self._encoded: list[EncodedPart] = []
        self._datasets: list[tuple[Holding, Dataset]] = []  # the last two, whose rows may be in memory
        self._replica: Replica | None = None
        self._spooled: Spooled | None = None  # its part of the training table, from the first pass until it is encoded

    def _spooling(self, data: Labelled) -> Labelled:
        self._spooled = self._spooled or Spooled(data.table)
        return replace(data, table=self._spooled)

    def _with_own_threads(self, settings: S) -> S:
        return replace(settings, n_jobs=self.n_threads)

    def plan(self, data: Labelled, settings: Settings) -> tuple[Encoder, list[Warning | str]]:
        """The encoder for the whole table, from its first rows, and the warnings that the driver should give."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return Backend().plan(data, self._with_own_threads(settings)), [warning.message for warning in caught]

    def notice(self, encoder: Encoder, data: Labelled) -> Noticed:
        return notice(encoder, data, can_split_by_row=False)

    def observe(
        self, data: Labelled, encoder: Encoder, observers: Observers, growth: Growth, of_pairs: bool
    ) -> tuple[list[Any], int]:
        """Copies of the coders or pairs, and then of the observers, that have seen these rows; and their number."""
        encoder, observers, n_rows = deepcopy(encoder), deepcopy(observers), 0
        data = self._spooling(data)

        def read(names: list[str]) -> Iterator[Batch]:
            nonlocal n_rows
            for batch in data.batches([*names, *columns_observed(observers)]):
                for observer in observers:
                    observer.observe(batch)
                n_rows += len(batch)
                yield batch

        encoder.observe(read, self.n_threads, growth, of_pairs)
        return [*(encoder.pairs if of_pairs else encoder.coders), *observers], n_rows

    def encode(
        self,
        data: Labelled,
        table: int,
        was_observed: bool,
        encoder: Encoder,
        target: Target,
        split: Split | None,
        settings: Settings,
    ) -> EncodedPart:
        """Keep the fit's table of that number, once. A replacement makes the same pieces from the same calls."""
        if table > len(self._encoded):
            raise WorkerLost
        if table == len(self._encoded):
            data = self._spooling(data) if was_observed else data
            *parts, totals = Passes().encode(
                deepcopy(encoder), data, target, self._store, deepcopy(split), self._with_own_threads(settings)
            )
            kept, held = ([PlacedPiece(**asdict(piece), worker=self.worker) for piece in part] for part in parts)
            self._encoded.append((kept, held, totals, self._store.digest.digest()))
            if self._spooled:
                self._spooled.close()
            self._spooled = None
        return self._encoded[table]

    def dataset(self, holding: Holding) -> Dataset:
        if not {piece for kept, held, _, _ in self._encoded for piece in kept + held}.issuperset(holding.pieces):
            raise WorkerLost
        self._store.rescale = holding.rescale
        for held, dataset in self._datasets:
            if held == holding:
                return dataset
        pieces, dataset = set(holding.pieces), _OwnRows(self._store, holding.pieces)
        self._datasets = [pair for pair in self._datasets[-1:] if pieces.isdisjoint(pair[0].pieces)]
        self._datasets += [(holding, dataset)]
        return dataset

    def examples(self, holding: Holding) -> list[Examples]:
        return list(self.dataset(holding).chunks())

    def choose(self, problem: Problem, settings: Settings, *samples: list[Examples]) -> Choice:
        """Settings that suit every worker's sample of its training rows, and then of its validation rows."""
        store = Store()
        train, valid = (
            [piece for sample in part for examples in sample for piece in store.write(deepcopy(examples))]
            for part in (samples[: self.n_workers], samples[self.n_workers :])
        )
        problem = replace(
            deepcopy(problem), train=Dataset(store, train), valid=Dataset(store, valid) if valid else None
        )
        return search.choose(problem, self._with_own_threads(settings), QUIET)

    def counts(self, holding: Holding, n_features: int, n_fields: int) -> np.ndarray:
        return self.dataset(holding).counts(n_features, n_fields)

    def constant_loss(self, holding: Holding, constant: Any, objective: Objective) -> np.ndarray:
        return summed_loss(self.dataset(holding), objective, partial(predict_constant, objective, constant))

    def background(self, holding: Holding, settings: Settings) -> Rows | None:
        return background_of(self.dataset(holding), settings) if holding.pieces else None

    def remember(self, model: Model, data: Labelled) -> dict[str, Any]:
        return interactions.remember(deepcopy(model), data).extras

    @property
    def replica(self) -> Replica:
        if self._replica is None:
            raise WorkerLost
        return self._replica

    def start(
        self, train: Holding, valid: Holding, problem: Problem, settings: Resolved, state: dict[str, Any] | None
    ) -> None:
        """Take up the parameters in `state`, or those that every solver starts with."""
        self._replica = None  # freed before its successor is made
        self._train, self._valid = self.dataset(train), self.dataset(valid)
        solver = gradient_solver(problem, self._with_own_threads(settings))
        if state:
            solver.restore(state)
        self._replica = replica_of(solver, self._train, self.worker, self.n_workers)

    def start_epoch(self, number: int, ends: np.ndarray) -> None:
        self._rng = self.replica.solver.settings.random(Stream.EPOCH, number, self.worker)
        self._rounds = zip(rows_by_round(self._train, ends, self._rng), np.diff(ends), ends[1:] == 1, strict=True)
        self._loss = np.zeros(2)

    def learn(self) -> list[Patch]:
        """Step on the rows of the next round. Returns the change for each worker to merge."""
        replica = self.replica
        runs, share, is_last = next(self._rounds)
        changes, loss = replica.learn(runs, share, is_last, self._rng)
        self._loss += loss, sum(chunk.weights.take(order).sum(dtype=float) for chunk, order in runs)
        return changes

    def merge(self, *changes: Patch) -> Patch:
        return self.replica.merge(list(changes))

    def adopt(self, n_steps: int, *merged: Patch) -> None:
        run_each(self.replica.write, merged, self.n_threads)  # They share only the bias, which is equal in all.
        self.replica.solver.n_steps = n_steps

    def end_epoch(self, number: int) -> np.ndarray:
        """The total loss of this worker's rows, and their weight."""
        self.replica.solver.end_epoch(number)
        return self._loss

    def validate(self) -> np.ndarray:
        solver = self.replica.solver
        return summed_loss(self._valid, solver.problem.objective, solver.predict)

    def state(self) -> dict[str, Any]:
        return self.replica.solver.state()
