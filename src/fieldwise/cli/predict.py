"""fieldwise predict."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from fieldwise.analysis.intervals import Intervals
from fieldwise.cli.options import DEFAULT_READING, Names, OptionalOutput, Reading, Threads, check_output
from fieldwise.errors import FieldwiseError
from fieldwise.models.model import Model
from fieldwise.tables.output import write_frames
from fieldwise.tables.sources import Files
from fieldwise.training.settings import thread_count


def _results(interval: float | None) -> list[str]:
    return ["prediction"] if interval is None else ["prediction", "lower", "upper"]


def _frames(
    model: Model, files: Files, keep: list[str], interval: float | None, n_threads: int
) -> Iterator[pl.DataFrame]:
    predict = model.predict if interval is None else Intervals(model, interval).predict
    is_empty = True
    for batch in model.batches(files, keep):
        is_empty = False
        results = zip(_results(interval), predict(batch, n_threads).reshape(len(batch), -1).T, strict=True)
        yield pl.DataFrame({name: batch.columns[name] for name in keep} | dict(results))
    if is_empty:
        yield pl.DataFrame(schema=dict.fromkeys(keep, pl.String) | dict.fromkeys(_results(interval), pl.Float64))


def run(
    model: Path,
    files: list[str],
    /,
    *,
    output: OptionalOutput = None,
    keep: Names = None,
    interval: float | None = None,
    threads: Threads = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Write a prediction for each row, in order: the positive label's probability, or the predicted value.

    Parameters
    ----------
    model
        A model file.
    files
        The rows to score. Columns are matched by name.
    output
        A CSV, gzipped CSV or Parquet file; by default CSV goes to stdout.
    keep
        Columns to copy beside the prediction.
    interval
        Add the columns lower and upper, between which the target lies with this chance, such as 0.9.
        It needs a regression trained with --solver gibbs.
    """
    check_output(output, [model, *files])
    if taken := [name for name in _results(interval) if name in (keep or [])]:
        raise FieldwiseError(f"--keep cannot copy a column named {taken[0]!r}, the name of a result. Rename it.")
    write_frames(_frames(Model.load(model), reading.files(files), keep or [], interval, thread_count(threads)), output)
