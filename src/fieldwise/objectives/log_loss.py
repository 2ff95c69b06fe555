"""Logistic regression:  loss = −y log p − (1 − y) log(1 − p),  p = σ(score).

y is the share of the row's weight that is positive: 0 or 1 for a label, clicks over impressions with trials, or a
regression's target between 0 and 1.
"""

from typing import Any, ClassVar

import numpy as np

from fieldwise.kernels.sgd import losses
from fieldwise.objectives.base import Objective, Task
from fieldwise.objectives.links import INVERSE_LINKS

SUREST = 1e-15  # a probability is kept this far from 0 and 1, so that one row cannot make a loss infinite
RAREST = 1e-6  # likewise the rate that a fit starts from


class Binary(Objective):
    task: ClassVar[Task] = "classification"
    name, link = "binary", "logistic"
    score_units, goal = "log odds", "the probability that {target} is {positive}"
    loss_metric, second_metric = "logloss", "auc"
    metrics = ("auc", "logloss", "normalized_entropy", "calibration_ratio", "calibration_error")
    kernel_loss, curvature = losses.LOGISTIC, 0.25

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        chances = np.clip(predictions, SUREST, 1 - SUREST)
        return -(targets * np.log(chances) + (1 - targets) * np.log1p(-chances))

    def score_losses(self, scores: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        return np.log1p(np.exp(-np.abs(scores))) + np.maximum(scores, 0) - targets * scores

    def curvatures(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        chances = INVERSE_LINKS[self.link](scores)
        return chances * (1 - chances)

    def tensor_loss(self, scores: Any, targets: Any, weights: Any, groups: Any = None) -> Any:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(scores, targets, weights, reduction="sum")

    def score_of_mean(self, mean: float) -> float:
        rate = np.clip(mean, RAREST, 1 - RAREST)
        return float(np.log(rate / (1 - rate)))


class Shares(Binary):
    name, task, goal = "log_loss", "regression", "the expected share {target}"
    second_metric, metrics = "mae", ("logloss", "rmse", "mae", "calibration_ratio", "calibration_error")

    def unfit_targets(self, targets: np.ndarray) -> tuple[np.ndarray, str]:
        problem = "is not a share from 0 to 1. Divide it by its total, or choose another loss."
        return (targets < 0) | (targets > 1), problem
