"""A deep model on a PyTorch process group. Every worker runs the whole fit in step with the others.

Each step's batch is shared among the workers. They add up their gradients, the tables' as touched rows only, and all
make the same update: so it is the step that one machine makes, but for batch norm, which sees one worker's rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as group

from fieldwise.distributed.backend import ShardedBackend
from fieldwise.distributed.shard import Shard
from fieldwise.distributed.workers import Handle, Method, Workers
from fieldwise.errors import FieldwiseError
from fieldwise.objectives.base import Observed
from fieldwise.training.checkpoints import Checkpoint
from fieldwise.training.data.dataset import Dataset
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Resolved, Settings, Stream
from fieldwise.training.solvers.base import Solver, mean_loss, predictions_for, summed_loss
from fieldwise.training.solvers.deep.feed import Feed
from fieldwise.training.solvers.deep.solver import DeepSolver, Gradients
from fieldwise.training.solvers.deep.updates import SparseGradient

_FEWEST_ROWS = 32  # of a batch on each worker, for batch norm's sake


def _from(worker: int, value: Any) -> Any:
    """That worker's `value`, on all of them."""
    group.broadcast_object_list(box := [value], worker)
    return box[0]


@dataclass
class _Outcome:
    worker: int
    value: Any = None
    error: Exception | None = None


class Peers(Workers):
    """All workers make the same calls. Each does those that are meant for it, and all get every result."""

    def __init__(self, n_threads: int) -> None:
        self.size, self.worker = group.get_world_size(), group.get_rank()
        self.shard = Shard(self.worker, self.size, n_threads)

    def call(self, worker: int, method: Method, *arguments: Any) -> Handle:
        values = [self.get([value])[0] if isinstance(value, _Outcome) else value for value in arguments]
        try:
            return _Outcome(worker, method(self.shard, *values) if worker == self.worker else None)
        except (FieldwiseError, OSError) as error:
            return _Outcome(worker, error=error)

    def get(self, handles: list[Handle]) -> list[Any]:
        outcomes = [_from(handle.worker, handle) for handle in handles]
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error
        return [outcome.value for outcome in outcomes]


def _gathered(tensor: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    """All workers' tensors, of these lengths, end to end. A collective needs them padded to one."""
    padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    group.all_gather(parts := [torch.empty_like(padded) for _ in lengths], padded)
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])


class _ValidatesTogether(Solver):
    held_out: Dataset  # this worker's part

    def validate(self, valid: Dataset) -> float:
        sums: list[Any] = [None] * group.get_world_size()
        group.all_gather_object(sums, summed_loss(self.held_out, self.problem.objective, self.predict))
        return mean_loss(*sums)

    def validated(self, valid: Dataset) -> tuple[np.ndarray, Observed]:
        parts: list[Any] = [None] * group.get_world_size()
        group.all_gather_object(parts, predictions_for(self.held_out, self.predict) if self.held_out.n_rows else None)
        predictions, observed = zip(*filter(None, parts), strict=True)
        return np.concatenate(predictions), Observed.joined(list(observed))


class ParallelSolver(DeepSolver, _ValidatesTogether):
    def __init__(self, problem: Problem, settings: Resolved, backend: AllReduceBackend) -> None:
        super().__init__(backend.counted(problem), settings)
        self.problem = problem
        train, self.held_out = map(
            backend.local_part, (problem.train, problem.valid or Dataset(problem.train.store, []))
        )
        self.feed = Feed(train, self.architecture.n_fields, self.device)
        self._share = train.n_rows / problem.train.n_rows
        self.batch_size = max(self.batch_size, min(self.batch_size, _FEWEST_ROWS) * group.get_world_size())

    def batches(self, epoch: int) -> Iterator[Any]:
        """This worker's part of each batch. Once it has run out, None, until all have: no row is dropped."""
        rng = self.settings.random(Stream.EPOCH, epoch, group.get_rank())
        batches = self.feed.batches(max(int(np.ceil(self.batch_size * self._share)), 1), rng)
        while True:
            batch = next(batches, None)
            group.all_reduce(n_busy := torch.tensor(int(batch is not None), device=self.device))
            if not n_busy:
                return
            yield batch

    def _no_gradients(self) -> Gradients:
        none, zero = torch.zeros(0, dtype=torch.int64, device=self.device), torch.zeros((), device=self.device)
        weights, vectors = (SparseGradient(none, table.read(none)) for table in (self.weights, self.vectors))
        return Gradients(list(map(torch.zeros_like, self.layers.parameters)), weights, vectors, 0, zero, zero)

    def gradients(self, batch: Any) -> Gradients:
        local = self._no_gradients() if batch is None else super().gradients(batch)
        dense, tables = [local.loss, local.weight, *local.layers], [local.weights.summed(), local.vectors.summed()]
        group.all_reduce(flat := torch.cat([tensor.reshape(-1) for tensor in dense]))
        parts = flat.split([tensor.numel() for tensor in dense])
        loss, weight, *layers = (part.view(tensor.shape) for part, tensor in zip(parts, dense, strict=True))
        sizes = torch.tensor([[local.n_rows, *(len(sparse.features) for sparse in tables)]], device=self.device)
        n_rows, *lengths = _gathered(sizes, [1] * group.get_world_size()).T.tolist()
        weights, vectors = (
            SparseGradient(_gathered(sparse.features.long(), each), _gathered(sparse.terms, each))
            for sparse, each in zip(tables, lengths, strict=True)
        )
        return Gradients(layers, weights, vectors, sum(n_rows), loss, weight)

    def epoch(self, number: int, progress: Progress) -> float:
        loss = super().epoch(number, progress)
        for statistic in self.network.buffers():
            if statistic.is_floating_point():
                group.all_reduce(statistic.mul_(self._share))
        return loss


class AllReduceBackend(ShardedBackend):
    workers: Peers

    def __init__(self, workers: Peers, progress: Progress, device: str) -> None:
        super().__init__(workers, progress)
        self._device = device

    def local_part(self, dataset: Dataset) -> Dataset:
        return self.workers.shard.dataset(self.holdings(dataset)[self.workers.worker])

    def checkpoint(self, settings: Settings, data_digest: str) -> Checkpoint:
        """The first worker reads and writes the file, and the others go on from what it read."""
        local = super().checkpoint(settings, data_digest) if self.workers.worker == 0 else None
        checkpoint = _from(0, local)
        if self.workers.worker:
            checkpoint.path = None
        return checkpoint

    def solver(self, problem: Problem, settings: Resolved) -> Solver:
        return ParallelSolver(problem, replace(settings, device=self._device), self)
