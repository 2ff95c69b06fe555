"""The columns that an explanation speaks of, and which of a row's entries belong to each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fieldwise.features.coders.base import Coder
from fieldwise.features.coders.histories import HistoryCoder
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.encoder import Encoder
from fieldwise.rows import Rows, offsets_of


def column_of(coder: Coder) -> str:
    """The column that it reads, or its own name if it draws on several."""
    return coder.source if isinstance(coder.source, str) and not isinstance(coder, HistoryCoder) else coder.name


def _columns_of_fields(encoder: Encoder) -> Iterator[str]:
    for coder in encoder.coders:
        if coder is encoder.sparse:
            yield from coder.field_names
        elif isinstance(coder, SideTableCoder):
            yield from (f"{coder.name}.{name}" for name in _columns_of_fields(coder.encoder))
        else:
            yield from [column_of(coder)] * len(coder.field_names)
    yield from (pair.name for pair in encoder.pairs)


@dataclass(frozen=True)
class Slots:
    """Each row's entries in groups: one for each field, or else one for each of the row's features."""

    of_entries: np.ndarray
    ids: np.ndarray  # (rows, slots): the field or feature in each; −1 pads a short row


@dataclass(frozen=True)
class Columns:
    """Fields made from one input column count as that column, and a cross as a column of its own.

    In sparse rows each field is a column, or where there is only one field, each feature.
    """

    names: list[str]
    of_fields: np.ndarray | None  # None where features are the columns
    crossed: dict[int, tuple[int, ...]]  # the columns of each cross

    @classmethod
    def of(cls, encoder: Encoder) -> Columns:
        if encoder.sparse and len(encoder.field_names) == 1:
            return cls(encoder.feature_names(), None, {})
        numbers: dict[str, int] = {}
        of_fields = [numbers.setdefault(name, len(numbers)) for name in _columns_of_fields(encoder)]
        by_name = dict(zip(encoder.field_names, of_fields, strict=True))
        crossed = {by_name[pair.name]: tuple(by_name[name] for name in pair.kind.fields) for pair in encoder.pairs}
        return cls(list(numbers), np.array(of_fields), crossed)

    @property
    def are_features(self) -> bool:
        return self.of_fields is None

    def of_entries(self, rows: Rows) -> np.ndarray:
        return rows.features if self.of_fields is None else self.of_fields[rows.fields]

    def most_slots(self, rows: Rows) -> int:
        return int(rows.flat_lengths().max(initial=1)) if self.of_fields is None else len(self.of_fields)

    def slots(self, rows: Rows) -> Slots:
        """`rows` must be flat."""
        if self.of_fields is not None:
            return Slots(rows.fields, np.broadcast_to(np.arange(len(self.of_fields)), (len(rows), len(self.of_fields))))
        cells, cell_of_entry = np.unique(rows.row_of_entries() << 32 | rows.features, return_inverse=True)
        lengths = np.bincount(cells >> 32, minlength=len(rows))
        places = np.arange(len(cells)) - offsets_of(lengths)[cells >> 32]
        ids = np.full((len(rows), lengths.max(initial=1)), -1)
        ids[cells >> 32, places] = cells & 0xFFFFFFFF
        return Slots(places[cell_of_entry], ids)

    def in_slots(self, slots: Slots) -> np.ndarray:
        """The column at each place of what `added` gives."""
        if self.of_fields is None:
            return slots.ids
        return np.broadcast_to(np.arange(len(self.names)), (len(slots.ids), len(self.names)))

    def added(self, amounts: np.ndarray, axis: int = 1) -> np.ndarray:
        """Amounts by slot, added up by column."""
        if self.of_fields is None or len(self.names) == len(self.of_fields):
            return amounts
        order = np.argsort(self.of_fields, kind="stable")
        return np.add.reduceat(amounts.take(order, axis), offsets_of(np.bincount(self.of_fields))[:-1], axis)

    def without_crosses(self, amounts: np.ndarray) -> np.ndarray:
        """Amounts by column, with each cross's shared equally by its columns. Crosses come last."""
        shared = amounts[:, : amounts.shape[1] - len(self.crossed)].copy()
        for cross, members in self.crossed.items():
            for member in members:
                shared[:, member] += amounts[:, cross] / len(members)
        return shared
