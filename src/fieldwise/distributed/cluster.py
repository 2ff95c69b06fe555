"""Starting or joining Ray, finding room on it, and what its errors mean."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from fieldwise.distributed.shard import WorkerLost
from fieldwise.errors import FieldwiseError, needing, quoted
from fieldwise.limits import thread_count

with needing("ray"):
    import ray
    from ray.exceptions import ObjectLostError, RayError, RayTaskError

RESTARTS = 5  # of each worker
SECONDS_TO_GROW = 600


@contextmanager
def connected(address: str | None, n_workers: int, n_jobs: int | None) -> Iterator[None]:
    """Join the cluster at `address`, or start one here. A Ray that the caller has started is used, and left running."""
    if ray.is_initialized():
        yield
        return
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        n_cpus = n_workers * n_jobs if n_jobs and n_jobs > 0 else max(thread_count(n_jobs), n_workers)
        options |= {"num_cpus": n_cpus, "include_dashboard": False}
    try:
        ray.init(address or "local", **options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        if address is None:
            raise
        raise FieldwiseError(
            f"Cannot join Ray at {quoted(address)}: {error} "
            "Give its head as HOST:PORT, or 'auto' on one of its machines."
        ) from None
    try:
        with redirect_stdout(sys.stderr):  # Ray prints its warnings.
            yield
    finally:
        ray.shutdown()


def threads_that_fit(
    machines: list[dict[str, float]], n_workers: int, n_jobs: int | None, need_gpus: bool
) -> int | None:
    """Gives the CPUs for each worker, if all fit on machines with these resources. With GPUs, each takes one."""

    def n_places(machine: dict[str, float], n_threads: int) -> int:
        return int(min(machine.get("CPU", 0) // n_threads, machine.get("GPU", 0) if need_gpus else n_workers))

    most = int(max(machine.get("CPU", 0) for machine in machines))
    wanted = [n_jobs] if n_jobs and n_jobs > 0 else range(most, 0, -1)
    return next((each for each in wanted if sum(n_places(machine, each) for machine in machines) >= n_workers), None)


def threads_each(n_workers: int, n_jobs: int | None, note: Callable[[str], None], need_gpus: bool = False) -> int:
    """The CPUs for each worker: `n_jobs`, or else the most with which all of them fit on the cluster's machines."""
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if need_gpus and (n_gpus := int(sum(machine.get("GPU", 0) for machine in machines))) < n_workers:
        raise FieldwiseError(
            f"{n_workers} workers need a GPU each, and the cluster has {n_gpus}. Lower --workers, or use --device cpu."
        )
    if n_threads := threads_that_fit(machines, n_workers, n_jobs, need_gpus):
        return n_threads
    n_threads = max(n_jobs or 1, 1)
    shortage = f"{n_workers} workers need {n_threads} CPU{'s' * (n_threads > 1)} each, and the cluster has too few."
    note(f"{shortage} Waiting up to {SECONDS_TO_GROW} s for it to grow.")
    demand = ray.util.placement_group(
        [{"CPU": n_threads} | ({"GPU": 1} if need_gpus else {})] * n_workers
    )  # which an autoscaler answers
    try:
        if not demand.wait(SECONDS_TO_GROW):
            raise FieldwiseError(f"{shortage} Add machines, or lower --workers or --threads.")
    finally:
        ray.util.remove_placement_group(demand)
    return n_threads


def enter(folder: Path) -> None:
    """Read relative paths as the driver does, on a machine that has its folder."""
    with suppress(OSError):
        os.chdir(folder)


def cause_of(error: BaseException) -> BaseException:
    """What to raise on the driver: a worker's own error if that is for the user, and Ray's traceback if it is a bug."""
    cause = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, FileNotFoundError):
        return FieldwiseError(f"A worker cannot find a file ({cause}). Every machine needs it under that path.")
    if isinstance(cause, FieldwiseError | WorkerLost | OSError | MemoryError):
        return cause
    if isinstance(cause, ObjectLostError):
        return WorkerLost()
    if isinstance(cause, RayError):
        return FieldwiseError(
            "Ray could not keep a worker running. Check that every machine has this version of fieldwise, and "
            f"memory for the whole model. Ray says: {cause}"
        )
    return error


def results(handles: list[Any]) -> list[Any]:
    try:
        return ray.get(handles)
    except RayError as error:
        raise cause_of(error) from None


def workers_of(cls: type, n_cpus: int) -> Any:
    """An actor class whose lost instances Ray starts again, empty, and whose calls it then repeats."""
    return ray.remote(num_cpus=n_cpus, max_restarts=RESTARTS, max_task_retries=-1, scheduling_strategy="SPREAD")(cls)
