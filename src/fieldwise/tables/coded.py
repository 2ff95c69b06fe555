"""Columns as their distinct values and a code for each row, so that work on a value is done once for all its cells."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fieldwise.kernels import hashing
from fieldwise.rows import offsets_of

_MOST_SLOTS = 2**18  # The values of a batch that come too late for them are rare ones. kernels/text.py allows 2**19.
_FEWEST_ROWS = 4096  # Fewer cells cost less than the calls that code them.
_VIEW_BYTES = 16  # the size of one of Arrow's string views


def slot_count(n_cells: int) -> int:
    """Gives the size of the hash table with which a kernel codes that many cells."""
    return min(2 << n_cells.bit_length(), _MOST_SLOTS)


def narrowed(codes: np.ndarray, n_values: int) -> np.ndarray:
    return codes.astype(np.min_scalar_type(n_values))


def codes_of(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes the rows of an array of one or two 64-bit columns. Also gives the first row that has each code."""
    words, slots = np.ascontiguousarray(words).view(np.uint64), np.full(slot_count(len(words)), -1, np.int32)
    words.flags.writeable = False  # as Polars' memory is, so that the kernel is compiled once
    codes, firsts = np.empty(len(words), np.int32), np.empty(len(words), np.int32)
    n_values = hashing.number_words(words, slots, np.empty(len(slots), np.uint64), codes, firsts)
    return narrowed(codes, n_values), firsts[:n_values].copy()


def codes_end_to_end(parts: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Joins arrays of positions, each in its own array of that size, into positions in all those arrays joined."""
    starts = offsets_of(np.array(sizes))
    dtype = np.min_scalar_type(starts[-1])
    return np.concatenate([part.astype(dtype) + int(start) for part, start in zip(parts, starts[:-1], strict=True)])


def series_of_buffers(n_texts: int, buffers: tuple[np.ndarray | None, ...]) -> pl.Series:
    """Makes texts from Arrow's buffers: any bits that say which are not null, 64-bit offsets, and valid UTF-8."""
    import nanoarrow

    return pl.Series(nanoarrow.c_array_from_buffers(nanoarrow.large_string(), n_texts, buffers))


def string_views(texts: pl.Series) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For each chunk: its rows, its views, and where its buffers lie. The kernels read Polars' own memory."""
    import nanoarrow

    done = 0
    for chunk in filter(len, nanoarrow.c_array_stream(texts)):
        if chunk.schema.format != "vu":
            raise TypeError("texts must be string views")
        views = np.frombuffer(chunk.view().buffer(1), np.uint8)[_VIEW_BYTES * chunk.offset :]
        # Arrow's buffers are the validity mask, the views, those that hold long texts, and their sizes.
        yield np.s_[done : done + len(chunk)], views, np.array(chunk.buffers[2:-1], np.int64) - views.ctypes.data
        done += len(chunk)


def _codes_of_cells(series: pl.Series) -> tuple[np.ndarray, np.ndarray] | None:
    """Codes cells by how they are stored, which takes no look at any text.

    A view holds a short text itself. Of a long one it holds the place, which the cells of a Parquet dictionary share.
    """
    is_null = series.is_null().to_numpy()[:, None] if series.null_count() else None
    if series.dtype == pl.String:
        for _, views, _ in string_views(series.rechunk()):
            words = views[: _VIEW_BYTES * len(series)].view(np.int64).reshape(-1, 2)
            return codes_of(words if is_null is None else np.where(is_null, -1, words))
    is_whole = series.dtype.is_integer() and series.dtype not in (pl.Int128, pl.UInt128)
    if not (is_whole or series.dtype in (pl.Categorical, pl.Enum, pl.Boolean)):
        return None
    numbers = series.to_physical() if is_null is None else series.to_physical().fill_null(strategy="zero")
    words = numbers.to_numpy().astype(np.int64, copy=False)[:, None]
    return codes_of(words if is_null is None else np.hstack([words, is_null]))


@dataclass(frozen=True)
class Coded:
    """The column `values[codes]`. Its values are in order of first appearance, and a rare one may be there again."""

    values: pl.Series
    codes: np.ndarray
    firsts: np.ndarray  # the row in which each of the values appears first

    @classmethod
    def of(cls, series: pl.Series) -> Coded | None:
        """Codes a column, if it is long and its cells repeat."""
        found = _codes_of_cells(series) if len(series) >= _FEWEST_ROWS else None
        return cls(series.gather(found[1]), *found) if found and len(found[1]) < 0.8 * len(series) else None

    @classmethod
    def end_to_end(cls, parts: Sequence[Coded]) -> Coded:
        return cls(
            pl.concat([part.values for part in parts], rechunk=True),
            codes_end_to_end([part.codes for part in parts], [len(part.values) for part in parts]),
            codes_end_to_end([part.firsts for part in parts], [len(part.codes) for part in parts]),
        )

    @property
    def dtype(self) -> pl.DataType:
        return self.values.dtype

    def alias(self, name: str) -> Coded:
        return replace(self, values=self.values.alias(name))

    def gather(self, rows: np.ndarray) -> Coded:
        old = self.codes[rows]
        codes, firsts = codes_of(old.astype(np.uint64)[:, None])
        return Coded(self.values.gather(old[firsts]), codes, firsts)


Column = pl.Series | Coded


def written_out(column: Column) -> pl.Series:
    return column.values.gather(column.codes) if isinstance(column, Coded) else column


def values_of(column: Column) -> pl.Series:
    return column.values if isinstance(column, Coded) else column


class Columns(Mapping[str, pl.Series]):
    """A batch's columns, of which those that are coded are written out each time they are asked for."""

    def __init__(self, stored: Mapping[str, Column]) -> None:
        self.stored = stored

    def __getitem__(self, name: str) -> pl.Series:
        return written_out(self.stored[name])

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)
