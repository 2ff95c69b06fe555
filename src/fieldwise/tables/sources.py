"""Open whatever a user passes as rows."""

import codecs
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, listed, warn
from fieldwise.forks import refuse_after_fork
from fieldwise.tables.chain import Chain, WithConstants
from fieldwise.tables.delimited import DelimitedFile, find_separator
from fieldwise.tables.file_table import EmptyFileError
from fieldwise.tables.frames import open_frame, series_of
from fieldwise.tables.json_lines import JsonLinesFile, is_json_lines
from fieldwise.tables.matrices import SparseMatrix
from fieldwise.tables.parquet import ParquetFile
from fieldwise.tables.paths import Found, PathLike, find_files, partition_columns, suffix_of
from fieldwise.tables.sparse_text import open_if_sparse
from fieldwise.tables.table import Batch, Table, View
from fieldwise.tables.text import open_text

_NOT_READ = {".xlsx", ".xls", ".ods", ".zip", ".7z", ".tar", ".tgz", ".zst", ".lz4", ".snappy", ".deflate"}
_NOT_READ |= {".feather", ".arrow", ".orc", ".avro", ".pkl", ".pickle"}
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "\\001": "\x01", "\\x01": "\x01"}  # as they can be typed in a shell
_HEAD_LENGTH = 2**16  # characters read to tell the format
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # as a 64-bit integer spells it


@dataclass(frozen=True)
class Files:
    """Files to read as one table, with the options that a bare path leaves at their defaults.

    Parameters
    ----------
    paths : str, path-like or a list of them
        Files, folders or globs. The files of a folder or a glob are read in the order of their names.
    separator : str, default=None
        What stands between cells, such as ";", "::" or "tab". By default it is found from each file's first lines.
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


def _open_file(path: Path, files: Files, expected: Sequence[str]) -> Table:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet":
            refuse_after_fork()
            return ParquetFile(path, expected)
    if (suffix := suffix_of(path)) in _NOT_READ:
        raise FieldwiseError(
            f"{path}: {suffix} files are not read. Save it as CSV, JSON Lines or Parquet. "
            "Text may be compressed as .gz, .bz2 or .xz."
        )
    with open_text(path, files.encoding) as text:
        head = text.read(_HEAD_LENGTH)
    if not files.separator and (sparse := open_if_sparse(path, files.encoding, head)):
        return sparse
    refuse_after_fork()
    if is_json_lines(path, "" if files.separator else head):
        return JsonLinesFile(path, files.encoding)
    separator = _SEPARATOR_NAMES.get(files.separator, files.separator) if files.separator else find_separator(head)
    return DelimitedFile(path, separator, files.encoding, files.header, files.decimal)


def _check_options(files: Files) -> None:
    try:
        codecs.lookup(files.encoding)
    except LookupError:
        raise FieldwiseError(f"--encoding {files.encoding!r} is unknown. Try utf-8, cp1252 or utf-16.") from None
    if files.decimal not in (None, ".", ","):
        raise FieldwiseError(f"The decimal mark must be '.' or ','; got {files.decimal!r}.")
    if files.separator is not None and not re.fullmatch(r'[^"\r\n]+', files.separator):
        raise FieldwiseError(f"The separator cannot be empty, or hold a quote or a line end; got {files.separator!r}.")
    if not files.paths:
        raise FieldwiseError("No file was given.")


def open_files(files: Files, expected: Sequence[str] = ()) -> list[Table]:
    """Open each file, with its partition's columns. `expected` names the columns that a model was trained on."""
    _check_options(files)
    opened, empty = [], None
    every = find_files(files.paths)
    for found in every:
        try:
            opened.append((found, _open_file(found.path, files, expected)))
        except EmptyFileError as error:  # Among the parts of a job's output, that is no fault.
            if found.is_named and not found.path.name.startswith("part-"):
                raise
            empty = error
    if empty and not opened:
        raise empty
    tables = [table for _, table in opened]
    _share_keys([table for table in tables if isinstance(table, JsonLinesFile)])
    return _with_partitions(tables, [found for found, _ in opened], expected)


def _share_keys(tables: list[JsonLinesFile]) -> None:
    """Give each file the keys of all, as a key is left out of a part in which it is always null."""
    names = list(dict.fromkeys(name for table in tables for name in table.names))
    for table in tables:
        table.names = names


def _with_partitions(tables: list[Table], files: list[Found], expected: Sequence[str]) -> list[Table]:
    if not (partitions := partition_columns(files, expected)):
        return tables
    if tables[0].is_sparse:
        warn(f"The partitions {listed(list(partitions))} are not used, since libsvm and libffm text has no columns.")
        return tables
    columns = {}
    for name, values in partitions.items():
        are_numbers = not tables[0].is_text and all(value is None or _WHOLE_NUMBER.fullmatch(value) for value in values)
        columns[name] = pl.Series(values, dtype=pl.String).cast(pl.Int64 if are_numbers else pl.String)
    return [
        WithConstants(table, {name: column.slice(i, 1) for name, column in columns.items()})
        for i, table in enumerate(tables)
    ]


def is_sparse_matrix(data: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


def _as_files(data: Any) -> Files | None:
    are_paths = isinstance(data, list | tuple) and data and all(isinstance(p, str | os.PathLike) for p in data)
    if isinstance(data, str | os.PathLike) or are_paths:
        return Files(data)
    return data if isinstance(data, Files) else None


def paths_of(data: Any) -> list[Path]:
    """List the files that `open_table` would read, without opening them."""
    if isinstance(data, Table):
        return data.paths
    files = _as_files(data)
    return [found.path for found in find_files(files.paths)] if files and files.paths else []


def open_table(data: Any, expected: Sequence[str] = ()) -> Table:
    if isinstance(data, Table):
        return data
    if files := _as_files(data):
        tables = open_files(files, expected)
        return tables[0] if len(tables) == 1 else Chain(tables)
    return SparseMatrix(data) if is_sparse_matrix(data) else open_frame(data)


class Renamed(View):
    """A table whose columns take other names, by position."""

    def __init__(self, table: Table, names: list[str]) -> None:
        super().__init__(table)
        self.names, self.is_named = names, True
        self._original_names = dict(zip(names, table.names, strict=True))

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        wanted = {name: self._original_names[found] for name, found in self.match(names).items()}
        for batch in self.table.batches(list(wanted.values())):
            yield batch.holding({name: batch.stored[original].alias(name) for name, original in wanted.items()})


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
                yield batch.with_columns({name: self._values[start - len(batch) : start]})
        if start != len(self._values):
            raise FieldwiseError(
                f"Found inconsistent numbers of samples: {start:,} rows, but {len(self._values):,} values in {name}."
            )
