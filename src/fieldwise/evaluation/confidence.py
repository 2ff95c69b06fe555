"""Metrics with their 95% confidence intervals, from each row's influence on them.

To first order a metric's error is the sum of its rows' influences, so its variance is the sum of their squares.
For the AUC that is DeLong's method. The influences on a difference of two metrics are the differences of theirs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from fieldwise.evaluation.outcomes import Outcomes

_SUREST = 1e-15


@dataclass(frozen=True)
class Estimate:
    value: float
    influences: np.ndarray

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.influences - other.influences)

    def margin(self, groups: np.ndarray | None = None) -> float | None:
        """Half the interval's width. Rows with the same one of `groups` count as one observation."""
        sums = self.influences if groups is None else np.bincount(np.unique_inverse(groups)[1], self.influences)
        n = len(sums)
        return float(stdtrit(n - 1, 0.975) * np.sqrt(np.square(sums).sum() * n / (n - 1))) if n > 1 else None


def _mean(values: np.ndarray, weights: np.ndarray) -> Estimate:
    mean = float(np.average(values, weights=weights))
    return Estimate(mean, weights * (values - mean) / weights.sum())


def _auc(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Estimate | None:
    positive, negative = weights * targets, weights * (1 - targets)
    if not (positive.any() and negative.any()):
        return None
    ranks = np.unique_inverse(predictions)[1]

    def share_below(masses: np.ndarray) -> np.ndarray:
        tied = np.bincount(ranks, masses)
        return ((np.cumsum(tied) - tied / 2) / masses.sum())[ranks]

    of_positives, of_negatives = _mean(share_below(negative), positive), _mean(1 - share_below(positive), negative)
    return Estimate(of_positives.value, of_positives.influences + of_negatives.influences)


def estimates(outcomes: Outcomes, task: str) -> dict[str, Estimate | None]:
    """The task's loss, and then a second metric."""
    predictions, targets, weights = outcomes.predictions, outcomes.targets, outcomes.weights
    if task == "regression":
        squares = _mean((predictions - targets) ** 2, weights)
        root = squares.value**0.5
        rmse = Estimate(root, squares.influences / (2 * root or 1))
        return {"rmse": rmse, "mae": _mean(np.abs(predictions - targets), weights)}
    chances = np.clip(predictions, _SUREST, 1 - _SUREST)
    losses = -(targets * np.log(chances) + (1 - targets) * np.log1p(-chances))
    return {"logloss": _mean(losses, weights), "auc": _auc(predictions, targets, weights)}
