"""Train an FM to rank each row's item above others.

    score(query, item) = own(item) + ⟨s(query), s(item)⟩ + what does not depend on the item

A batch of rows shares one sample of other items, its rivals, so its scores and gradients are three small matrix
products. The losses differ only in the slopes that they make of a row's scores. Each feature then takes one
AdaGrad step, as in updates.py, on the sum of its gradients.

Threads split rows, then rivals, then features, and meet in between. No sum's order depends on their number.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.ranking_lists import holds
from fieldwise.kernels.simd import address, load, store, total, zeros
from fieldwise.kernels.team import meet
from fieldwise.kernels.updates import DECAY, FACTOR_ACCUMULATOR, WEIGHT, WEIGHT_ACCUMULATOR, step_size

SOFTMAX, WARP, BPR = range(3)
LANES = 16  # vectors, batches and samples of rivals are padded to a multiple of this
BARRED = np.float32(-1e30)  # the score of a rival that does not count
_ONE, _ZERO = np.float32(1), np.float32(0)


class Sets(NamedTuple):
    offsets: np.ndarray
    features: np.ndarray
    values: np.ndarray


class Lesson(NamedTuple):
    """Rows in the order in which to learn them. An item is a row of `items`; its number is that modulo n_items."""

    queries: Sets
    users: np.ndarray
    chosen: np.ndarray  # each row's item
    weights: np.ndarray
    rivals: np.ndarray  # (batches, rivals): of distinct numbers within a batch, and −1 for none
    items: Sets
    log_chances: np.ndarray  # by number: of an item's being in a batch's sample
    liked: Sets  # for each user, the rising numbers of the items that are no rivals of its rows
    losses: np.ndarray  # out: each row's, before its step


class Desk(NamedTuple):
    """Scratch for a batch. `sums` and `pulls` have a row for each query, then each chosen item, then each rival."""

    sums: np.ndarray  # s
    pulls: np.ndarray  # ∂loss/∂s
    own: np.ndarray  # own(item), at the same rows
    pushes: np.ndarray  # ∂loss/∂own
    columns: np.ndarray  # the rivals' s, transposed
    slopes: np.ndarray  # (rows, rivals): scores, and then ∂loss/∂score
    seats: np.ndarray  # by number: where an item last stood among the rivals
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
    """Write a row's s, or zeros for row −1, and return its own term."""
    k, own = factors.shape[1], _ZERO
    for at in range(k):
        out[at] = 0
    if row >= 0:
        for e in range(sets.offsets[row], sets.offsets[row + 1]):
            vector, x = address(factors, sets.features[e]), sets.values[e]
            own += x * (address(scalars, sets.features[e])[WEIGHT] + _dot(out, vector, k))
            _add(out, _ONE, vector, x, k)
    return own  # type: ignore[return-value]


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
def _slopes(loss: int, score: float, rivals: Any, n: int, log_chance: float, weight: float) -> float:
    """Turn rivals' scores into the slopes of the row's weighted loss, and return its unweighted loss.

    With d a rival's score less the chosen item's, and π its chance of being sampled:

        softmax   log(1 + Σ e^d / π)                       the scores come with −log π added
        WARP      log(1 + r) · mean of 1 + d over d > −1   r is the number of those over π, which all items share
        BPR       mean of log(1 + e^d)
    """
    value: Any = _ZERO
    count: Any = _ZERO
    if loss == SOFTMAX:
        highest = score
        for m in range(n):
            highest = rivals[m] if rivals[m] > highest else highest
        for m in range(n):
            rivals[m] = _exp(rivals[m] - highest)
        count = _sum(rivals, n) + _exp(score - highest)
        value, scale = highest - score + math.log(count), weight / count
    elif loss == WARP:
        for m in range(n):
            margin = max(_ONE + rivals[m] - score, _ZERO)
            rivals[m] = margin > 0
            value += margin
        count = _sum(rivals, n)
        scale = math.log1p(count * math.exp(-log_chance)) / max(count, _ONE)
        value, scale = value * scale, scale * weight
    else:
        odds = 1.0  # Π (1 + e^−|d|) over at most 1,023 rivals, which spares a logarithm for each
        for m in range(n):
            gap = rivals[m] - score
            count += np.float32(rivals[m] > BARRED)
            small = _exp(-abs(gap))
            value, odds = value + max(gap, _ZERO), odds * (1.0 + small)
            rivals[m] = (_ONE if gap > 0 else small) / (_ONE + small)
        value, scale = (value + np.float32(math.log(odds))) / max(count, _ONE), weight / max(count, _ONE)
    for m in range(n):
        rivals[m] *= scale
    return value


