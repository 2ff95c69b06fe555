"""FFM kernels.

With A[f, g] = Σ x_j v_{j,g} over a row's entries j in field f:

    pair term = Σ_{f<g} ⟨A[f, g], A[g, f]⟩ + the pairs inside each field
    ∂/∂v_{j,g} = x_j t_j[g],   t_j[g] = A[g, f(j)] − [g = f(j)] x_j v_{j,g}

So a row costs its pairs of fields plus one sweep for each entry, however long its lists are.

In training the fields are split into groups. The block `table[b, j]` holds feature j's vectors towards the
fields of group b, and `block_states[b, j]` their accumulator and their DECAY. Tile (a, b) is the blocks `table[b]` of
group a's features and `table[a]` of group b's. A thread owns whole tiles, and works through each in squares of
fields. Only one number per row and tile crosses threads, and these are added in tile order, whatever the number
of threads.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.sgd.field_blocks import by_strip, load_square, off_diagonal, side, store_square, transposed
from fieldwise.kernels.sgd.updates import (
    WEIGHT,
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

_ENTRIES_AHEAD = 6  # how far scoring prefetches: about a cache miss's time


class RowFields(NamedTuple):
    """One row's fields of one group, each with a block towards another group. After the third, these are pointers."""

    n_fields: int
    n_slots: int  # with the fields of value 0 that fill the last square
    has_lists: bool
    blocks: Any
    block_states: Any
    features: Any  # each field's feature, or the number of its spare block
    places: Any  # its block, as an offset from `blocks`
    coming: Any  # its block in the row one batch ahead
    x: Any  # the value that the block counts with
    keep: Any  # its step is  block ← keep · block − move · t
    move: Any


class Tables(NamedTuple):
    """Group a is fields `bounds[a]` up to `bounds[a + 1]`. Its slots' spare blocks start at `spares[a]`."""

    bounds: np.ndarray
    spares: np.ndarray
    table: np.ndarray
    block_states: np.ndarray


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


@inline
def _entry(rows: TrainingRows, e: int) -> tuple[int, float]:
    """Its feature, and its value in the pair term."""
    dropout = address(rows.dropout, e & len(rows.dropout) - 1)[0]
    return address(rows.features, e)[0], address(rows.values, e)[0] * dropout


