"""The steps of a fit that need rows, done by the workers that hold them. The driver only adds up their results."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fieldwise.distributed.passes import ShardedPasses
from fieldwise.distributed.shard import Counted, Holding, PlacedPiece, Shard
from fieldwise.distributed.workers import Workers
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.objectives.base import Observed
from fieldwise.rows import Rows, end_to_end
from fieldwise.training.backend import Backend
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.data.dataset import Dataset, Examples
from fieldwise.training.data.order import Noticed
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings, Stream
from fieldwise.training.solvers.base import mean_loss
from fieldwise.training.tuning import search
from fieldwise.training.tuning.choice import Choice

T = TypeVar("T")

_ENTRIES_TO_TUNE_ON = 2**25


class ShardedBackend(Backend):
    """A subclass adds the solver."""

    passes: ShardedPasses

    def __init__(self, workers: Workers, progress: Progress) -> None:
        self.workers, self.progress, self.passes = workers, progress, ShardedPasses(workers, progress)
        self.surviving = self.passes.surviving

    def holdings(self, dataset: Dataset) -> list[Holding]:
        holdings = [Holding([], dataset.store.rescale) for _ in range(self.workers.size)]
        for piece in dataset.pieces:
            assert isinstance(piece, PlacedPiece)
            holdings[piece.worker].pieces.append(piece)
        return holdings

    def ask(self, method: Callable[..., T], dataset: Dataset, *arguments: Any) -> list[T]:
        """Each worker's answer about its part of `dataset`."""
        return self.surviving(
            lambda: self.workers.get(self.workers.each(method, *arguments, per_worker=self.holdings(dataset)))
        )

    def _ask_first(self, method: Callable[..., T], *arguments: Any) -> T:
        return self.surviving(lambda: self.workers.get([self.workers.call(0, method, *arguments)]))[0]

    def plan(self, data: Labelled, settings: Settings) -> Encoder:
        encoder, messages = self._ask_first(Shard.plan, data, settings)
        for message in messages:
            warnings.warn(message, stacklevel=2)
        return deepcopy(encoder)

    def notice(self, encoder: Encoder, data: Labelled) -> Noticed:
        return self._ask_first(Shard.notice, encoder, data)

    def choose(self, problem: Problem, settings: Settings, checkpoint: Checkpoint) -> Choice:
        """On the first worker, with rows from all: one shard alone may be small, or unlike the others.

        The workers hold one solver at a time, so there are no checks on all rows.
        """
        if not search.is_searched(settings):
            return super().choose(problem, settings, checkpoint)
        workers, rng = self.workers, settings.random(Stream.TRIAL_ROWS)
        n_rows = _ENTRIES_TO_TUNE_ON * problem.train.n_rows // max(problem.train.n_entries, problem.train.n_rows)
        samples = [self.holdings(part.sample(n_rows, rng)) for part in (problem.train, problem.valid) if part]
        outline = replace(problem, train=Counted(problem.train, np.empty(0)), valid=None)

        def work() -> Choice:
            handles = [handle for holdings in samples for handle in workers.each(Shard.examples, per_worker=holdings)]
            return workers.get([workers.call(0, Shard.choose, outline, settings, *handles)])[0]

        self.progress.stage("Choosing settings")
        return replace(self.surviving(work), checks=[])

    def counted(self, problem: Problem) -> Problem:
        """The problem without its rows, from which a solver can be made anywhere."""
        shape = problem.encoder.n_features, len(problem.encoder.field_names)
        counts = sum(self.ask(Shard.counts, problem.train, *shape), np.zeros(shape[0]))
        return replace(problem, train=Counted(problem.train, counts), valid=None)

    def sample(self, data: Dataset, n_rows: int, settings: Settings) -> Examples:
        if data.n_rows > n_rows:
            data = data.sample(n_rows, settings.random(Stream.TRIAL_ROWS))
        parts = [examples for held in self.ask(Shard.examples, data) for examples in held]
        return Examples(
            end_to_end([part.rows.flat() for part in deepcopy(parts)]),
            *Observed.joined([part.observed for part in parts]),
        )

    def constant_loss(self, problem: Problem) -> float:
        rows = problem.valid or problem.train
        return mean_loss(*self.ask(Shard.constant_loss, rows, problem.constant, problem.objective))

    def background(self, problem: Problem, settings: Settings) -> Rows:
        samples = [rows for rows in self.ask(Shard.background, problem.train, settings) if rows is not None]
        return deepcopy(end_to_end([rows.slice(0, -(-len(rows) // len(samples))) for rows in samples]))

    def remember(self, model: Model, problem: Problem, data: Labelled) -> Model:
        if None in (model.settings.get("user"), model.settings.get("item")):
            return model
        return replace(model, extras=deepcopy(self._ask_first(Shard.remember, model, data)))