@kernel
def _bar(scores: Any, rivals: np.ndarray, seats: np.ndarray, liked: Sets, user: int) -> None:
    """A user's own items are no rivals. It looks through whichever list is quicker."""
    start, stop, n_items = liked.offsets[user], liked.offsets[user + 1], len(seats)
    item, rival, seat = address(liked.features, 0), address(rivals, 0), address(seats, 0)
    if stop - start > 32 * len(rivals):
        for m in range(len(rivals)):
            if holds(item, start, stop, rival[m] % n_items):
                scores[m] = BARRED
        return
    for e in range(start, stop):
        m = seat[item[e]]
        if (rival[m] == item[e]) | (rival[m] == item[e] + n_items):
            scores[m] = BARRED


@kernel
def _collect(
    sets: Sets, row: int, at: int, weight: float, factors: np.ndarray, desk: Desk, n_lines: int, thread: int, n: int
) -> int:
    """Add the gradients of row `at` of the desk to those of this thread's features. Returns its next free line.

    ∂s/∂v = x, and ∂own/∂v = x (s − x v).
    """
    k, push = factors.shape[1], desk.pushes[at]
    for e in range(sets.offsets[row], sets.offsets[row + 1]):
        j, x = sets.features[e], sets.values[e]
        if (j >> 4) % n != thread:
            continue
        if desk.lines[j] < 0:
            desk.lines[j], desk.owners[n_lines] = n_lines, j
            n_lines += 1
        gradient = address(desk.gradients, desk.lines[j])
        _add(gradient, _ONE, address(desk.pulls, at), x, k)
        if push != 0 and sets.offsets[row + 1] - sets.offsets[row] > 1:
            _add(gradient, _ONE, address(desk.sums, at), x * push, k)
            _add(gradient, _ONE, address(factors, j), -x * x * push, k)
        gradient[k] += x * push
        gradient[k + 1] += weight
    return n_lines


@kernel
def _step(j: int, gradient: Any, factors: np.ndarray, scalars: np.ndarray, step: Step) -> None:
    """Step feature j, and clear its gradient."""
    k, own = factors.shape[1], address(scalars, j)
    decay = own[DECAY] * gradient[k + 1]
    own[FACTOR_ACCUMULATOR] += step.per_factor * _dot(gradient, gradient, k)
    keep, move = step_size(own[FACTOR_ACCUMULATOR], decay, step.rate)
    _add(address(factors, j), keep, gradient, -move, k)
    own[WEIGHT_ACCUMULATOR] += gradient[k] * gradient[k]
    own[WEIGHT] -= step.rate * gradient[k] / math.sqrt(own[WEIGHT_ACCUMULATOR])
    for at in range(k + 2):
        gradient[at] = 0


