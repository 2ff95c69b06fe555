"""Trains an FM to rank each row's item above others.

    score(query, item) = bias(item) + ⟨s(query), s(item)⟩ + what does not depend on the item

A batch of rows shares one sample of other items, its negatives, so its scores and gradients are three small matrix
products. The losses differ only in the gradients that they make of a row's scores. Each feature then takes one
AdaGrad step, as in updates.py, on the sum of its gradients.

Threads split rows, then negatives, then features, and meet in between. No sum's order depends on their number.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.ranking.top_k import holds
from fieldwise.kernels.sgd.updates import DECAY, FACTOR_ACCUMULATOR, WEIGHT, WEIGHT_ACCUMULATOR, step_size
from fieldwise.kernels.simd import address, load, store, total, zeros
from fieldwise.kernels.team import barrier

SOFTMAX, WARP, BPR = range(3)
LANES = 16  # vectors, batches and samples of negatives are padded to a multiple of this
BARRED = np.float32(-1e30)  # the score of a negative that does not count
_ONE, _ZERO = np.float32(1), np.float32(0)


class Sets(NamedTuple):
    offsets: np.ndarray
    features: np.ndarray
    values: np.ndarray


class Samples(NamedTuple):
    """Rows in the order in which to learn them. An item is a row of `items`; its number is that modulo n_items."""

    queries: Sets
    users: np.ndarray
    chosen: np.ndarray  # each row's item
    weights: np.ndarray
    negatives: np.ndarray  # (batches, negatives): of distinct numbers within a batch, and −1 for none
    items: Sets
    log_chances: np.ndarray  # by number: of an item's being in a batch's sample
    liked: Sets  # for each user, the rising numbers of the items that are no negatives of its rows
    losses: np.ndarray  # out: each row's, before its step


class Workspace(NamedTuple):
    """Scratch for a batch, with a row for each query, then each chosen item, then each negative."""

    sums: np.ndarray  # s
    sum_gradients: np.ndarray  # ∂loss/∂s
    biases: np.ndarray  # bias(item), at the same rows
    bias_gradients: np.ndarray  # ∂loss/∂bias
    columns: np.ndarray  # the negatives' s, transposed
    score_gradients: np.ndarray  # (rows, negatives): scores, and then ∂loss/∂score
    slots: np.ndarray  # by number: where an item last stood among the negatives
    lines: np.ndarray  # by feature: its row in `gradients`, or −1
    owners: np.ndarray  # the feature of each row of `gradients`
    gradients: np.ndarray  # a vector's gradient, then the weight's, then the weight of the rows that it is in


class Step(NamedTuple):
    loss: int
    rate: np.float32
    per_factor: np.float32  # 1 / k, without padding


@kernel
def _multiply(out: Any, left: Any, down: int, across: int, right: Any, depth: int, width: int) -> None:
    """out[i, :] = Σ_d left[i · down + d · across] · right[d, :], for four rows i of `width` numbers."""
    for column in range(0, width, 16):
        a, b, c, d = zeros(16), zeros(16), zeros(16), zeros(16)
        for level in range(depth):
            vector, factor = load(address(right, level * width + column), 16), address(left, level * across)
            a, b = a + vector * factor[0], b + vector * factor[down]
            c, d = c + vector * factor[2 * down], d + vector * factor[3 * down]
        store(address(out, column), a)
        store(address(out, width + column), b)
        store(address(out, 2 * width + column), c)
        store(address(out, 3 * width + column), d)


@kernel
def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """A matrix product whose bits, unlike those of BLAS, depend on no thread count. Shapes are padded to LANES."""
    depth, width = right.shape
    for four in range(0, len(left), 4):
        _multiply(address(out, four), address(left, four), depth, np.int64(1), address(right, 0), depth, width)


@kernel
def _add(out: Any, keep: float, vector: Any, scale: float, k: int) -> None:
    for at in range(0, k, 16):
        store(address(out, at), load(address(out, at), 16) * keep + load(address(vector, at), 16) * scale)


@kernel
def _dot(left: Any, right: Any, k: int) -> float:
    products = zeros(16)
    for at in range(0, k, 16):
        products = products + load(address(left, at), 16) * load(address(right, at), 16)
    return total(products)


@kernel
def _gather(sets: Sets, row: int, factors: np.ndarray, scalars: np.ndarray, out: Any) -> float:
    """Writes a row's s, or zeros for row −1, and returns its bias."""
    k, bias = factors.shape[1], _ZERO
    for at in range(k):
        out[at] = 0
    if row >= 0:
        for e in range(sets.offsets[row], sets.offsets[row + 1]):
            vector, x = address(factors, sets.features[e]), sets.values[e]
            bias += x * (address(scalars, sets.features[e])[WEIGHT] + _dot(out, vector, k))
            _add(out, _ONE, vector, x, k)
    return bias  # type: ignore[return-value]


