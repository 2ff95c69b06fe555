"""The gradients of the losses that the FM and FFM kernels minimise. objectives/ has the rest of each loss."""

import math
from typing import Any

import numpy as np

from fieldwise.kernels.jit import inline

SQUARED, LOGISTIC, POISSON, TWEEDIE, QUANTILE, LAMBDAS = range(6)

# Scores that are logarithms are bounded before their exponential, so that a gradient's square fits a float32.
# Solvers see a mean and a variance of at most 1, so no target is near the upper bound.
LOWEST_LOG, HIGHEST_LOG = -25.0, 15.0


@inline
def loss_gradient(loss: int, parameter: float, score: Any, target: float) -> Any:
    """Gives the derivative of a row's loss by its score."""
    one = np.float32(1)
    if loss == LOGISTIC:
        return one / (one + math.exp(-score)) - target
    if loss == SQUARED:
        return score - target
    if loss == QUANTILE:
        return np.float32(score > target) - parameter
    score = min(max(score, np.float32(LOWEST_LOG)), np.float32(HIGHEST_LOG))
    if loss == POISSON:
        return math.exp(score) - target
    return (math.exp(score) - target) * math.exp((one - parameter) * score)
