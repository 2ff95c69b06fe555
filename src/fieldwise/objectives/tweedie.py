"""Counts and amounts: half the Tweedie deviance of power p, with the prediction μ = exp(score).

    loss = y^(2−p) / ((1−p)(2−p)) − y μ^(1−p) / (1−p) + μ^(2−p) / (2−p),    gradient = μ^(2−p) − y μ^(1−p)

Its limits are Poisson's deviance at p = 1, and the gamma distribution's at p = 2.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fieldwise.kernels.sgd import losses
from fieldwise.objectives.base import Objective
from fieldwise.objectives.links import Link

_SMALLEST = 1e-100  # stands for a prediction of zero, which would make a loss infinite
_RAREST = 1e-9  # likewise the mean that a fit starts from


@dataclass(frozen=True)
class _Deviance(Objective):
    power: ClassVar[float]
    task, link = "regression", "log"
    score_units, goal = "logarithms of the prediction", "the expected total of {target}"
    loss_metric, second_metric, metrics = "deviance", "mae", ("deviance", "calibration_ratio", "rmse", "mae")
    curvature = 1.0  # at the mean, which is at most 1 as solvers see it
    refits_bias_on = "training"  # Noise in a score, such as dropout's, raises the mean of its exponential.

    def unfit_targets(self, targets: np.ndarray) -> tuple[np.ndarray, str]:
        if self.power == 2:
            return targets <= 0, "is not above 0, as power=2 needs. Remove the row, or choose a power below 2."
        return targets < 0, "is negative, which no count or amount is. Correct it, or choose another loss."

    def center_and_spread(self, mean: float, variance: float) -> tuple[float, float]:
        """Counts that vary more than Poisson's are divided until they do not, and others down to a mean of 1."""
        return 0.0, max(mean, variance / mean) if mean else 1.0

    def scaled_link(self, name: str, center: float, spread: float) -> Link:
        return Link(name, float(np.log(spread)))

    def exposure_weights(self, exposures: np.ndarray) -> np.ndarray:
        """With these, a total's deviance becomes that of its rate times the exposure, as for a sum of claims."""
        return np.where(exposures > 0, exposures ** (self.power - 1), 0)

    def losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        p, y, mu = self.power, np.asarray(targets, float), np.maximum(predictions, _SMALLEST, dtype=float)
        if p == 1:
            return y * np.log(np.maximum(y, _SMALLEST) / mu) - y + mu
        if p == 2:
            return np.log(mu / np.maximum(y, _SMALLEST)) + y / mu - 1
        return y ** (2 - p) / ((1 - p) * (2 - p)) - y * mu ** (1 - p) / (1 - p) + mu ** (2 - p) / (2 - p)

    def gradients(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.exp((2 - self.power) * scores) - targets * np.exp((1 - self.power) * scores)

    def curvatures(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        p = self.power
        return (2 - p) * np.exp((2 - p) * scores) + (p - 1) * targets * np.exp((1 - p) * scores)

    def tensor_loss(self, scores: Any, targets: Any, weights: Any, groups: Any = None) -> Any:
        # Scores are bounded as in the kernel: beyond the bounds, the gradient stays what it is there.
        bounded = scores.clamp(min=losses.LOWEST_LOG).minimum(targets.clamp(min=1).log() + losses.OVERSHOOT)
        scores = scores + (bounded - scores).detach()
        p, y, s = self.power, targets.double(), scores.double()
        if p == 1:
            terms = y.xlogy(y) - y * s - y + s.exp()
        elif p == 2:
            terms = s - y.clamp(min=_SMALLEST).log() + y * (-s).exp() - 1
        else:
            terms = (
                y ** (2 - p) / ((1 - p) * (2 - p)) - y * ((1 - p) * s).exp() / (1 - p) + ((2 - p) * s).exp() / (2 - p)
            )
        return (weights * terms).sum().float()

    def score_of_mean(self, mean: float) -> float:
        return float(np.log(max(mean, _RAREST)))

    def reported(self, mean_loss: float, spread: float = 1.0) -> float:
        return float(2 * mean_loss * spread ** (2 - self.power))


class Poisson(_Deviance):
    name, power, kernel_loss = "poisson", 1.0, losses.POISSON


@dataclass(frozen=True)
class Tweedie(_Deviance):
    name, kernel_loss = "tweedie", losses.TWEEDIE
    power: float = 1.5  # type: ignore[misc]

    @property
    def kernel_parameter(self) -> float:
        return self.power
