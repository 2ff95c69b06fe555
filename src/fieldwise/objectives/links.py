"""Links, which turn a model's scores into predictions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

LARGEST_EXPONENT = 700.0  # exp of more overflows a float64
LOG_OF_ZERO = -2000.0  # finite, and yet its exponential is exactly 0 whatever score is added


def _logistic(raw: Any) -> Any:
    floor = max if type(raw) is float else np.maximum  # On one row, NumPy's would take longer than the scoring.
    return 1 / (1 + np.exp(-floor(raw, -LARGEST_EXPONENT)))


def _probit(raw: Any) -> Any:
    from scipy.special import ndtr  # slow to load

    return ndtr(raw)


def _exponential(raw: Any) -> Any:
    return np.exp(np.minimum(raw, LARGEST_EXPONENT, dtype=float))


def _softmax(raw: np.ndarray) -> np.ndarray:
    """Takes the shape (rows, classes). A copy in row order makes one row's sum that of any batch."""
    odds = np.exp(np.ascontiguousarray(raw - raw.max(-1, keepdims=True)))
    return odds / odds.sum(-1, keepdims=True)


# From a raw score, or an array of them, to the prediction.
INVERSE_LINKS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda raw: raw,
    "logistic": _logistic,
    "probit": _probit,
    "log": _exponential,
    "softmax": _softmax,
}


@dataclass(frozen=True)
class Link:
    """A prediction is the mean, over the model's draws, of the inverse link of offset + scale · score.

    Scores have the shape (draws, rows). Under softmax they have (classes, rows), and results (rows, classes).
    """

    name: str
    offset: Any = 0.0  # under softmax perhaps a list, with one for each class
    scale: float = 1.0
    low: float | None = None  # the ends of the targets' scale, between which predictions stay
    high: float | None = None
    # A calibration's (knot, side, tilt). Each adds tilt · max(side · (raw − knot), 0) to a raw score.
    bends: Sequence[Sequence[float]] = ()

    def __post_init__(self) -> None:
        if self.name not in INVERSE_LINKS:
            raise ValueError(f"unknown link {self.name!r}")
        if any(len(bend) != 3 or not np.isfinite(bend).all() for bend in self.bends):
            raise ValueError("each bend of a link should be three numbers")

    def shifted(self, shift: Any) -> Link:
        """Gives the link that adds `shift` to every score."""
        return replace(self, offset=np.add(self.offset, self.scale * shift).tolist())

    def covering(self, lowest: float, highest: float) -> Link:
        """Gives the link without an end that targets of this range have shown to be none."""
        low = self.low if self.low is not None and self.low <= lowest else None
        return replace(self, low=low, high=self.high if self.high is not None and highest <= self.high else None)

    def raw(self, scores: Any) -> Any:
        return self.offset + self.scale * scores

    def bent(self, raw: Any) -> Any:
        floor = max if type(raw) is float else np.maximum
        return (
            raw + sum(tilt * floor(side * (raw - knot), 0.0) for knot, side, tilt in self.bends) if self.bends else raw
        )

    def clipped(self, predictions: np.ndarray) -> np.ndarray:
        if self.low is not None:
            predictions = np.maximum(predictions, self.low)
        return predictions if self.high is None else np.minimum(predictions, self.high)

    def predict(self, scores: np.ndarray) -> np.ndarray:
        inverse = INVERSE_LINKS[self.name]
        if scores.shape == (1, 1):  # Arithmetic on a float is far quicker than on an array of one.
            return self.clipped(np.array([inverse(self.bent(self.raw(scores.item())))]))
        if self.name == "softmax":
            return inverse(self.decision(scores))
        return self.clipped(mean_of_draws(inverse(self.bent(self.raw(scores)))))

    def decision(self, scores: np.ndarray) -> np.ndarray:
        """Gives the raw score of a single draw or of each class, and of several draws their mean's log odds."""
        if self.name == "softmax":
            return self.raw(scores.T)
        if len(scores) == 1 or self.name == "identity":
            return mean_of_draws(self.bent(self.raw(scores)))
        chances = np.clip(self.predict(scores), 1e-300, 1 - 1e-16)
        return np.log(chances) - np.log1p(-chances)


def mean_of_draws(values: np.ndarray) -> np.ndarray:
    """Adds the draws in order: `mean(0)` would add one row's in another order than a batch's."""
    return values[0] if len(values) == 1 else sum(values[1:], values[0]) / len(values)
