"""Trains an FM to score each query's positives, the items that it chose, above a sample of negatives.

    score(query, item) = bias(item) + ⟨s(query), s(item)⟩ + what does not depend on the item

where s is the sum of a side's vectors, and the bias is its linear term and the pairs within it. A batch of queries
shares one sample of negatives, so their scores and gradients are three matrix products, whose cost a query's positives
share in turn. Each feature then takes one AdaGrad step, as in sgd/updates.py, on the sum of its gradients.

Threads split the negatives, the queries, the negatives again and then the features, with a barrier after each. No
sum's order depends on their number.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.ranking.losses import MASKED, SOFTMAX, pairwise, softmax
from fieldwise.kernels.ranking.products import product
from fieldwise.kernels.ranking.top_k import holds
from fieldwise.kernels.ranking.vectors import LANES, add_scaled, clear, copy_scaled, dot, transpose
from fieldwise.kernels.sgd.updates import DECAY, FACTOR_ACCUMULATOR, WEIGHT, WEIGHT_ACCUMULATOR, step_size
from fieldwise.kernels.simd import address, load, prefetch, store, zeros
from fieldwise.kernels.team import count_parts, part_in_hand, takes_a_part

_ONE, _ZERO = np.float32(1), np.float32(0)
_SEARCH_COST = 32  # a binary search of a long list takes about as long as this many steps of a scan
_LIKED_LINES = 4  # of the next user's items are prefetched, after which the processor sees the pattern
_AHEAD = 6  # rows: a vector arrives from memory in about the time that these take


class Sets(NamedTuple):
    """Row r has the entries `offsets[r]` up to `offsets[r + 1]`."""

    offsets: np.ndarray
    features: np.ndarray
    values: np.ndarray


class Samples(NamedTuple):
    """Queries in the order in which to learn them. An item is a row of `items`; its number is that modulo n_items."""

    queries: Sets
    users: np.ndarray
    starts: np.ndarray  # query q has the positives `starts[q]` up to `starts[q + 1]`
    positives: np.ndarray
    weights: np.ndarray  # of each positive
    negatives: np.ndarray  # (batches, negatives): of distinct numbers within a batch, and −1 for none
    items: Sets
    log_chances: np.ndarray  # by number: of an item's being in a batch's sample
    liked: Sets  # for each user, the rising numbers of the items that are no negatives of its queries
    losses: np.ndarray  # out: each positive's, before its step


class Vectors(NamedTuple):
    """The queries, the positives or the negatives of a batch."""

    sums: np.ndarray  # s
    gradients: np.ndarray  # ∂loss/∂s
    biases: np.ndarray  # the bias, and later ∂loss/∂bias


class Workspace(NamedTuple):
    """What the threads share for a batch."""

    queries: Vectors
    positives: Vectors  # with no rows of gradients: each is ∂loss/∂bias times its query's s
    negatives: Vectors
    columns: np.ndarray  # the negatives' s, transposed
    scores: np.ndarray  # (queries, negatives), and later ∂loss/∂score
    slots: np.ndarray  # by number: where an item last stood among the negatives
    lines: np.ndarray  # by feature: its line in its thread's Gradients, or −1


class Gradients(NamedTuple):
    """One thread's scratch."""

    features: np.ndarray  # of each line
    lines: np.ndarray  # a vector's gradient, then the weight's, then the weight of the rows that have the feature
    for_losses: np.ndarray


class Step(NamedTuple):
    loss: int
    rate: np.float32
    per_factor: np.float32  # 1 / k, without padding


@inline
def _share(n: int, thread: int, n_threads: int) -> tuple[int, int]:
    """Gives the thread's range of `n` rows, in whole runs of LANES."""
    n_runs = (n + LANES - 1) // LANES
    return n_runs * thread // n_threads * LANES, n_runs * (thread + 1) // n_threads * LANES


@inline
def _prefetch_row(sets: Sets, row: int, factors: np.ndarray, scalars: np.ndarray) -> None:
    """Starts loading the parameters of a row's first feature, which is most often an id."""
    if row >= 0 and sets.offsets[row] < sets.offsets[row + 1]:
        feature = sets.features[sets.offsets[row]]
        prefetch(address(scalars, feature))
        for at in range(0, factors.shape[1], LANES):
            prefetch(address(address(factors, feature), at))


