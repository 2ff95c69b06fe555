"""The coder for a cross of two to four fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.features import kinds
from fieldwise.features.vocabulary import Vocabulary, VocabularyPolicy
from fieldwise.limits import MAX_LIST_LENGTH
from fieldwise.rows import Rows, offsets_of, ranges

Spans = Mapping[str, tuple[int, int]]  # by field: the first of the features that it can have, and their number
_MOST_KEYS = 2**63


class FieldCross:
    """Crosses fields of encoded rows. A rare combination of their features makes no entry.

    A combination's key is a number with one digit for each field: Σ (feature − first) · multiplier. Two features
    always fit in 64 bits. More do only when each counts from its field's first, in the base of its field's size.
    """

    def __init__(self, name: str, kind: kinds.Cross) -> None:
        self.name, self.kind = name, kind
        self.vocabulary = Vocabulary(kind.min_count)
        self.firsts, self.multipliers = [0] * len(kind.fields), [2**32] + [1] * (len(kind.fields) - 1)

    @property
    def size(self) -> int:
        return self.vocabulary.size

    def _keys(self, members: Sequence[np.ndarray]) -> np.ndarray:
        keys = np.zeros(len(members[0]), np.int64)
        for features, first, multiplier in zip(members, self.firsts, self.multipliers, strict=True):
            keys += (features.astype(np.int64) - first) * multiplier
        return keys.view(np.uint64)

    def _members(self) -> list[np.ndarray]:
        """Gives, for each field, its feature in each known combination."""
        members, rest = [], self.vocabulary.index.keys.view(np.int64)
        for first, multiplier in zip(self.firsts, self.multipliers, strict=True):
            digits, rest = np.divmod(rest, multiplier)
            members.append(first + digits)
        return members

    def _combinations(self, fields: Mapping[str, Rows]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gives the offsets, keys and values of all combinations of entries, with one from each field."""
        parts = [fields[name] for name in self.kind.fields]
        counts = [np.diff(part.offsets) for part in parts]
        picks: list[Any] = [np.s_[:]] * len(parts)
        lengths = counts[0]
        if any((count != 1).any() for count in counts):
            if np.prod(counts, axis=0, dtype=float).max() > MAX_LIST_LENGTH:
                what = "pairs" if len(parts) == 2 else "combinations"
                raise FieldwiseError(
                    f"{self.name!r} makes over {MAX_LIST_LENGTH:,} {what} in a row. Cross shorter lists."
                )
            lengths = np.prod(counts, axis=0)
            rows, rest = np.repeat(np.arange(len(lengths)), lengths), ranges(np.zeros_like(lengths), lengths)
            for i in reversed(range(len(parts))):  # The last field's entry changes fastest.
                rest, within = np.divmod(rest, counts[i][rows])
                picks[i] = parts[i].offsets[rows] + within
        keys = self._keys([part.features[pick] for part, pick in zip(parts, picks, strict=True)])
        values = prod(part.values[pick] for part, pick in zip(parts, picks, strict=True))
        return offsets_of(lengths), keys, np.asarray(values)

    def follow(self, moved: np.ndarray, spans: Spans) -> np.ndarray:
        """Follows its fields' features to their new numbers. Gives each combination's: −1 if a member was dropped."""
        members = [moved[features] for features in self._members()]
        if len(members) > 2:
            self._set_digits(spans)
        kept = np.all([features >= 0 for features in members], axis=0)
        last_seen = self.vocabulary.state()["last_seen"]
        self.vocabulary.restore({"keys": self._keys(members)[kept], "last_seen": last_seen[kept]})
        return np.where(kept, np.cumsum(kept) - 1, -1)

    def _set_digits(self, spans: Spans) -> None:
        sizes = [max(int(spans[name][1]), 1) for name in self.kind.fields]
        if prod(sizes) >= _MOST_KEYS:
            raise FieldwiseError(
                f"The fields of {quoted(self.name)} have too many values to cross: their product is over 2^63. "
                "Cross fewer fields, or give them a higher min_count."
            )
        self.firsts = [int(spans[name][0]) for name in self.kind.fields]
        self.multipliers = [prod(sizes[i + 1 :]) for i in range(len(sizes))]

    def observe(self, fields: Mapping[str, Rows], policy: VocabularyPolicy) -> None:
        self.vocabulary.count_keys(self._combinations(fields)[1], policy)

    def merge(self, other: FieldCross) -> None:
        self.vocabulary.merge(other.vocabulary)

    def encode(self, fields: Mapping[str, Rows]) -> Rows:
        offsets, keys, values = self._combinations(fields)
        return Rows.of(self.vocabulary.index.find(keys), values, offsets)

    def feature_names(self, members: list[str]) -> list[str]:
        return [" × ".join(members[feature] for feature in features) for features in zip(*self._members(), strict=True)]

    def check(self, spans: Spans) -> None:
        """Raises a ValueError unless every combination has one feature of each of its fields."""
        for name, features in zip(self.kind.fields, self._members(), strict=True):
            first, size = spans[name]
            if ((features < first) | (features >= first + size)).any():
                raise ValueError(f"the cross {quoted(self.name)} has features that are not of {quoted(name)}")

    def state(self) -> dict[str, Any]:
        digits = {"firsts": self.firsts, "multipliers": self.multipliers} if len(self.firsts) > 2 else {}
        return self.vocabulary.state() | digits

    def restore(self, state: dict[str, Any]) -> None:
        self.vocabulary.restore(state)
        if (order := len(self.kind.fields)) > 2:
            self.firsts, self.multipliers = list(state["firsts"]), list(state["multipliers"])
            if len(self.firsts) != order or len(self.multipliers) != order or min(self.multipliers) < 1:
                raise IndexError("the digits of a cross do not fit its fields")
