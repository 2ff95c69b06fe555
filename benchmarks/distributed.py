"""Training on Ray: a fit on 1 and 2 workers, the bytes they exchange, and how close they end to one machine.

    python benchmarks/distributed.py              speed and bytes
    python benchmarks/distributed.py accuracy     test logloss of 2 real and 8 simulated workers (some minutes)

Ray runs in the namespace of isolated.py, so all workers are on this machine.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

import isolated
import numpy as np
import workload
from common import HERE, WORK, Row, show

from fieldwise.distributed.dispatch import fit_anywhere
from fieldwise.distributed.sgd.solver import MergingBackend
from fieldwise.distributed.shard import Shard
from fieldwise.distributed.workers import Workers
from fieldwise.evaluation.outcomes import evaluate
from fieldwise.features.labelled import Labelled
from fieldwise.training.fit import fit
from fieldwise.training.progress import QUIET, Progress
from fieldwise.training.settings import Settings

CRITEO = Path(os.environ.get("FIELDWISE_DATA", HERE.parents[1] / "shared" / "data")) / "criteo"
FIXED = Settings(solver="adagrad", learning_rate=0.02, l2=1.0, linear_l2=10.0, dropout=0.0, n_jobs=1)
MODELS = {
    "Linear": replace(FIXED, model="linear", learning_rate=0.08),
    "FM k=16": replace(FIXED, n_factors=16),
    "FFM k=4": replace(FIXED, model="ffm", n_factors=4),
}
N_FILES, ROWS_EACH = 8, 125_000


def logs() -> Labelled:
    return Labelled.of([workload.write(WORK / f"day-{i}.csv", ROWS_EACH, 100 + i) for i in range(N_FILES)], "label")


class Stopwatch(Progress):
    def __init__(self) -> None:
        self.starts: dict[str, float] = {}
        self.epochs: list[float] = []

    def stage(self, name, total=None):
        self.starts[name] = time.perf_counter()

    def epoch(self, record):
        self.epochs.append(time.perf_counter() - self.starts[f"Epoch {record['epoch']}"])

    @property
    def reading(self) -> float:
        return self.starts["Epoch 1"] - self.starts["Reading"]

    def time(self, data: Labelled, settings: Settings) -> None:
        """Times a fit, from when any workers have started and imported fieldwise."""
        from fieldwise.distributed.sgd.actors import ray_workers

        self.started = time.perf_counter()
        if settings.workers:
            with ray_workers(settings.workers, 1) as workers:
                workers.get(workers.each(_is_up))
                self.workers_start, self.started = time.perf_counter() - self.started, time.perf_counter()
                fit(data, settings, None, self, backend=MergingBackend(workers, self))
        else:
            fit(data, settings, None, self)
        self.whole = time.perf_counter() - self.started


def _is_up(shard: Shard) -> bool:
    return True


class Metered(Workers):
    """Counts the bytes that go from one worker to another in each round."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.epochs: list[list[int]] = []

    def call(self, worker, method, *arguments):
        if worker == 0 and method is Shard.start_epoch:
            self.epochs.append([])
        elif worker == 0 and method is Shard.learn:
            self.epochs[-1].append(0)
        elif method in (Shard.merge, Shard.adopt):
            patches = arguments[-self.size :]
            self.epochs[-1][-1] += sum(patch.n_bytes for sender, patch in enumerate(patches) if sender != worker)
        return super().call(worker, method, *arguments)


def simulated(data: Labelled, settings: Settings, valid: Labelled | None, workers: Workers):
    return fit(data, replace(settings, workers=workers.size), valid, backend=MergingBackend(workers, QUIET))


