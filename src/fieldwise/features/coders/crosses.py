"""The coder for a pair of fields."""

from __future__ import annotations

from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features import kinds
from fieldwise.features.vocabulary import Vocabulary, VocabularyPolicy
from fieldwise.limits import MAX_LIST_LENGTH
from fieldwise.rows import Rows, offsets_of, ranges


class FieldPair:
    """Crosses two fields of encoded rows. Its keys are pairs of their features; a rare pair makes no entry."""

    def __init__(self, name: str, kind: kinds.Cross) -> None:
        self.name, self.kind = name, kind
        self.vocabulary = Vocabulary(kind.min_count)

    @property
    def size(self) -> int:
        return self.vocabulary.size

    def _pairs(self, fields: dict[str, Rows]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Offsets, keys and values of every pair of entries, one from each field."""
        left, right = (fields[name] for name in self.kind.fields)
        n_left, n_right = np.diff(left.offsets), np.diff(right.offsets)
        lengths = n_left * n_right
        if lengths.max(initial=0) > MAX_LIST_LENGTH:
            raise FieldwiseError(f"{self.name!r} makes over {MAX_LIST_LENGTH:,} pairs in a row. Cross shorter lists.")
        a = b = np.s_[:]
        if (lengths != 1).any():
            rows = np.repeat(np.arange(len(left)), lengths)
            in_left, in_right = np.divmod(ranges(np.zeros_like(lengths), lengths), n_right[rows])
            a, b = left.offsets[rows] + in_left, right.offsets[rows] + in_right
        keys = left.features[a].astype(np.int64) << 32 | right.features[b]
        return offsets_of(lengths), keys.view(np.uint64), left.values[a] * right.values[b]

    def _members(self) -> tuple[np.ndarray, np.ndarray]:
        keys = self.vocabulary.index.keys.view(np.int64)
        return keys >> 32, keys & 0xFFFFFFFF

    def follow(self, moved: np.ndarray) -> np.ndarray:
        """Renumber the pairs' members. Returns each pair's new number: −1 where a member was dropped."""
        left, right = (moved[member] for member in self._members())
        kept = (left >= 0) & (right >= 0)
        last_seen = self.vocabulary.state()["last_seen"]
        self.restore({"keys": (left << 32 | right)[kept].view(np.uint64), "last_seen": last_seen[kept]})
        return np.where(kept, np.cumsum(kept) - 1, -1)

    def observe(self, fields: dict[str, Rows], policy: VocabularyPolicy) -> None:
        self.vocabulary.count_keys(self._pairs(fields)[1], policy)

    def merge(self, other: FieldPair) -> None:
        self.vocabulary.merge(other.vocabulary)

    def encode(self, fields: dict[str, Rows]) -> Rows:
        offsets, keys, values = self._pairs(fields)
        return Rows.of(self.vocabulary.index.find(keys), values, offsets)

    def feature_names(self, members: list[str]) -> list[str]:
        return [f"{members[left]} × {members[right]}" for left, right in zip(*self._members(), strict=True)]

    def state(self) -> dict[str, Any]:
        return self.vocabulary.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.vocabulary.restore(state)
