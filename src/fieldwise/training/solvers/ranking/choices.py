"""A ranker's rows: as they are read, and as they are encoded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fieldwise.features.labelled import Labelled
from fieldwise.features.target import read_weights
from fieldwise.rows import Rows, side_by_side
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.dataset import Examples
from fieldwise.training.data.interactions import ids_in


class Positives(Table):
    """The rows of `data` that are interactions: with some weight, and a target above zero unless that is the item."""

    def __init__(self, data: Labelled, user: str, item: str) -> None:
        self.data, self._ids = data, [user, item]
        self.label, self.names, self.is_text = data.table.label, data.table.names, data.table.is_text
        self.types = dict(data.table.types)
        self.target = None if data.target == data.table.find(item) else data.target

    def hint(self) -> str:
        return self.data.table.hint()

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        for batch in self.data.batches([*names, *self._ids]):
            kept = self.weights(batch) > 0
            if self.target:
                numbers = batch.cells(self.target).numbers()
                batch.cells(self.target).reject(np.isnan(numbers), "is no target. Fill it in, or remove the row.")
                kept &= numbers > 0
            for name in self._ids:
                blank = kept & (ids_in(batch, name) == "").to_numpy()
                batch.cells(name).reject(blank, "is no id. Fill it in, or remove the row.")
            if kept.any():
                yield batch if kept.all() else batch.take(np.flatnonzero(kept))

    def weights(self, batch: Batch) -> np.ndarray:
        weights = read_weights(batch, self.data.weight)
        return np.ones(len(batch)) if weights is None else weights


@dataclass(frozen=True)
class Choices:
    """Rows in each of which a user, in a context, chose an item."""

    queries: Rows
    users: np.ndarray
    items: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.users)

    def take(self, rows: np.ndarray) -> Choices:
        return Choices(self.queries.take(rows), self.users[rows], self.items[rows], self.weights[rows])

    @cached_property
    def query_keys(self) -> np.ndarray:
        """A number for each row, the same for rows of one user with one query."""
        rows = self.queries
        entries = rows.features.astype(np.uint64) << np.uint64(32) | rows.values.view(np.uint32)
        running = np.append(np.uint64(0), np.cumsum(_mixed(entries)))
        hashes = np.diff(running[rows.offsets]) + _mixed(~self.users.astype(np.uint64))
        return np.unique(hashes, return_inverse=True)[1]

    @cached_property
    def in_order_of_query(self) -> Choices:
        """The same rows, with those of one query together, which makes a group of them quick to read."""
        order = np.argsort(self.query_keys, kind="stable")
        rows = self.take(order)
        vars(rows)["query_keys"] = self.query_keys[order]
        return rows

    def packed(self) -> Examples:
        """Appends each row's user and item as entries, since a store's targets are too coarse for ids."""
        rows = side_by_side([(part, 0, 0) for part in (self.queries, Rows.of(self.users), Rows.of(self.items))])
        return Examples(rows, np.ones(len(self)), self.weights)

    @classmethod
    def unpacked(cls, examples: Examples) -> Choices:
        rows, ends = examples.rows, examples.rows.offsets[1:]
        is_query = np.ones(len(rows.features), bool)
        is_query[ends - 2] = is_query[ends - 1] = False
        return cls(rows.where(is_query), rows.features[ends - 2], rows.features[ends - 1], examples.weights)


def _mixed(keys: np.ndarray) -> np.ndarray:
    """Hashes each key, by the finaliser of SplitMix64."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(multiplier)
    return keys ^ keys >> np.uint64(31)
