"""The pinball loss, which the τ-quantile minimises:  loss = max(τ (y − prediction), (1 − τ) (prediction − y))."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldwise.kernels.sgd import losses
from fieldwise.objectives.base import Objective, Observed


@dataclass(frozen=True)
class Quantile(Objective):
    name, task, link = "quantile", "regression", "identity"
    score_units, goal = "units of the target", "the {quantile} quantile of {target}"
    loss_metric, second_metric, metrics = "pinball", "coverage", ("pinball", "coverage", "mae")
    standardizes, kernel_loss = True, losses.QUANTILE
    curvature = 1.0  # The expected loss's is the residuals' density, which is about this for standardised targets.
    refits_bias_on = "held-out"  # Errors on the training rows are too small to give the right coverage.

    quantile: float = 0.5

    @property
    def kernel_parameter(self) -> float:
        return self.quantile

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (predictions - targets) * self.gradients(predictions, targets)

    def gradients(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (scores > targets) - self.quantile

    def tensor_loss(self, scores: Any, targets: Any, weights: Any, groups: Any = None) -> Any:
        return (weights * (scores - targets) * ((scores > targets).to(scores.dtype) - self.quantile)).sum()

    def constant_score(self, mean: float, sample: Observed) -> float:
        return self.best_shift(np.zeros(len(sample.targets)), sample)

    def best_shift(self, scores: np.ndarray, observed: Observed) -> float:
        residuals = observed.targets - scores
        return float(np.quantile(residuals, self.quantile, weights=observed.weights, method="inverted_cdf"))

    def reported(self, mean_loss: float, spread: float = 1.0) -> float:
        return float(mean_loss * spread)
