"""Encoded rows inside the graph. Rows are padded to one length with entries of value 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fieldwise.interop.onnx_export.graph import Tensor


@dataclass(frozen=True)
class Entries:
    features: Tensor  # (rows, length), int64
    values: Tensor  # (rows, length), double

    @classmethod
    def one_hot(cls, features: Tensor) -> Entries:
        return cls(features, features.filled(1.0))

    @classmethod
    def where_found(cls, features: Tensor, values: Tensor) -> Entries:
        """The feature −1 makes no entry."""
        return cls(features.apply("Max", 0), (features < 0).where(0.0, values))

    def times(self, table: Tensor) -> Tensor:
        """x_j · table[j] for a table of shape (features, width): doubles of shape (rows, length, width)."""
        return table[self.features].to(float) * self.values.with_axis(2)


class Encoded(Protocol):
    entries: Entries  # of all fields
    fields: Tensor  # the field of each

    def sum_by_field(self, terms: Callable[[Entries], Tensor]) -> Tensor:
        """(rows, length, width) → (rows, fields, width)"""


class ByField:
    """Rows whose fields are known when the graph is built."""

    def __init__(self, parts: Sequence[Entries]) -> None:
        self.parts, self.graph = parts, parts[0].features.graph
        concat = self.graph.concat
        self.entries = Entries(concat([part.features for part in parts]), concat([part.values for part in parts]))
        self.fields = concat([part.features.filled(field) for field, part in enumerate(parts)])

    def sum_by_field(self, terms: Callable[[Entries], Tensor]) -> Tensor:
        return self.graph.concat([terms(part).sum(1, keep=True) for part in self.parts])


@dataclass
class WithFields:
    """Rows whose entries say which field they are in."""

    entries: Entries
    fields: Tensor
    n_fields: int

    def sum_by_field(self, terms: Callable[[Entries], Tensor]) -> Tensor:
        belongs = self.fields.with_axis(1).equals(np.arange(self.n_fields)[:, None]).to(float)
        return belongs @ terms(self.entries)