@inline
def _gather(
    rows: TrainingRows, cut: Any, a: int, b: int, tables: Tables, n: int, numbers: np.ndarray, floats: np.ndarray
) -> RowFields:
    """A field with one entry stands for that entry's block. Any other is summed into its spare block.

    So is one whose feature is not above the earlier ones: a square must not hold a block twice.
    """
    field, features, places, xs = address(rows.fields, 0), address(numbers, 0), address(numbers, 1), address(floats, 0)
    blocks, length, spare = address(tables.table, b), tables.table.shape[2], tables.spares[a]
    first_field, n_fields = tables.bounds[a], tables.bounds[a + 1] - tables.bounds[a]
    e, end, has_lists, highest = cut[a], cut[a + 1], False, -1
    is_one_hot = end - e == n_fields
    for p in range(n_fields if is_one_hot else 0):
        j, xs[p] = _entry(rows, e + p)
        is_one_hot &= (field[e + p] == first_field + p) & (j > highest)
        features[p], places[p], highest = j, j * length, j
    highest = -1
    for p in range(0 if is_one_hot else n_fields):
        stop = e
        while stop < end and field[stop] == first_field + p:
            stop += 1
        if stop == e + 1 and address(rows.features, e)[0] > highest:
            j, xs[p] = _entry(rows, e)
            highest = j
        else:
            j, xs[p], has_lists = spare + p, np.float32(1), True
            for offset in range(0, length, 8):
                sums = zeros(8)
                for item in range(e, stop):
                    member, share = _entry(rows, item)
                    sums = sums + load(address(blocks, member * length + offset), 8) * share
                store(address(blocks, j * length + offset), sums)
        features[p], places[p], e = j, j * length, stop
    n_slots = -(-n_fields // n) * n
    for p in range(n_fields, n_slots):
        features[p], places[p], xs[p] = spare + p, (spare + p) * length, 0
    pointers = features, places, address(numbers, 2), xs, address(floats, 1), address(floats, 2)
    return RowFields(n_fields, n_slots, has_lists, blocks, address(tables.block_states, b), *pointers)


@inline
def _square(fields: RowFields, p: int, q: int, lanes: Lanes) -> Any:
    """The vectors of the fields from p towards the fields from q."""
    return load_square(address(fields.blocks, q * width(lanes)), address(fields.places, p), lanes)


@inline
def _score_pairs(left: RowFields, right: RowFields, same: bool, lanes: Lanes) -> float:
    n, pairs = side(lanes), off_diagonal(lanes) * np.float32(0)
    for p in range(0, left.n_slots, n):
        part, x = off_diagonal(lanes) * np.float32(0), by_strip(address(left.x, p), lanes)
        for q in range(0, p if same else right.n_slots, n):
            partners = _square(right, q, p, lanes) * by_strip(address(right.x, q), lanes)
            part = part + _square(left, p, q, lanes) * transposed(partners, lanes)
        if same and n > 1:  # This square has each pair twice.
            u = _square(left, p, p, lanes)
            part = part + u * transposed(u * x, lanes) * (off_diagonal(lanes) * np.float32(0.5))
        pairs = pairs + part * x
    return total(pairs)


@inline
def _mean_square(fields: RowFields, sampled: int) -> float:
    """A sample of t²: the blocks' 8 floats from `sampled`."""
    squares = zeros(8)
    for p in range(fields.n_fields):
        sample = load(address(fields.blocks, fields.places[p] + sampled), 8) * fields.x[p]
        squares = squares + sample * sample
    return total(squares) / np.float32(8 * fields.n_fields)


@inline
def _score_lists(
    rows: TrainingRows, first: int, end: int, first_field: int, blocks: Any, length: int, lanes: Lanes
) -> float:
    """The pairs inside each field."""
    field, pairs, sums = address(rows.fields, 0), zeros(lanes), zeros(lanes)
    for e in range(first, end):
        if e > first and field[e] != field[e - 1]:
            sums = zeros(lanes)
        j, x = _entry(rows, e)
        vector = load(address(blocks, j * length + (field[e] - first_field) * width(lanes)), lanes) * x
        pairs = pairs + sums * vector
        sums = sums + vector
    return total(pairs)


class RowStep(NamedTuple):
    """What the steps of one row's blocks in one tile have in common."""

    gradient: float
    growth: float
    l2: float
    rate: Any


@inline
def _size_steps(fields: RowFields, coming: Any, length: int, first_spare: int, row_step: RowStep) -> None:
    for p in range(fields.n_slots):
        state, next_feature = address(fields.block_states, 2 * fields.features[p]), coming[min(p, fields.n_fields - 1)]
        state[0] += row_step.growth * fields.x[p] * fields.x[p]
        fields.keep[p], fields.move[p], fields.coming[p] = state[0], state[1], next_feature * length
        prefetch(address(fields.block_states, 2 * next_feature))
    for p in range(0, fields.n_slots, 8):
        keep, rate = step_size(
            load(address(fields.keep, p), 8), load(address(fields.move, p), 8) * row_step.l2, row_step.rate
        )
        store(address(fields.keep, p), keep)
        store(address(fields.move, p), rate * row_step.gradient * load(address(fields.x, p), 8))
    for p in range(fields.n_fields if fields.has_lists else 0):
        if fields.features[p] >= first_spare:
            fields.keep[p], fields.move[p] = 0, -1  # This "step" leaves the partners' t in a spare block.


@inline
def _step_square(fields: RowFields, p: int, q: int, stepped: Any, lanes: Lanes) -> None:
    """Meanwhile, and a few lines at a time so that nothing waits, it fetches the same square of the coming row."""
    towards = address(fields.blocks, q * width(lanes))
    store_square(towards, address(fields.places, p), stepped, lanes)
    for strip in range(side(lanes)):
        for offset in range(0, width(lanes), 16):
            prefetch(address(towards, fields.coming[p + strip] + offset))


@inline
def _stepped(fields: RowFields, p: int, square: Any, partners: Any, lanes: Lanes) -> Any:
    keep, move = by_strip(address(fields.keep, p), lanes), by_strip(address(fields.move, p), lanes)
    return square * keep - transposed(partners, lanes) * move


@inline
def _step_pairs(left: RowFields, right: RowFields, same: bool, lanes: Lanes) -> None:
    n = side(lanes)
    for p in range(0, left.n_slots, n):
        x = by_strip(address(left.x, p), lanes)
        for q in range(0, p if same else right.n_slots, n):
            u, v = _square(left, p, q, lanes), _square(right, q, p, lanes)
            _step_square(left, p, q, _stepped(left, p, u, v * by_strip(address(right.x, q), lanes), lanes), lanes)
            _step_square(right, q, p, _stepped(right, q, v, u * x, lanes), lanes)
        if same and n > 1:  # A field's vector towards itself is in no pair of fields.
            u, paired = _square(left, p, p, lanes), off_diagonal(lanes)
            _step_square(left, p, p, _stepped(left, p, u, u * x, lanes) * paired + u * (np.float32(1) - paired), lanes)


@inline
def _step_lists(
    rows: TrainingRows,
    first: int,
    end: int,
    first_field: int,
    fields: RowFields,
    same: bool,
    length: int,
    row_step: RowStep,
    lanes: Lanes,
) -> None:
    """Step each entry of the fields that were summed, from the t that `_step_pairs` left."""
    for e in range(first, end if fields.has_lists else first):
        (j, x), p = _entry(rows, e), address(rows.fields, e)[0] - first_field
        if fields.features[p] == j:
            continue
        block, state, t = (
            address(fields.blocks, j * length),
            address(fields.block_states, 2 * j),
            address(fields.blocks, fields.places[p]),
        )
        state[0] += row_step.growth * x * x
        keep, rate = step_size(state[0], state[1] * row_step.l2, row_step.rate)
        move, inward = rate * row_step.gradient * x, address(block, p * width(lanes) if same else 0)
        itself = load(inward, lanes) * (move * x if same else np.float32(0))
        for offset in range(0, length, 8):
            store(address(block, offset), load(address(block, offset), 8) * keep - load(address(t, offset), 8) * move)
        store(inward, load(inward, lanes) + itself)  # an entry is not its own partner


@kernel
def train(
    rows: TrainingRows,
    tables: Tables,
    scalars: np.ndarray,
    duals: np.ndarray,
    bias: np.ndarray,
    step: Step,
    lanes: Lanes,
    tiles: np.ndarray,
    partials: np.ndarray,
    numbers: np.ndarray,
    floats: np.ndarray,
    mean_squares: np.ndarray,
    outputs: np.ndarray,
    query: Any,
    arrivals: np.ndarray,
    thread: int,
) -> None:
    """One step for each row, on this thread's `tiles`: rows of (a, b, the tile's number), with a ≤ b.

    Group a's weights go with the tile (a, a + 1), and the last group's with (a, a).
    `partials` has shape (2 · all tiles, batch): batches use its halves in turn, so one barrier is enough.
    This thread has its own `bias`, `mean_squares` (batch, its tiles), and `numbers` and `floats`
    (6, a group's slots + 8). `rows.features` is no shorter than the number of fields.
    `batch_gradients` describes `outputs` and `query`.
    """
    cuts, order, n_rows, n_tiles = rows.cuts, address(rows.order, 0), len(rows.order), len(partials) // 2
    feature, value, bounds = address(rows.features, 0), address(rows.values, 0), tables.bounds
    (n_groups, _, length), last = tables.table.shape, len(rows.features) - bounds[-1]
    left_numbers, left_floats, right_numbers, right_floats = numbers[:3], floats[:3], numbers[3:], floats[3:]
    for batch in range(len(rows.batch_starts) - 1):
        start, stop = rows.batch_starts[batch], rows.batch_starts[batch + 1]
        half = batch % 2 * n_tiles
        for i in range(start, stop):
            cut = address(cuts, order[i])
            prefetch_rows(rows, i + stop - start, 0, n_groups)
            for tile in range(len(tiles)):
                a, b = tiles[tile, 0], tiles[tile, 1]
                left = right = _gather(rows, cut, a, b, tables, side(lanes), left_numbers, left_floats)
                if a != b:
                    right = _gather(rows, cut, b, a, tables, side(lanes), right_numbers, right_floats)
                part = _score_pairs(left, right, a == b, lanes)
                mean_squares[i - start, tile] = _mean_square(left, i * 8 % (right.n_fields * width(lanes)) // 8 * 8)
                if a == b and left.has_lists:
                    part += _score_lists(rows, cut[a], cut[a + 1], bounds[a], left.blocks, length, lanes)
                if b == min(a + 1, n_groups - 1):
                    for e in range(cut[a], cut[a + 1]):
                        part += address(scalars, feature[e])[WEIGHT] * value[e]
                partials[half + tiles[tile, 2], i - start] = part

        barrier(arrivals, thread, batch + 1)

        for i in range(stop - start):
            row_score = bias[WEIGHT]
            for tile in range(n_tiles):
                row_score += partials[half + tile, i]
            outputs[0, i] = row_score
        batch_gradients(rows, step, start, stop, outputs, query, thread)

        for i in range(start, stop):
            gradient, weight, cut = outputs[1, i - start], rows.weights[order[i]], address(cuts, order[i])
            step_bias(address(bias, 0), gradient, step)
            ahead = address(cuts, order[min(i + stop - start, n_rows - 1)])
            for tile in range(len(tiles)):
                a, b = tiles[tile, 0], tiles[tile, 1]
                growth = step.adaptive * gradient * gradient * mean_squares[i - start, tile]
                row_step, coming = (
                    RowStep(gradient, growth, weight * step.l2, step.rate),
                    address(feature, min(ahead[a], last)),
                )
                left = right = _gather(rows, cut, a, b, tables, side(lanes), left_numbers, left_floats)
                _size_steps(left, coming, length, tables.spares[0], row_step)
                if a != b:
                    right = _gather(rows, cut, b, a, tables, side(lanes), right_numbers, right_floats)
                    _size_steps(right, address(feature, min(ahead[b], last)), length, tables.spares[0], row_step)
                _step_pairs(left, right, a == b, lanes)
                _step_lists(rows, cut[a], cut[a + 1], bounds[a], left, a == b, length, row_step, lanes)
                if a != b:  # A literal False for `same` would compile the helper a second time.
                    _step_lists(rows, cut[b], cut[b + 1], bounds[b], right, a == b, length, row_step, lanes)
                if b == min(a + 1, n_groups - 1):
                    for p in range(left.n_fields):
                        prefetch(address(scalars, coming[p]))
                    for e in range(cut[a], cut[a + 1]):
                        step_weight(address(scalars, feature[e]), feature[e], gradient * value[e], weight, duals, step)
