"""A factorization that scores as the tool that trained it does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.models.factorization import Factorization
from fieldwise.rows import Rows


@dataclass(frozen=True)
class Foreign(Factorization):
    """score = clip(b + r^linear_power · linear term + r^pair_power · pair term),   r = 1 / Σ x²"""

    linear_power: float = 0.0
    pair_power: float = 0.0
    clip: tuple[float, float] | None = None

    def scales(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """What each row's linear term and pair term are multiplied by."""
        squares = np.bincount(rows.row_of_entries(), np.square(rows.values, dtype=float), len(rows))
        r = 1 / np.where(squares > 0, squares, 1)  # a row of zeros scores as the bias
        return r**self.linear_power, r**self.pair_power

    def terms(self, rows: Rows, n_threads: int = 1) -> tuple[np.ndarray, np.ndarray]:
        (linear, pairs), (linear_scale, pair_scale) = super().terms(rows, n_threads), self.scales(rows)
        return linear * linear_scale, pairs * pair_scale

    def score(self, rows: Rows, n_threads: int = 1) -> np.ndarray:
        scores = super().score(rows, n_threads)
        return scores.clip(*self.clip) if self.clip else scores

    def state(self) -> dict[str, Any]:
        rules = {"linear_power": self.linear_power, "pair_power": self.pair_power, "clip": self.clip}
        return super().state() | {"family": "foreign"} | rules

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Foreign:
        return cls(
            **vars(Factorization.from_state(state)),
            linear_power=state["linear_power"],
            pair_power=state["pair_power"],
            clip=state["clip"] and tuple(state["clip"]),
        )