@inline
def _prefetch_ahead(sets: Sets, rows: np.ndarray, at: int, factors: np.ndarray, scalars: np.ndarray) -> None:
    """Prefetches, for rows that come after `rows[at]`, each link of the chain from offset to entry to parameters."""
    last = len(rows) - 1
    prefetch(address(sets.offsets, rows[min(at + 3 * _AHEAD, last)]))
    entry = sets.offsets[rows[min(at + 2 * _AHEAD, last)]]
    prefetch(address(sets.features, entry))
    prefetch(address(sets.values, entry))
    _prefetch_row(sets, np.int64(rows[min(at + _AHEAD, last)]), factors, scalars)


@inline
def _gather(sets: Sets, row: int, factors: np.ndarray, scalars: np.ndarray, out: Any) -> float:
    """Writes a row's s, or zeros for row −1, and returns its bias."""
    k, bias = factors.shape[1], _ZERO
    if row < 0 or sets.offsets[row] == sets.offsets[row + 1]:
        clear(out, k)
        return bias  # type: ignore[return-value]
    start = sets.offsets[row]
    for entry in range(start, sets.offsets[row + 1]):
        vector, x = address(factors, sets.features[entry]), sets.values[entry]
        bias += x * address(scalars, sets.features[entry])[WEIGHT]
        if entry == start:
            copy_scaled(out, vector, x, k)
        else:
            bias += x * dot(out, vector, k)
            add_scaled(out, vector, x, k)
    return bias  # type: ignore[return-value]


