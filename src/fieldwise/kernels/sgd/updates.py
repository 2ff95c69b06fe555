"""The gradient step that the FM and FFM kernels share.

A block θ of parameters (a weight, or a feature's factors) has one accumulator a. With gradient g, rate η and
L2 strength λ:

    a ← a + adaptive · mean(g²)        `adaptive` is 1 for AdaGrad, and 0 for plain SGD
    θ ← keep · θ − rate · g            keep = √a / (√a + ηλ),  rate = η / (√a + ηλ)

This solves the L2 term exactly, so no λ can overshoot. A feature's DECAY is 1 / √(its count), and λ is the row's
weight times l2 · DECAY for its factors, and times linear_l2 · DECAY² for its weight.

For factors, g = (the loss's gradient by the score) · x · t with t the sum of the partners' vectors. mean(t²) is
taken over the whole row, and in the FFM over a sample of it: one figure per row instead of one per entry.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline
from fieldwise.kernels.sgd import lambdas
from fieldwise.kernels.sgd.losses import loss_gradient
from fieldwise.kernels.simd import address, prefetch

# Columns of the table of scalars, which has a row for each feature.
WEIGHT, WEIGHT_ACCUMULATOR, FACTOR_ACCUMULATOR, DECAY = range(4)


class Step(NamedTuple):
    """The settings of the steps."""

    loss: int  # its number in losses.py
    batch: int  # the most rows that are scored before any of them steps
    loss_parameter: np.float32
    rate: np.float32
    adaptive: np.float32
    per_factor: np.float32  # 1 / k, without padding
    l2: np.float32
    linear_l2: np.float32
    l1: np.float32


class TrainingRows(NamedTuple):
    """The rows to learn from, in `order`. Group g of row r is entries `cuts[r, g]` up to `cuts[r, g + 1]`."""

    cuts: np.ndarray
    features: np.ndarray
    fields: np.ndarray
    values: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    base_scores: np.ndarray  # added to the rows' scores; empty if there are none
    order: np.ndarray
    batch_starts: np.ndarray  # places in `order`, and then its length. With queries, each batch is one
    dropout: np.ndarray  # entry e is scaled by dropout[e % length] in the pair term; a power of two long
    scores: np.ndarray  # out: the score of row order[i] before its step


@inline
def prefetch_rows(rows: TrainingRows, position: int, first_group: int, end_group: int) -> None:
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
def batch_gradients(
    rows: TrainingRows, step: Step, start: int, stop: int, outputs: np.ndarray, query: Any, thread: int
) -> None:
    """From the scores of a batch in `outputs[0]`, makes the gradients of its weighted losses in `outputs[1]`.

    `query` is a QueryScratch, or None for a loss of single rows: then the code for queries is not even compiled.
    """
    order, scores, gradients = address(rows.order, start), address(outputs, 0), address(outputs, 1)
    for i in range(stop - start if len(rows.base_scores) else 0):
        scores[i] += rows.base_scores[order[i]]
    for i in range(stop - start if thread == 0 else 0):
        rows.scores[start + i] = scores[i]
    if query is None:
        for i in range(stop - start):
            gradient = loss_gradient(step.loss, step.loss_parameter, scores[i], rows.targets[order[i]])
            gradients[i] = rows.weights[order[i]] * gradient
    else:
        weight = 0.0
        for i in range(stop - start):
            query.grades[i] = rows.targets[order[i]]
            weight += rows.weights[order[i]] / (stop - start)
        grades, curvatures = address(query.grades, 0), address(query.curvatures, 0)
        lambdas.of_query(scores, grades, stop - start, query.top, gradients, curvatures)
        for i in range(stop - start):
            gradients[i] *= weight


@inline
def step_size(accumulator: float, decay: float, rate: float) -> tuple[float, float]:
    """Gives `keep` and `rate` for the penalty `decay`, which is λ."""
    root = math.sqrt(accumulator)
    inverse = np.float32(1) / (root + rate * decay)
    return root * inverse, rate * inverse  # type: ignore[return-value]


@inline
def step_weight(state: Any, feature: int, gradient: float, row_weight: float, duals: np.ndarray, step: Step) -> None:
    """Step the weight in a feature's `state` scalars: by FTRL-Proximal if there are `duals`."""
    before, decay = state[WEIGHT_ACCUMULATOR], state[DECAY] * state[DECAY] * (row_weight * step.linear_l2)
    state[WEIGHT_ACCUMULATOR] = accumulator = before + step.adaptive * gradient * gradient
    if len(duals) == 0:
        keep, rate = step_size(accumulator, decay, step.rate)
        state[WEIGHT] = keep * state[WEIGHT] - rate * gradient
        return
    dual, root = address(duals, feature), math.sqrt(accumulator)  # FTRL's z, and the λ of all steps so far
    dual[0] += gradient - (root - math.sqrt(before)) / step.rate * state[WEIGHT]
    dual[1] += decay
    excess = max(abs(dual[0]) - step.l1, np.float32(0))
    state[WEIGHT] = -math.copysign(excess, dual[0]) / (root / step.rate + dual[1])


@inline
def step_bias(bias: Any, gradient: float, step: Step) -> None:
    bias[WEIGHT_ACCUMULATOR] += step.adaptive * gradient * gradient
    bias[WEIGHT] -= step.rate * gradient / math.sqrt(bias[WEIGHT_ACCUMULATOR])
