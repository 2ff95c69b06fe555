"""The losses of a query's positives against a sample of negatives, and their gradients by the scores.

With d a negative's score less a positive's, and π the negative's chance of being sampled, a positive's loss is

    softmax   log(1 + Σ e^d / π)                       the negatives' scores come with −log π added
    WARP      log(1 + r) · mean of 1 + d over d > −1   r is the number of those over π, which all items share
    BPR       mean of log(1 + e^d)
"""

import math
from typing import Any

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.ranking.vectors import LANES, add_scaled, clear, copy_scaled, largest, maximum
from fieldwise.kernels.simd import address, load, store, total, zeros

SOFTMAX, WARP, BPR = range(3)
MASKED = np.float32(-1e30)  # the score of a negative that does not count
_ONE, _ZERO = np.float32(1), np.float32(0)
_LEAST_EXPONENT = np.float32(-24)  # e to this power is lost beside 1 in float32


@inline
def _exp(x: Any) -> Any:
    """Gives eˣ for x from −24 to 0, as the 16th power of a Taylor series of e^(x / 16). Unlike exp, it vectorises."""
    t = x * np.float32(1 / 16)
    y = np.float32(1 / 24) + t * (np.float32(1 / 120) + t * np.float32(1 / 720))
    y = _ONE + t * (_ONE + t * (np.float32(1 / 2) + t * (np.float32(1 / 6) + t * y)))
    y = y * y
    y = y * y
    y = y * y
    return y * y


@kernel
def softmax(positives: Any, weights: Any, n_positives: int, negatives: Any, n: int, losses: Any) -> None:
    """Turns the scores of the positives and the `n` negatives into gradients of the weighted loss."""
    lowest = positives[0]
    for p in range(1, n_positives):
        lowest = min(lowest, positives[p])
    highs, sums = zeros(LANES) + lowest, zeros(LANES)
    for at in range(0, n, LANES):
        highs = maximum(highs, load(address(negatives, at), LANES))
    shift = largest(highs)
    for at in range(0, n, LANES):
        odds = _exp(maximum(load(address(negatives, at), LANES) - shift, _LEAST_EXPONENT))
        store(address(negatives, at), odds)
        sums = sums + odds
    mass, scale = np.float64(total(sums)), 0.0
    for p in range(n_positives):
        margin = float(min(positives[p] - shift, -_LEAST_EXPONENT))
        normaliser = mass + math.exp(np.float64(margin))
        losses[p] = math.log(normaliser) - margin
        positives[p] = -weights[p] * mass / normaliser
        scale += weights[p] / normaliser
    copy_scaled(negatives, negatives, scale, n)


@inline
def _warp(score: float, negatives: Any, n: int, log_chance: float, out: Any) -> tuple[float, float, float]:
    """Gives the loss, the factor by which `out` is its gradient by the negatives' scores, and the sum of `out`."""
    margins, count = _ZERO, _ZERO
    for m in range(n):
        margin = max(_ONE + negatives[m] - score, _ZERO)
        out[m] = margin > 0
        margins, count = margins + margin, count + out[m]
    scale = math.log1p(count * math.exp(-log_chance)) / max(count, _ONE)
    return margins * scale, scale, count  # type: ignore[return-value]


@inline
def _bpr(score: float, negatives: Any, n: int, out: Any) -> tuple[float, float, float]:
    """Gives the same three as `_warp`."""
    gaps, count, chances = _ZERO, _ZERO, _ZERO
    odds = 1.0  # Π (1 + e^−|d|), which spares a logarithm for each negative, and is finite for up to 1,023
    for m in range(n):
        gap = negatives[m] - score
        small = _exp(max(-abs(gap), _LEAST_EXPONENT))
        out[m] = (_ONE if gap > 0 else small) / (_ONE + small)
        gaps, odds = gaps + max(gap, _ZERO), odds * (1.0 + small)
        count, chances = count + np.float32(negatives[m] > MASKED), chances + out[m]
    scale = 1.0 / max(count, _ONE)
    return (gaps + math.log(odds)) * scale, scale, chances  # type: ignore[return-value]


@kernel
def pairwise(
    loss: int,
    positives: Any,
    weights: Any,
    n_positives: int,
    negatives: Any,
    n: int,
    losses: Any,
    log_chance: float,
    scratch: Any,
) -> None:
    """Does what `softmax` does, for WARP or BPR. `scratch` has room for 2n floats."""
    scores, of_one = scratch, address(scratch, n)
    copy_scaled(scores, negatives, _ONE, n)
    clear(negatives, n)
    for p in range(n_positives):
        if loss == WARP:
            losses[p], scale, summed = _warp(positives[p], scores, n, log_chance, of_one)
        else:
            losses[p], scale, summed = _bpr(positives[p], scores, n, of_one)
        add_scaled(negatives, of_one, weights[p] * scale, n)
        positives[p] = -weights[p] * scale * summed
