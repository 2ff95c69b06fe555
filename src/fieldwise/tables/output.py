"""Write result tables, a frame at a time."""

import gzip
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import polars as pl

from fieldwise.files import replacing

# What a spreadsheet would run as a formula, unless it is a number.
_FORMULA, _NUMBER = r"^\s*[=+\-@]", r"^\s*([-+][\d.,]+([eE][-+]?\d+)?|-)\s*$"


def _as_text(text: pl.Expr) -> pl.Expr:
    return (
        pl.when(text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)).then("'" + text).otherwise(text).name.keep()
    )


def _for_spreadsheets(frame: pl.DataFrame) -> pl.DataFrame:
    lists = pl.selectors.list() | pl.selectors.array()
    frame = frame.with_columns(lists.cast(pl.List(pl.String)).list.join("|"))
    frame = frame.with_columns((pl.selectors.categorical() | pl.selectors.enum()).cast(pl.String))
    frame = frame.with_columns(_as_text(pl.col(pl.String)))
    names = pl.DataFrame({"name": frame.columns}).select(_as_text(pl.col("name"))).to_series()
    return frame.rename(dict(zip(frame.columns, names, strict=True)))


def _write_csv(frames: Iterable[pl.DataFrame], file: IO[bytes] | gzip.GzipFile) -> None:
    for number, frame in enumerate(frames):
        file.write(_for_spreadsheets(frame).write_csv(include_header=not number).encode())
    file.flush()


def write_frames(frames: Iterable[pl.DataFrame], path: str | os.PathLike[str] | None) -> None:
    """Write to stdout or `path` as CSV, in which text that looks like a formula gets a leading apostrophe.

    A path that ends in .gz is compressed, and one that ends in .parquet holds the values exactly.
    """
    if path is None:
        _write_csv(frames, sys.stdout.buffer)
        return
    suffix = Path(path).suffix.lower()
    with replacing(path) as unfinished:
        if suffix != ".parquet":
            with gzip.open(unfinished, "wb") if suffix == ".gz" else unfinished.open("wb") as file:
                _write_csv(frames, file)
            return
        with tempfile.TemporaryDirectory() as folder:
            parts = []
            for number, frame in enumerate(frames):
                frame.write_ipc(part := Path(folder, str(number)))
                parts.append(pl.scan_ipc(part))
            pl.concat(parts, how="vertical_relaxed").sink_parquet(unfinished)
