"""Softmax over an FM or FFM whose vectors all classes share (Blondel et al. 2017).

    score_c = b_c + Σ w_{j,c} x_j + ⟨u_c, φ⟩,    φ = Σ_{i<j} x_i x_j v_{i,f(j)} ⊙ v_{j,f(i)}

With g the loss's gradient by the scores, and h = Σ_c g_c u_c, the gradient of v_{j,f} is x_j h ⊙ t_j[f], where t_j
sums the partners' vectors as in fm.py and ffm.py. So the vectors cost the same for any number of classes.

The *head* is b and then u, as 1 + k rows of classes. Classes are padded with zeros to a multiple of CLASS_LANES.
A row's entries are summed into *slots*: one for each field of an FFM, or for each group of an FM's features. As in
fm.py a thread owns whole groups, and their sums are added in a fixed order after one barrier for each batch.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.sgd.updates import (
    DECAY,
    FACTOR_ACCUMULATOR,
    WEIGHT_ACCUMULATOR,
    Step,
    TrainingRows,
    prefetch_rows,
    step_size,
)
from fieldwise.kernels.simd import Lanes, address, load, prefetch, store, total, width, zeros
from fieldwise.kernels.team import barrier

CLASS_LANES = 8


class Tables(NamedTuple):
    weights: np.ndarray  # (features, padded classes)
    factors: np.ndarray  # (features, vectors · k); an FM has one vector for each feature
    is_field_aware: bool


class Entries(NamedTuple):
    features: np.ndarray
    fields: np.ndarray
    values: np.ndarray
    dropout: np.ndarray


class Scratch(NamedTuple):
    """One thread's own arrays."""

    scores: np.ndarray  # (batch, padded classes), which become the gradients
    pairs: np.ndarray  # (batch, 2 k): φ, which becomes h, and the sum of an FM's slots
    head_gradient: np.ndarray
    gradient: np.ndarray  # of one feature's vectors


@inline
def _add_scaled(out: Any, source: Any, factor: float, length: int) -> None:
    for c in range(0, length, CLASS_LANES):
        store(address(out, c), load(address(out, c), CLASS_LANES) + load(address(source, c), CLASS_LANES) * factor)


@inline
def _clear(out: Any, length: int) -> None:
    for i in range(length):
        out[i] = 0


@inline
def _sum_entries(
    entries: Entries, first: int, end: int, group: int, tables: Tables, lanes: Lanes, slots: Any, partial: Any
) -> None:
    """Adds the entries to their cleared `slots`. `partial` gets their linear terms, and then their pairs in a slot."""
    n_padded, length, k = tables.weights.shape[1], tables.factors.shape[1], width(lanes)
    within = zeros(lanes)
    _clear(partial, n_padded)
    for e in range(first, end):
        j, x, coming = entries.features[e], entries.values[e], entries.features[min(e + 8, len(entries.features) - 1)]
        prefetch(address(tables.weights, coming))
        prefetch(address(tables.factors, coming))
        _add_scaled(partial, address(tables.weights, j), x, n_padded)
        x *= entries.dropout[e & len(entries.dropout) - 1]
        field = np.int64(entries.fields[e]) if tables.is_field_aware else 0
        block, slot = address(tables.factors, j), address(slots, (field if tables.is_field_aware else group) * length)
        within = within + load(address(slot, field * k), lanes) * load(address(block, field * k), lanes) * x
        for g in range(0, length, k):
            store(address(slot, g), load(address(slot, g), lanes) + load(address(block, g), lanes) * x)
    store(address(partial, n_padded), within)


