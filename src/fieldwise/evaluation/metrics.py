"""How good predictions are. A classification target is the share of a row's weight that is positive."""

from collections.abc import Callable

import numpy as np

from fieldwise.errors import warn
from fieldwise.objectives import Binary, Objective, SquaredError

Metrics = dict[str, float | None]
CALIBRATION_BINS = 10


def grouped_auc(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float | None:
    """The mean AUC of the groups that have both labels, by their weight. Ties count half."""
    order = np.lexsort((predictions, groups))
    predictions, targets, weights, groups = (array[order] for array in (predictions, targets, weights, groups))
    ties = np.flatnonzero(np.r_[True, (np.diff(predictions) != 0) | (np.diff(groups) != 0)])
    positive, negative = (np.add.reduceat(weights * targets, ties), np.add.reduceat(weights * (1 - targets), ties))
    firsts = np.flatnonzero(np.r_[True, np.diff(groups[ties]) != 0])
    below = np.cumsum(negative) - negative
    below -= np.repeat(below[firsts], np.diff(firsts, append=len(ties)))
    won, positive, negative = (
        np.add.reduceat(array, firsts) for array in (positive * (below + negative / 2), positive, negative)
    )
    both = positive * negative > 0
    if not both.any():
        return None
    return float(np.average(won[both] / (positive * negative)[both], weights=(positive + negative)[both]))


def calibration_curve(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean prediction, mean target and weight of each tenth of the predictions."""
    edges = np.quantile(predictions, np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS)
    bins = np.searchsorted(edges, predictions)
    predicted, observed, sizes = (np.bincount(bins, weights * values) for values in (predictions, targets, 1))
    return predicted[sizes > 0] / sizes[sizes > 0], observed[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0]


def _auc(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float | None:
    return grouped_auc(predictions, targets, weights, np.zeros(len(targets), np.int8))


def _mae(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(np.abs(predictions - targets), weights=weights))


def _loss_beside_constant(
    objective: Objective, predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> float:
    mean = np.average(targets, weights=weights)
    return float(
        (weights * objective.losses(predictions, targets)).sum() / (weights * objective.losses(mean, targets)).sum()
    )


def _r2(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float | None:
    return 1 - _loss_beside_constant(SquaredError(), predictions, targets, weights) if np.ptp(targets) else None


def _normalized_entropy(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float | None:
    has_both_labels = 0 < np.average(targets, weights=weights) < 1
    return _loss_beside_constant(Binary(), predictions, targets, weights) if has_both_labels else None


def _calibration_ratio(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float | None:
    observed = np.average(targets, weights=weights)
    return float(np.average(predictions, weights=weights) / observed) if observed else None


def _calibration_error(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    predicted, observed, sizes = calibration_curve(predictions, targets, weights)
    return float(np.average(np.abs(predicted - observed), weights=sizes))


# All but the objectives' own losses. Each takes predictions, targets and weights, and gives None where undefined.
METRICS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], float | None]] = {
    "auc": _auc,
    "mae": _mae,
    "r2": _r2,
    "normalized_entropy": _normalized_entropy,
    "calibration_ratio": _calibration_ratio,
    "calibration_error": _calibration_error,
}


def metrics_of(objective: Objective, predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Metrics:
    loss = objective.reported(np.average(objective.losses(predictions, targets), weights=weights))
    return {
        name: loss if name == objective.loss_metric else METRICS[name](predictions, targets, weights)
        for name in objective.metrics
    }


def warn_of_undefined(metrics: Metrics) -> None:
    if undefined := [name for name, value in metrics.items() if value is None]:
        warn(f"{', '.join(undefined)}: undefined, because the rows (or each user's) all have the same target.")
