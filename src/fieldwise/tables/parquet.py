"""Parquet files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.tables.file_table import FileTable
from fieldwise.tables.table import BATCH_CELLS, Batch, check_names

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_UNREADABLE = pl.exceptions.PolarsError, pl.exceptions.PanicException


def _pandas_categories(metadata: dict[str, str]) -> list[str]:
    """Name the columns that pandas wrote from a `category`. Parquet's own types say so only of text."""
    columns = json.loads(metadata.get("pandas", "{}")).get("columns", [])
    return [column.get("field_name", column["name"]) for column in columns if column["pandas_type"] == "categorical"]


class ParquetFile(FileTable):
    def __init__(self, path: Path, expected: Sequence[str] = ()) -> None:
        """pandas' nameless index is no column, unless a model has `expected` it."""
        super().__init__(path)
        self._scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        try:
            names = self._scan.collect_schema().names()
            self.types = dict.fromkeys(_pandas_categories(pl.read_parquet_metadata(path)), "token")
        except _UNREADABLE as error:
            raise FieldwiseError(f"{path} is not a whole Parquet file ({error}). Copy or write it again.") from None
        self.names = check_names([n for n in names if n in expected or not _PANDAS_INDEX.fullmatch(n)], self.label)

    def _batches(self, names: Sequence[str]) -> Iterator[Batch]:
        wanted = self.match(names)
        scan = self._scan.select(pl.selectors.by_name(dict.fromkeys(wanted.values() or self.names[:1])))
        start = 1
        try:
            for frame in scan.collect_batches(chunk_size=max(BATCH_CELLS // max(len(names), 8), 1)):
                columns = {name: frame[column].alias(name) for name, column in wanted.items()}
                yield Batch(columns, np.arange(start, start + len(frame)), f"{self.label}, row")
                start += len(frame)
        except _UNREADABLE as error:
            raise FieldwiseError(
                f"Cannot read {self.label} ({error}). Write it again, with text for a column of an unusual type."
            ) from None
