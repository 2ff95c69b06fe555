"""How good predictions are. A classification target is the share of a row's weight that is positive."""

import numpy as np

from fieldwise.errors import warn
from fieldwise.training.solvers.base import total_loss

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


def regression_metrics(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Metrics:
    squared = total_loss(predictions, targets, weights, is_regression=True)
    constant = total_loss(np.average(targets, weights=weights), targets, weights, is_regression=True)
    return {
        "rmse": float(np.sqrt(squared / weights.sum())),
        "mae": float(np.average(np.abs(predictions - targets), weights=weights)),
        "r2": 1 - squared / constant if np.ptp(targets) else None,
    }


def classification_metrics(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray, users: np.ndarray | None = None
) -> Metrics:
    rate, loss = (np.average(targets, weights=weights), total_loss(predictions, targets, weights, is_regression=False))
    predicted, observed, sizes = calibration_curve(predictions, targets, weights)
    metrics = {
        "auc": grouped_auc(predictions, targets, weights, np.zeros(len(targets), np.int8)),
        "logloss": float(loss / weights.sum()),
        "normalized_entropy": loss / total_loss(rate, targets, weights, is_regression=False) if 0 < rate < 1 else None,
        "calibration_ratio": float(np.average(predictions, weights=weights) / rate) if rate else None,
        "calibration_error": float(np.average(np.abs(predicted - observed), weights=sizes)),
    }
    return metrics if users is None else metrics | {"user_auc": grouped_auc(predictions, targets, weights, users)}


def warn_of_undefined(metrics: Metrics) -> None:
    if undefined := [name for name, value in metrics.items() if value is None]:
        warn(f"{', '.join(undefined)}: undefined, because the rows (or each user's) all have the same target.")