@inline
def _score_row(
    slots: Any, partials: Any, n_groups: int, tables: Tables, head: Any, lanes: Lanes, scores: Any, pairs: Any
) -> None:
    """Fills the row's `scores`, and its `pairs` as Scratch describes them."""
    n_padded, length, k = tables.weights.shape[1], tables.factors.shape[1], width(lanes)
    paired, sums = zeros(lanes), zeros(lanes)
    _clear(scores, n_padded)
    _add_scaled(scores, head, np.float32(1), n_padded)
    for group in range(n_groups):
        partial = address(partials, group * (n_padded + k))
        _add_scaled(scores, partial, np.float32(1), n_padded)
        paired = paired + load(address(partial, n_padded), lanes)
    if tables.is_field_aware:
        for f in range(length // k):
            part = zeros(lanes)
            for g in range(f):
                towards_g, towards_f = address(slots, f * length + g * k), address(slots, g * length + f * k)
                part = part + load(towards_g, lanes) * load(towards_f, lanes)
            paired = paired + part
    else:
        for group in range(n_groups):
            vector = load(address(slots, group * k), lanes)
            paired = paired + sums * vector
            sums = sums + vector
    store(pairs, paired)
    store(address(pairs, k), sums)
    for factor in range(k):
        _add_scaled(scores, address(head, (1 + factor) * n_padded), pairs[factor], n_padded)


@kernel
def score(
    offsets: np.ndarray,
    entries: Entries,
    tables: Tables,
    head: np.ndarray,
    lanes: Lanes,
    slots: np.ndarray,
    partial: np.ndarray,
    pairs: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fills `scores` (rows, padded classes). `slots`, `partial` and `pairs` are flat scratch for one row."""
    slot, sums, head_values = address(slots, 0), address(partial, 0), address(head, 0)
    for row in range(len(offsets) - 1):
        _clear(slot, len(slots))
        _sum_entries(entries, offsets[row], offsets[row + 1], 0, tables, lanes, slot, sums)
        _score_row(slot, sums, 1, tables, head_values, lanes, address(scores, row), address(pairs, 0))


@inline
def _softmax_gradient(scores: Any, n_classes: int, target: int, weight: float) -> float:
    """Turns the scores into the gradient of the weighted loss, and gives the loss."""
    largest, odds = scores[0], np.float32(0)
    for c in range(n_classes):
        largest = max(largest, scores[c])
    margin = largest - scores[target]
    for c in range(n_classes):
        scores[c] = math.exp(scores[c] - largest)
        odds += scores[c]
    for c in range(n_classes):
        scores[c] *= weight / odds
    scores[target] -= weight
    return margin + math.log(odds)


@inline
def _dot(left: Any, right: Any, length: int) -> float:
    sums = zeros(CLASS_LANES)
    for c in range(0, length, CLASS_LANES):
        sums = sums + load(address(left, c), CLASS_LANES) * load(address(right, c), CLASS_LANES)
    return total(sums)


@inline
def _step_head(head: np.ndarray, gradient: Any, step: Step) -> None:
    """One step for a whole batch, with an accumulator for each parameter. It clears the gradient."""
    values, accumulators = address(head, 0), address(head, 1)
    for c in range(0, head.shape[1], CLASS_LANES):
        g = load(address(gradient, c), CLASS_LANES)
        grown = load(address(accumulators, c), CLASS_LANES) + g * g * step.adaptive
        store(address(accumulators, c), grown)
        store(address(values, c), load(address(values, c), CLASS_LANES) - g * step.rate / math.sqrt(grown))
        store(address(gradient, c), zeros(CLASS_LANES))


@inline
def _step_weights(
    weights: Any, state: Any, gradient: Any, n_padded: int, x: float, norm: float, l2: float, step: Step
) -> None:
    """A feature's weights for all classes share one accumulator, which grows by their gradient's squared `norm`."""
    state[WEIGHT_ACCUMULATOR] += step.adaptive * norm * x * x
    keep, rate = step_size(state[WEIGHT_ACCUMULATOR], state[DECAY] * state[DECAY] * l2, step.rate)
    for c in range(0, n_padded, CLASS_LANES):
        moved = load(address(gradient, c), CLASS_LANES) * (rate * x)
        store(address(weights, c), load(address(weights, c), CLASS_LANES) * keep - moved)


@inline
def _step_vectors(
    block: Any,
    state: Any,
    partners: Any,
    field: int,
    x: float,
    h: Any,
    l2: float,
    step: Step,
    lanes: Lanes,
    out: np.ndarray,
) -> None:
    """`partners` points at the first slot's sum towards this entry's `field`. Each next one is a slot further."""
    k, length, squares = width(lanes), len(out), zeros(lanes)
    scaled, n_vectors = load(h, lanes) * x, len(out) // width(lanes)
    for g in range(n_vectors):
        t = load(address(partners, g * length), lanes)
        if g == field:  # An entry is not its own partner.
            t = t - load(address(block, g * k), lanes) * x
        store(address(out, g * k), t := t * scaled)
        squares = squares + t * t
    state[FACTOR_ACCUMULATOR] += step.adaptive * total(squares) * step.per_factor / np.float32(n_vectors)
    keep, rate = step_size(state[FACTOR_ACCUMULATOR], state[DECAY] * l2, step.rate)
    for g in range(0, length, k):
        store(address(block, g), load(address(block, g), lanes) * keep - load(address(out, g), lanes) * rate)


@kernel
def train(
    rows: TrainingRows,
    tables: Tables,
    scalars: np.ndarray,
    head: np.ndarray,
    step: Step,
    lanes: Lanes,
    n_classes: int,
    first_group: int,
    end_group: int,
    slot_bounds: np.ndarray,
    slots: np.ndarray,
    partials: np.ndarray,
    scratch: Scratch,
    arrivals: np.ndarray,
    thread: int,
) -> None:
    """One step for each row, on the groups that this thread owns. `rows.scores` gets the rows' losses.

    Group g has the slots from `slot_bounds[g]` up to `slot_bounds[g + 1]`. `slots` and `partials` have a line for each
    row of two batches, which use their halves in turn. This thread has its own `head`: values and accumulators.
    """
    entries, n_groups = Entries(rows.features, rows.fields, rows.values, rows.dropout), len(slot_bounds) - 1
    n_padded, length, k = tables.weights.shape[1], tables.factors.shape[1], width(lanes)
    head_values, head_gradient = address(head, 0), address(scratch.head_gradient, 0)
    first_slot, end_slot = slot_bounds[first_group], slot_bounds[end_group]
    for batch in range(len(rows.batch_starts) - 1):
        start, stop = rows.batch_starts[batch], rows.batch_starts[batch + 1]
        half = batch % 2 * step.batch - start
        for i in range(start, stop):
            prefetch_rows(rows, i + stop - start, first_group, end_group)
            cut, row_slots = address(rows.cuts, rows.order[i]), address(slots, half + i)
            _clear(address(row_slots, first_slot * length), (end_slot - first_slot) * length)
            for group in range(first_group, end_group):
                partial = address(address(partials, half + i), group * (n_padded + k))
                _sum_entries(entries, cut[group], cut[group + 1], group, tables, lanes, row_slots, partial)

        barrier(arrivals, thread, batch + 1)

        for i in range(start, stop):
            row, g, pairs = rows.order[i], address(scratch.scores, i - start), address(scratch.pairs, i - start)
            _score_row(
                address(slots, half + i), address(partials, half + i), n_groups, tables, head_values, lanes, g, pairs
            )
            for c in range(n_classes if len(rows.base_scores) else 0):
                g[c] += rows.base_scores[row * n_classes + c]
            loss = _softmax_gradient(g, n_classes, int(rows.targets[row]), rows.weights[row])
            if thread == 0:
                rows.scores[i] = loss
            _add_scaled(head_gradient, g, np.float32(1), n_padded)
            for factor in range(k):
                _add_scaled(address(head_gradient, (1 + factor) * n_padded), g, pairs[factor], n_padded)
                pairs[factor] = _dot(address(head_values, (1 + factor) * n_padded), g, n_padded)
        _step_head(head, head_gradient, step)

        for i in range(start, stop):
            g, h = address(scratch.scores, i - start), address(scratch.pairs, i - start)
            cut, weight, norm = address(rows.cuts, rows.order[i]), rows.weights[rows.order[i]], _dot(g, g, n_padded)
            for e in range(cut[first_group], cut[end_group]):
                j, x, field = rows.features[e], rows.values[e], np.int64(rows.fields[e]) if tables.is_field_aware else 0
                weights, block, state = address(tables.weights, j), address(tables.factors, j), address(scalars, j)
                _step_weights(weights, state, g, n_padded, x, norm, weight * step.linear_l2, step)
                partners = address(address(slots, half + i), field * k) if tables.is_field_aware else address(h, k)
                x *= rows.dropout[e & len(rows.dropout) - 1]
                _step_vectors(block, state, partners, field, x, h, weight * step.l2, step, lanes, scratch.gradient)
