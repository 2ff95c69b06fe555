"""The gradient step that the FM and FFM kernels share.

A block θ of parameters (a weight, or a feature's factors) has one accumulator a. With gradient g, rate η and
L2 strength λ:

    a ← a + adaptive · mean(g²)        `adaptive` is 1 for AdaGrad, and 0 for plain SGD
    θ ← keep · θ − rate · g            keep = √a / (√a + ηλ),  rate = η / (√a + ηλ)

This solves the L2 term exactly, so no λ can overshoot. A feature's DECAY is 1 / √(its count), and λ is the row's
weight times l2 · DECAY for its factors, and times linear_l2 · DECAY² for its weight.

For factors, g = (the loss's gradient by the score) · x · t with t the sum of the partners' vectors. mean(t²) is
taken over the whole row: one figure per row instead of one per entry.

All rows of a batch are scored before any of them steps. Each parameter then takes its steps in the order of the rows,
whichever thread makes them, so no bit of the result depends on the number of threads.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline
from fieldwise.kernels.sgd import lambdas
from fieldwise.kernels.sgd.losses import loss_gradient
from fieldwise.kernels.simd import address, first_of, load, pair, prefetch, store, total, zeros

# Columns of the table of scalars, which has a row for each feature.
WEIGHT, WEIGHT_ACCUMULATOR, FACTOR_ACCUMULATOR, DECAY = range(4)
# Steps are sized for a run of entries at once. Each entry has a pair of floats, for its weight and for its factors, in
# each of three lines of a scratch array. Sizing turns the accumulators into `keep`, and the gradients into `move`.
RUN = 64
_KEEP, _MOVE, _DECAY, RUN_FLOATS = range(0, 8 * RUN, 2 * RUN)
# What the steps of a row's entries have in common. An accumulator grows by its growth times (gradient · x)².
GRADIENT, ROW_WEIGHT, WEIGHT_GROWTH, FACTOR_GROWTH = range(4)
_ROWS_AHEAD = 6  # how far entries are prefetched before their features are needed: about a cache miss's time


class Step(NamedTuple):
    """The settings of the steps."""

    loss: int  # its number in losses.py
    rows_ahead: int  # how far parameters are prefetched
    loss_parameter: np.float32
    rate: np.float32
    adaptive: np.float32
    per_factor: np.float32  # 1 / k, without padding
    l2: np.float32
    linear_l2: np.float32
    l1: np.float32


class TrainingRows(NamedTuple):
    """The rows to learn from, in `order`."""

    features: np.ndarray
    fields: np.ndarray
    values: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    base_scores: np.ndarray  # added to the rows' scores; empty if there are none
    groups: np.ndarray  # each row's query; empty if the loss has none
    order: np.ndarray
    starts: np.ndarray  # the place in `order` of each part of each batch, and then its length. No query is cut
    dropout: np.ndarray  # entry e is scaled by dropout[e % length] in the pair term; a power of two long
    scores: np.ndarray  # out: the score of row order[i] before its step


class Parameters(NamedTuple):
    bias: np.ndarray  # its WEIGHT and WEIGHT_ACCUMULATOR
    scalars: np.ndarray
    factors: np.ndarray  # flat, in the kernel's own layout


class Batch(NamedTuple):
    """Has a line for each row of a batch."""

    mean_squares: np.ndarray  # mean(t²)
    gradients: np.ndarray  # of the row's weighted loss, by its score
    terms: np.ndarray  # of shape (rows, 4), from GRADIENT on


@inline
def look_ahead(rows: TrainingRows, cuts: np.ndarray, position: int, distance: int, first: int, end: int) -> int:
    """Gives what to add to the entries of the row at `position` to reach those `distance` rows on.

    A row's entries are those from `cuts[row, first]` up to `cuts[row, end]`. It prefetches those of later rows.
    """
    order, last = address(rows.order, 0), len(rows.order) - 1
    prefetch(address(address(cuts, order[min(position + distance + 3 * _ROWS_AHEAD, last)]), end))
    row = order[min(position + distance + _ROWS_AHEAD, last)]
    prefetch(address(rows.targets, row))
    prefetch(address(rows.weights, row))
    for e in range(address(cuts, row)[first], address(cuts, row)[end] + 15, 16):
        prefetch(address(rows.features, e))
        prefetch(address(rows.values, e))
    cut, coming = address(cuts, order[position]), address(cuts, order[min(position + distance, last)])
    return min(coming[first] - cut[first], len(rows.features) - cut[end])


@inline
def find_gradients(rows: TrainingRows, step: Step, start: int, stop: int, batch: Batch, at: int, query: Any) -> None:
    """Adds any base scores to `rows.scores[start:stop]`, and fills those rows' gradients and terms from `at` on.

    `query` is a QueryScratch, or None for a loss of single rows: then the code for queries is not even compiled.
    """
    order, scores, n_rows = address(rows.order, start), address(rows.scores, start), stop - start
    targets, weights, gradients = address(rows.targets, 0), address(rows.weights, 0), address(batch.gradients, at)
    for i in range(n_rows):
        if len(rows.base_scores):
            scores[i] += address(rows.base_scores, order[i])[0]
        if query is None:
            gradients[i] = weights[order[i]] * loss_gradient(
                step.loss, step.loss_parameter, scores[i], targets[order[i]]
            )
    if query is not None:
        first, weight, grades = 0, 0.0, address(query.grades, 0)
        for i in range(n_rows):
            grades[i - first], weight = targets[order[i]], weight + weights[order[i]]
            if i + 1 == n_rows or rows.groups[order[i + 1]] != rows.groups[order[i]]:
                n, out = i + 1 - first, address(gradients, first)
                lambdas.of_query(address(scores, first), grades, n, query.top, out, address(query.curvatures, 0))
                for member in range(n):
                    out[member] *= weight / n
                first, weight = i + 1, 0.0
    for i in range(n_rows):
        terms = address(batch.terms, at + i)
        terms[GRADIENT], terms[ROW_WEIGHT], terms[WEIGHT_GROWTH] = gradients[i], weights[order[i]], step.adaptive
        terms[FACTOR_GROWTH] = step.adaptive * step.per_factor * address(batch.mean_squares, at + i)[0]


@inline
def step_size(accumulator: float, decay: float, rate: float) -> tuple[float, float]:
    """Gives `keep` and `rate` for the penalty `decay`, which is λ."""
    root = math.sqrt(accumulator)
    inverse = np.float32(1) / (root + rate * decay)
    return root * inverse, rate * inverse  # type: ignore[return-value]


@inline
def add_to_run(run: Any, p: int, scalars: Any, duals: Any, feature: int, values: Any, terms: Any, step: Step) -> None:
    """Grows a feature's accumulators for the entry at place `p` of a run.

    `values` is the pair of the entry's values in the linear term and in the pair term. Unless `duals` is None, the
    weight steps here, by FTRL-Proximal.
    """
    state, gradients = address(scalars, feature * 4), values * terms[GRADIENT]
    before = load(address(state, WEIGHT_ACCUMULATOR), 2)
    accumulators = before + gradients * gradients * load(address(terms, WEIGHT_GROWTH), 2)
    decays = (pair(step.linear_l2, 0) * state[DECAY] + pair(0, step.l2)) * state[DECAY] * terms[ROW_WEIGHT]
    store(address(state, WEIGHT_ACCUMULATOR), accumulators)
    store(address(run, _KEEP + 2 * p), accumulators)
    store(address(run, _MOVE + 2 * p), gradients)
    store(address(run, _DECAY + 2 * p), decays)
    if duals is not None:
        dual, root = address(duals, feature), math.sqrt(state[WEIGHT_ACCUMULATOR])  # z, and the λ of all steps so far
        dual[0] += first_of(gradients) - (root - math.sqrt(first_of(before))) / step.rate * state[WEIGHT]
        dual[1] += first_of(decays)
        excess = max(abs(dual[0]) - step.l1, np.float32(0))
        state[WEIGHT] = -math.copysign(excess, dual[0]) / (root / step.rate + dual[1])


@inline
def size_run(run: Any, n_entries: int, step: Step) -> None:
    for at in range(0, 2 * n_entries, 16):
        keep, rate = step_size(load(address(run, _KEEP + at), 16), load(address(run, _DECAY + at), 16), step.rate)
        store(address(run, _KEEP + at), keep)
        store(address(run, _MOVE + at), rate * load(address(run, _MOVE + at), 16))


@inline
def step_weight(run: Any, p: int, scalars: Any, duals: Any, feature: int) -> tuple[float, float]:
    """Steps the weight of an entry of a sized run, and gives the step of its factors:  v ← keep · v − move · t"""
    keep, move = address(run, _KEEP + 2 * p), address(run, _MOVE + 2 * p)
    if duals is None:
        scalars[feature * 4 + WEIGHT] = scalars[feature * 4 + WEIGHT] * keep[0] - move[0]
    return keep[1], move[1]


@inline
def step_bias(bias: Any, gradients: Any, n_rows: int, step: Step) -> None:
    """Takes the steps of all rows of a batch as one."""
    sums, squares, n_whole = zeros(8), zeros(8), n_rows // 8 * 8
    for i in range(0, n_whole, 8):
        some = load(address(gradients, i), 8)
        sums, squares = sums + some, squares + some * some
    gradient, square = total(sums), total(squares)
    for i in range(n_whole, n_rows):
        gradient, square = gradient + gradients[i], square + gradients[i] * gradients[i]
    bias[WEIGHT_ACCUMULATOR] += step.adaptive * square
    bias[WEIGHT] -= step.rate * gradient / math.sqrt(bias[WEIGHT_ACCUMULATOR])
