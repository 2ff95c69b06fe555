"""Cells that hold lists: list columns, or text with a separator."""

from dataclasses import replace

import numpy as np
import polars as pl

from fieldwise.limits import MAX_LIST_LENGTH
from fieldwise.rows import offsets_of
from fieldwise.tables.cells import Cells, canonical

BRACKETED = r"(?s)^\s*\[.*\]\s*$"
# One item of a list as Python, NumPy or JSON prints it.
_PRINTED_ITEM = r""""[^"]*"|'[^']*'|[^\s,\[\]]+"""


def _split(texts: pl.Series, separator: str) -> pl.Series:
    text = pl.first()
    printed = text.str.extract_all(_PRINTED_ITEM).list.eval(pl.element().str.strip_chars("\"'"))
    separated = text.str.extract_all(r"\S+") if separator == " " else text.str.split(separator)
    lists = pl.when(text == "").then(None).otherwise(separated)
    if texts.str.starts_with("[").any():
        lists = pl.when(text.str.contains(BRACKETED)).then(printed).otherwise(lists)
    return texts.to_frame().select(lists).to_series()


def items_of(cells: Cells, separator: str = "|") -> tuple[np.ndarray, Cells]:
    """The row of each item, and the items end to end."""
    lists = cells.series
    if lists.dtype == pl.Array:
        lists = lists.arr.to_list()
    elif lists.dtype != pl.List:
        lists = _split(canonical(cells.texts()), separator)
    lengths = lists.list.len().fill_null(0).to_numpy().astype(np.int64)
    cells.reject(lengths > MAX_LIST_LENGTH, f"has more than {MAX_LIST_LENGTH:,} items. Shorten the list.")
    rows = np.repeat(np.arange(len(lengths)), lengths)
    items = lists.explode(empty_as_null=False, keep_nulls=False).alias(cells.series.name)
    return rows, replace(cells, series=items, place=lambda item: cells.place(rows[item]))


def row_offsets(rows: np.ndarray, n_rows: int) -> np.ndarray:
    """Offsets for items whose rows, in rising order, are `rows`."""
    return offsets_of(np.bincount(rows, minlength=n_rows))
