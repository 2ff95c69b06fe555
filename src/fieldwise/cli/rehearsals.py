"""Small jobs on generated rows, which between them call the kernels. `fieldwise warmup` runs each in a process."""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import polars as pl

from fieldwise.cli import app
from fieldwise.features.records.encoder import for_records
from fieldwise.models.model import Model
from fieldwise.serving.live import warm

_N_ROWS = 1500  # enough for the search to try crosses
_LONG_SHAPE = 60_000, 12  # enough for two threads, and for an FFM's tiles
_GIVEN = "--learning-rate 0.1 --l2 0.1 --epochs 2"
_FM = f"--target clicked {_GIVEN}"
_GIBBS = "--target clicked --solver gibbs --epochs 2"
# The files and flags of the fits whose kernels are compiled anew for each number of factors, the slowest first.
FITS = {
    "ffm in tiles": ("long.parquet", f"{_FM} --model ffm"),
    "ffm with lists": ("rows.csv", f"{_FM} --model ffm --config kinds.toml"),
    "ffm of classes": ("rows.csv", f"--target city --model ffm {_GIVEN}"),
    "fm": ("rows.csv", f"{_FM} --threads 1"),
    "fm with queues": ("long.parquet", "--target clicked --learning-rate 0.01 --l2 0.1 --epochs 3 --threads 2"),
    "fm of classes": ("rows.csv", f"--target city {_GIVEN}"),
    "gibbs": ("rows.csv", _GIBBS),
    "gibbs with shared rows": ("rows.csv", f"{_GIBBS} --config kinds.toml"),
}
_KINDS = """[columns]
pair = {kind = "cross", fields = ["user", "item"]}
ever = {kind = "history", user = "user", item = "item", mode = "all"}
lately = {kind = "history", user = "user", item = "item", time = "day"}
"""


def _fieldwise(command: str) -> None:
    if status := app.run(command.split()):
        sys.exit(status)


def _write_rows() -> None:
    rng = np.random.default_rng(0)
    users, items, cities, tags = (rng.integers(n, size=_N_ROWS) for n in (20, 30, 3, 5))
    rows = pl.DataFrame(
        {
            "user": [f"u{user}" for user in users],
            "item": [f"i{item}" for item in items],
            "city": [f"c{city}" for city in cities],
            "tags": [f"t{tag}|t{tag + city + 1}" for tag, city in zip(tags, cities, strict=True)],
            "day": np.arange(_N_ROWS) // 100,
            "price": rng.normal(size=_N_ROWS).round(2),
            "clicked": (rng.random(_N_ROWS) < 0.2 + 0.6 * (users % 2 == items % 2)).astype(int),
        }
    )
    Path("kinds.toml").write_text(_KINDS)
    rows.write_csv("rows.csv", line_terminator="\r\n")  # Returns have a kernel of their own.
    long = pl.DataFrame(rng.integers(50, size=_LONG_SHAPE)).select(("v" + pl.all().cast(pl.String)).name.keep())
    long.with_columns(clicked=rng.integers(2, size=len(long))).write_parquet("long.parquet")


def _fit_and_score(flags: str, rows: str = "rows.csv") -> None:
    _fieldwise(f"train {rows} {flags} -o model.fw")
    _fieldwise(f"predict model.fw {rows} -o predictions.csv")
    serve("model.fw")


def serve(*paths: str) -> None:
    for path in paths:
        warm(model := Model.load(path))
        encoder = for_records(model.encoder)
        model.scorer.score(encoder.encode([dict.fromkeys(encoder.sources)]))


def train(name: str, factors: list[int]) -> None:
    rows, flags = FITS[name]
    for n_factors in factors:
        _fit_and_score(f"{flags} --factors {n_factors}", rows)


def read() -> None:
    """Reads each kind of file, and the kinds of column that have kernels of their own."""
    _fit_and_score(f"{_FM} --factors 4", "long.parquet")
    _fit_and_score(f"{_FM} --factors 4 --config kinds.toml")
    _fit_and_score(f"{_FM} --factors 4")
    _fieldwise("export model.fw rows.csv -o rows.ffm")
    _fit_and_score(f"{_GIVEN} --factors 4", "rows.ffm")


def search() -> None:
    _fit_and_score("--target clicked --factors 4")
    _fit_and_score("--target clicked --loss lambdarank --group user --factors 4")


def recommend() -> None:
    for solver in "ials", "adagrad":
        _fit_and_score(f"--task ranking --user user --item item --solver {solver} --epochs 2 --effort low")


def train_deep() -> None:
    _fit_and_score("--target clicked --model deepfm --hidden-units 4 --epochs 1 --device cpu --effort low")


if __name__ == "__main__":
    job, *arguments = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        _write_rows()
        globals()[job](*arguments)
