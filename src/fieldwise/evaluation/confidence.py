"""Metrics with their 95% confidence intervals, from each row's influence on them.

To first order a metric's error is the sum of its rows' influences, so its variance is the sum of their squares.
For the AUC that is DeLong's method. The influences on a difference of two metrics are the differences of theirs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from fieldwise.errors import FieldwiseError
from fieldwise.evaluation.metrics import BY_ROW
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.objectives import Objective
from fieldwise.objectives.queries import Queries

_STEP = 1e-6  # relative, for a derivative by finite differences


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


def _loss(objective: Objective, outcomes: Outcomes) -> Estimate:
    """By the delta method, as what is reported may be a function of the mean loss, such as its root."""
    losses, weights = objective.weighted_losses(outcomes.predictions, outcomes.observed)
    if not weights.any():
        raise FieldwiseError("No query among the rows to measure on has a relevant row. Give rows that have some.")
    mean = _mean(losses, weights)
    below, value, above = (objective.reported(mean.value * (1 + step)) for step in (-_STEP, 0, _STEP))
    return Estimate(value, mean.influences * (above - below) / (2 * _STEP * mean.value or 1))


def _second(name: str, outcomes: Outcomes) -> Estimate | None:
    predictions, targets, weights = outcomes.predictions, outcomes.targets, outcomes.weights
    if name == "auc":
        return _auc(predictions, targets, weights)
    if name == "map":
        queries = Queries.of(predictions, outcomes.observed)
        return _mean(*queries.by_row(queries.average_precision()))
    return _mean(BY_ROW[name](predictions, targets), weights)


def estimates(outcomes: Outcomes, objective: Objective) -> dict[str, Estimate | None]:
    """Gives the objective's loss, and then its second metric."""
    second = objective.second_metric
    return {objective.loss_metric: _loss(objective, outcomes), second: _second(second, outcomes)}
