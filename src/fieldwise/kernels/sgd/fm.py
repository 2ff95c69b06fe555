"""FM kernels.

    score = b + Σ w_j x_j + ½ (|s|² − Σ x_j² |v_j|²),   s = Σ x_j v_j,   ∂score/∂v_j = x_j (s − x_j v_j)

In training, the entries of row r from `cuts[r, g]` up to `cuts[r, g + 1]` belong to group g, and no feature
belongs to two groups. A thread owns whole groups. For each batch it writes its groups' partial sums, waits
at a barrier, adds all partial sums in group order, and updates its own features. No sum's order depends on
the number of threads, so neither does any bit of the result.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.sgd.updates import (
    DECAY,
    FACTOR_ACCUMULATOR,
    WEIGHT,
    WEIGHT_ACCUMULATOR,
    Step,
    TrainingRows,
    batch_gradients,
    prefetch_rows,
    step_bias,
    step_size,
    step_weight,
)
from fieldwise.kernels.simd import Lanes, address, load, prefetch, store, total, width, zeros
from fieldwise.kernels.team import barrier

RUN = 64  # entries whose steps are sized together: most rows' groups have fewer
_ENTRIES_AHEAD = 24  # how far scoring prefetches: about a cache miss's time


@inline
def _prefetch_vector(pointer: Any, lanes: Lanes) -> None:
    for offset in range(0, width(lanes), 16):
        prefetch(address(pointer, offset))


@kernel
def score(
    offsets: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    lanes: Lanes,
    linear: np.ndarray,
    pairs: np.ndarray,
) -> None:
    """Each row's linear term and pair term."""
    feature, value, weight = address(features, 0), address(values, 0), address(weights, 0)
    last = offsets[-1] - 1
    for row in range(len(offsets) - 1):
        sums, paired, weighted = zeros(lanes), zeros(lanes), 0.0
        for e in range(offsets[row], offsets[row + 1]):
            ahead = feature[min(e + _ENTRIES_AHEAD, last)]
            _prefetch_vector(address(factors, ahead), lanes)
            prefetch(address(weights, ahead))
            vector = load(address(factors, feature[e]), lanes) * value[e]
            paired = paired + sums * vector  # pairs with the earlier entries: no squares to cancel
            sums = sums + vector
            weighted += weight[feature[e]] * value[e]
        linear[row], pairs[row] = weighted, total(paired)


class RowStep(NamedTuple):
    """What the steps of one row's entries have in common."""

    gradient: float  # of the row's weighted loss, by its score
    growth: float  # of the factors' accumulators, for a value of 1
    row_weight: float


@inline
def _size_steps(
    rows: TrainingRows,
    first: int,
    end: int,
    scalar: Any,
    row_step: RowStep,
    step: Step,
    is_ftrl: bool,
    sizes: np.ndarray,
) -> None:
    """Grow the entries' accumulators, and then take their roots 8 at a time. Each step is left in `sizes`:

    v ← keep · v − move · s,   w ← weight_keep · w − weight_move
    """
    feature, value = address(rows.features, first), address(rows.values, first)
    dropout, mask = address(rows.dropout, 0), len(rows.dropout) - 1
    keep, move, paired, weight_keep, weight_move = _columns(sizes)
    weight_growth = np.float32(0) if is_ftrl else step.adaptive * row_step.gradient * row_step.gradient
    for p in range(end - first):
        state, x = address(scalar, feature[p] * 4), value[p]
        paired_x = x * dropout[first + p & mask]
        factor_sum = state[FACTOR_ACCUMULATOR] + row_step.growth * paired_x * paired_x
        weight_sum = state[WEIGHT_ACCUMULATOR] + weight_growth * x * x
        state[FACTOR_ACCUMULATOR], state[WEIGHT_ACCUMULATOR] = factor_sum, weight_sum
        # Until the next loop, the five columns hold what it needs as input.
        keep[p], move[p], paired[p] = factor_sum, state[DECAY], paired_x
        weight_keep[p], weight_move[p] = weight_sum, x
    for p in range(0, end - first, 8):
        decay, paired_xs = load(address(move, p), 8), load(address(paired, p), 8)
        keeps, rates = step_size(load(address(keep, p), 8), decay * (row_step.row_weight * step.l2), step.rate)
        moves = rates * row_step.gradient * paired_xs
        store(address(keep, p), keeps + moves * paired_xs)  # an entry is not its own partner
        store(address(move, p), moves)
        decay = decay * decay * (row_step.row_weight * step.linear_l2)
        keeps, rates = step_size(load(address(weight_keep, p), 8), decay, step.rate)
        store(address(weight_keep, p), keeps)
        store(address(weight_move, p), rates * row_step.gradient * load(address(weight_move, p), 8))


@inline
def _columns(sizes: np.ndarray) -> tuple[Any, Any, Any, Any, Any]:
    """Points at the five runs of the scratch array: keep, move, paired values, weight_keep and weight_move."""
    start = address(sizes, 0)
    return start, address(start, RUN), address(start, 2 * RUN), address(start, 3 * RUN), address(start, 4 * RUN)


