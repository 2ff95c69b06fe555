"""What every source of rows looks like."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.limits import MAX_COLUMNS
from fieldwise.rows import offsets_of, ranges
from fieldwise.tables.cells import Cells
from fieldwise.tables.coded import Coded, Column, Columns, codes_of

BATCH_CELLS = 2_000_000  # enough to hide the cost of a call to Polars, and only some tens of megabytes
LABEL = "label"  # the name of the first token of libsvm and libffm text
QUERY = "qid"  # and of the token that may follow it
# A name with its type, as in the header of RecBole's atomic files.
TYPED_NAME = re.compile(r"(.+):(token|token_seq|float|float_seq)")


@dataclass(frozen=True)
class SparseEntries:
    """Sparse rows in CSR form, with their ids as the user wrote them.

    With `codes`, the ids, fields and values are those of the distinct entries, in order of first appearance.
    """

    offsets: np.ndarray  # int64
    ids: np.ndarray  # int64
    fields: np.ndarray  # uint16
    values: np.ndarray  # float32
    has_fields: bool = True  # without them, every field is 0
    codes: np.ndarray | None = None

    @cached_property
    def counts(self) -> np.ndarray | int:
        """How often each of the distinct entries occurs."""
        return 1 if self.codes is None else np.bincount(self.codes)

    def per_entry(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        """Spreads what was found for each of the distinct entries over all."""
        codes = None if self.codes is None else self.codes.astype(np.intp)
        return arrays if codes is None else [array.take(codes) for array in arrays]

    def take(self, rows: np.ndarray) -> SparseEntries:
        lengths = np.diff(self.offsets)[rows]
        picked, codes = ranges(self.offsets[rows], lengths), None
        if self.codes is not None:
            codes, firsts = codes_of(self.codes[picked].astype(np.uint64)[:, None])
            picked = self.codes[picked[firsts]]
        entries = self.ids[picked], self.fields[picked], self.values[picked]
        return SparseEntries(offsets_of(lengths), *entries, self.has_fields, codes)


class Distinct(NamedTuple):
    """A column's distinct values, as the rows in which they first appear. Without `codes`, those are all rows."""

    batch: Batch
    codes: np.ndarray | None

    def counts(self) -> np.ndarray:
        return np.ones(len(self.batch), np.int64) if self.codes is None else np.bincount(self.codes)

    def per_row(self, array: np.ndarray) -> np.ndarray:
        """Spreads what was found for each value over the rows."""
        return array if self.codes is None else array.take(self.codes)


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a table, which know where they came from."""

    columns: Mapping[str, pl.Series]
    positions: np.ndarray  # each row's line in its file, or its number in its frame
    origin: str = "row"  # what stands before a position in a message
    decimal: str = "."
    sparse: SparseEntries | None = None
    origins: Sequence[tuple[int, str]] = ()  # of rows from several files: what was added to each one's positions

    def __len__(self) -> int:
        return len(self.positions)

    def place(self, row: int) -> str:
        position, origins = self.positions[row], self.origins or [(0, self.origin)]
        added, origin = origins[bisect_right(origins, position, key=itemgetter(0)) - 1]
        return f"{origin} {position - added}"

    def cells(self, name: str) -> Cells:
        return Cells(self.columns[name], self.place, self.decimal)

    @property
    def stored(self) -> Mapping[str, Column]:
        """The columns, with those that are coded left so."""
        return self.columns.stored if isinstance(self.columns, Columns) else self.columns

    def holding(self, columns: Mapping[str, Column]) -> Batch:
        return replace(self, columns=Columns(columns))

    def with_columns(self, columns: Mapping[str, Column]) -> Batch:
        return self.holding({**self.stored, **columns})

    def distinct(self, name: str) -> Distinct:
        column = self.stored[name]
        if (coded := column if isinstance(column, Coded) else Coded.of(column)) is None:
            return Distinct(self, None)
        firsts = Batch(
            {name: coded.values}, self.positions[coded.firsts], self.origin, self.decimal, None, self.origins
        )
        return Distinct(firsts, coded.codes)

    def take(self, rows: np.ndarray) -> Batch:
        columns = Columns({name: column.gather(rows) for name, column in self.stored.items()})
        return replace(
            self, columns=columns, positions=self.positions[rows], sparse=self.sparse and self.sparse.take(rows)
        )


class Table(ABC):
    """Rows that can be read any number of times."""

    label: str = "the data"  # what messages call it
    names: list[str]
    is_sparse: bool = False
    is_named: bool = True  # False where the names only number the columns
    is_text: bool = False  # True where cells have no types of their own
    is_parsed: bool = False  # True where all of a row is parsed from text, whichever columns are asked for
    width: int | None = None  # a sparse matrix's number of columns
    types: Mapping[str, str] = MappingProxyType({})  # those that a header declares: token, float, or either's _seq

    @abstractmethod
    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        """Yield all rows, in order, with the columns that match `names`, under those names."""

    @property
    def paths(self) -> list[Path]:
        """The files that it reads."""
        return []

    def find(self, name: str) -> str | None:
        """Return the column of that name; failing that, the only one that differs in case, outer spaces or type."""
        if name in self.names:
            return name
        close = [column for column in self.names if _bare(column) == _bare(name)]
        return close[0] if len(close) == 1 else None

    def match(self, names: Sequence[str]) -> dict[str, str]:
        """Map each of `names` to the table's spelling of it."""
        exact = set(self.names)
        found = {name: name if name in exact else self.find(name) for name in names}
        if absent := [name for name, column in found.items() if column is None]:
            raise FieldwiseError(
                f"{self.label} has no column {listed(absent)}. Its columns are {listed(self.names)}.{self.hint()}"
            )
        return found  # type: ignore[return-value]

    def hint(self) -> str:
        """Suggest why a column is not found, in a sentence that starts with a space."""
        return ""


class View(Table):
    """A table that reads its rows from another."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.label, self.names, self.is_text, self.types = table.label, table.names, table.is_text, dict(table.types)
        self.is_sparse, self.is_named, self.width = table.is_sparse, table.is_named, table.width
        self.is_parsed = table.is_parsed

    @property
    def paths(self) -> list[Path]:
        return self.table.paths

    def hint(self) -> str:
        return self.table.hint()


def _bare(name: str) -> str:
    name = name.strip().casefold()
    return typed[1] if ":" in name and (typed := TYPED_NAME.fullmatch(name)) else name


def check_names(names: list[str], label: str) -> list[str]:
    if len(names) > MAX_COLUMNS:
        raise FieldwiseError(
            f"{label} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}. Use a sparse matrix or libsvm text."
        )
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise FieldwiseError(
                f"{label} has two columns named {quoted(name)}. Rename one, or use --no-header if this is data."
            )
        seen.add(name)
    return names