@inline
def _exp(x: float) -> float:
    """eˣ for x ≤ 0, to about 1e-6, and 0 below −24. Unlike the library's, it vectorises."""
    t = (x if x > np.float32(-24) else np.float32(-24)) * np.float32(1 / 16)
    y = np.float32(1 / 24) + t * (np.float32(1 / 120) + t * np.float32(1 / 720))
    y = _ONE + t * (_ONE + t * (np.float32(1 / 2) + t * (np.float32(1 / 6) + t * y)))
    y *= y
    y *= y
    y *= y
    return y * y if x > np.float32(-24) else _ZERO  # type: ignore[return-value]


@kernel
def _sum(values: Any, n: int) -> float:
    sums = zeros(16)
    for at in range(0, n, 16):
        sums = sums + load(address(values, at), 16)
    return total(sums)


@kernel
def _loss_gradients(loss: int, score: float, negatives: Any, n: int, log_chance: float, weight: float) -> float:
    """Turns negatives' scores into the gradients of the row's weighted loss, and returns its unweighted loss.

    With d a negative's score less the chosen item's, and π its chance of being sampled:

        softmax   log(1 + Σ e^d / π)                       the scores come with −log π added
        WARP      log(1 + r) · mean of 1 + d over d > −1   r is the number of those over π, which all items share
        BPR       mean of log(1 + e^d)
    """
    value: Any = _ZERO
    count: Any = _ZERO
    if loss == SOFTMAX:
        highest = score
        for m in range(n):
            highest = negatives[m] if negatives[m] > highest else highest
        for m in range(n):
            negatives[m] = _exp(negatives[m] - highest)
        count = _sum(negatives, n) + _exp(score - highest)
        value, scale = highest - score + math.log(count), weight / count
    elif loss == WARP:
        for m in range(n):
            margin = max(_ONE + negatives[m] - score, _ZERO)
            negatives[m] = margin > 0
            value += margin
        count = _sum(negatives, n)
        scale = math.log1p(count * math.exp(-log_chance)) / max(count, _ONE)
        value, scale = value * scale, scale * weight
    else:
        odds = 1.0  # Π (1 + e^−|d|) over at most 1,023 negatives, which spares a logarithm for each
        for m in range(n):
            gap = negatives[m] - score
            count += np.float32(negatives[m] > BARRED)
            small = _exp(-abs(gap))
            value, odds = value + max(gap, _ZERO), odds * (1.0 + small)
            negatives[m] = (_ONE if gap > 0 else small) / (_ONE + small)
        value, scale = (value + np.float32(math.log(odds))) / max(count, _ONE), weight / max(count, _ONE)
    for m in range(n):
        negatives[m] *= scale
    return value


@kernel
def _mask_positives(scores: Any, negatives: np.ndarray, slots: np.ndarray, liked: Sets, user: int) -> None:
    """A user's own items are no negatives. It looks through whichever list is quicker."""
    start, stop, n_items = liked.offsets[user], liked.offsets[user + 1], len(slots)
    item, negative, slot = address(liked.features, 0), address(negatives, 0), address(slots, 0)
    if stop - start > 32 * len(negatives):
        for m in range(len(negatives)):
            if holds(item, start, stop, negative[m] % n_items):
                scores[m] = BARRED
        return
    for e in range(start, stop):
        m = slot[item[e]]
        if (negative[m] == item[e]) | (negative[m] == item[e] + n_items):
            scores[m] = BARRED


@kernel
def _collect(
    sets: Sets,
    row: int,
    at: int,
    weight: float,
    factors: np.ndarray,
    work: Workspace,
    n_lines: int,
    thread: int,
    n: int,
) -> int:
    """Adds the gradients of row `at` of the work to those of this thread's features. Returns its next free line.

    ∂s/∂v = x, and ∂bias/∂v = x (s − x v).
    """
    k, bias_gradient = factors.shape[1], work.bias_gradients[at]
    for e in range(sets.offsets[row], sets.offsets[row + 1]):
        j, x = sets.features[e], sets.values[e]
        if (j >> 4) % n != thread:
            continue
        if work.lines[j] < 0:
            work.lines[j], work.owners[n_lines] = n_lines, j
            n_lines += 1
        gradient = address(work.gradients, work.lines[j])
        _add(gradient, _ONE, address(work.sum_gradients, at), x, k)
        if bias_gradient != 0 and sets.offsets[row + 1] - sets.offsets[row] > 1:
            _add(gradient, _ONE, address(work.sums, at), x * bias_gradient, k)
            _add(gradient, _ONE, address(factors, j), -x * x * bias_gradient, k)
        gradient[k] += x * bias_gradient
        gradient[k + 1] += weight
    return n_lines


