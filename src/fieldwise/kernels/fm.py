"""FM kernels.

    score = b + Σ w_j x_j + ½ (|s|² − Σ x_j² |v_j|²),   s = Σ x_j v_j,   ∂score/∂v_j = x_j (s − x_j v_j)

In training, the entries of row r from `cuts[r, g]` up to `cuts[r, g + 1]` belong to group g, and no feature
belongs to two groups. A thread owns whole groups. For each batch it writes its groups' partial sums, meets
the others, adds all partial sums in group order, and updates its own features. No sum's order depends on
the number of threads, so neither does any bit of the result.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import Lanes, address, load, prefetch, store, total, width, zeros
from fieldwise.kernels.team import meet
from fieldwise.kernels.updates import (
    DECAY,
    FACTOR_ACCUMULATOR,
    WEIGHT,
    Pass,
    Step,
    loss_slope,
    prefetch_rows,
    step_bias,
    step_size,
    step_weight,
)

_ENTRIES_AHEAD = 24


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


@kernel
def train(
    rows: Pass,
    factors: np.ndarray,
    scalars: np.ndarray,
    duals: np.ndarray,
    bias: np.ndarray,
    step: Step,
    lanes: Lanes,
    first_group: int,
    end_group: int,
    partials: np.ndarray,
    arrivals: np.ndarray,
    thread: int,
) -> None:
    """One step for each row, on the groups that this thread owns.

    `partials` has shape (2 · groups, batch · (k + 2)): batches use its halves in turn, so one barrier is
    enough. `bias` is this thread's own copy.
    """
    cuts, order = rows.cuts, address(rows.order, 0)
    k, n_groups, n_rows = width(lanes), cuts.shape[1] - 1, len(rows.order)
    feature, value = address(rows.features, 0), address(rows.values, 0)
    noise, mask = address(rows.dropout, 0), len(rows.dropout) - 1
    vectors, scalar = address(factors, 0), address(scalars, 0)
    for meeting, start in enumerate(range(0, n_rows, step.batch)):
        stop = min(start + step.batch, n_rows)
        half = meeting % 2 * n_groups
        for i in range(start, stop):
            cut = address(cuts, order[i])
            for group in range(first_group, end_group):
                sums, paired, weighted = zeros(lanes), zeros(lanes), np.float32(0)
                for e in range(cut[group], cut[group + 1]):
                    vector = load(address(vectors, feature[e] * k), lanes) * (value[e] * noise[e & mask])
                    paired = paired + sums * vector
                    sums = sums + vector
                    weighted += scalar[feature[e] * 4 + WEIGHT] * value[e]
                partial = address(address(partials, half + group), (i - start) * (k + 2))
                store(partial, sums)
                partial[k], partial[k + 1] = weighted, total(paired)

        meet(arrivals, thread, meeting + 1)

        batch_bias = bias[WEIGHT]
        for i in range(start, stop):
            prefetch_rows(rows, i + step.batch, first_group, end_group)
            sums, paired, linear, pairs = zeros(lanes), zeros(lanes), batch_bias, np.float32(0)
            for group in range(n_groups):
                partial = address(address(partials, half + group), (i - start) * (k + 2))
                vector = load(partial, lanes)
                paired = paired + sums * vector
                sums = sums + vector
                linear += partial[k]
                pairs += partial[k + 1]
            pairs += total(paired)
            cut, row_weight = address(cuts, order[i]), rows.weights[order[i]]
            slope = loss_slope(step.loss, linear + pairs, rows.targets[order[i]], row_weight)
            step_bias(address(bias, 0), slope, step)
            if thread == 0:
                rows.scores[i] = linear + pairs

            # The mean of |s − x_j v_j|² over m entries is |s|² − (|s|² + 2 · pairs) / m.
            norm = total(sums * sums)
            norm -= (norm + pairs + pairs) / np.float32(max(cut[n_groups] - cut[0], 1))
            growth = step.adaptive * step.per_factor * slope * slope * max(norm, np.float32(0))
            # While it steps, this row fetches the parameters of the row one batch ahead.
            ahead = address(cuts, order[min(i + step.batch, n_rows - 1)])[first_group] - cut[first_group]
            ahead = min(ahead, len(rows.features) - cut[end_group])
            for e in range(cut[first_group], cut[end_group]):
                coming, j, x = feature[e + ahead], feature[e], value[e]
                _prefetch_vector(address(vectors, coming * k), lanes)
                prefetch(address(scalar, coming * 4))
                own, block, paired_x = address(scalar, j * 4), address(vectors, j * k), x * noise[e & mask]
                own[FACTOR_ACCUMULATOR] += growth * paired_x * paired_x
                keep, move = step_size(own[FACTOR_ACCUMULATOR], own[DECAY] * (row_weight * step.l2), step.rate)
                pull = move * slope * paired_x
                store(block, load(block, lanes) * (keep + pull * paired_x) - sums * pull)
                step_weight(own, j, slope * x, row_weight, duals, step)
