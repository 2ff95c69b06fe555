"""The `eval_metric`: a metric of the validation rows, turned into a loss that stopping and the search can lower."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.objectives.base import Observed
from fieldwise.objectives.metrics import HIGHER_IS_BETTER, OF_QUERIES, grouped_auc, metrics_of
from fieldwise.training.data.problem import Problem
from fieldwise.training.solvers.base import constant_loss, predict_constant, predictions_for

NEED_GROUPS = (*OF_QUERIES, "user_auc")
_HAVE_A_DEPTH = ("ndcg", "top_k_accuracy", "recall", "hit_rate")
_ROUNDING = 1e-6  # of targets that solvers keep scaled and in float32, as a share of their size
_NEARLY = 0.9  # how far towards the targets a probe's predictions go. All the way, a logarithm would be infinite.


def name_and_depth(metric: str, choices: Sequence[str]) -> tuple[str, int | None]:
    """Reads such as "auc" or "ndcg@5"."""
    name, at, depth = metric.partition("@")
    if name not in choices:
        raise FieldwiseError(
            f"eval_metric must be one of {listed(list(choices))} for this model; got {quoted(metric)}."
        )
    if at and not (name in _HAVE_A_DEPTH and depth.isdecimal() and int(depth) > 0):
        raise FieldwiseError(f"eval_metric cannot be {quoted(metric)}. A depth is written as in 'ndcg@5'.")
    return name, int(depth) if at else None


def needs_groups(metric: Any) -> bool:
    return isinstance(metric, str) and metric.partition("@")[0] in NEED_GROUPS


def _takes_weights(function: Callable[..., Any]) -> bool:
    try:
        return "sample_weight" in inspect.signature(function).parameters
    except ValueError:  # Some compiled functions have no signature.
        return False


@dataclass(frozen=True)
class Reading:
    name: str
    value: float  # NaN where it is undefined
    loss: float  # the same, turned so that less is better


class Monitor:
    """Measures predictions as solvers give them, of the targets as solvers see them."""

    def __init__(self, problem: Problem, metric: Any) -> None:
        self.problem, self.metric = problem, metric
        self._is_higher_better: bool | None = None
        if not isinstance(metric, str):
            return
        objective = problem.objective
        of_groups = [*OF_QUERIES * (objective.n_outputs == 1), *["user_auc"] * ("auc" in objective.metrics)]
        self._name, self._depth = name_and_depth(metric, list(dict.fromkeys([*objective.metrics, *of_groups])))

    def __call__(self, predictions: np.ndarray, observed: Observed) -> Reading:
        center, spread = self.problem.scaling.center, self.problem.scaling.spread
        targets = center + spread * observed.targets.astype(float)
        if (center, spread) != (0, 1):  # Grades and counts must be whole again.
            is_whole = np.abs(targets - np.rint(targets)) <= _ROUNDING * (abs(center) + spread)
            targets = np.where(is_whole, np.rint(targets), targets)
        observed = observed._replace(targets=targets, weights=observed.weights.astype(float))
        read = self._by_name if isinstance(self.metric, str) else self._by_function
        reading = read(center + spread * predictions.astype(float), observed)
        return reading if np.isfinite(reading.loss) else replace(reading, loss=np.inf)

    def _by_name(self, predictions: np.ndarray, observed: Observed) -> Reading:
        objective, name = self.problem.objective, self._name
        if name == "user_auc" and observed.groups is not None:
            found = grouped_auc(predictions, observed.targets, observed.weights, observed.groups)
        else:
            found = metrics_of(objective, predictions, observed, self._depth, name).get(name)
        value = np.nan if found is None else found
        ideal = {"calibration_ratio": 1.0, "coverage": getattr(objective, "quantile", 0.0)}.get(name, 0.0)
        return Reading(self.metric, value, 1 - value if name in HIGHER_IS_BETTER else abs(value - ideal))

    def _call(self, predictions: np.ndarray, observed: Observed) -> tuple[str, float, bool | None]:
        targets = observed.targets
        if self.problem.target.labels and (targets == np.rint(targets)).all():
            targets = targets.astype(np.int64)
        weights = {"sample_weight": observed.weights} if _takes_weights(self.metric) else {}
        result = self.metric(targets, predictions, **weights)
        name = getattr(self.metric, "__name__", "")
        try:
            if isinstance(result, tuple):
                name, value, is_higher_better = result
                return str(name), float(value), bool(is_higher_better)
            return name if name.isidentifier() and name != "loss" else "metric", float(result), None
        except (TypeError, ValueError):
            raise FieldwiseError(
                f"eval_metric returned {quoted(result)}. Return a number, or (name, number, is_higher_better)."
            ) from None

    def _rises_with_quality(self, observed: Observed) -> bool:
        """Tells by whether the function gives more for nearly perfect predictions than for the same ones shuffled."""
        n_classes = self.problem.objective.n_outputs
        perfect = observed.targets if n_classes == 1 else 1.0 * (observed.targets[:, None] == np.arange(n_classes))
        good = _NEARLY * perfect + (1 - _NEARLY) * perfect.mean(0)
        return self._call(good, observed)[1] > self._call(np.random.default_rng(0).permutation(good), observed)[1]

    def _by_function(self, predictions: np.ndarray, observed: Observed) -> Reading:
        name, value, stated = self._call(predictions, observed)
        if self._is_higher_better is None:
            self._is_higher_better = self._rises_with_quality(observed) if stated is None else stated
        return Reading(name, value, -value if self._is_higher_better else value)


def loss_of_a_constant(problem: Problem, metric: Any) -> float:
    """Gives the "valid_loss" that a run would have with the best constant score."""
    if metric is not None and problem.valid:
        predict = partial(predict_constant, problem.objective, problem.constant)
        if np.isfinite(loss := Monitor(problem, metric)(*predictions_for(problem.valid, predict)).loss):
            return loss
    return problem.reported(constant_loss(problem))
