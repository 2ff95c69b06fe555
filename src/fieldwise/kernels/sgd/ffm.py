"""FFM kernels.

With A[f, g] = Σ x_j v_{j,g} over a row's entries j in field f:

    pair term = Σ_{f<g} ⟨A[f, g], A[g, f]⟩ + the pairs inside each field
    ∂/∂v_{j,g} = x_j t_j[g],   t_j[g] = A[g, f(j)] − [g = f(j)] x_j v_{j,g}

So a row costs its pairs of fields plus one sweep for each entry, however long its lists are.

In training, the fields are padded to whole groups of n, as in field_blocks.py, and are then called slots. A feature's
vectors towards one group are a strip. Scoring a row leaves its A transposed, so that an entry's t is one run of memory.
owners.py describes how threads share the work. ffm_tiles.py is a quicker way for wide rows without lists.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.sgd import owners
from fieldwise.kernels.sgd.field_blocks import load_square, off_diagonal, side, store_square, transposed
from fieldwise.kernels.sgd.owners import FEATURE, WORDS, Queues
from fieldwise.kernels.sgd.updates import (
    RUN,
    WEIGHT,
    Batch,
    Parameters,
    Step,
    TrainingRows,
    find_gradients,
    look_ahead,
    step_bias,
    step_weight,
)
from fieldwise.kernels.simd import Lanes, address, load, prefetch, store, total, width, zeros
from fieldwise.kernels.team import count_parts, part_in_hand, takes_a_part

_ENTRIES_AHEAD = 6  # how far blocks are prefetched: about a cache miss's time


@inline
def _prefetch_block(block: Any, length: int) -> None:
    for offset in range(0, length + length % 16, 16):
        prefetch(address(block, offset))


@kernel
def score(
    offsets: np.ndarray,
    features: np.ndarray,
    fields: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    lanes: Lanes,
    sums: np.ndarray,
    present: np.ndarray,
    linear: np.ndarray,
    pairs: np.ndarray,
) -> None:
    """Each row's linear term and pair term. `sums` is scratch for A, and `present` for the row's fields."""
    k, length = width(lanes), factors.shape[1] * width(lanes)
    feature, field, value = address(features, 0), address(fields, 0), address(values, 0)
    column, last = address(present, 0), offsets[-1] - 1
    for row in range(len(offsets) - 1):
        paired, weighted, n_present = zeros(lanes), 0.0, 0
        for e in range(offsets[row], offsets[row + 1]):
            _prefetch_block(address(factors, feature[min(e + _ENTRIES_AHEAD, last)]), length)
            block, x, own_field = address(factors, feature[e]), value[e], field[e] * k
            weighted += weights[feature[e]] * x
            if n_present == 0 or column[n_present - 1] != own_field:
                column[n_present], out = own_field, address(sums, n_present)
                n_present += 1
                for g in range(0, length, k):
                    store(address(out, g), load(address(block, g), lanes) * x)
                continue
            out = address(sums, n_present - 1)
            paired = paired + load(address(out, own_field), lanes) * load(address(block, own_field), lanes) * x
            for g in range(0, length, k):
                store(address(out, g), load(address(out, g), lanes) + load(address(block, g), lanes) * x)
        for p in range(n_present):
            own_sums, towards, part = address(sums, p), address(address(sums, 0), column[p]), zeros(lanes)
            for q in range(p):
                part = part + load(address(own_sums, column[q]), lanes) * load(address(towards, q * length), lanes)
            paired = paired + part
        linear[row], pairs[row] = weighted, total(paired)


class Layout(NamedTuple):
    """Feature j's strip towards group p starts at `factors[j · stride + towards[p]]`."""

    stride: int
    towards: np.ndarray


@inline
def _pair_and_transpose(sums: Any, places: np.ndarray, lanes: Lanes) -> tuple[float, float]:
    """Transposes A, whose row f is at `places[f]`. Gives its pairs of different fields, and its sum of squares."""
    k, n = width(lanes), side(lanes)
    pairs = squares = off_diagonal(lanes) * np.float32(0)
    for p in range(0, len(places), n):
        for q in range(0, p, n):
            u = load_square(address(sums, q * k), address(places, p), lanes)
            v = transposed(load_square(address(sums, p * k), address(places, q), lanes), lanes)
            pairs, squares = pairs + u * v, squares + (u * u + v * v)
            store_square(address(sums, q * k), address(places, p), v, lanes)
            store_square(address(sums, p * k), address(places, q), transposed(u, lanes), lanes)
        u = load_square(address(sums, p * k), address(places, p), lanes)
        v = transposed(u, lanes)  # This square has each pair twice.
        pairs, squares = pairs + u * v * (off_diagonal(lanes) * np.float32(0.5)), squares + u * u
        store_square(address(sums, p * k), address(places, p), v, lanes)
    return total(pairs), total(squares)


@inline
def _clear(start: Any, length: int, strip: Lanes) -> None:
    for offset in range(0, length, width(strip)):
        store(address(start, offset), zeros(strip))


@inline
def _prefetch_strip(start: Any, strip: Lanes) -> None:
    for offset in range(0, width(strip), 16):
        prefetch(address(start, offset))


@inline
def _towards_own_field(block: Any, layout: Layout, field: int, lanes: Lanes) -> Any:
    group = np.uint32(field) // np.uint32(side(lanes))
    return address(block, address(layout.towards, group)[0] + (field - group * side(lanes)) * width(lanes))


