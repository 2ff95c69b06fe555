"""Predictions for many files, each written to a file of its own. Importing this does not import Ray."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from fieldwise.distributed.dispatch import check_workers
from fieldwise.errors import FieldwiseError
from fieldwise.evaluation.predictions import PredictionTable
from fieldwise.files import check_writable
from fieldwise.limits import thread_count
from fieldwise.models.model import Model
from fieldwise.tables.output import write_frames
from fieldwise.tables.sources import Files, PathLike, open_files
from fieldwise.tables.table import Table

_WRITTEN_AS_READ = (".parquet", ".csv", ".csv.gz")

Job = tuple[Table, Path]


def _outputs(inputs: list[Path], folder: Path) -> list[Path]:
    """Each input's place below the folder that holds them all, so that equal names in two folders stay apart."""
    paths = [Path(os.path.abspath(path)) for path in inputs]  # noqa: PTH100 (a link keeps its own name)
    root = os.path.commonpath([path.parent for path in paths])
    names = [str(path.relative_to(root)) for path in paths]
    return [folder / (name if name.lower().endswith(_WRITTEN_AS_READ) else f"{name}.csv") for name in names]


def _make_room(outputs: list[Path], inputs: list[Path]) -> None:
    read, written = {path.resolve() for path in inputs}, set()
    for output in outputs:
        if (place := output.resolve()) in read:
            raise FieldwiseError(f"{output} is also an input, which would be lost. Choose another folder.")
        if place in written:
            raise FieldwiseError(f"Two of the inputs would be written to {output}. Give each file once, or rename one.")
        written.add(place)
    for output in outputs:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise FieldwiseError(
                f"Cannot make the folder {output.parent}: a file is in the way. Name another."
            ) from None
        check_writable(output)


def _write(model: Model, columns: PredictionTable, n_threads: int, job: Job) -> None:
    table, output = job
    write_frames(columns.frames(model, table, n_threads), output)


def _writer(state: dict[str, Any], columns: PredictionTable, n_threads: int) -> Callable[[Job], None]:
    return partial(_write, Model.from_state(deepcopy(state)), columns, n_threads)  # Ray's arrays are read-only


def predict_files(
    model: PathLike,
    files: PathLike | Sequence[PathLike] | Files,
    folder: PathLike,
    *,
    keep: Sequence[str] = (),
    interval: float | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    n_jobs: int | None = None,
) -> list[Path]:
    """Score many files, each into a file of the same name in another folder.

    Parameters
    ----------
    model : str or path
        A model file.
    files : path, glob, list of paths or Files
        The rows to score.
    folder : str or path
        Where to write. Each file has what the predict command writes.
    keep : list of str, default=()
        Columns to copy beside "prediction".
    interval : float, default=None
        Add "lower" and "upper", between which the target lies with this chance.
    workers : int, default=None
        Share the files among this many Ray workers.
    ray_address : str, default=None
        The Ray cluster for the workers. By default a local one is started.
    n_jobs : int, default=None
        The number of threads; by default all.

    Returns
    -------
    list of Path
        The files written, in the order of the inputs.

    Examples
    --------
    >>> import fieldwise as fw, polars as pl
    >>> pl.DataFrame({"city": ["Oslo", "Lima"] * 10, "sales": [1.0, 3.0] * 10}).write_csv("monday.csv")
    >>> fw.FMRegressor(4).fit("monday.csv", "sales").save("sales.fw")
    >>> [path.name for path in fw.predict_files("sales.fw", "mon*.csv", "scores")]
    ['monday.csv']
    """
    columns = PredictionTable([keep] if isinstance(keep, str) else list(keep), interval)
    check_workers(workers, ray_address)
    fitted = Model.load(model)
    tables = open_files(files if isinstance(files, Files) else Files(files), fitted.layout.names)
    for table in tables:
        fitted.layout.open(table).match([*fitted.sources, *columns.keep])
    inputs = [Path(table.label) for table in tables]
    outputs = _outputs(inputs, Path(folder).expanduser())
    _make_room(outputs, [Path(model).expanduser(), *inputs])
    jobs = list(zip(tables, outputs, strict=True))
    if workers is None:
        for job in jobs:
            _write(fitted, columns, thread_count(n_jobs), job)
        return outputs

    from fieldwise.distributed import cluster, pool

    n_workers = min(workers, len(jobs))
    jobs.sort(key=lambda job: -Path(job[0].label).stat().st_size)  # so that no large file is left to the end
    with cluster.connected(ray_address, n_workers, n_jobs):
        n_threads = cluster.threads_each(n_workers, n_jobs, logging.getLogger("fieldwise").warning)
        pool.work_through(jobs, partial(_writer, fitted.state(), columns, n_threads), n_workers, n_threads)
    return outputs
