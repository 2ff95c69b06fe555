"""The parameters of a linear model, FM or FFM for several classes. kernels/sgd/multiclass.py has its equation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.checks import check_array
from fieldwise.kernels.memory import aligned_zeros, padded
from fieldwise.kernels.sgd import multiclass
from fieldwise.kernels.simd import Lanes
from fieldwise.kernels.team import run_each
from fieldwise.limits import MAX_FIELDS
from fieldwise.rows import Rows

_ENTRIES_PER_CALL = 2**16
_NO_DROPOUT = np.ones(1, np.float32)


def padded_classes(n_classes: int) -> int:
    return -(-n_classes // multiclass.CLASS_LANES) * multiclass.CLASS_LANES


@dataclass(frozen=True)
class Multiclass:
    """Each class has a bias, weights and a weight for each factor, and all share the vectors. Padding is zero."""

    head: np.ndarray  # (1 + padded factors, padded classes): the biases, and then each factor's weights
    weights: np.ndarray  # (features, padded classes)
    factors: np.ndarray  # (features, fields or 1, padded factors)
    n_classes: int
    n_factors: int
    field_aware: bool = False

    @classmethod
    def zeros(cls, n_features: int, n_classes: int, n_factors: int, n_fields: int | None = None) -> Multiclass:
        """An FFM if `n_fields` is given."""
        k, n_padded = padded(n_factors), padded_classes(n_classes)
        tables = aligned_zeros(n_features, n_padded), aligned_zeros(n_features, n_fields or 1, k)
        return cls(aligned_zeros(1 + k, n_padded), *tables, n_classes, n_factors, bool(n_fields))

    @property
    def n_features(self) -> int:
        return len(self.weights)

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    @property
    def n_parameters(self) -> int:
        per_feature = self.n_classes + self.factors.shape[1] * self.n_factors
        return (1 + self.n_factors) * self.n_classes + self.n_features * per_feature

    def check(self, n_features: int, n_fields: int) -> None:
        k, n_padded = padded(self.n_factors), padded_classes(self.n_classes)
        check_array("the head", self.head, np.float32, 1 + k, n_padded)
        check_array("the weights", self.weights, np.float32, n_features, n_padded)
        check_array("the factors", self.factors, np.float32, n_features, n_fields if self.field_aware else 1, k)

    def score(self, rows: Rows, n_threads: int = 1) -> np.ndarray:
        """Gives the shape (classes, rows)."""
        (n_features, n_vectors, k), n_padded = self.factors.shape, self.weights.shape[1]
        rows.check(n_features, n_vectors if self.field_aware else MAX_FIELDS)
        tables = multiclass.Tables(self.weights, self.factors.reshape(n_features, n_vectors * k), self.field_aware)
        scores = np.empty((len(rows), n_padded), np.float32)

        def fill(span: tuple[int, int]) -> None:
            part = rows if span == (0, len(rows)) else rows.slice(*span)
            part = part.flat()
            entries = multiclass.Entries(part.features, part.fields, part.values, _NO_DROPOUT)
            scratch = (np.empty(size, np.float32) for size in (n_vectors**2 * k, k))
            multiclass.score(part.offsets, entries, tables, self.head.ravel(), Lanes(k), *scratch, scores[slice(*span)])

        run_each(fill, [(0, 1)] if len(rows) == 1 else rows.spans(_ENTRIES_PER_CALL), n_threads)
        return scores[:, : self.n_classes].T.astype(np.float64)

    def state(self) -> dict[str, Any]:
        return {
            "family": "multiclass",
            "field_aware": self.field_aware,
            "head": self.head[: 1 + self.n_factors, : self.n_classes],
            "weights": self.weights[:, : self.n_classes],
            "factors": self.factors[..., : self.n_factors],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Multiclass:
        (n_features, n_fields, n_factors), n_classes = state["factors"].shape, state["weights"].shape[1]
        model = cls.zeros(n_features, n_classes, n_factors, n_fields if state["field_aware"] else None)
        model.head[: 1 + n_factors, :n_classes] = state["head"].reshape(1 + n_factors, n_classes)
        model.weights[:, :n_classes] = state["weights"].reshape(n_features, n_classes)
        model.factors[..., :n_factors] = state["factors"]
        return model
