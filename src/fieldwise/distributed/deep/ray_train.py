"""Fit a deep model with Ray Train, which places the workers, joins them in a process group and restarts them.

Its data loading is not used: the workers read their own rows, and its equal split would drop those left over.
"""

from __future__ import annotations

import _thread
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event, Thread
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.queue import Empty, Queue

from fieldwise.distributed.cluster import RESTARTS, cause_of, enter, results
from fieldwise.distributed.deep.solver import AllReduceBackend, Peers
from fieldwise.distributed.dispatch import names_a_gpu
from fieldwise.errors import FieldwiseError
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.models.network import NetworkScorer
from fieldwise.training.fit import fit
from fieldwise.training.progress import QUIET, Progress
from fieldwise.training.settings import Settings

_SECONDS_BETWEEN_COUNTS = 0.5
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_TO_ABORT = 60


def _is_open(queue: Queue) -> bool:
    try:
        queue.size()
    except RayActorError:
        return False
    return True


class _Relay(Progress):
    """From the first worker to the driver, as (the method's name, its arguments)."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._n_rows, self._counted = queue, 0, 0.0

    def stage(self, name: str, total: int | None = None) -> None:
        self._n_rows = 0
        self._queue.put(("stage", name, total))

    def advance(self, n_rows: int) -> None:
        self._n_rows += n_rows
        if time.monotonic() - self._counted > _SECONDS_BETWEEN_COUNTS:
            self._queue.put(("advance", self._n_rows))
            self._n_rows, self._counted = 0, time.monotonic()

    def columns(self, encoder: Encoder) -> None:
        self._queue.put(("columns", encoder))

    def epoch(self, record: dict[str, Any]) -> None:
        self._queue.put(("epoch", record))

    def detail(self, text: str) -> None:
        self._queue.put(("detail", text))

    def note(self, text: str) -> None:
        self._queue.put(("note", text))


@dataclass(frozen=True)
class _Job:
    data: Labelled
    settings: Settings
    valid: Labelled | None
    device: str
    folder: Path
    queue: Queue

    def run(self) -> None:
        """On every worker. A user's mistake goes to the driver, which ends the run: a restart would not mend it."""
        try:
            return self._fit()
        except (FieldwiseError, OSError, MemoryError) as error:
            with suppress(RayActorError):  # Another worker has been heard already.
                self.queue.put(("error", error))
        except RayActorError:
            if _is_open(self.queue):
                raise
        # Failing now would have Ray Train start new workers, and it does not hear an abort while it does so.
        time.sleep(_SECONDS_TO_ABORT)

    def _fit(self) -> None:
        enter(self.folder)
        workers = Peers(self.settings.n_threads)
        is_first = workers.worker == 0
        progress = _Relay(self.queue) if is_first else QUIET
        settings = self.settings if is_first else replace(self.settings, checkpoint=None)
        if is_first:
            self.queue.put(("started",))
            warnings.showwarning = lambda message, *_, **__: self.queue.put(("warning", message))
        backend = AllReduceBackend(workers, progress, self.device)
        model = fit(self.data, settings, self.valid, progress, backend=backend)
        if is_first:
            self.queue.put(("model", model.state()))


@contextmanager
def _interrupted_without(queue: Queue) -> Iterator[None]:
    """Act as on Ctrl-C once the driver has closed its queue, or died. Ray Train then stops, and frees its CPUs.

    `ray.cancel` would do the same, but on a task that is just ending it fails a check in Ray 2.61, which ends the
    driver's process. And the CPUs of a task that is killed stay reserved.
    """
    has_ended = Event()

    def watch() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            if not _is_open(queue) and not has_ended.is_set():
                _thread.interrupt_main()
                return

    Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _launch(job: _Job, n_workers: int) -> None:
    """Ray Train's `fit` blocks, so it runs as a task while the driver shows progress."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer

    scaling = ScalingConfig(
        num_workers=n_workers,
        use_gpu=job.device == "cuda",
        resources_per_worker={"CPU": job.settings.n_threads} | ({"GPU": 1} if job.device == "cuda" else {}),
    )
    # Nothing is stored there: the checkpoint is the fit's own file.
    with tempfile.TemporaryDirectory() as storage, _interrupted_without(job.queue):
        run = RunConfig(storage_path=storage, failure_config=FailureConfig(max_failures=RESTARTS))
        try:
            TorchTrainer(lambda: job.run(), scaling_config=scaling, run_config=run).fit()
        except TrainingFailedError as error:
            raise FieldwiseError(f"Ray Train gave up after {RESTARTS} restarts. Ray says: {error}") from None


def _has_ended(running: Any) -> bool:
    return bool(ray.wait([running], timeout=0)[0])


def _follow(queue: Queue, running: Any, progress: Progress) -> Model:
    """Show the workers' messages, and return their model once Ray Train has ended."""
    state, has_started = None, False
    while True:
        has_ended = _has_ended(running)
        try:
            name, *arguments = queue.get(timeout=0.2)
        except Empty:
            if not has_ended:
                continue
            results([running])
            return Model.from_state(state or {})
        if name == "started":
            if has_started:
                progress.note("A worker was lost. Ray Train has started them all again.")
            has_started = True
        elif name == "error":
            raise cause_of(arguments[0])
        elif name == "warning":
            warnings.warn(arguments[0], stacklevel=2)
        elif name == "model":
            state = deepcopy(arguments[0])  # Ray's arrays are read-only
        else:
            getattr(progress, name)(*arguments)


def fit_on_workers(
    data: Labelled,
    settings: Settings,
    valid: Labelled | None,
    progress: Progress,
    n_workers: int,
    n_threads: int,
) -> Model:
    device = "cuda" if names_a_gpu(settings) else "cpu"
    # Beside the driver, the one machine whose loss a fit does not outlive.
    here: Any = {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
    queue = Queue(actor_options=here)
    job = _Job(data, replace(settings, n_jobs=n_threads), valid, device, Path.cwd(), queue)
    running = ray.remote(max_calls=1, max_retries=0, **here)(_launch).remote(job, n_workers)
    try:
        model = _follow(queue, running, progress)
    finally:
        queue.shutdown(force=True)
        ray.wait([running], timeout=_SECONDS_TO_ABORT)
    if isinstance(model.scorer, NetworkScorer):
        model.scorer.module_class = settings.network
    return model
