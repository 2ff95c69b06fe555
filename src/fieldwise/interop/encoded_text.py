"""Rows as a model encodes them, in libsvm or libffm text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import quoted, warn
from fieldwise.files import writing
from fieldwise.models.model import Model
from fieldwise.rows import Rows
from fieldwise.tables.lists import row_offsets
from fieldwise.tables.table import Batch
from fieldwise.tables.text import compressing

_ENTRIES_AT_ONCE = 2**20


def _labelled(model: Model, data: Any, y: Any) -> Iterator[tuple[Batch, np.ndarray]]:
    table, target = model.layout.open(data), model.target
    is_ranker = target.task == "ranking"
    # A ranker that was given no target has its item column in that place, and every row is an interaction.
    column = table.find(target.name)
    if y is None and (column is None or (is_ranker and column == table.find(model.settings["item"]))):
        if not is_ranker:
            warn(f"{table.label} has no column {quoted(target.name)}, so every label is written as 0.")
        for batch in table.batches(model.encoder.sources):
            yield batch, np.full(len(batch), float(is_ranker))
        return
    labelled = model.labelled(table, y)
    if labelled.trials:
        warn("Each label is the row's share of positive trials. Most tools take any label above 0 for a positive.")
    for batch in labelled.batches(model.encoder.sources):
        yield batch, labelled.outcomes(batch, target)[0]


def _rising(rows: Rows) -> Rows:
    """Each row's features once and in order, as LIBSVM and scikit-learn demand. Repeats are added up."""
    cells, cell_of_entry = np.unique(rows.row_of_entries() << 32 | rows.features, return_inverse=True)
    return Rows.of(cells & 0xFFFFFFFF, np.bincount(cell_of_entry, rows.values), row_offsets(cells >> 32, len(rows)))


def _spelled(numbers: np.ndarray) -> pl.Series:
    return pl.Series(numbers).cast(pl.String).str.strip_suffix(".0")


def _lines(rows: Rows, labels: np.ndarray, with_fields: bool) -> bytes:
    fields = " " + _spelled(rows.fields) + ":" if with_fields else " "
    entries = fields + _spelled(rows.features) + ":" + _spelled(rows.values)
    # Each row's label, with the end of the line before it, goes in front of its entries.
    order = np.insert(np.arange(len(entries)), rows.offsets[:-1], len(entries) + np.arange(len(rows)))
    text = pl.concat([entries, "\n" + _spelled(labels)]).gather(order).str.join("").item()
    return f"{text[1:]}\n".encode()


def write_rows(model: Model, path: Path, data: Any, y: Any, with_fields: bool, n_threads: int) -> None:
    with writing(path) as plain, compressing(plain, path) as file:
        for batch, labels in _labelled(model, data, y):
            encoded = model.encoder.encode(batch, n_threads)
            for start, stop in encoded.spans(_ENTRIES_AT_ONCE):
                rows = encoded.slice(start, stop).flat()
                file.write(_lines(rows if with_fields else _rising(rows), labels[start:stop], with_fields))
