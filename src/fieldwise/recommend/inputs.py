"""Turns the users, context and candidates of a request into rows that a model can encode."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence, Set
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.encoder import Encoder
from fieldwise.rows import Rows, end_to_end
from fieldwise.tables.frames import Frame, series_of
from fieldwise.tables.sources import Files, open_table
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.interactions import Roster, as_text, ids_in, stacked, with_decimal
from fieldwise.training.solvers.ranking.sides import batch_of


def table_of_ids(given: Any, name: str) -> Table:
    """`given` is a table with the column `name`, or its values, or one value. Text is an id, and not a path."""
    if isinstance(given, range | Set | Iterator):
        given = list(given)
    is_records = isinstance(given, list) and bool(given) and isinstance(given[0], dict)
    if is_records or isinstance(given, Table | Files | os.PathLike | dict | pl.LazyFrame) or hasattr(given, "columns"):
        return open_table(given)
    if len(getattr(given, "shape", ())) > 1:
        raise FieldwiseError(f"The values of {quoted(name)} have several dimensions. Give ids, or a frame with names.")
    is_one = isinstance(given, str) or not hasattr(given, "__len__")
    ids = series_of(name, [given] if is_one else given)
    return Frame({name: ids}, len(ids))


def whole(table: Table, names: Sequence[str]) -> Batch:
    """Reads all rows as one batch."""
    batches = list(table.batches(list(dict.fromkeys(names))))
    if not batches:
        return Batch({name: pl.Series(name, dtype=pl.String) for name in table.match(names)}, np.arange(0))
    columns = {name: stacked([batch.columns[name] for batch in batches]) for name in batches[0].columns}
    return replace(batches[0], columns=columns, positions=np.concatenate([batch.positions for batch in batches]))


def side_columns(encoder: Encoder, keys: Sequence[str]) -> list[str]:
    """Names the columns of the side tables that are joined by any of `keys`."""
    tables = [coder for coder in encoder.coders if isinstance(coder, SideTableCoder) and coder.source in keys]
    return [name for coder in tables for name in coder.encoder.sources if name not in encoder.sources]


def described(encoder: Encoder, given: Batch, roster: Roster) -> tuple[Batch, np.ndarray]:
    """Gives `given` with all that the encoder reads, and each row's number in the roster, or −1.

    What a row does not say about its id comes from the roster.
    """
    numbers, columns = roster.find(ids_in(given, roster.name)), dict(given.columns)
    known = Batch(roster.descriptions(numbers), given.positions)
    for name, kept in with_decimal(encoder, known, given.decimal).columns.items():
        stated = columns.setdefault(name, kept)
        if stated is not kept and stated.has_nulls():
            stated, kept = (stated, kept) if stated.dtype == kept.dtype else (as_text(stated), as_text(kept))
            columns[name] = stated.zip_with(stated.is_not_null(), kept).alias(name)
    return replace(given, columns=batch_of(encoder, columns, given.origin).columns), numbers


def context_columns(context: Any, allowed: Sequence[str], n_rows: int) -> dict[str, pl.Series]:
    if not isinstance(context, Mapping):
        raise FieldwiseError("context must be a dict from columns to values. For a context per user, pass a table.")
    if unknown := [name for name in context if name not in allowed]:
        rest = f"Those are {listed(list(allowed))}." if allowed else "It has none."
        raise FieldwiseError(f"{listed(unknown)} is not among the model's user and context columns. {rest}")
    return {name: series_of(name, [value]).new_from_index(0, n_rows) for name, value in context.items()}


class _OpenSideTable(SideTableCoder):
    """Where its table lacks a key, it reads that table's columns from the row itself."""

    def __init__(self, coder: SideTableCoder, names: list[str]) -> None:
        vars(self).update(vars(coder))
        self._names = names

    def encode(self, batch: Batch) -> Rows:
        index = self.rows_of(batch.cells(self.source).texts())
        if not len(new := np.flatnonzero(index == self.index.size)):
            return Rows.shared(self.pool, index)
        rows = batch.take(new)
        side_rows = batch_of(self.encoder, {name: rows.columns[name] for name in self._names}, rows.origin)
        entries = self.encoder.encode(replace(rows, columns=side_rows.columns)).flat()
        order = np.arange(len(batch))
        order[new] = len(batch) + np.arange(len(new))
        return Rows.shared(end_to_end([self.pool.take(index), entries]), order.astype(np.int32))


def opened(encoder: Encoder, *batches: tuple[Batch, Roster]) -> Encoder:
    """Makes an encoder whose side tables also take users and items that they have never held."""
    coders = []
    for coder in encoder.coders:
        if isinstance(coder, SideTableCoder):
            given = {name for batch, roster in batches if coder.source in roster.table for name in batch.columns}
            names = [name for name in coder.encoder.sources if name in given and name not in encoder.sources]
            coder = _OpenSideTable(coder, names) if names else coder
        coders.append(coder)
    encoder = copy(encoder)
    encoder.coders = coders
    return encoder
