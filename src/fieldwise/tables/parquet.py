"""Parquet files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.tables.file_table import FileTable
from fieldwise.tables.table import BATCH_CELLS, Batch, check_names


class ParquetFile(FileTable):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._scan = pl.scan_parquet(path, glob=False)
        try:
            self.names = check_names(self._scan.collect_schema().names(), self.label)
        except pl.exceptions.PolarsError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> FieldwiseError:
        return FieldwiseError(f"{self.label} is not a whole Parquet file ({error}). Copy or write it again.")

    def _batches(self, names: Sequence[str]) -> Iterator[Batch]:
        wanted = self.match(names)
        scan = self._scan.select(pl.selectors.by_name(dict.fromkeys(wanted.values() or self.names[:1])))
        start = 1
        try:
            for frame in scan.collect_batches(chunk_size=max(BATCH_CELLS // max(len(names), 8), 1)):
                columns = {name: frame[column].alias(name) for name, column in wanted.items()}
                yield Batch(columns, np.arange(start, start + len(frame)), f"{self.label}, row")
                start += len(frame)
        except pl.exceptions.PolarsError as error:
            raise self._unreadable(error) from None
