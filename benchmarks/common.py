"""What the benchmarks share: the peers' environment, timing, and the table of results."""

import os
import re
import subprocess
import time
import venv
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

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


def run_peer(script: str, *arguments: object, threads: int = 1) -> str:
    """What a script in peers/ prints, without colour codes."""
    command = [peers_python(), HERE / "peers" / script, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment, cwd=WORK).stdout
    return re.sub(r"\x1b\[[\d;]*m", "", output)
