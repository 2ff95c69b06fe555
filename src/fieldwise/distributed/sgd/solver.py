"""The linear model, the FM and the FFM on workers: a solver for the one epoch loop, which drives their rounds."""

from __future__ import annotations

from typing import Any

import numpy as np

from fieldwise.distributed.backend import ShardedBackend
from fieldwise.distributed.sgd.rounds import round_ends
from fieldwise.distributed.shard import Shard, gradient_solver
from fieldwise.models.scorer import Scorer
from fieldwise.objectives.base import Observed
from fieldwise.training import registry
from fieldwise.training.data.dataset import Dataset, Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Resolved, Settings
from fieldwise.training.solvers.base import Solver, mean_loss

_MOST_ROWS_FOR_A_METRIC = 200_000  # An AUC on so many is good to about 0.001.


class MergingSolver(Solver):
    """The driver keeps the parameters of the last whole epoch. If a worker is lost, all go back to them."""

    def __init__(self, problem: Problem, settings: Resolved, backend: ShardedBackend) -> None:
        super().__init__(problem, settings)
        self._backend, self._workers = backend, backend.workers
        self._kept = gradient_solver(backend.counted(problem), settings)
        self._held_out: Examples | None = None
        self.patience = self._kept.patience
        backend.surviving(self._start)

    @classmethod
    def defaults(cls, problem: Problem, settings: Settings) -> dict[str, Any]:
        return registry.solver_class(settings).defaults(problem, settings)

    def _start(self) -> None:
        workers, train = self._workers, self.problem.train
        parts = map(self._backend.holdings, (train, self.problem.valid or Dataset(train.store, [])))
        state = self._kept.state() if self._kept.n_steps else None
        shared = workers.share(self._kept.problem), self.settings, workers.share(state)
        workers.get([workers.call(i, Shard.start, *held, *shared) for i, held in enumerate(zip(*parts, strict=True))])

    def _epoch(self, number: int, progress: Progress) -> tuple[float, dict[str, Any]]:
        workers, numbers = self._workers, range(self._workers.size)
        ends = round_ends(self.problem.train, workers.size, number)
        n_done = np.round(ends * self.problem.train.n_rows).astype(np.int64)
        pending = workers.each(Shard.start_epoch, number, ends)
        for n_rows, n_steps in zip(np.diff(n_done).tolist(), (self._kept.n_steps + n_done[1:]).tolist(), strict=True):
            changes = [workers.scatter(worker, Shard.learn) for worker in numbers]
            merged = [workers.call(owner, Shard.merge, *(sent[owner] for sent in changes)) for owner in numbers]
            adopted = workers.each(Shard.adopt, n_steps, *merged)
            workers.get(pending)  # The driver stays one round ahead, so that workers never wait for it.
            pending = adopted
            progress.advance(n_rows)
        workers.get(pending)
        loss = mean_loss(*workers.get(workers.each(Shard.end_epoch, number)))
        return loss, workers.get([workers.call(0, Shard.state)])[0]

    def epoch(self, number: int, progress: Progress) -> float:
        loss, state = self._backend.surviving(lambda: self._epoch(number, progress), self._start)
        self._kept.restore(state)
        return loss

    def validate(self, valid: Dataset) -> float:
        return mean_loss(
            *self._backend.surviving(lambda: self._workers.get(self._workers.each(Shard.validate)), self._start)
        )

    def validated(self, valid: Dataset) -> tuple[np.ndarray, Observed]:
        """The rows come to the driver, which has the parameters too."""
        self._held_out = self._held_out or self._backend.sample(valid, _MOST_ROWS_FOR_A_METRIC, self.settings)
        return self._kept.predict(self._held_out), self._held_out.observed

    def scorer(self) -> Scorer:
        return self._kept.scorer()

    def finish(self) -> Scorer:
        return self._kept.finish()

    def optimizer(self) -> dict[str, Any]:
        return self._kept.optimizer()

    def extras(self) -> dict[str, Any]:
        return self._kept.extras()

    def state(self) -> dict[str, Any]:
        return self._kept.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._kept.restore(state)
        self._backend.surviving(self._start)


class MergingBackend(ShardedBackend):
    def solver(self, problem: Problem, settings: Resolved) -> Solver:
        return MergingSolver(problem, settings, self)