@kernel
def train(
    rows: TrainingRows,
    factors: np.ndarray,
    scalars: np.ndarray,
    duals: np.ndarray,
    bias: np.ndarray,
    step: Step,
    lanes: Lanes,
    first_group: int,
    end_group: int,
    partials: np.ndarray,
    totals: np.ndarray,
    sizes: np.ndarray,
    outputs: np.ndarray,
    query: Any,
    arrivals: np.ndarray,
    thread: int,
) -> None:
    """One step for each row, on the groups that this thread owns.

    `partials` has shape (2 · groups, batch · (k + 2)): for each row a group's s, linear term and pair term. Batches use
    its halves in turn, so one barrier is enough. This thread has its own `bias`, `sizes` (5 · RUN) and `totals`
    (batch, k + 4): for each row its s and mean |t|². `batch_gradients` describes its `outputs` and `query`.
    """
    cuts, order = rows.cuts, address(rows.order, 0)
    k, n_groups, n_rows = width(lanes), cuts.shape[1] - 1, len(rows.order)
    feature, value = address(rows.features, 0), address(rows.values, 0)
    dropout, mask = address(rows.dropout, 0), len(rows.dropout) - 1
    vectors, scalar = address(factors, 0), address(scalars, 0)
    keep, move, _, weight_keep, weight_move = _columns(sizes)
    for batch in range(len(rows.batch_starts) - 1):
        start, stop = rows.batch_starts[batch], rows.batch_starts[batch + 1]
        half = batch % 2 * n_groups
        for i in range(start, stop):
            cut = address(cuts, order[i])
            for group in range(first_group, end_group):
                sums, paired, weighted = zeros(lanes), zeros(lanes), np.float32(0)
                for e in range(cut[group], cut[group + 1]):
                    vector = load(address(vectors, feature[e] * k), lanes) * (value[e] * dropout[e & mask])
                    paired = paired + sums * vector
                    sums = sums + vector
                    weighted += scalar[feature[e] * 4 + WEIGHT] * value[e]
                partial = address(address(partials, half + group), (i - start) * (k + 2))
                store(partial, sums)
                partial[k], partial[k + 1] = weighted, total(paired)

        barrier(arrivals, thread, batch + 1)

        # In a short loop of its own, the waits for other threads' sums overlap.
        for i in range(start, stop):
            sums, paired, linear, pairs = zeros(lanes), zeros(lanes), bias[WEIGHT], np.float32(0)
            for group in range(n_groups):
                partial = address(address(partials, half + group), (i - start) * (k + 2))
                vector = load(partial, lanes)
                paired = paired + sums * vector
                sums = sums + vector
                linear += partial[k]
                pairs += partial[k + 1]
            pairs += total(paired)
            # The mean of |s − x_j v_j|² over m entries is |s|² − (|s|² + 2 · pairs) / m.
            norm, cut, row = total(sums * sums), address(cuts, order[i]), address(totals, i - start)
            norm -= (norm + pairs + pairs) / np.float32(max(cut[n_groups] - cut[0], 1))
            store(row, sums)
            outputs[0, i - start], row[k] = linear + pairs, max(norm, np.float32(0))
        batch_gradients(rows, step, start, stop, outputs, query, thread)

        for i in range(start, stop):
            prefetch_rows(rows, i + stop - start, first_group, end_group)
            cut, row = address(cuts, order[i]), address(totals, i - start)
            gradient = outputs[1, i - start]
            step_bias(address(bias, 0), gradient, step)
            row_step = RowStep(
                gradient, step.adaptive * step.per_factor * gradient * gradient * row[k], rows.weights[order[i]]
            )
            # While it steps, this row fetches the parameters of the row one batch ahead.
            ahead = address(cuts, order[min(i + stop - start, n_rows - 1)])[first_group] - cut[first_group]
            ahead = min(ahead, len(rows.features) - cut[end_group])
            for first in range(cut[first_group], cut[end_group], RUN):
                end, sums = min(first + RUN, cut[end_group]), load(row, lanes)
                _size_steps(rows, first, end, scalar, row_step, step, len(duals) > 0, sizes)
                if len(duals) > 0:  # FTRL steps the weights here, which keeps a branch out of the next loop.
                    for e in range(first, end):
                        state = address(scalar, feature[e] * 4)
                        step_weight(state, feature[e], gradient * value[e], row_step.row_weight, duals, step)
                        weight_keep[e - first], weight_move[e - first] = 1, 0
                for e in range(first, end):
                    coming, j, p = feature[e + ahead], feature[e], e - first
                    _prefetch_vector(address(vectors, coming * k), lanes)
                    prefetch(address(scalar, coming * 4))
                    state, block = address(scalar, j * 4), address(vectors, j * k)
                    store(block, load(block, lanes) * keep[p] - sums * move[p])
                    state[WEIGHT] = state[WEIGHT] * weight_keep[p] - weight_move[p]
