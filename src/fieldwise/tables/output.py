"""Write result tables, a frame at a time."""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import polars as pl

from fieldwise.errors import printable
from fieldwise.files import replacing, writing
from fieldwise.tables.paths import suffix_of
from fieldwise.tables.text import compressing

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


def _write_text(frames: Iterable[pl.DataFrame], file: IO[bytes], as_json: bool = False) -> None:
    for number, frame in enumerate(frames):
        text = frame.write_ndjson() if as_json else _for_spreadsheets(frame).write_csv(include_header=not number)
        file.write((printable(text) if file.isatty() else text).encode())
    file.flush()


def _write_parquet(frames: Iterable[pl.DataFrame], path: Path) -> None:
    with replacing(path) as unfinished, tempfile.TemporaryDirectory() as folder:
        parts = []
        for number, frame in enumerate(frames):
            frame.write_ipc(part := Path(folder, str(number)))
            parts.append(pl.scan_ipc(part))
        pl.concat(parts, how="vertical_relaxed").sink_parquet(unfinished)


def write_frames(frames: Iterable[pl.DataFrame], path: str | os.PathLike[str] | None) -> None:
    """Write to stdout or `path` as CSV, in which text that looks like a formula gets a leading apostrophe.

    A path that ends in .parquet or .jsonl holds the values exactly. Text is compressed as its name says.
    """
    if path is None:
        _write_text(frames, sys.stdout.buffer)
    elif (path := Path(path)).suffix.lower() == ".parquet":
        _write_parquet(frames, path)
    else:
        with writing(path) as plain, compressing(plain, path) as file:
            _write_text(frames, file, as_json=suffix_of(path) in (".jsonl", ".ndjson"))
