"""The coder that joins a table of users or items by key."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.features import kinds
from fieldwise.features.coders.base import Coder
from fieldwise.features.vocabulary import Growth, KeyIndex, keys_of, texts_from, texts_state
from fieldwise.rows import Rows, end_to_end
from fieldwise.tables.cells import canonical
from fieldwise.tables.sources import open_table
from fieldwise.tables.table import Batch

if TYPE_CHECKING:
    from fieldwise.features.encoder import Encoder


class SideTableCoder(Coder[kinds.SideTable]):
    """Encodes its table once, with an encoder of its own. A key that the table lacks gets no entries."""

    def __init__(self, name: str, kind: kinds.SideTable, encoder_class: type[Encoder]) -> None:
        super().__init__(name, kind)
        self.source = kind.source or kind.key
        self._encoder_class = encoder_class

    @property
    def field_names(self) -> list[str]:
        return [f"{self.name}.{field}" for field in self.encoder.field_names]

    def observe(self, batch: Batch, growth: Growth) -> None:
        pass

    def merge(self, other: Self) -> None:
        pass

    def settle(self, growth: Growth) -> np.ndarray:
        moved = np.arange(self.size)
        if not growth.update:
            self._read_table()
        return moved

    def _read_table(self) -> None:
        if isinstance(self.kind.data, str) and not self.kind.data:
            raise FieldwiseError(f"Side table {self.name!r} has no data. Give it a frame or a path.")
        table = open_table(self.kind.data)
        key = table.match([self.kind.key])[self.kind.key]
        self.encoder = self._encoder_class.plan(table, self.kind.columns, exclude=[key])
        self.encoder.learn(table.batches)
        self.index, self.keys, parts = KeyIndex(), pl.Series(dtype=pl.String), []
        for batch in table.batches([key, *self.encoder.sources]):
            texts = canonical(batch.cells(key).texts())
            batch = batch.take(np.flatnonzero((texts != "").to_numpy()))
            expected = self.index.size + np.arange(len(batch))
            repeated = self.index.add(keys_of(texts.filter(texts != ""))) != expected
            batch.cells(key).reject(repeated, "is there twice. A side table needs one row for each key.")
            self.keys.append(texts.filter(texts != "") + "")
            parts.append(self.encoder.encode(batch).flat())
        self.pool = end_to_end([*parts, Rows.of(np.empty(0), offsets=np.zeros(2))])
        self.size = self.encoder.n_features
        self.kind = replace(self.kind, columns=self.encoder.kinds())

    def rows_of(self, texts: pl.Series) -> np.ndarray:
        found = self.index.find(keys_of(canonical(texts)))
        return np.where(found < 0, self.index.size, found).astype(np.int32)

    def encode(self, batch: Batch) -> Rows:
        return Rows.shared(self.pool, self.rows_of(batch.cells(self.source).texts()))

    def feature_names(self) -> list[str]:
        return [f"{self.name}.{name}" for name in self.encoder.feature_names()]

    def describe(self) -> str:
        columns = ", ".join(f"{name} ({kind})" for name, kind, _, _ in self.encoder.describe())
        return f"{self.index.size:,} rows by {self.source}: {columns}"

    def state(self) -> dict[str, Any]:
        return {"encoder": self.encoder.state(), "keys": texts_state(self.keys), "pool": self.pool.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.encoder = self._encoder_class.from_state(state["encoder"])
        self.keys = texts_from(state["keys"])
        self.index, self.pool = KeyIndex(keys_of(self.keys)), Rows.of(**state["pool"])
        self.pool.check(self.encoder.n_features, len(self.encoder.field_names))
        self.size = self.encoder.n_features
