"""How good predictions are. With two labels a target is the share of a row's weight that is positive."""

from collections.abc import Callable

import numpy as np

from fieldwise.errors import warn
from fieldwise.objectives import Binary, LambdaRank, Objective, SquaredError
from fieldwise.objectives.base import Observed
from fieldwise.objectives.queries import TOP, Queries

Metrics = dict[str, float | None]
CALIBRATION_BINS = 10
_TOP_CLASSES = 5
OF_QUERIES = ("ndcg", "map", "mrr")
# The calibration ratio and a quantile's coverage are in neither: each is best at a value in between.
HIGHER_IS_BETTER = {
    "auc",
    "user_auc",
    "r2",
    "accuracy",
    "macro_f1",
    "top_k_accuracy",
    "recall",
    "hit_rate",
    *OF_QUERIES,
}
LOWER_IS_BETTER = {"logloss", "normalized_entropy", "calibration_error", "rmse", "mae", "deviance", "pinball"}


def auc_by_group(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gives, in rising order of the groups, each one's AUC and its weight: 0 unless it has both labels."""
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
    return won / np.where(both, positive * negative, 1), (positive + negative) * both


def grouped_auc(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float | None:
    """The mean AUC of the groups that have both labels, by their weight. Ties count half."""
    aucs, sizes = auc_by_group(predictions, targets, weights, groups)
    return float(np.average(aucs, weights=sizes)) if sizes.any() else None


def calibration_bins(predictions: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.quantile(predictions, np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS), predictions)


def calibration_curve(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean prediction, mean target and weight of each tenth of the predictions."""
    bins = calibration_bins(predictions)
    predicted, observed, sizes = (np.bincount(bins, weights * values) for values in (predictions, targets, 1))
    return predicted[sizes > 0] / sizes[sizes > 0], observed[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0]


def _auc(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float | None:
    return grouped_auc(predictions, targets, weights, np.zeros(len(targets), np.int8))


# The metrics that are the weighted mean of a value for each row, from the predictions and the targets.
BY_ROW: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "mae": lambda predictions, targets: np.abs(predictions - targets),
    "coverage": lambda predictions, targets: 1.0 * (targets <= predictions),
    "accuracy": lambda chances, targets: 1.0 * (chances.argmax(1) == targets),
}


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


def _rmse(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    return float(np.sqrt(np.average(np.square(predictions - targets), weights=weights)))


def confusion(chances: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Gives the weight of the rows of each true class (down) for each most probable class (across)."""
    n = chances.shape[1]
    return np.bincount(targets.astype(np.intp) * n + chances.argmax(1), weights, n * n).reshape(n, n)


def _macro_f1(chances: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """It is the mean over the classes that occur or are predicted."""
    counts = confusion(chances, targets, weights)
    sizes = counts.sum(0) + counts.sum(1)
    return float((2 * counts.diagonal()[sizes > 0] / sizes[sizes > 0]).mean())


def is_in_top(chances: np.ndarray, targets: np.ndarray, top: int) -> np.ndarray:
    """Of classes that are tied, the earlier ranks first, as in `predict`."""
    true = np.take_along_axis(chances, targets.astype(np.intp)[:, None], 1)
    is_ahead = (chances > true) | ((chances == true) & (np.arange(chances.shape[1]) < targets[:, None]))
    return is_ahead.sum(1) < top


def by_query(queries: Queries, top: int) -> dict[str, np.ndarray]:
    return {"ndcg": queries.ndcg(top), "map": queries.average_precision(), "mrr": queries.reciprocal_rank()}


def query_metrics(scores: np.ndarray, observed: Observed, top: int) -> Metrics:
    """Gives the means over the queries that have a relevant row."""
    queries = Queries.of(scores, observed)
    counts = {"queries": int(np.count_nonzero(queries.weights)), "top": top}
    return counts | {name: queries.mean(values) for name, values in by_query(queries, top).items()}


# The other metrics of single rows. Each takes predictions, targets and weights, and gives None where undefined.
METRICS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], float | None]] = {
    "auc": _auc,
    "rmse": _rmse,
    "r2": _r2,
    "macro_f1": _macro_f1,
    "normalized_entropy": _normalized_entropy,
    "calibration_ratio": _calibration_ratio,
    "calibration_error": _calibration_error,
}


def metrics_of(
    objective: Objective, predictions: np.ndarray, observed: Observed, top: int | None = None, only: str | None = None
) -> Metrics:
    """Gives the objective's metrics, and for rows in groups also those of their ranking, with NDCG at `top`.

    Given `only`, it skips the work that this one does not need.
    """
    arrays, found = (predictions, observed.targets, observed.weights), Metrics()
    for name in [name for name in objective.metrics if only in (None, name)]:
        if name == objective.loss_metric:
            found[name] = objective.reported(np.average(objective.losses(*arrays[:2]), weights=observed.weights))
        elif name == "top_k_accuracy":
            top = top or min(_TOP_CLASSES, objective.n_outputs - 1)
            found |= {"top": top, name: float(np.average(is_in_top(*arrays[:2], top), weights=observed.weights))}
        elif name in BY_ROW:
            found[name] = float(np.average(BY_ROW[name](*arrays[:2]), weights=observed.weights))
        elif name in METRICS:
            found[name] = METRICS[name](*arrays)
    if observed.groups is None or objective.n_outputs > 1 or LambdaRank().unfit_targets(observed.targets)[0].any():
        return found
    return found | query_metrics(predictions, observed, top or TOP)


def warn_of_undefined(metrics: Metrics) -> None:
    if undefined := [name for name, value in metrics.items() if value is None]:
        warn(
            f"{', '.join(undefined)}: undefined, because the rows (or each user's or query's) all have the same target."
        )
