"""Links, which turn a model's scores into predictions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_LARGEST_EXPONENT = 700.0  # exp of more overflows a float64


def _logistic(raw: Any) -> Any:
    floor = max if type(raw) is float else np.maximum  # On one row, NumPy's would take longer than the scoring.
    return 1 / (1 + np.exp(-floor(raw, -_LARGEST_EXPONENT)))


def _probit(raw: Any) -> Any:
    from scipy.special import ndtr  # slow to load

    return ndtr(raw)


# From a raw score, or an array of them, to the prediction.
INVERSE_LINKS: dict[str, Callable[[Any], Any]] = {"identity": lambda raw: raw, "logistic": _logistic, "probit": _probit}


@dataclass(frozen=True)
class Link:
    """A prediction is the mean, over the model's draws, of the inverse link of offset + scale · score."""

    name: str
    offset: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in INVERSE_LINKS:
            raise ValueError(f"unknown link {self.name!r}")

    def raw(self, scores: Any) -> Any:
        return self.offset + self.scale * scores

    def predict(self, scores: np.ndarray) -> np.ndarray:
        """Takes scores of shape (draws, rows) to a prediction for each row."""
        inverse = INVERSE_LINKS[self.name]
        if scores.shape == (1, 1):  # Arithmetic on a float is far quicker than on an array of one.
            return np.array([inverse(self.raw(scores.item()))])
        return mean_of_draws(inverse(self.raw(scores)))

    def decision(self, scores: np.ndarray) -> np.ndarray:
        """Gives the raw score of a single draw, and of several the log odds of their mean probability."""
        if len(scores) == 1 or self.name == "identity":
            return mean_of_draws(self.raw(scores))
        chances = np.clip(self.predict(scores), 1e-300, 1 - 1e-16)
        return np.log(chances) - np.log1p(-chances)


def mean_of_draws(values: np.ndarray) -> np.ndarray:
    """Adds the draws in order: `mean(0)` would add one row's in another order than a batch's."""
    return values[0] if len(values) == 1 else sum(values[1:], values[0]) / len(values)
