"""What a model needs of its parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fieldwise.rows import Rows


class Scorer(Protocol):
    @property
    def n_features(self) -> int: ...

    @property
    def n_parameters(self) -> int: ...

    def score(self, rows: Rows, n_threads: int = 1) -> np.ndarray:
        """Float64 scores of shape (draws, rows)."""

    def state(self) -> dict[str, Any]:
        """Arrays and plain values, with the name of the class's family under "family"."""


@dataclass(frozen=True)
class Link:
    """Turns scores into predictions: the mean over draws of `name`(offset + scale · score)."""

    name: str  # identity, logistic or probit
    offset: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in ("identity", "logistic", "probit"):
            raise ValueError(f"unknown link {self.name!r}")

    def raw(self, scores: np.ndarray) -> np.ndarray:
        return self.offset + self.scale * scores

    def _each(self, scores: Any, maximum: Any = np.maximum) -> Any:
        raw = self.raw(scores)
        if self.name == "logistic":
            raw = 1 / (1 + np.exp(-maximum(raw, -700.0)))
        elif self.name == "probit":
            from scipy.special import ndtr

            raw = ndtr(raw)
        return raw

    def predict(self, scores: np.ndarray) -> np.ndarray:
        if scores.shape == (1, 1):  # Arithmetic on a float is far quicker than on an array of one.
            return np.array([self._each(scores.item(), max)])
        return mean_of_draws(self._each(scores))

    def decision(self, scores: np.ndarray) -> np.ndarray:
        """The raw score of a single draw; of several, the log odds of their mean probability."""
        if len(scores) == 1 or self.name == "identity":
            return mean_of_draws(self.raw(scores))
        chances = np.clip(self.predict(scores), 1e-300, 1 - 1e-16)
        return np.log(chances) - np.log1p(-chances)


def mean_of_draws(values: np.ndarray) -> np.ndarray:
    """Added in order: `mean(0)` would add one row's draws in another order than a batch's."""
    return values[0] if len(values) == 1 else sum(values[1:], values[0]) / len(values)
