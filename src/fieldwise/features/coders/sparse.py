"""The coder for rows that come already encoded: libsvm and libffm text, and sparse matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fieldwise.checks import check_array
from fieldwise.errors import FieldwiseError
from fieldwise.features.coders.base import Coder
from fieldwise.features.kinds import Kind
from fieldwise.features.vocabulary import Vocabulary, VocabularyPolicy
from fieldwise.kernels import sparse_text
from fieldwise.rows import Rows
from fieldwise.tables.table import Batch, SparseEntries

ID_BITS = np.uint64(sparse_text.ID_BITS)


@dataclass(frozen=True)
class Sparse(Kind):
    tag = "sparse"


def rows_of(entries: SparseEntries, features: np.ndarray, values: np.ndarray, fields: np.ndarray) -> Rows:
    """Makes rows from what each of the distinct entries is encoded as."""
    distinct = Rows.of(features, values, entries.offsets, fields)
    features, fields, values = entries.per_entry(distinct.features, distinct.fields, distinct.values)
    rows = Rows(distinct.offsets, features, fields, values)
    return rows.sorted_by(rows.fields)


class SparseCoder(Coder[Sparse]):
    """Compacts ids, and divides each feature by its largest size in the first pass, where that is above 1.

    A feature is an id within a field: that undoes hash collisions between fields, and lets one thread update it.
    """

    def __init__(self, name: str = "features", kind: Sparse | None = None) -> None:
        super().__init__(name, Sparse())
        self.vocabulary = Vocabulary(min_count=1)
        self.width: int | None = None  # the number of columns, for a matrix
        self.column_fields = np.empty(0, np.uint16)  # the field of each of them, if they are grouped
        self.group_names: list[str] = []
        self.fields = np.zeros(1, np.int64)  # the numbers that the input gives its fields
        self.scales = self._largest = np.empty(0, np.float32)

    @property
    def sources(self) -> list[str]:
        return []

    @property
    def field_names(self) -> list[str]:
        return [self.group_names[field] if self.group_names else str(field) for field in self.fields]

    def _keys(self, batch: Batch) -> np.ndarray:
        assert batch.sparse is not None
        ids, fields = batch.sparse.ids, batch.sparse.fields
        if len(self.column_fields):
            fields = self.column_fields.take(ids, mode="clip")
        elif self.size and self.fields.any() and not batch.sparse.has_fields:
            raise FieldwiseError(f"{batch.place(0)} has no fields, but the model was trained on libffm text. Add them.")
        elif self.size and not self.fields.any() and fields.any():
            raise FieldwiseError(f"{batch.place(0)} has fields, but the model was trained without any. Remove them.")
        keys = fields.astype(np.uint64)
        keys <<= ID_BITS
        keys |= ids.view(np.uint64)
        return keys

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        assert batch.sparse is not None
        keys = self._keys(batch)
        self.vocabulary.count_keys(keys, policy, batch.sparse.counts)
        if len(large := np.flatnonzero(np.abs(batch.sparse.values) > 1)):
            self._largest = np.pad(self._largest, (0, self.vocabulary.index.size - len(self._largest)))
            np.maximum.at(self._largest, self.vocabulary.index.find(keys[large]), np.abs(batch.sparse.values[large]))

    def merge(self, other: Self) -> None:
        found = self.vocabulary.merge(other.vocabulary)
        self._largest = np.pad(self._largest, (0, self.vocabulary.index.size - len(self._largest)))
        np.maximum.at(self._largest, found[: len(other._largest)], other._largest)

    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        keys = self.vocabulary.index.keys
        fields = np.unique(keys >> ID_BITS).astype(np.int64)
        if not policy.update and len(fields):
            self.fields = fields
        elif len(new := np.setdiff1d(fields, self.fields)):
            raise FieldwiseError(f"Field {new[0]} is new, and a model cannot gain fields. Train a new model.")
        scales = np.maximum(np.pad(self._largest, (0, len(keys) - len(self._largest))), 1)
        scales[: self.size] = self.scales
        # Rows sorted by field, or else by id, then stay sorted by feature.
        moved = self.vocabulary.end_pass(policy, order=keys >> ID_BITS if len(self.fields) > 1 else keys)
        found = self.vocabulary.index.find(keys)
        self.size, self._largest = self.vocabulary.size, np.empty(0, np.float32)
        self.scales = np.empty(self.size, np.float32)
        self.scales[found[found >= 0]] = scales[found >= 0]
        return moved

    def encode(self, batch: Batch) -> Rows:
        assert batch.sparse is not None
        keys = self._keys(batch)
        features, values = self.vocabulary.index.find(keys), batch.sparse.values
        if len(values) < self.size or self.scales.max(initial=1) > 1:  # whichever pass is shorter
            values = values / self.scales[features]  # an unknown id (−1) is dropped later
        fields: np.ndarray = keys.view(np.uint16)[3::4]  # each key's highest 16 bits
        if self.fields[-1] >= len(self.fields):
            fields = np.searchsorted(self.fields, fields)
        return rows_of(batch.sparse, features, values, fields)

    def feature_fields(self) -> np.ndarray:
        """Gives the field of each feature, as encoded rows number them."""
        return np.searchsorted(self.fields, (self.vocabulary.index.keys >> ID_BITS).astype(np.int64))

    def feature_names(self) -> list[str]:
        fields, ids = (part.tolist() for part in np.divmod(self.vocabulary.index.keys, np.uint64(1) << ID_BITS))
        if self.width is not None:
            return [f"x{id_}" for id_ in ids]
        return [f"{field}:{id_}" if self.fields.any() else str(id_) for field, id_ in zip(fields, ids, strict=True)]

    def describe(self) -> str:
        n_scaled = np.count_nonzero(self.scales > 1)
        scaled = f"; {n_scaled:,} scaled to at most 1" if n_scaled else ""
        return f"{self.size:,} ids in {len(self.fields):,} field{'s' * (len(self.fields) > 1)}{scaled}"

    def state(self) -> dict[str, Any]:
        saved = ("width", "column_fields", "group_names", "fields", "scales")
        return {"vocabulary": self.vocabulary.state()} | {name: getattr(self, name) for name in saved}

    def restore(self, state: dict[str, Any]) -> None:
        self.vocabulary.restore(state["vocabulary"])
        self.width, self.column_fields, self.group_names = (
            state["width"],
            state["column_fields"],
            state["group_names"],
        )
        self.size, self.fields, self.scales = self.vocabulary.size, state["fields"], state["scales"]
        check_array("the scales of sparse features", self.scales, np.float32, self.size)
        check_array("the fields of sparse rows", self.fields, np.int64, None)
        check_array("the fields of a matrix", self.column_fields, np.uint16, self.width if self.group_names else 0)
        used = (self.vocabulary.index.keys >> ID_BITS).astype(np.int64)
        if not (len(self.fields) and (np.diff(self.fields) > 0).all() and np.isin(used, self.fields).all()):
            raise ValueError("the fields of sparse rows do not fit their features")
        if self.group_names and max(self.fields[-1], self.column_fields.max()) >= len(self.group_names):
            raise ValueError("a matrix has more fields than names for them")
        if not (self.scales >= 1).all():
            raise ValueError("the scales of sparse features are not all 1 or more")