@kernel
def train(
    lesson: Lesson, factors: np.ndarray, scalars: np.ndarray, step: Step, desk: Desk, arrivals: np.ndarray, thread: int
) -> None:
    """One step for each batch. `desk.owners` and `desk.gradients` are this thread's own."""
    (size, n_rivals), k, n_threads, n_items = desk.slopes.shape, factors.shape[1], len(arrivals), len(desk.seats)
    sums, pulls, slopes, own = desk.sums, desk.pulls, desk.slopes, desk.own
    my_rows = range(size // 4 * thread // n_threads * 4, size // 4 * (thread + 1) // n_threads * 4, 4)
    my_rivals = range(n_rivals // 4 * thread // n_threads * 4, n_rivals // 4 * (thread + 1) // n_threads * 4, 4)
    for batch in range(len(lesson.rivals)):
        first, rivals = batch * size, lesson.rivals[batch]
        n_rows = min(size, len(lesson.chosen) - first)
        for m in range(my_rivals.start, my_rivals.stop):
            at = 2 * size + m
            own[at] = _gather(lesson.items, np.int64(rivals[m]), factors, scalars, address(sums, at))
            for f in range(k):
                address(desk.columns, f)[m] = address(sums, at)[f]
            if rivals[m] < 0:
                own[at] = BARRED
            else:
                desk.seats[rivals[m] % n_items] = m
                own[at] -= lesson.log_chances[rivals[m] % n_items] * np.float32(step.loss == SOFTMAX)
        meet(arrivals, thread, 4 * batch + 1)

        for four in my_rows:
            for i in range(four, four + 4):
                row, item = (first + i, np.int64(lesson.chosen[first + i])) if i < n_rows else (-1, -1)
                _gather(lesson.queries, row, factors, scalars, address(sums, i))
                own[size + i] = _gather(lesson.items, item, factors, scalars, address(sums, size + i))
            _multiply(address(slopes, four), address(sums, four), k, np.int64(1), address(desk.columns, 0), k, n_rivals)
            for i in range(four, min(four + 4, n_rows)):
                row, scores = first + i, address(slopes, i)
                _add(scores, _ONE, address(own, 2 * size), _ONE, n_rivals)
                _bar(scores, rivals, desk.seats, lesson.liked, lesson.users[row])
                score = own[size + i] + _dot(address(sums, i), address(sums, size + i), k)
                lesson.losses[row] = _slopes(
                    step.loss, score, scores, n_rivals, lesson.log_chances[0], lesson.weights[row]
                )
                desk.pushes[size + i] = -_sum(scores, n_rivals)
            _multiply(
                address(pulls, four), address(slopes, four), n_rivals, np.int64(1), address(sums, 2 * size), n_rivals, k
            )
            for i in range(four, min(four + 4, n_rows)):
                _add(address(pulls, i), _ONE, address(sums, size + i), desk.pushes[size + i], k)
                _add(address(pulls, size + i), _ZERO, address(sums, i), desk.pushes[size + i], k)
        meet(arrivals, thread, 4 * batch + 2)

        for four in my_rivals:
            column = address(address(slopes, 0), four)
            _multiply(address(pulls, 2 * size + four), column, np.int64(1), n_rivals, address(sums, 0), n_rows, k)
            pushes = zeros(4)
            for i in range(n_rows):
                pushes = pushes + load(address(column, i * n_rivals), 4)
            store(address(desk.pushes, 2 * size + four), pushes)
        meet(arrivals, thread, 4 * batch + 3)

        n_lines = np.int64(0)
        for i in range(n_rows):
            item, weight = np.int64(lesson.chosen[first + i]), lesson.weights[first + i]
            n_lines = _collect(lesson.queries, first + i, i, weight, factors, desk, n_lines, thread, n_threads)
            n_lines = _collect(lesson.items, item, size + i, weight, factors, desk, n_lines, thread, n_threads)
        for m in range(n_rivals):
            if rivals[m] >= 0:
                item = np.int64(rivals[m])
                n_lines = _collect(lesson.items, item, 2 * size + m, _ZERO, factors, desk, n_lines, thread, n_threads)
        for line in range(n_lines):
            _step(desk.owners[line], address(desk.gradients, line), factors, scalars, step)
            desk.lines[desk.owners[line]] = -1
        meet(arrivals, thread, 4 * batch + 4)
