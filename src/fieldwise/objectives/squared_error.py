"""Least squares:  loss = ½ (prediction − y)²."""

from typing import Any

import numpy as np

from fieldwise.kernels.sgd import losses
from fieldwise.objectives.base import Objective


class SquaredError(Objective):
    name, task, link = "squared_error", "regression", "identity"
    score_units = "units of the target"
    loss_metric, second_metric, metrics = "rmse", "mae", ("rmse", "mae", "r2")
    standardizes, kernel_loss, curvature = True, losses.SQUARED, 1.0

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (predictions - targets) ** 2 / 2

    def tensor_loss(self, scores: Any, targets: Any, weights: Any, groups: Any = None) -> Any:
        return (weights * (scores - targets).square()).sum() / 2

    def score_of_mean(self, mean: float) -> float:
        return 0.0  # The targets are centred.

    def reported(self, mean_loss: float, spread: float = 1.0) -> float:
        return float((2 * mean_loss) ** 0.5 * spread)