@inline
def _sum_fields(
    rows: TrainingRows,
    first: int,
    end: int,
    ahead: int,
    parameters: Parameters,
    layout: Layout,
    sums: Any,
    lanes: Lanes,
    strip: Lanes,
) -> float:
    """Makes A from those entries, and gives their linear term plus the pairs inside each field."""
    feature, field, value = address(rows.features, 0), address(rows.fields, 0), address(rows.values, 0)
    vectors, scalars, towards = (
        address(parameters.factors, 0),
        address(parameters.scalars, 0),
        address(layout.towards, 0),
    )
    length, within, linear, n_filled = len(layout.towards) * width(strip), zeros(lanes), np.float32(0), 0
    for e in range(first, end):
        f, x = np.int64(field[e]), value[e] * address(rows.dropout, e & len(rows.dropout) - 1)[0]
        block, coming = (
            address(vectors, feature[e] * layout.stride),
            address(vectors, feature[e + ahead] * layout.stride),
        )
        out, is_a_list = address(sums, f * length), f < n_filled
        linear += scalars[feature[e] * 4 + WEIGHT] * value[e]
        prefetch(address(scalars, feature[e + ahead] * 4))
        if is_a_list:
            own = load(_towards_own_field(block, layout, f, lanes), lanes)
            within = within + load(address(out, f * width(lanes)), lanes) * own * x
        _clear(address(sums, n_filled * length), (f - n_filled) * length, strip)
        n_filled = f + 1  # type: ignore[assignment]
        for p in range(len(layout.towards)):
            _prefetch_strip(address(coming, towards[p]), strip)
            before = load(address(out, p * width(strip)), strip) if is_a_list else zeros(strip)
            store(address(out, p * width(strip)), before + load(address(block, towards[p]), strip) * x)
    _clear(address(sums, n_filled * length), (length // width(lanes) - n_filled) * length, strip)
    return linear + total(within)


@inline
def _step_entry(
    entry: Any, keep: float, move: float, vectors: Any, layout: Layout, partners: np.ndarray, lanes: Lanes, strip: Lanes
) -> None:
    later, towards, length = (
        address(entry, _ENTRIES_AHEAD * WORDS),
        address(layout.towards, 0),
        len(layout.towards) * width(strip),
    )
    block, later_block = (
        address(vectors, entry[FEATURE] * layout.stride),
        address(vectors, later[FEATURE] * layout.stride),
    )
    t = address(address(partners, owners.row_of(entry)), owners.field_of(entry) * length)
    later_t = address(address(partners, owners.row_of(later)), owners.field_of(later) * length)
    inward = _towards_own_field(block, layout, owners.field_of(entry), lanes)
    itself = load(inward, lanes) * (move * owners.values_of(entry)[1])
    for p in range(len(layout.towards)):
        _prefetch_strip(address(later_block, towards[p]), strip)
        _prefetch_strip(address(later_t, p * width(strip)), strip)
        own = address(block, towards[p])
        store(own, load(own, strip) * keep - load(address(t, p * width(strip)), strip) * move)
    store(inward, load(inward, lanes) + itself)  # An entry is not its own partner.


@kernel
def train(
    rows: TrainingRows,
    offsets: np.ndarray,
    parameters: Parameters,
    duals: Any,
    step: Step,
    lanes: Lanes,
    strip: Lanes,
    layout: Layout,
    places: np.ndarray,
    partners: np.ndarray,
    batch: Batch,
    queues: Queues,
    run_scratch: np.ndarray,
    query: Any,
    team: np.ndarray,
    thread: int,
) -> None:
    """Takes one step for each row. `partners` is scratch for A of each row of a batch, with slot f at `places[f]`.

    `run_scratch` and `query` are this thread's own.
    """
    n_parts, run, bias = count_parts(team), address(run_scratch, 0), address(parameters.bias, 0)
    feature, field, value = address(rows.features, 0), address(rows.fields, 0), address(rows.values, 0)
    vectors, scalars = address(parameters.factors, 0), address(parameters.scalars, 0)
    for number in range((len(rows.starts) - 1) // n_parts):
        starts = address(rows.starts, number * n_parts)
        while takes_a_part(team, thread, 2 * number):
            part = part_in_hand(team, thread)
            ends = owners.start_sending(queues, part)
            for i in range(starts[part], starts[part + 1]):
                cut, at = address(offsets, address(rows.order, i)[0]), i - starts[0]
                sums, ahead = address(partners, at), look_ahead(rows, offsets, i, step.rows_ahead, 0, 1)
                score = _sum_fields(rows, cut[0], cut[1], ahead, parameters, layout, sums, lanes, strip)
                pairs, squares = _pair_and_transpose(sums, places, lanes)
                address(rows.scores, i)[0] = bias[WEIGHT] + score + pairs
                address(batch.mean_squares, at)[0] = squares / np.float32(len(places) * len(places))
                for e in range(cut[0], cut[1]):
                    paired_x = value[e] * address(rows.dropout, e & len(rows.dropout) - 1)[0]
                    owners.send(queues, ends, feature[e], at, np.int64(field[e]), value[e], paired_x)
            find_gradients(rows, step, starts[part], starts[part + 1], batch, starts[part] - starts[0], query)

        while takes_a_part(team, thread, 2 * number + 1):
            part = part_in_hand(team, thread)
            if part == 0:
                step_bias(bias, address(batch.gradients, 0), starts[n_parts] - starts[0], step)
            for sender in range(n_parts):
                end = address(queues.ends, sender)[part]
                for word in range(owners.first_word(queues, sender, part), end, RUN * WORDS):
                    for p in range(
                        owners.sized_run(run, address(queues.words, word), end - word, scalars, duals, batch, step)
                    ):
                        entry = address(queues.words, word + p * WORDS)
                        owners.prefetch_coming(entry, scalars)
                        keep, move = step_weight(run, p, scalars, duals, entry[FEATURE])
                        _step_entry(entry, keep, move, vectors, layout, partners, lanes, strip)
