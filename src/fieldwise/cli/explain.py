"""fieldwise explain."""

from pathlib import Path
from typing import Literal

from fieldwise.cli.options import DEFAULT_READING, Names, OptionalOutput, Reading, Threads, check_output
from fieldwise.explain.explainer import Explainer
from fieldwise.limits import thread_count
from fieldwise.models.model import Model
from fieldwise.tables.output import write_frames


def run(
    model: Path,
    files: list[str],
    /,
    *,
    output: OptionalOutput = None,
    method: Literal["auto", "shapley", "terms", "gradients"] = "auto",
    top: int | None = None,
    keep: Names = None,
    threads: Threads = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Split each row's raw score (log odds, or the predicted value) into named parts that add up to it.

    Parameters
    ----------
    model
        A model file.
    files
        The rows to explain. Columns are matched by name.
    output
        A CSV, JSON Lines or Parquet file; by default CSV goes to stdout.
    method
        shapley: each column's exact Shapley value. terms: the model's own terms for columns and pairs of columns.
        gradients: integrated gradients, for deep models. By default the first of these that the model has.
    top
        Keep only this many of a row's parts, the largest, and add up the rest.
    keep
        Columns to copy beside each part.
    """
    check_output(output, [model, *files])
    explainer = Explainer(Model.load(model), method)
    write_frames(explainer.frames(reading.files(files), top, keep or [], thread_count(threads)), output)
