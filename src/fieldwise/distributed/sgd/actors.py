"""Fit a linear model, an FM or an FFM on Ray actors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from fieldwise.distributed.cluster import enter, results, workers_of
from fieldwise.distributed.sgd.solver import MergingBackend
from fieldwise.distributed.shard import Shard
from fieldwise.distributed.workers import Handle, Method, Workers
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.training.fit import fit
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings


class _Worker:
    """Ray starts a lost one again, empty, and repeats its calls: those that need what it had raise WorkerLost."""

    def __init__(self, worker: int, n_workers: int, n_threads: int, folder: Path) -> None:
        enter(folder)
        self.shard = Shard(worker, n_workers, n_threads)

    def call(self, method: Method, *arguments: Any) -> Any:
        return method(self.shard, *arguments)

    def scatter(self, method: Method) -> Any:
        values = method(self.shard)
        return values if len(values) > 1 else values[0]  # Ray unpacks only several


class RayWorkers(Workers):
    def __init__(self, size: int, n_threads: int) -> None:
        self.size = size
        worker_class = workers_of(_Worker, n_threads)
        self.actors = [worker_class.remote(worker, size, n_threads, Path.cwd()) for worker in range(size)]

    def call(self, worker: int, method: Method, *arguments: Any) -> Handle:
        return self.actors[worker].call.remote(method, *arguments)

    def scatter(self, worker: int, method: Method) -> list[Handle]:
        handles = self.actors[worker].scatter.options(num_returns=self.size).remote(method)
        return handles if self.size > 1 else [handles]

    def share(self, value: Any) -> Handle:
        return ray.put(value)

    def get(self, handles: list[Handle]) -> list[Any]:
        return results(handles)


@contextmanager
def ray_workers(size: int, n_threads: int) -> Iterator[RayWorkers]:
    workers = RayWorkers(size, n_threads)
    try:
        yield workers
    finally:
        for actor in workers.actors:
            ray.kill(actor)


def fit_on_workers(
    data: Labelled,
    settings: Settings,
    valid: Labelled | None,
    progress: Progress,
    n_workers: int,
    n_threads: int,
) -> Model:
    with ray_workers(n_workers, n_threads) as workers:
        return fit(data, settings, valid, progress, backend=MergingBackend(workers, progress))
