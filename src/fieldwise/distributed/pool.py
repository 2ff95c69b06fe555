"""Work through a list on Ray, each item on the next worker that is free.

The workers are actors because those can be killed at any moment. `ray.cancel` on a task that is just ending fails a
check in Ray 2.61, which ends the caller's process.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import ray

from fieldwise.distributed.cluster import enter, results, workers_of

Work = Callable[[Any], None]


class _Worker:
    def __init__(self, folder: Path) -> None:
        enter(folder)
        self._work: Work | None = None

    def run(self, prepare: list[Any], item: Any) -> None:
        """In a list, Ray leaves the handle as it is, so its large value is fetched only once."""
        if self._work is None:
            self._work = ray.get(prepare[0])()
        self._work(item)


def work_through(items: Iterable[Any], prepare: Callable[[], Work], n_workers: int, n_cpus: int) -> None:
    """Each worker calls `prepare` once, and its result on items. After an error, only those begun are finished."""
    waiting, shared, worker_class = deque(items), [ray.put(prepare)], workers_of(_Worker, n_cpus)
    busy = {}

    def give_next(worker: Any) -> None:
        if waiting:
            busy[worker.run.remote(shared, waiting.popleft())] = worker
        else:
            ray.kill(worker)  # On a full cluster, another is waiting for these CPUs.

    try:
        for _ in range(n_workers):
            give_next(worker_class.remote(Path.cwd()))
        while busy:
            (done,), _ = ray.wait(list(busy))
            results([done])
            give_next(busy.pop(done))
    except Exception:
        ray.wait(list(busy), num_returns=len(busy))  # Killed, they would leave unfinished files.
        raise
    finally:
        for worker in busy.values():
            ray.kill(worker)
