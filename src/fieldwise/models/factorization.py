"""The parameters of the linear model, the FM and the FFM."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.checks import check_array
from fieldwise.kernels.memory import aligned_zeros, padded
from fieldwise.kernels.sgd import ffm, fm
from fieldwise.kernels.simd import Lanes
from fieldwise.kernels.team import run_each
from fieldwise.limits import MAX_FIELDS
from fieldwise.rows import Rows

_ENTRIES_PER_CALL = 2**17


@dataclass(frozen=True)
class Factorization:
    """One or more draws of a bias, weights and factors. All are float32 and contiguous."""

    bias: np.ndarray  # (draws,)
    weights: np.ndarray  # (draws, features)
    factors: np.ndarray  # (draws, features, fields or 1, padded(n_factors)); the padding is zero
    n_factors: int
    field_aware: bool = False

    @classmethod
    def zeros(cls, n_features: int, n_factors: int, n_fields: int | None = None, n_draws: int = 1) -> Factorization:
        """An FFM if `n_fields` is given."""
        factors = aligned_zeros(n_draws, n_features, n_fields or 1, padded(n_factors))
        return cls(aligned_zeros(n_draws), aligned_zeros(n_draws, n_features), factors, n_factors, bool(n_fields))

    @property
    def n_features(self) -> int:
        return self.weights.shape[1]

    @property
    def n_outputs(self) -> int:
        return 1

    @property
    def n_parameters(self) -> int:
        return self.bias.size + self.weights.size * (1 + self.factors.shape[2] * self.n_factors)

    def terms(self, rows: Rows, n_threads: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The linear term and the pair term, each of shape (draws, rows)."""
        _, _, n_fields, k = self.factors.shape
        rows.check(self.n_features, n_fields if self.field_aware else MAX_FIELDS)
        linear, pairs = np.empty((2, len(self.bias), len(rows)))

        def fill(span: tuple[int, int]) -> None:
            part = rows.slice(*span).flat()
            if self.field_aware:
                part = part.sorted_by(part.fields)
                scratch = np.empty((n_fields, n_fields * k), np.float32), np.empty(n_fields, np.int64)
            for draw, (weights, factors) in enumerate(zip(self.weights, self.factors, strict=True)):
                out = linear[draw, span[0] : span[1]], pairs[draw, span[0] : span[1]]
                if self.field_aware:
                    ffm.score(
                        part.offsets,
                        part.features,
                        part.fields,
                        part.values,
                        weights,
                        factors,
                        Lanes(k),
                        *scratch,
                        *out,
                    )
                else:
                    fm.score(part.offsets, part.features, part.values, weights, factors, Lanes(k), *out)

        run_each(fill, rows.spans(_ENTRIES_PER_CALL), n_threads)
        return linear, pairs

    def score(self, rows: Rows, n_threads: int = 1) -> np.ndarray:
        linear, pairs = self.terms(rows, n_threads)
        return self.bias[:, None] + linear + pairs

    def check(self, n_features: int, n_fields: int) -> None:
        n_draws = max(len(self.bias), 1)
        n_vectors = n_fields if self.field_aware else 1
        check_array("the bias", self.bias, np.float32, n_draws)
        check_array("the weights", self.weights, np.float32, n_draws, n_features)
        check_array("the factors", self.factors, np.float32, n_draws, n_features, n_vectors, padded(self.n_factors))

    def state(self) -> dict[str, Any]:
        return {
            "family": "factorization",
            "field_aware": self.field_aware,
            "bias": self.bias,
            "weights": self.weights,
            "factors": self.factors[..., : self.n_factors],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Factorization:
        n_draws, n_features, n_fields, n_factors = state["factors"].shape
        model = cls.zeros(n_features, n_factors, n_fields if state["field_aware"] else None, n_draws)
        model.bias[:] = state["bias"].reshape(n_draws)
        model.weights[:] = state["weights"].reshape(n_draws, n_features)
        model.factors[..., :n_factors] = state["factors"]
        return model