@kernel
def _gather_negatives(
    samples: Samples,
    sample: np.ndarray,
    span: tuple[int, int],
    factors: np.ndarray,
    scalars: np.ndarray,
    loss: int,
    work: Workspace,
) -> None:
    sums, biases, n_items = work.negatives.sums, work.negatives.biases, len(work.slots)
    for m in range(*span):
        _prefetch_ahead(samples.items, sample, m, factors, scalars)
        biases[m] = _gather(samples.items, np.int64(sample[m]), factors, scalars, address(sums, m))
        if sample[m] < 0:
            biases[m] = MASKED
            continue
        work.slots[sample[m] % n_items] = m
        if loss == SOFTMAX:
            biases[m] -= samples.log_chances[sample[m] % n_items]
    for first in range(span[0], span[1], LANES):
        for factor in range(0, factors.shape[1], LANES):
            square, out = address(address(sums, first), factor), address(address(work.columns, factor), first)
            transpose(square, sums.strides[0] // sums.itemsize, out, work.columns.strides[0] // sums.itemsize)


@inline
def _mask_liked(scores: Any, sample: np.ndarray, slots: np.ndarray, liked: Sets, user: int) -> None:
    """Takes the user's own items out of the negatives, looking through whichever list is quicker."""
    start, stop, n_items = liked.offsets[user], liked.offsets[user + 1], len(slots)
    items, negatives, slot_of = address(liked.features, 0), address(sample, 0), address(slots, 0)
    if stop - start > _SEARCH_COST * len(sample):
        for m in range(len(sample)):
            if holds(items, start, stop, negatives[m] % n_items):
                scores[m] = MASKED
        return
    for entry in range(start, stop):
        m = slot_of[items[entry]]
        if (negatives[m] == items[entry]) | (negatives[m] == items[entry] + n_items):
            scores[m] = MASKED


@kernel
def _score_queries(
    samples: Samples,
    batch: int,
    span: tuple[int, int],
    factors: np.ndarray,
    scalars: np.ndarray,
    loss: int,
    work: Workspace,
    scratch: np.ndarray,
) -> None:
    """Finds the losses of the batch's queries in `span`, and their gradients by all scores and by the queries' s."""
    (size, n_negatives), k, (start, stop) = work.scores.shape, factors.shape[1], span
    queries, positives, first = work.queries, work.positives, batch * size
    n_queries, first_positive = len(samples.users) - first, samples.starts[first]
    for i in range(start, stop):
        _prefetch_row(samples.queries, first + min(i + _AHEAD, n_queries - 1), factors, scalars)
        _gather(samples.queries, first + i if i < n_queries else -1, factors, scalars, address(queries.sums, i))
    product(queries.sums[start:stop], work.columns, work.scores[start:stop])

    for i in range(start, min(stop, n_queries)):
        query, scores = address(queries.sums, i), address(work.scores, i)
        low, high = samples.starts[first + i], samples.starts[first + i + 1]
        liked = address(samples.liked.features, samples.liked.offsets[samples.users[first + min(i + 1, n_queries - 1)]])
        for line in range(_LIKED_LINES):
            prefetch(address(liked, line * LANES))
        for p in range(low, high):
            _prefetch_ahead(samples.items, samples.positives, p, factors, scalars)
            item = address(positives.sums, p - first_positive)
            bias = _gather(samples.items, np.int64(samples.positives[p]), factors, scalars, item)
            positives.biases[p - first_positive] = bias + dot(query, item, k)
        add_scaled(scores, address(work.negatives.biases, 0), _ONE, n_negatives)
        _mask_liked(scores, samples.negatives[batch], work.slots, samples.liked, samples.users[first + i])
        chosen, weights = address(positives.biases, low - first_positive), address(samples.weights, low)
        losses = address(samples.losses, low)
        if loss == SOFTMAX:
            softmax(chosen, weights, high - low, scores, n_negatives, losses)
        else:
            log_chance = samples.log_chances[0]
            pairwise(loss, chosen, weights, high - low, scores, n_negatives, losses, log_chance, address(scratch, 0))

    product(work.scores[start:stop], work.negatives.sums, queries.gradients[start:stop])
    for i in range(start, min(stop, n_queries)):
        for p in range(samples.starts[first + i] - first_positive, samples.starts[first + i + 1] - first_positive):
            add_scaled(address(queries.gradients, i), address(positives.sums, p), positives.biases[p], k)


@kernel
def _negative_gradients(span: tuple[int, int], n_queries: int, work: Workspace) -> None:
    start, stop = span
    product(work.scores[:n_queries, start:stop].T, work.queries.sums[:n_queries], work.negatives.gradients[start:stop])
    for first in range(start, stop, LANES):
        sums = zeros(LANES)
        for i in range(n_queries):
            sums = sums + load(address(address(work.scores, i), first), LANES)
        store(address(work.negatives.biases, first), sums)


@inline
def _collect(
    sets: Sets,
    row: int,
    terms: tuple[Any, float, Any, float, float],
    factors: np.ndarray,
    lines: np.ndarray,
    gradients: Gradients,
    n_lines: int,
    share: tuple[int, int],
) -> int:
    """Adds a row's gradients to those of this part's features, and returns the next free line.

    `terms` are a vector and a scale whose product is ∂loss/∂s, then s, ∂loss/∂bias and the row's weight.
    ∂s/∂v = x, and ∂bias/∂v = x (s − x v).
    """
    direction, scale, summed, bias_gradient, weight = terms
    k, start, stop, (part, n_parts) = factors.shape[1], sets.offsets[row], sets.offsets[row + 1], share
    for entry in range(start, stop):
        feature, x = sets.features[entry], sets.values[entry]
        if n_parts > 1 and feature // LANES % n_parts != part:  # No two threads write to one cache line.
            continue
        if lines[feature] < 0:
            lines[feature], gradients.features[n_lines] = n_lines, feature
            gradient = address(gradients.lines, n_lines)
            copy_scaled(gradient, direction, x * scale, k)
            gradient[k] = gradient[k + 1] = 0
            n_lines += 1
        else:
            gradient = address(gradients.lines, lines[feature])
            add_scaled(gradient, direction, x * scale, k)
        if bias_gradient != 0 and stop - start > 1:
            add_scaled(gradient, summed, x * bias_gradient, k)
            add_scaled(gradient, address(factors, feature), -x * x * bias_gradient, k)
        gradient[k] += x * bias_gradient
        gradient[k + 1] += weight
    return n_lines


@inline
def _step(vector: Any, state: Any, gradient: Any, k: int, step: Step) -> None:
    state[FACTOR_ACCUMULATOR] += step.per_factor * dot(gradient, gradient, k)
    keep, move = step_size(state[FACTOR_ACCUMULATOR], state[DECAY] * gradient[k + 1], step.rate)
    for at in range(0, k, LANES):
        store(address(vector, at), load(address(vector, at), LANES) * keep - load(address(gradient, at), LANES) * move)
    state[WEIGHT_ACCUMULATOR] += gradient[k] * gradient[k]
    state[WEIGHT] -= step.rate * gradient[k] / math.sqrt(state[WEIGHT_ACCUMULATOR])


@kernel
def _step_features(
    samples: Samples,
    batch: int,
    factors: np.ndarray,
    scalars: np.ndarray,
    step: Step,
    work: Workspace,
    gradients: Gradients,
    share: tuple[int, int],
) -> None:
    """Sums the batch's gradients of each of this part's features, and steps them."""
    queries, positives, negatives, lines = work.queries, work.positives, work.negatives, work.lines
    first, n_lines = batch * len(work.scores), 0
    for i in range(min(len(work.scores), len(samples.users) - first)):
        query, weight = address(queries.sums, i), _ZERO
        for p in range(samples.starts[first + i], samples.starts[first + i + 1]):
            at, item = p - samples.starts[first], np.int64(samples.positives[p])
            terms = query, positives.biases[at], address(positives.sums, at), positives.biases[at], samples.weights[p]
            n_lines = _collect(samples.items, item, terms, factors, lines, gradients, n_lines, share)
            weight += samples.weights[p]
        terms = address(queries.gradients, i), _ONE, query, _ZERO, weight
        n_lines = _collect(samples.queries, first + i, terms, factors, lines, gradients, n_lines, share)
    for m, item in enumerate(samples.negatives[batch]):
        if item >= 0:
            terms = address(negatives.gradients, m), _ONE, address(negatives.sums, m), negatives.biases[m], _ZERO
            n_lines = _collect(samples.items, np.int64(item), terms, factors, lines, gradients, n_lines, share)
    for line in range(n_lines):
        feature, ahead = gradients.features[line], gradients.features[min(line + _AHEAD, n_lines - 1)]
        for at in range(0, factors.shape[1], LANES):
            prefetch(address(address(factors, ahead), at))
        _step(
            address(factors, feature), address(scalars, feature), address(gradients.lines, line), factors.shape[1], step
        )
        lines[feature] = -1


@kernel
def train(
    samples: Samples,
    factors: np.ndarray,
    scalars: np.ndarray,
    step: Step,
    work: Workspace,
    gradients: Gradients,
    team: np.ndarray,
    thread: int,
) -> None:
    """Takes one step for each batch."""
    (size, n_negatives), n_parts = work.scores.shape, count_parts(team)
    for batch in range(len(samples.negatives)):
        n_queries = min(size, len(samples.users) - batch * size)
        while takes_a_part(team, thread, 4 * batch):
            part = part_in_hand(team, thread)
            negatives = _share(n_negatives, part, n_parts)
            _gather_negatives(samples, samples.negatives[batch], negatives, factors, scalars, step.loss, work)
        while takes_a_part(team, thread, 4 * batch + 1):
            part = part_in_hand(team, thread)
            queries = _share(n_queries, part, n_parts)
            _score_queries(samples, batch, queries, factors, scalars, step.loss, work, gradients.for_losses)
        while takes_a_part(team, thread, 4 * batch + 2):
            part = part_in_hand(team, thread)
            _negative_gradients(_share(n_negatives, part, n_parts), n_queries, work)
        while takes_a_part(team, thread, 4 * batch + 3):
            part = part_in_hand(team, thread)
            _step_features(samples, batch, factors, scalars, step, work, gradients, (part, n_parts))


@kernel
def blend(average: np.ndarray, newest: np.ndarray, share: np.float32, largest_sane: float) -> bool:
    """Moves each row of `average` towards the start of that row of `newest`. Tells whether all of those are sane."""
    is_sane = True
    for row in range(len(average)):
        old, new = address(average, row), address(newest, row)
        for at in range(average.shape[1]):
            is_sane &= abs(new[at]) < largest_sane
            old[at] += share * (new[at] - old[at])
    return is_sane
