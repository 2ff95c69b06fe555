"""The gradients of the losses that the FM and FFM kernels minimise. objectives/ has the rest of each loss."""

import math
from typing import Any

import numpy as np

from fieldwise.kernels.jit import inline

SQUARED, LOGISTIC, POISSON, TWEEDIE, QUANTILE, LAMBDAS = range(6)

# Under a log link, solvers see targets whose mean and variance are at most 1. A prediction more than e³ times the
# larger of 1 and its target has overshot, and its gradient is bounded there: else that one gradient would swell the
# accumulators until nothing moved. The lower bound keeps a gradient's square within a float32.
LOWEST_LOG, OVERSHOOT = -25.0, 3.0


@inline
def loss_gradient(loss: int, parameter: float, score: Any, target: Any) -> Any:
    """Gives the derivative of a row's loss by its score."""
    one = np.float32(1)
    if loss == LOGISTIC:
        return one / (one + math.exp(-score)) - target
    if loss == SQUARED:
        return score - target
    if loss == QUANTILE:
        return np.float32(score > target) - parameter
    score = min(max(score, np.float32(LOWEST_LOG)), math.log(max(target, one)) + np.float32(OVERSHOOT))
    if loss == POISSON:
        return math.exp(score) - target
    return (math.exp(score) - target) * math.exp((one - parameter) * score)
