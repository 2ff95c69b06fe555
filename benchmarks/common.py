"""What the benchmarks share: the peers' environment, timing, and the table of results."""

import os
import re
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fieldwise.training.progress import Progress

HERE = Path(__file__).resolve().parent
WORK = HERE / ".work"
PEERS = Path(os.environ.get("FIELDWISE_PEERS", WORK / "peers"))
WORK.mkdir(exist_ok=True)


@dataclass
class Row:
    """One job. `ours` and `theirs` are in `unit`, of which less is better unless it is a rate (ends in /s)."""

    job: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    unit: str = "s"
    note: str = ""  # such as both losses

    def __str__(self) -> str:
        beside = ratio = ""
        if self.theirs is not None:
            beside = f"{self.peer} {_spelled(self.theirs)} {self.unit}"
            ratio = f"{self.ours / self.theirs if self.unit.endswith('/s') else self.theirs / self.ours:.2f}×"
        return f"| {self.job} | {_spelled(self.ours)} {self.unit} | {beside} | {ratio} | {self.note} |"


def _spelled(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def show(rows: Iterable[Row]) -> None:
    print("| Job | fieldwise | Beside | Ratio | Note |\n|---|---|---|---|---|", flush=True)
    for row in rows:
        print(row, flush=True)


class EpochClock(Progress):
    """Keeps the time of a fit's quickest epoch. An epoch ends by reading its loss, which waits for any GPU."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self.seconds = clock, float("inf")

    def stage(self, name: str, total: int | None = None) -> None:
        self.started = self.clock()

    def epoch(self, record: dict) -> None:
        self.seconds = min(self.seconds, self.clock() - self.started)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peers_python() -> Path:
    """The peers' interpreter. The first call installs them, which compiles for some minutes."""
    python, finished = PEERS / "bin" / "python", PEERS / "installed"
    if not finished.exists():
        venv.create(PEERS, with_pip=True)
        for line in (HERE / "peers" / "install.txt").read_text().splitlines():
            if line and not line.startswith("#"):
                subprocess.run([python, "-m", "pip", "install", *line.split()], check=True)
        finished.touch()
    return python


@dataclass
class Process:
    output: str  # without colour codes
    seconds: float
    peak_bytes: int


def run_process(*command: object, threads: int) -> Process:
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), str(threads))
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT, env=environment, cwd=WORK)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        elapsed = time.perf_counter() - start
        log.seek(0)
        output = re.sub(r"\x1b\[[\d;]*m", "", log.read())
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{output}")
    return Process(output, elapsed, peak)


def run_fieldwise(*arguments: object, threads: int) -> Process:
    return run_process(sys.executable, "-m", "fieldwise", *arguments, threads=threads)


def run_peer(script: str, *arguments: object, threads: int = 1) -> str:
    """What a script in peers/ prints to stdout."""
    command = [peers_python(), HERE / "peers" / script, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment, cwd=WORK).stdout
