"""The coder that joins a table of users or items by key."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Generic, Self, TypeVar

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.features import kinds
from fieldwise.features.coders.base import Coder
from fieldwise.features.feature_space import FeatureSpace
from fieldwise.features.vocabulary import (
    KeyIndex,
    VocabularyPolicy,
    copied,
    keys_of,
    texts_from,
    texts_state,
    value_keys,
)
from fieldwise.rows import Rows, end_to_end
from fieldwise.tables.sources import open_table
from fieldwise.tables.spelling import UNSETTLED, Spelling
from fieldwise.tables.table import Batch, Table

Space = TypeVar("Space", bound=FeatureSpace)


class SideTableCoder(Coder[kinds.SideTable], Generic[Space]):
    """Encodes its table once, and looks rows up by key. A key that the table lacks gets no entries."""

    encoder: Space  # of the table's other columns

    def __init__(self, name: str, kind: kinds.SideTable) -> None:
        super().__init__(name, kind)
        self.source = kind.source or kind.key

    @property
    def field_names(self) -> list[str]:
        return [f"{self.name}.{field}" for field in self.encoder.field_names]

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        pass

    def merge(self, other: Self) -> None:
        pass

    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        moved = np.arange(self.size)
        self.size = self.encoder.n_features
        return moved

    def open_table(self) -> tuple[Table, str]:
        """The table, and its name for the key column."""
        if isinstance(self.kind.data, str) and not self.kind.data:
            raise FieldwiseError(f"Side table {self.name!r} has no data. Give it a frame or a path.")
        table = open_table(self.kind.data)
        return table, table.match([self.kind.key])[self.kind.key]

    def read_table(self, table: Table, key: str, encoder: Space) -> None:
        """Have `encoder` learn the table, and keep the encoded row of each key."""
        encoder.learn(table.batches)
        self.encoder, self.index, self.keys = encoder, KeyIndex(), pl.Series(dtype=pl.String)
        keys = pl.concat([self.keys, *(batch.cells(key).texts() for batch in table.batches([key]))])
        # A key that looks like the others names a row, also where no key is empty.
        self.spelling, parts = UNSETTLED.suited_to(UNSETTLED.of_all(keys).extend_constant("", 1)), []
        for batch in table.batches([key, *encoder.sources]):
            texts = self.spelling.of_all(batch.cells(key).ids())
            has_key = texts != ""
            batch, texts = batch.take(np.flatnonzero(has_key.to_numpy())), texts.filter(has_key)
            expected = self.index.size + np.arange(len(batch))
            repeated = self.index.add(keys_of(texts)) != expected
            batch.cells(key).reject(repeated, "is there twice. A side table needs one row for each key.")
            self.keys.append(copied(texts))
            parts.append(encoder.encode(batch).flat())
        row_for_unknown_keys = Rows.of(np.empty(0), offsets=np.zeros(2))
        self.pool = end_to_end([*parts, row_for_unknown_keys])
        self.kind = replace(self.kind, columns=encoder.kinds())

    def rows_of(self, texts: pl.Series) -> np.ndarray:
        found = self.index.find(value_keys(texts, self.spelling))
        return np.where(found < 0, self.index.size, found).astype(np.int32)

    def encode(self, batch: Batch) -> Rows:
        return Rows.shared(self.pool, self.rows_of(batch.cells(self.source).ids()))

    def feature_names(self) -> list[str]:
        return [f"{self.name}.{name}" for name in self.encoder.feature_names()]

    def describe(self) -> str:
        columns = ", ".join(f"{name} ({kind})" for name, kind, _, _ in self.encoder.describe())
        return f"{self.index.size:,} rows by {self.source}: {columns}"

    def state(self) -> dict[str, Any]:
        keys = {"keys": texts_state(self.keys), "spelling": self.spelling.state()}
        return {"encoder": self.encoder.state(), "pool": self.pool.state()} | keys

    def restore(self, state: dict[str, Any]) -> None:
        """The state under "encoder" is restored by whoever set `self.encoder`."""
        self.keys, self.spelling = texts_from(state["keys"]), Spelling.from_state(state["spelling"])
        self.index, self.pool = KeyIndex(keys_of(self.keys)), Rows.of(**state["pool"])
        self.pool.check(self.encoder.n_features, len(self.encoder.field_names))
        if not len(self.keys) == self.index.size == len(self.pool) - 1:
            raise ValueError("a side table's keys do not fit its rows")
        self.size = self.encoder.n_features
