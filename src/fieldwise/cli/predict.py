"""fieldwise predict."""

from pathlib import Path

from fieldwise.cli.options import DEFAULT_READING, Names, OptionalOutput, Reading, Threads, check_output
from fieldwise.errors import FieldwiseError, needing
from fieldwise.evaluation.predictions import PredictionTable
from fieldwise.limits import thread_count
from fieldwise.models.model import Model
from fieldwise.tables.output import write_frames


def run(
    model: Path,
    files: list[str],
    /,
    *,
    output: OptionalOutput = None,
    keep: Names = None,
    interval: float | None = None,
    exposure: str | None = None,
    offset: str | None = None,
    device: str | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    threads: Threads = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Write a prediction for each row, in order: the positive label's probability, or the predicted value.

    With more than two classes it is the most probable label, followed by probability_LABEL for each.

    Parameters
    ----------
    model
        A model file.
    files
        The rows to score. Columns are matched by name.
    output
        A CSV, JSON Lines or Parquet file; by default CSV goes to stdout. With --workers, a folder.
    keep
        Columns to copy beside the prediction.
    interval
        Add the columns lower and upper, between which the target lies with this chance, such as 0.9.
        It needs a regression trained with --solver gibbs.
    exposure
        The column of exposures; by default as in training.
    offset
        The column of base scores; by default as in training.
    device
        A GPU on which a deep model is to score, such as cuda; by default the CPU.
    workers
        Share the files among this many Ray workers, and write one file for each.
    ray_address
        The Ray cluster for --workers. By default a local one is started.
    """
    rows, keep = reading.files(files), keep or []
    if workers is not None or ray_address is not None:
        from fieldwise.distributed.scoring import predict_files

        if exposure or offset or device:
            raise FieldwiseError("--exposure, --offset and --device do not go with --workers. Remove them.")
        if output is None:
            raise FieldwiseError("Workers write a file for each input. Name a folder for them with -o.")
        predict_files(
            model, rows, output, keep=keep, interval=interval, workers=workers, ray_address=ray_address, n_jobs=threads
        )
        return
    check_output(output, [model, *files])
    fitted, table = Model.load(model).reading(rows, exposure, offset)
    if device:
        with needing("deep"):
            from fieldwise.training.solvers.deep.devices import predicting_on
        fitted = predicting_on(fitted, device)
    write_frames(PredictionTable(keep, interval).frames(fitted, table, thread_count(threads)), output)
