"""Softmax over an FM or FFM whose vectors all classes share (Blondel et al. 2017).

    score_c = b_c + Σ w_{j,c} x_j + ⟨u_c, φ⟩,    φ = Σ_{i<j} x_i x_j v_{i,f(j)} ⊙ v_{j,f(i)}

With g the loss's gradient by the scores, and h = Σ_c g_c u_c, the gradient of v_{j,f} is x_j h ⊙ t_j[f], where t_j
sums the partners' vectors as in fm.py and ffm.py. So the vectors cost the same for any number of classes.

The *head* is b and then u, as 1 + k rows of classes. Classes are padded with zeros to a multiple of CLASS_LANES.
A row's entries are summed into *slots*: one for each field of an FFM, and one in all for an FM. owners.py describes how
threads share the training.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.sgd import owners
from fieldwise.kernels.sgd.owners import FEATURE, WORDS, Queues
from fieldwise.kernels.sgd.updates import (
    DECAY,
    FACTOR_ACCUMULATOR,
    WEIGHT_ACCUMULATOR,
    Step,
    TrainingRows,
    look_ahead,
    step_size,
)
from fieldwise.kernels.simd import Lanes, address, load, prefetch, store, total, width, zeros
from fieldwise.kernels.team import count_parts, part_in_hand, takes_a_part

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


class Batch(NamedTuple):
    """What scoring leaves for the steps, with a line for each row of a batch."""

    slots: np.ndarray
    gradients: np.ndarray  # g, of the padded classes
    pairs: np.ndarray  # 1 and φ, by which the rows of the head are multiplied
    h: np.ndarray
    sizes: np.ndarray  # |g|², and the row's weight


@inline
def _add_scaled(out: Any, source: Any, factor: float, length: int) -> None:
    for c in range(0, length, CLASS_LANES):
        store(address(out, c), load(address(out, c), CLASS_LANES) + load(address(source, c), CLASS_LANES) * factor)


@inline
def _clear(out: Any, length: int) -> None:
    for i in range(length):
        out[i] = 0


@inline
def _score_row(
    entries: Entries, first: int, end: int, tables: Tables, head: Any, lanes: Lanes, slots: Any, pairs: Any, scores: Any
) -> None:
    """Fills `slots`, `pairs` (φ) and `scores` for the row of the entries from `first` up to `end`."""
    n_padded, length, k = tables.weights.shape[1], tables.factors.shape[1], width(lanes)
    paired = zeros(lanes)
    _clear(slots, length * length // k)
    _clear(scores, n_padded)
    _add_scaled(scores, head, np.float32(1), n_padded)
    for e in range(first, end):
        j, x, coming = entries.features[e], entries.values[e], entries.features[min(e + 8, len(entries.features) - 1)]
        prefetch(address(tables.weights, coming))
        prefetch(address(tables.factors, coming))
        _add_scaled(scores, address(tables.weights, j), x, n_padded)
        x *= entries.dropout[e & len(entries.dropout) - 1]
        field = np.int64(entries.fields[e]) if tables.is_field_aware else 0
        block, slot = address(tables.factors, j), address(slots, field * length)
        paired = paired + load(address(slot, field * k), lanes) * load(address(block, field * k), lanes) * x
        for g in range(0, length, k):
            store(address(slot, g), load(address(slot, g), lanes) + load(address(block, g), lanes) * x)
    for f in range(1, length // k):
        part = zeros(lanes)
        for g in range(f):
            towards_g, towards_f = address(slots, f * length + g * k), address(slots, g * length + f * k)
            part = part + load(towards_g, lanes) * load(towards_f, lanes)
        paired = paired + part
    store(pairs, paired)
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
    pairs: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fills `scores` (rows, padded classes). `slots` and `pairs` are flat scratch for one row."""
    head_values, slot, pair = address(head, 0), address(slots, 0), address(pairs, 0)
    for row in range(len(offsets) - 1):
        _score_row(
            entries, offsets[row], offsets[row + 1], tables, head_values, lanes, slot, pair, address(scores, row)
        )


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
def _step_head(head: np.ndarray, first: int, end: int, batch: Batch, n_rows: int, step: Step, gradient: Any) -> None:
    """Takes one step for a whole batch on those rows of the head, with an accumulator for each parameter."""
    values, accumulators, n_padded = address(head, 0), address(head, 1), batch.gradients.shape[1]
    _clear(address(gradient, first * n_padded), (end - first) * n_padded)
    for i in range(n_rows):
        for row in range(first, end):
            by = address(batch.pairs, i)[row]
            _add_scaled(address(gradient, row * n_padded), address(batch.gradients, i), by, n_padded)
    for c in range(first * n_padded, end * n_padded, CLASS_LANES):
        g = load(address(gradient, c), CLASS_LANES)
        grown = load(address(accumulators, c), CLASS_LANES) + g * g * step.adaptive
        store(address(accumulators, c), grown)
        store(address(values, c), load(address(values, c), CLASS_LANES) - g * step.rate / math.sqrt(grown))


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
    offsets: np.ndarray,
    tables: Tables,
    scalars: np.ndarray,
    head: np.ndarray,
    step: Step,
    lanes: Lanes,
    n_classes: int,
    batch: Batch,
    queues: Queues,
    head_gradient: np.ndarray,
    vector_gradient: np.ndarray,
    team: np.ndarray,
    thread: int,
) -> None:
    """Takes one step for each row. `rows.scores` gets the rows' losses.

    `head` has the values and then the accumulators. The two gradients are this thread's own scratch.
    """
    entries, n_parts = Entries(rows.features, rows.fields, rows.values, rows.dropout), count_parts(team)
    n_padded, k, head_values = tables.weights.shape[1], width(lanes), address(head, 0)
    for number in range((len(rows.starts) - 1) // n_parts):
        starts = address(rows.starts, number * n_parts)
        while takes_a_part(team, thread, 2 * number):
            part = part_in_hand(team, thread)
            ends = owners.start_sending(queues, part)
            for i in range(starts[part], starts[part + 1]):
                look_ahead(rows, offsets, i, step.rows_ahead, 0, 1)
                row, at = rows.order[i], i - starts[0]
                first, end, g = offsets[row], offsets[row + 1], address(batch.gradients, at)
                pairs, h, sizes = address(batch.pairs, at), address(batch.h, at), address(batch.sizes, at)
                _score_row(
                    entries, first, end, tables, head_values, lanes, address(batch.slots, at), address(pairs, 1), g
                )
                for c in range(n_classes if len(rows.base_scores) else 0):
                    g[c] += rows.base_scores[row * n_classes + c]
                rows.scores[i] = _softmax_gradient(g, n_classes, int(rows.targets[row]), rows.weights[row])
                for factor in range(k):
                    h[factor] = _dot(address(head_values, (1 + factor) * n_padded), g, n_padded)
                pairs[0], sizes[0], sizes[1] = 1, _dot(g, g, n_padded), rows.weights[row]
                for e in range(first, end):
                    x, field = rows.values[e], np.int64(rows.fields[e]) if tables.is_field_aware else 0
                    owners.send(
                        queues, ends, rows.features[e], at, field, x, x * rows.dropout[e & len(rows.dropout) - 1]
                    )

        while takes_a_part(team, thread, 2 * number + 1):
            part = part_in_hand(team, thread)
            first, end = part * (1 + k) // n_parts, (part + 1) * (1 + k) // n_parts
            _step_head(head, first, end, batch, starts[n_parts] - starts[0], step, address(head_gradient, 0))
            for sender in range(n_parts):
                for word in range(owners.first_word(queues, sender, part), queues.ends[sender, part], WORDS):
                    entry = address(queues.words, word)
                    coming, values = owners.prefetch_coming(entry, address(scalars, 0)), owners.values_of(entry)
                    prefetch(address(tables.weights, coming))
                    prefetch(address(tables.factors, coming))
                    j, at, field = entry[FEATURE], owners.row_of(entry), owners.field_of(entry)
                    state, g, sizes = address(scalars, j), address(batch.gradients, at), address(batch.sizes, at)
                    penalty = sizes[1] * step.linear_l2
                    _step_weights(address(tables.weights, j), state, g, n_padded, values[0], sizes[0], penalty, step)
                    block, partners = address(tables.factors, j), address(address(batch.slots, at), field * k)
                    x, h, penalty = values[1], address(batch.h, at), sizes[1] * step.l2
                    _step_vectors(block, state, partners, field, x, h, penalty, step, lanes, vector_gradient)