@kernel
def _step(j: int, gradient: Any, factors: np.ndarray, scalars: np.ndarray, step: Step) -> None:
    """Steps feature j, and clears its gradient."""
    k, state = factors.shape[1], address(scalars, j)
    decay = state[DECAY] * gradient[k + 1]
    state[FACTOR_ACCUMULATOR] += step.per_factor * _dot(gradient, gradient, k)
    keep, move = step_size(state[FACTOR_ACCUMULATOR], decay, step.rate)
    _add(address(factors, j), keep, gradient, -move, k)
    state[WEIGHT_ACCUMULATOR] += gradient[k] * gradient[k]
    state[WEIGHT] -= step.rate * gradient[k] / math.sqrt(state[WEIGHT_ACCUMULATOR])
    for at in range(k + 2):
        gradient[at] = 0


@kernel
def train(
    samples: Samples,
    factors: np.ndarray,
    scalars: np.ndarray,
    step: Step,
    work: Workspace,
    arrivals: np.ndarray,
    thread: int,
) -> None:
    """Takes one step for each batch. `work.owners` and `work.gradients` are this thread's own."""
    (size, n_negatives), k, n_threads, n_items = (
        work.score_gradients.shape,
        factors.shape[1],
        len(arrivals),
        len(work.slots),
    )
    sums, sum_gradients, score_gradients, biases = work.sums, work.sum_gradients, work.score_gradients, work.biases
    my_rows = range(size // 4 * thread // n_threads * 4, size // 4 * (thread + 1) // n_threads * 4, 4)
    my_negatives = range(
        n_negatives // 4 * thread // n_threads * 4, n_negatives // 4 * (thread + 1) // n_threads * 4, 4
    )
    for batch in range(len(samples.negatives)):
        first, negatives = batch * size, samples.negatives[batch]
        n_rows = min(size, len(samples.chosen) - first)
        for m in range(my_negatives.start, my_negatives.stop):
            at = 2 * size + m
            biases[at] = _gather(samples.items, np.int64(negatives[m]), factors, scalars, address(sums, at))
            for f in range(k):
                address(work.columns, f)[m] = address(sums, at)[f]
            if negatives[m] < 0:
                biases[at] = BARRED
            else:
                work.slots[negatives[m] % n_items] = m
                biases[at] -= samples.log_chances[negatives[m] % n_items] * np.float32(step.loss == SOFTMAX)
        barrier(arrivals, thread, 4 * batch + 1)

        for four in my_rows:
            for i in range(four, four + 4):
                row, item = (first + i, np.int64(samples.chosen[first + i])) if i < n_rows else (-1, -1)
                _gather(samples.queries, row, factors, scalars, address(sums, i))
                biases[size + i] = _gather(samples.items, item, factors, scalars, address(sums, size + i))
            _multiply(
                address(score_gradients, four),
                address(sums, four),
                k,
                np.int64(1),
                address(work.columns, 0),
                k,
                n_negatives,
            )
            for i in range(four, min(four + 4, n_rows)):
                row, scores = first + i, address(score_gradients, i)
                _add(scores, _ONE, address(biases, 2 * size), _ONE, n_negatives)
                _mask_positives(scores, negatives, work.slots, samples.liked, samples.users[row])
                score = biases[size + i] + _dot(address(sums, i), address(sums, size + i), k)
                samples.losses[row] = _loss_gradients(
                    step.loss, score, scores, n_negatives, samples.log_chances[0], samples.weights[row]
                )
                work.bias_gradients[size + i] = -_sum(scores, n_negatives)
            _multiply(
                address(sum_gradients, four),
                address(score_gradients, four),
                n_negatives,
                np.int64(1),
                address(sums, 2 * size),
                n_negatives,
                k,
            )
            for i in range(four, min(four + 4, n_rows)):
                _add(address(sum_gradients, i), _ONE, address(sums, size + i), work.bias_gradients[size + i], k)
                _add(address(sum_gradients, size + i), _ZERO, address(sums, i), work.bias_gradients[size + i], k)
        barrier(arrivals, thread, 4 * batch + 2)

        for four in my_negatives:
            column = address(address(score_gradients, 0), four)
            _multiply(
                address(sum_gradients, 2 * size + four), column, np.int64(1), n_negatives, address(sums, 0), n_rows, k
            )
            bias_gradients = zeros(4)
            for i in range(n_rows):
                bias_gradients = bias_gradients + load(address(column, i * n_negatives), 4)
            store(address(work.bias_gradients, 2 * size + four), bias_gradients)
        barrier(arrivals, thread, 4 * batch + 3)

        n_lines = np.int64(0)
        for i in range(n_rows):
            item, weight = np.int64(samples.chosen[first + i]), samples.weights[first + i]
            n_lines = _collect(samples.queries, first + i, i, weight, factors, work, n_lines, thread, n_threads)
            n_lines = _collect(samples.items, item, size + i, weight, factors, work, n_lines, thread, n_threads)
        for m in range(n_negatives):
            if negatives[m] >= 0:
                item = np.int64(negatives[m])
                n_lines = _collect(samples.items, item, 2 * size + m, _ZERO, factors, work, n_lines, thread, n_threads)
        for line in range(n_lines):
            _step(work.owners[line], address(work.gradients, line), factors, scalars, step)
            work.lines[work.owners[line]] = -1
        barrier(arrivals, thread, 4 * batch + 4)
