"""Several files as one table, in batches whose size does not depend on that of the files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.rows import offsets_of
from fieldwise.tables.ahead import map_ahead, reader_count
from fieldwise.tables.coded import Coded, Column, Columns, codes_end_to_end, values_of, written_out
from fieldwise.tables.table import BATCH_CELLS, Batch, SparseEntries, Table, View

_SMALL_FILE_BYTES = 2**25  # two chunks
_MOST_FILES_AHEAD = 4  # Each holds some chunks in memory, the more so if it is compressed.


class Chain(View):
    """Tables one after another. Each matches its columns by name."""

    def __init__(self, tables: list[Table]) -> None:
        super().__init__(tables[0])
        self.tables = tables
        for table in tables:
            if table.is_sparse != self.is_sparse:
                raise FieldwiseError(f"{self.label} and {table.label} are of different formats. Convert one.")

    @property
    def paths(self) -> list[Path]:
        return [path for table in self.tables for path in table.paths]

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        for table in self.tables:
            table.match(names)

        def begun(table: Table) -> Iterator[Batch]:
            """Starts on a small text file before its turn. Threads share a large one by themselves."""
            batches = table.batches(names)
            is_small = table.is_parsed and sum(path.stat().st_size for path in table.paths) <= _SMALL_FILE_BYTES
            return chain(list(islice(batches, 1)), batches) if is_small else batches

        n_threads = min(reader_count(), _MOST_FILES_AHEAD)
        yield from joined(chain.from_iterable(map_ahead(begun, self.tables, n_threads)), self)


class WithConstants(View):
    """A table with more columns, each of which has one value, such as that of the file's partition."""

    def __init__(self, table: Table, constants: dict[str, pl.Series]) -> None:
        super().__init__(table)
        self._constants = {name: value for name, value in constants.items() if not table.find(name)}
        self.names = [*table.names, *self._constants]

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        added = {name: self._constants[found] for name, found in self.match(names).items() if found in self._constants}
        for batch in self.table.batches([name for name in names if name not in added]):
            columns = {name: value.new_from_index(0, len(batch)).alias(name) for name, value in added.items()}
            yield batch.with_columns(columns)


def joined(batches: Iterable[Batch], table: Table) -> Iterator[Batch]:
    """Join runs of small batches: each batch has a fixed cost, and kinds are inferred and rows shuffled within one."""
    run: list[Batch] = []
    dtypes: dict[str, pl.DataType] = {}  # of the run's columns that are not all null
    origins: list[tuple[int, str]] = []
    n_cells = n_positions = 0
    for batch in batches:
        width = len(table.names if table.is_parsed else batch.columns)
        size = len(batch) * max(width, 8) + (int(batch.sparse.offsets[-1]) if batch.sparse else 0)
        values = {name: values_of(column) for name, column in batch.stored.items()}
        own = {name: series.dtype for name, series in values.items() if series.null_count() < len(series)}
        if run and (n_cells + size > BATCH_CELLS or not _read_alike(run[0], batch) or own | dtypes != dtypes | own):
            yield _as_one(run, dtypes, origins)
            run, dtypes, n_cells = [], {}, 0
        if len(batch):
            origins.append((n_positions, batch.origin))
            run.append(replace(batch, positions=batch.positions + n_positions))
            dtypes |= own
            n_cells, n_positions = n_cells + size, int(run[-1].positions[-1]) + 1
    if run:
        yield _as_one(run, dtypes, origins)


def _read_alike(first: Batch, second: Batch) -> bool:
    has_fields = [batch.sparse and batch.sparse.has_fields for batch in (first, second)]
    return first.decimal == second.decimal and has_fields[0] == has_fields[1]


def _as_one(run: list[Batch], dtypes: dict[str, pl.DataType], origins: list[tuple[int, str]]) -> Batch:
    if len(run) == 1:
        return replace(run[0], origins=origins)
    columns = Columns(
        {
            name: _one_column([batch.stored[name] for batch in run], name, dtypes.get(name, first.dtype))
            for name, first in run[0].stored.items()
        }
    )
    positions = np.concatenate([batch.positions for batch in run])
    entries = [batch.sparse for batch in run if batch.sparse]
    return replace(run[0], columns=columns, positions=positions, sparse=_end_to_end(entries), origins=origins)


def _one_column(parts: list[Column], name: str, dtype: pl.DataType) -> Column:
    coded = [part for part in parts if isinstance(part, Coded) and part.dtype == dtype]
    if len(coded) == len(parts):
        return Coded.end_to_end(coded)
    whole = map(written_out, parts)
    alike = [part if part.dtype == dtype else pl.Series(name, [None] * len(part), dtype) for part in whole]
    return pl.concat(alike, rechunk=True)


def _end_to_end(parts: list[SparseEntries]) -> SparseEntries | None:
    if not parts:
        return None
    offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
    ids, fields, values = (np.concatenate([vars(part)[name] for part in parts]) for name in ("ids", "fields", "values"))
    own_codes = [np.arange(len(part.ids)) if part.codes is None else part.codes for part in parts]
    codes = codes_end_to_end(own_codes, [len(part.ids) for part in parts])
    return SparseEntries(offsets, ids, fields, values, parts[0].has_fields, codes)
