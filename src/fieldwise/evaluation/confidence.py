"""Metrics with their 95% confidence intervals, from each row's influence on them.

To first order a metric's error is the sum of its rows' influences, so its variance is the sum of their squares.
For the AUC that is DeLong's method. The influences on a difference of two metrics are the differences of theirs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from fieldwise.errors import FieldwiseError
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.objectives import Binary, Objective, SquaredError
from fieldwise.objectives.metrics import (
    BY_ROW,
    OF_QUERIES,
    auc_by_group,
    by_query,
    calibration_bins,
    is_in_top,
    metrics_of,
)
from fieldwise.objectives.queries import TOP, Queries

_STEP = 1e-6  # relative, for a derivative by finite differences


@dataclass(frozen=True)
class Estimate:
    value: float
    influences: np.ndarray

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.influences - other.influences)

    def __truediv__(self, other: Estimate) -> Estimate:
        ratio = self.value / other.value
        return Estimate(ratio, (self.influences - ratio * other.influences) / other.value)

    def margin(self, groups: np.ndarray | None = None) -> float | None:
        """Half the interval's width. Rows with the same one of `groups` count as one observation."""
        sums = self.influences if groups is None else np.bincount(np.unique_inverse(groups)[1], self.influences)
        n = len(sums)
        return float(stdtrit(n - 1, 0.975) * np.sqrt(np.square(sums).sum() * n / (n - 1))) if n > 1 else None


def mean_of(values: np.ndarray, weights: np.ndarray) -> Estimate:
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

    of_positives, of_negatives = mean_of(share_below(negative), positive), mean_of(1 - share_below(positive), negative)
    return Estimate(of_positives.value, of_positives.influences + of_negatives.influences)


def _loss(objective: Objective, outcomes: Outcomes) -> Estimate:
    """By the delta method, as what is reported may be a function of the mean loss, such as its root."""
    losses, weights = objective.weighted_losses(outcomes.predictions, outcomes.observed)
    if not weights.any():
        raise FieldwiseError("No query among the rows to measure on has a relevant row. Give rows that have some.")
    mean = mean_of(losses, weights)
    below, value, above = (objective.reported(mean.value * (1 + step)) for step in (-_STEP, 0, _STEP))
    return Estimate(value, mean.influences * (above - below) / (2 * _STEP * mean.value or 1))


def _beside_constant(objective: Objective, outcomes: Outcomes) -> Estimate:
    """The constant is the targets' mean. That minimises the loss, so to first order its own error does not count."""
    targets, weights = outcomes.targets, outcomes.weights
    own, constant = (
        objective.losses(given, targets) for given in (outcomes.predictions, np.average(targets, weights=weights))
    )
    return mean_of(own, weights) / mean_of(constant, weights)


def _calibration_error(outcomes: Outcomes) -> Estimate:
    """The bins, and the side on which each one errs, are taken as fixed."""
    bins, errors = calibration_bins(outcomes.predictions), outcomes.predictions - outcomes.targets
    return mean_of(np.sign(np.bincount(bins, outcomes.weights * errors))[bins] * errors, outcomes.weights)


def _macro_f1(outcomes: Outcomes) -> Estimate:
    """A class's F1 is twice its hits over its size, which counts the rows that have it and those predicted to."""
    weights, n_classes = outcomes.weights, outcomes.predictions.shape[1]
    true, predicted = outcomes.targets.astype(np.intp), outcomes.predictions.argmax(1)
    sizes = np.bincount(true, weights, n_classes) + np.bincount(predicted, weights, n_classes)
    f1 = 2 * np.bincount(true, weights * (true == predicted), n_classes) / np.where(sizes > 0, sizes, 1)
    changes = (2 * (true == predicted) - f1[true]) / sizes[true] - f1[predicted] / sizes[predicted]
    return Estimate(float(f1[sizes > 0].mean()), weights * changes / np.count_nonzero(sizes))


def _user_auc(outcomes: Outcomes, users: np.ndarray) -> Estimate | None:
    aucs, sizes = auc_by_group(outcomes.predictions, outcomes.targets, outcomes.weights, users)
    user = np.unique_inverse(users)[1]
    return mean_of(aucs[user], outcomes.weights * (sizes > 0)[user]) if sizes.any() else None


def _estimate(name: str, outcomes: Outcomes, objective: Objective, top: int = TOP) -> Estimate | None:
    predictions, targets, weights = outcomes.predictions, outcomes.targets, outcomes.weights
    if name in OF_QUERIES:
        queries = Queries.of(predictions, outcomes.observed)
        return mean_of(*queries.by_row(by_query(queries, top)[name]))
    match name:
        case objective.loss_metric:
            return _loss(objective, outcomes)
        case "auc":
            return _auc(predictions, targets, weights)
        case "rmse":
            return _loss(SquaredError(), outcomes)
        case "normalized_entropy":
            return _beside_constant(Binary(), outcomes)
        case "r2":
            return Estimate(1.0, np.zeros(len(targets))) - _beside_constant(SquaredError(), outcomes)
        case "calibration_ratio":
            return mean_of(predictions, weights) / mean_of(targets, weights)
        case "calibration_error":
            return _calibration_error(outcomes)
        case "macro_f1":
            return _macro_f1(outcomes)
        case "top_k_accuracy":
            return mean_of(1.0 * is_in_top(predictions, targets, top), weights)
    return mean_of(BY_ROW[name](predictions, targets), weights)


def estimates(outcomes: Outcomes, objective: Objective) -> dict[str, Estimate | None]:
    """Gives the objective's loss, and then its second metric."""
    return {name: _estimate(name, outcomes, objective) for name in (objective.loss_metric, objective.second_metric)}


def all_estimates(
    outcomes: Outcomes, objective: Objective, users: np.ndarray | None = None, top: int | None = None
) -> dict[str, Estimate | None]:
    """Gives every metric that `evaluate` does, or None where it is undefined. `users` has a key for each row."""
    values = metrics_of(objective, outcomes.predictions, outcomes.observed, top)
    top, _ = int(values.pop("top", None) or TOP), values.pop("queries", None)
    found = {
        name: None if value is None else _estimate(name, outcomes, objective, top) for name, value in values.items()
    }
    return found | ({"user_auc": _user_auc(outcomes, users)} if users is not None and "auc" in found else {})