def speed() -> Iterator[Row]:
    """On real Ray. Each worker has one thread, as has the fit without Ray beside it. Figures are medians of 3 fits."""
    settings = replace(MODELS["FM k=16"], max_epochs=5, early_stopping=False)
    Stopwatch().time(logs(), replace(settings, workers=2, max_epochs=1))  # fills the cache of kernels
    watches = {workers: [Stopwatch() for _ in range(3)] for workers in (None, 1, 2)}
    for repeat in range(3):
        for workers, own in watches.items():
            own[repeat].time(logs(), replace(settings, workers=workers))
    alone = watches.pop(None)
    parts = {
        "whole fit of 1,000,000 rows, 5 epochs": lambda watch: watch.whole,
        "read and encode": lambda watch: watch.reading,
        "epoch 1": lambda watch: watch.epochs[0],
        "epoch 3": lambda watch: watch.epochs[2],
    }
    for workers, own in watches.items():
        note = f"after {median(watch.workers_start for watch in own):.1f} s for the workers to start"
        for part, seconds in parts.items():
            job = f"FM k=16, {workers} Ray worker{'s' * (workers > 1)}: {part}"
            yield Row(job, median(map(seconds, own)), "no Ray", median(map(seconds, alone)), note=note)
            note = ""


def traffic() -> Iterator[Row]:
    """Simulated in turn, which sends the same patches as Ray does."""
    for size in (2, 8):
        settings = replace(MODELS["FM k=16"], max_epochs=2, early_stopping=False)
        model = simulated(logs(), settings, None, workers := Metered(size))
        first, second = (np.array(rounds) / 1e6 / size for rounds in workers.epochs)
        note = (
            f"{len(first)} rounds and {first.sum():.0f} MB in epoch 1; {len(second)} and {second.sum():.0f} MB in "
            f"epoch 2; {model.encoder.n_features:,} features"
        )
        yield Row(f"FM k=16, {size} workers: received by each in the longest round", second.max(), unit="MB", note=note)


def logloss(model, test: Labelled) -> float:
    return evaluate(model, test)["logloss"]


def accuracy(*names: str) -> Iterator[Row]:
    """The same settings and validation rows on both sides; each stops at its own best epoch."""
    generated = [workload.write(WORK / f"day-{name}.csv", 50_000, seed) for name, seed in (("valid", 98), ("test", 99))]
    sets = {"generated": (logs(), *generated, [0])}
    if CRITEO.is_dir():
        train, *others = (CRITEO / f"{part}.csv.gz" for part in ("train", "valid", "test"))
        sets["criteo"] = (Labelled.of(train, "label"), *others, [0, 1, 2])
    for name, (data, valid, test, seeds) in sets.items():
        valid, test = data.companion(valid), data.companion(test)
        for model, given in MODELS.items():
            if not all(word in f"{name} {model}".split() for word in names):
                continue
            runs = [replace(given, max_epochs=3, random_state=seed) for seed in seeds]
            fits = {
                "alone": (fit(data, run, valid) for run in runs),
                "2 Ray": (fit_anywhere(data, replace(run, workers=2), valid, QUIET) for run in runs),
                "8 simulated": (simulated(data, run, valid, Workers(8)) for run in runs),
            }
            losses = {how: np.mean([logloss(fitted, test) for fitted in each]) for how, each in fits.items()}
            alone = losses.pop("alone")
            for how, loss in losses.items():
                note = f"{loss:.4f} against {alone:.4f}; {len(seeds)} seed{'s' * (len(seeds) > 1)}"
                yield Row(
                    f"{name}, {model}, {how} workers: logloss above one machine's", loss - alone, unit="", note=note
                )


def in_namespace(*job: str) -> Iterator[Row]:
    if obstacle := isolated.obstacle():
        print(f"Skipped: Ray needs a network namespace, and none can be made here ({obstacle}).", file=sys.stderr)
        return
    # Polars too has one thread in each process, so that two workers have twice the cores of one.
    command = ["env", "POLARS_MAX_THREADS=1", sys.executable, __file__, "inside", *job]
    for line in isolated.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines():
        yield Row(**json.loads(line))


def measure() -> Iterator[Row]:
    yield from in_namespace("speed")
    yield from traffic()


if __name__ == "__main__":
    if sys.argv[1:2] == ["inside"]:
        isolated.require_inside()
        from fieldwise.distributed.cluster import connected

        with connected(None, 2, 1):
            for row in {"speed": speed, "accuracy": accuracy}[sys.argv[2]](*sys.argv[3:]):
                print(json.dumps(asdict(row)), file=sys.__stdout__, flush=True)
    else:
        show(in_namespace(*sys.argv[1:]) if sys.argv[1:] else measure())
