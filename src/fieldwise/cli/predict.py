"""fieldwise predict."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from fieldwise.cli.options import DEFAULT_READING, Names, OptionalOutput, Reading, Threads, check_output
from fieldwise.errors import FieldwiseError
from fieldwise.models.model import Model
from fieldwise.tables.output import write_frames
from fieldwise.tables.sources import Files
from fieldwise.training.settings import thread_count


def _frames(model: Model, files: Files, keep: list[str], n_threads: int) -> Iterator[pl.DataFrame]:
    is_empty = True
    for batch in model.batches(files, keep):
        is_empty = False
        yield pl.DataFrame(
            {name: batch.columns[name] for name in keep} | {"prediction": model.predict(batch, n_threads)}
        )
    if is_empty:
        yield pl.DataFrame(schema=dict.fromkeys(keep, pl.String) | {"prediction": pl.Float64})


def run(
    model: Path,
    files: list[str],
    /,
    *,
    output: OptionalOutput = None,
    keep: Names = None,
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
    """
    check_output(output, [model, *files])
    if "prediction" in (keep or []):
        raise FieldwiseError("--keep cannot copy a column named 'prediction', the name of the result. Rename it.")
    write_frames(_frames(Model.load(model), reading.files(files), keep or [], thread_count(threads)), output)
