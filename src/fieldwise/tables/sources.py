"""Open whatever a user passes as rows."""

import codecs
import glob
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.tables.delimited import DelimitedFile
from fieldwise.tables.frames import open_frame, series_of
from fieldwise.tables.matrices import SparseMatrix
from fieldwise.tables.parquet import ParquetFile
from fieldwise.tables.sparse_text import open_if_sparse
from fieldwise.tables.table import Batch, Table

PathLike = str | os.PathLike[str]
_NOT_TEXT = {".xlsx", ".xls", ".ods", ".zip", ".bz2", ".xz", ".zst", ".feather", ".json", ".jsonl"}


@dataclass(frozen=True)
class Files:
    """Files to read as one table, with the options that a bare path leaves at their defaults.

    Parameters
    ----------
    paths : str, path-like or a list of them
        Paths or globs. The files that a glob matches are read in the order of their names.
    separator : str, default=None
        What stands between cells, or "tab". By default it is found from each file's first line.
    encoding : str, default="utf-8"
        The encoding of text files.
    header : bool, default=True
        Whether the first line names the columns. If not, they are named x0, x1, and so on.
    decimal : {".", ","}, default=None
        The decimal mark. By default it is found from each file's numbers.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import fieldwise as fw
    >>> model = fw.FMRegressor(2, learning_rate=0.1, l2=0.1, max_epochs=1, early_stopping=False)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "ratings.txt")
    ...     _ = path.write_text("ann tea 4.5\\nbob coffee 2\\n" * 10)
    ...     model = model.fit(fw.Files(path, separator=" ", header=False), "x2")
    >>> sorted(model.columns_)
    ['x0', 'x1']
    """

    paths: PathLike | Sequence[PathLike]
    _: KW_ONLY
    separator: str | None = None
    encoding: str = "utf-8"
    header: bool = True
    decimal: str | None = None


def expand(pattern: PathLike) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_dir():
        raise FieldwiseError(f"{path} is a folder. Name its files, or give a glob such as '{path / '*.csv'}'.")
    if path.exists() and not path.is_file():
        raise FieldwiseError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    if path.exists():
        return [path]
    paths = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not paths:
        raise FieldwiseError(f"No file matches {path}.")
    return paths


def _open_file(path: Path, files: Files) -> Table:
    if path.suffix.lower() in _NOT_TEXT:
        raise FieldwiseError(f"{path}: {path.suffix} files are not read. Save it as CSV, gzipped CSV or Parquet.")
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return ParquetFile(path)
    separator = "\t" if files.separator in ("\\t", "tab") else files.separator
    if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n'):
        raise FieldwiseError(f"The separator must be one ASCII character, or 'tab'; got {separator!r}.")
    sparse = None if separator else open_if_sparse(path, files.encoding)
    return sparse or DelimitedFile(path, separator, files.encoding, files.header, files.decimal)


def open_files(files: Files) -> list[Table]:
    try:
        codecs.lookup(files.encoding)
    except LookupError:
        raise FieldwiseError(f"--encoding {files.encoding!r} is unknown. Try utf-8, cp1252 or utf-16.") from None
    if files.decimal not in (None, ".", ","):
        raise FieldwiseError(f"The decimal mark must be '.' or ','; got {files.decimal!r}.")
    patterns = [files.paths] if isinstance(files.paths, str | os.PathLike) else files.paths
    if not patterns:
        raise FieldwiseError("No file was given.")
    return [_open_file(path, files) for pattern in patterns for path in expand(pattern)]


def is_sparse_matrix(data: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


def open_table(data: Any) -> Table:
    if isinstance(data, Table):
        return data
    listed_paths = isinstance(data, list | tuple) and data and all(isinstance(p, str | os.PathLike) for p in data)
    if isinstance(data, str | os.PathLike) or listed_paths:
        data = Files(data)
    if isinstance(data, Files):
        tables = open_files(data)
        return tables[0] if len(tables) == 1 else Chain(tables)
    return SparseMatrix(data) if is_sparse_matrix(data) else open_frame(data)


class View(Table):
    """A table that reads its rows from another."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.label, self.names, self.is_text = table.label, table.names, table.is_text
        self.is_sparse, self.is_named, self.width = table.is_sparse, table.is_named, table.width

    def hint(self) -> str:
        return self.table.hint()


class Chain(View):
    """Tables one after another. Each matches its columns by name."""

    def __init__(self, tables: list[Table]) -> None:
        super().__init__(tables[0])
        self.tables = tables
        for table in tables:
            if table.is_sparse != self.is_sparse:
                raise FieldwiseError(f"{self.label} and {table.label} are of different formats. Convert one.")

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        for table in self.tables:
            table.match(names)
        for table in self.tables:
            yield from table.batches(names)


class Renamed(View):
    """A table whose columns take other names, by position."""

    def __init__(self, table: Table, names: list[str]) -> None:
        super().__init__(table)
        self.names, self.is_named = names, True
        self._original_names = dict(zip(names, table.names, strict=True))

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        wanted = {name: self._original_names[found] for name, found in self.match(names).items()}
        for batch in self.table.batches(list(wanted.values())):
            columns = {name: batch.columns[original].alias(name) for name, original in wanted.items()}
            yield replace(batch, columns=columns)


class WithValues(View):
    """A table with one more column, such as a target that was passed beside it."""

    def __init__(self, table: Table, name: str, values: Any) -> None:
        super().__init__(table)
        self.names = [*table.names, name]
        if not hasattr(values, "shape") and not isinstance(values, list | tuple):
            values = np.asarray(values)
        if (n_dims := len(getattr(values, "shape", [1]))) != 1:
            raise FieldwiseError(f"{name} should be a 1d array or a column's name, got {n_dims} dimensions.")
        self._values = series_of(name, values)

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        name, start = self._values.name, 0
        for batch in self.table.batches([other for other in names if other != name]):
            start += len(batch)
            if start <= len(self._values):
                yield replace(batch, columns={**batch.columns, name: self._values[start - len(batch) : start]})
        if start != len(self._values):
            raise FieldwiseError(
                f"Found inconsistent numbers of samples: {start:,} rows, but {len(self._values):,} values in {name}."
            )
