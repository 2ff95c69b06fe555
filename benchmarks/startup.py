"""What a command costs before it does any work: starting, and compiling on a first run."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from statistics import median

from common import HERE, WORK, Row, seconds, show

EXAMPLE = HERE.parent / "examples/data/clicks-train.csv"
GIVEN = ["--factors", 16, "--learning-rate", 0.02, "--l2", 0.3, "--linear-l2", 30, "--epochs", 5, "--no-early-stopping"]
N_PAIRS = 15


def python_seconds(cache: str, *arguments: object) -> float:
    variables = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, env=variables, cwd=WORK, check=True, capture_output=True))


def train_seconds(cache: str, *arguments: object) -> float:
    return python_seconds(cache, "-m", "fieldwise", "train", *arguments, "--target", "clicked", "-o", "ours.fw")


def measure() -> Iterator[Row]:
    few_rows = WORK / "200-rows.csv"
    few_rows.write_text("".join(EXAMPLE.read_text().splitlines(keepends=True)[:201]))
    with tempfile.TemporaryDirectory() as cache:
        train_seconds(cache, few_rows, *GIVEN)
        # In turns, so that a slow spell of the machine falls on both.
        pairs = [
            (train_seconds(cache, few_rows, *GIVEN), python_seconds(cache, "-c", "import numba, polars"))
            for _ in range(N_PAIRS)
        ]
    ours, theirs = map(median, zip(*pairs, strict=True))
    note = f"{median(one / other for one, other in pairs):.2f} times as long"
    yield Row("Fit of 200 rows, every setting given, whole process", ours, "`import numba, polars`", theirs, note=note)

    for name, arguments in {"that fit": [few_rows, *GIVEN], "the README's FM, which tunes itself": [EXAMPLE]}.items():
        with tempfile.TemporaryDirectory() as cache:
            first, second = train_seconds(cache, *arguments), train_seconds(cache, *arguments)
        yield Row(f"Compiling on a first run of {name}", first - second, note="the first run less the second")


if __name__ == "__main__":
    show(measure())
