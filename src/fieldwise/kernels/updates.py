"""The gradient step that the FM and FFM kernels share.

A block θ of parameters (a weight, or a feature's factors) has one accumulator a. With gradient g, rate η and
L2 strength λ:

    a ← a + adaptive · mean(g²)        `adaptive` is 1 for AdaGrad, and 0 for plain SGD
    θ ← keep · θ − move · g            keep = √a / (√a + ηλ),  move = η / (√a + ηλ)

This solves the L2 term exactly, so no λ can overshoot. A feature's DECAY is 1 / √(its count), and λ is the row's
weight times l2 · DECAY for its factors, and times linear_l2 · DECAY² for its weight.

For factors, g = slope · x · t with t the sum of the partners' vectors. mean(t²) is taken over the whole row, and in
the FFM over a sample of it: one figure per row instead of one per entry.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline
from fieldwise.kernels.simd import address, prefetch

# Columns of the table of scalars, which has a row for each feature.
WEIGHT, WEIGHT_ACCUMULATOR, FACTOR_ACCUMULATOR, DECAY = range(4)


class Step(NamedTuple):
    loss: int
    batch: int
    rate: np.float32
    adaptive: np.float32
    per_factor: np.float32  # 1 / k, without padding
    l2: np.float32
    linear_l2: np.float32
    l1: np.float32


class Pass(NamedTuple):
    """The rows to learn from, in `order`. Group g of row r is entries `cuts[r, g]` up to `cuts[r, g + 1]`."""

    cuts: np.ndarray
    features: np.ndarray
    fields: np.ndarray
    values: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    order: np.ndarray
    dropout: np.ndarray  # entry e is scaled by dropout[e % length] in the pair term; a power of two long
    scores: np.ndarray  # out: the score of row order[i] before its step


@inline
def prefetch_rows(rows: Pass, position: int, first_group: int, end_group: int) -> None:
    """Fetch the cuts, and then the entries, of rows that come a little after `position`."""
    last = len(rows.order) - 1
    order = address(rows.order, 0)
    prefetch(address(address(rows.cuts, order[min(position + 8, last)]), end_group))
    row = order[min(position + 4, last)]
    cut = address(rows.cuts, row)
    prefetch(address(rows.targets, row))
    prefetch(address(rows.weights, row))
    for e in range(cut[first_group], cut[end_group] + 15, 16):
        prefetch(address(rows.features, e))
        prefetch(address(rows.values, e))


@inline
def step_size(accumulator: float, decay: float, rate: float) -> tuple[float, float]:
    """`keep` and `move`."""
    root = math.sqrt(accumulator)
    inverse = np.float32(1) / (root + rate * decay)
    return root * inverse, rate * inverse  # type: ignore[return-value]


@inline
def step_weight(own: Any, feature: int, gradient: float, row_weight: float, duals: np.ndarray, step: Step) -> None:
    """Step the weight in a feature's `own` scalars: by FTRL-Proximal if there are `duals`."""
    before, decay = own[WEIGHT_ACCUMULATOR], own[DECAY] * own[DECAY] * (row_weight * step.linear_l2)
    own[WEIGHT_ACCUMULATOR] = accumulator = before + step.adaptive * gradient * gradient
    if len(duals) == 0:
        keep, move = step_size(accumulator, decay, step.rate)
        own[WEIGHT] = keep * own[WEIGHT] - move * gradient
        return
    dual, root = address(duals, feature), math.sqrt(accumulator)  # FTRL's z, and the λ of all steps so far
    dual[0] += gradient - (root - math.sqrt(before)) / step.rate * own[WEIGHT]
    dual[1] += decay
    excess = max(abs(dual[0]) - step.l1, np.float32(0))
    own[WEIGHT] = -math.copysign(excess, dual[0]) / (root / step.rate + dual[1])


@inline
def step_bias(bias: Any, slope: float, step: Step) -> None:
    bias[WEIGHT_ACCUMULATOR] += step.adaptive * slope * slope
    bias[WEIGHT] -= step.rate * slope / math.sqrt(bias[WEIGHT_ACCUMULATOR])
