"""The gradients of the losses that the FM and FFM kernels minimise. objectives/ has the rest of each loss."""

import math

import numpy as np

from fieldwise.kernels.jit import inline

SQUARED, LOGISTIC = range(2)


@inline
def loss_gradient(loss: int, score: float, target: float, weight: float) -> np.float32:
    """Gives the derivative of a row's weighted loss by its score."""
    prediction = np.float32(1) / (np.float32(1) + math.exp(-score)) if loss == LOGISTIC else score
    return np.float32(weight * (prediction - target))
