"""FFM kernels.

With A[f, g] = Σ x_j v_{j,g} over a row's entries j in field f:

    pair term = Σ_{f<g} ⟨A[f, g], A[g, f]⟩ + the pairs inside each field
    ∂/∂v_{j,g} = x_j t_j[g],   t_j[g] = A[g, f(j)] − [g = f(j)] x_j v_{j,g}

So a row costs its pairs of fields plus one sweep for each entry, however long its lists are.

In training the fields are split into groups. The block `table[b, j]` holds feature j's vectors towards the
fields of group b, then their accumulator and their DECAY. Tile (a, b) is the blocks `table[b]` of group
a's features and `table[a]` of group b's. A thread owns whole tiles. Only one number per row and tile crosses
threads, and these are added in tile order, whatever the number of threads.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import (
    Lanes,
    address,
    doubled,
    halves,
    join,
    load,
    prefetch,
    spread,
    store,
    total,
    width,
    zeros,
)
from fieldwise.kernels.team import meet
from fieldwise.kernels.updates import (
    WEIGHT,
    Pass,
    Step,
    loss_slope,
    prefetch_rows,
    step_bias,
    step_size,
    step_weight,
)

TAIL = 8  # floats after a block's vectors: two are used, the rest keep blocks aligned
_ENTRIES_AHEAD = 6


class Side(NamedTuple):
    """One row's fields of one group, each with a block towards another group. The rest are pointers."""

    n_fields: int
    has_lists: bool
    blocks: Any
    places: Any  # each field's block, as an offset from `blocks`
    x: Any  # the value that the block counts with, k times over
    keep: Any  # the two factors of its step, likewise
    pull: Any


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
            block, x, own = address(factors, feature[e]), value[e], field[e] * k
            weighted += weights[feature[e]] * x
            if n_present == 0 or column[n_present - 1] != own:
                column[n_present], out = own, address(sums, n_present)
                n_present += 1
                for g in range(0, length, k):
                    store(address(out, g), load(address(block, g), lanes) * x)
                continue
            out = address(sums, n_present - 1)
            paired = paired + load(address(out, own), lanes) * load(address(block, own), lanes) * x
            for g in range(0, length, k):
                store(address(out, g), load(address(out, g), lanes) + load(address(block, g), lanes) * x)
        for p in range(n_present):
            own_sums, towards, part = address(sums, p), address(address(sums, 0), column[p]), zeros(lanes)
            for q in range(p):
                part = part + load(address(own_sums, column[q]), lanes) * load(address(towards, q * length), lanes)
            paired = paired + part
        linear[row], pairs[row] = weighted, total(paired)


@inline
def _entry(rows: Pass, e: int) -> tuple[int, float]:
    """Its feature, and its value in the pair term."""
    noise = address(rows.dropout, e & len(rows.dropout) - 1)[0]
    return address(rows.features, e)[0], address(rows.values, e)[0] * noise


@inline
def _gather(
    rows: Pass,
    cut: Any,
    a: int,
    b: int,
    bounds: np.ndarray,
    table: np.ndarray,
    lanes: Lanes,
    places: Any,
    scratch: np.ndarray,
) -> Side:
    """A field with one entry stands for that entry's block. Any other is summed into its spare block."""
    k, field, xs = width(lanes), address(rows.fields, 0), address(scratch, 0)
    blocks, length, first_field, n_fields = (address(table, b), table.shape[2], bounds[a], bounds[a + 1] - bounds[a])
    e, end, has_lists = cut[a], cut[a + 1], False
    is_one_hot = end - e == n_fields
    for p in range(n_fields if is_one_hot else 0):
        j, x = _entry(rows, e + p)
        is_one_hot &= field[e + p] == first_field + p
        places[p] = j * length
        store(address(xs, p * k), spread(x, lanes))
    for p in range(0 if is_one_hot else n_fields):
        stop = e
        while stop < end and field[stop] == first_field + p:
            stop += 1
        if stop == e + 1:
            j, x = _entry(rows, e)
        else:
            j, x, has_lists = table.shape[1] - 1 - first_field - p, np.float32(1), True
            for offset in range(0, length - TAIL, 8):
                sums = zeros(8)
                for item in range(e, stop):
                    member, share = _entry(rows, item)
                    sums = sums + load(address(blocks, member * length + offset), 8) * share
                store(address(blocks, j * length + offset), sums)
        places[p], e = j * length, stop
        store(address(xs, p * k), spread(x, lanes))
    return Side(n_fields, has_lists, blocks, places, xs, address(scratch, 1), address(scratch, 2))


@inline
def _partners(side: Side, q: int, slot: int, lanes: Lanes) -> tuple[Any, Any]:
    """Where fields q and q + 1 have their vectors towards `slot`."""
    towards = address(side.blocks, slot * width(lanes))
    return address(towards, side.places[q]), address(towards, side.places[q + 1])


@inline
def _score_pairs(left: Side, right: Side, same: bool, sampled: int, lanes: Lanes) -> tuple[float, float]:
    """The pairs of fields; and, as a sample of t, the squares of the left blocks' 8 floats from `sampled`."""
    k, twice = width(lanes), doubled(lanes)
    pairs, odd, squares = zeros(twice), zeros(lanes), zeros(8)
    for p in range(left.n_fields):
        own, x, part = address(left.blocks, left.places[p]), left.x[p * k], zeros(twice)
        sample = load(address(own, sampled), 8) * x
        squares = squares + sample * sample
        n = p if same else right.n_fields
        for q in range(0, n - 1, 2):
            first, second = _partners(right, q, p, lanes)
            partners = join(load(first, lanes), load(second, lanes)) * load(address(right.x, q * k), twice)
            part = part + load(address(own, q * k), twice) * partners
        pairs = pairs + part * x
        if n % 2:
            partner = load(_partners(right, n - 1, p, lanes)[0], lanes) * (right.x[(n - 1) * k] * x)
            odd = odd + load(address(own, (n - 1) * k), lanes) * partner
    return total(pairs) + total(odd), total(squares)


@inline
def _score_lists(rows: Pass, first: int, end: int, first_field: int, blocks: Any, length: int, lanes: Lanes) -> float:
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


class Push(NamedTuple):
    """What the steps of one row's blocks in one tile have in common."""

    slope: float
    growth: float
    l2: float
    rate: Any


@inline
def _size_step(tail: Any, x: float, push: Push) -> tuple[float, float]:
    tail[0] += push.growth * x * x
    keep, move = step_size(tail[0], tail[1] * push.l2, push.rate)
    return keep, move * push.slope * x


@inline
def _size_steps(side: Side, length: int, first_spare: int, push: Push, lanes: Lanes) -> None:
    for p in range(side.n_fields):
        at = p * width(lanes)
        keep, pull = np.float32(0), np.float32(-1)  # This "step" leaves the partners' t in a spare block.
        if side.places[p] < first_spare:
            keep, pull = _size_step(address(side.blocks, side.places[p] + length - TAIL), side.x[at], push)
        store(address(side.keep, at), spread(keep, lanes))
        store(address(side.pull, at), spread(pull, lanes))


@inline
def _step_pairs(left: Side, right: Side, same: bool, coming: tuple[Any, Any], length: int, lanes: Lanes) -> None:
    """Meanwhile, and a line at a time so that nothing waits, it fetches the blocks of the `coming` features."""
    k, twice = width(lanes), doubled(lanes)
    for p in range(left.n_fields):
        own, x, keep, pull = (address(left.blocks, left.places[p]), left.x[p * k], left.keep[p * k], left.pull[p * k])
        coming_left = address(left.blocks, coming[0][p] * length)
        coming_right = address(right.blocks, coming[1][min(p, right.n_fields - 1)] * length)
        n = p if same else right.n_fields
        for q in range(0, n - 1, 2):
            for offset in range(0, 2 * k, 16):
                prefetch(address(coming_left, q * k + offset))
                if not same:
                    prefetch(address(coming_right, q * k + offset))
            first, second = _partners(right, q, p, lanes)
            u, v = load(address(own, q * k), twice), join(load(first, lanes), load(second, lanes))
            stepped_u = u * keep - v * load(address(right.x, q * k), twice) * pull
            low, high = halves(
                v * load(address(right.keep, q * k), twice) - u * x * load(address(right.pull, q * k), twice)
            )
            store(address(own, q * k), stepped_u)
            store(first, low)
            store(second, high)
        if n % 2:
            at, there = (n - 1) * k, _partners(right, n - 1, p, lanes)[0]
            u1, v1 = load(address(own, at), lanes), load(there, lanes)
            store(address(own, at), u1 * keep - v1 * (right.x[at] * pull))
            store(there, v1 * right.keep[at] - u1 * (x * right.pull[at]))
        for offset in range(length - 1, (n - 2) * k, -16):
            prefetch(address(coming_left, offset))
        if not same:
            prefetch(address(coming_right, length - 1))


@inline
def _step_lists(
    rows: Pass, first: int, end: int, first_field: int, side: Side, same: bool, length: int, push: Push, lanes: Lanes
) -> None:
    """Step each entry of the fields that have several, from the t that `_step_pairs` left."""
    for e in range(first, end if side.has_lists else first):
        (j, x), p = _entry(rows, e), address(rows.fields, e)[0] - first_field
        if side.places[p] == j * length:
            continue
        block, t = address(side.blocks, j * length), address(side.blocks, side.places[p])
        keep, pull = _size_step(address(block, length - TAIL), x, push)
        own = address(block, p * width(lanes) if same else 0)
        itself = load(own, lanes) * (pull * x if same else np.float32(0))
        for offset in range(0, length - TAIL, 8):
            store(address(block, offset), load(address(block, offset), 8) * keep - load(address(t, offset), 8) * pull)
        store(own, load(own, lanes) + itself)  # an entry is not its own partner


@kernel
def train(
    rows: Pass,
    bounds: np.ndarray,
    table: np.ndarray,
    scalars: np.ndarray,
    duals: np.ndarray,
    bias: np.ndarray,
    step: Step,
    lanes: Lanes,
    tiles: np.ndarray,
    partials: np.ndarray,
    places: np.ndarray,
    scratch: np.ndarray,
    squares: np.ndarray,
    arrivals: np.ndarray,
    thread: int,
) -> None:
    """One step for each row, on this thread's `tiles`: rows of (a, b, the tile's number).

    Group a is fields `bounds[a]` up to `bounds[a + 1]`, and the table ends in a spare block for each field.
    `partials` has shape (2 · all tiles, batch): batches use its halves in turn, so one barrier is enough.
    This thread has its own `bias`, `places` (2, fields + 1), `scratch` (6, k · fields), and `squares`
    (batch, its tiles). `rows.features` is no shorter than the number of fields.
    """
    cuts, order, n_rows, n_tiles = rows.cuts, address(rows.order, 0), len(rows.order), len(partials) // 2
    length, feature, value = table.shape[2], address(rows.features, 0), address(rows.values, 0)
    first_spare, last = (table.shape[1] - bounds[-1]) * length, len(rows.features) - bounds[-1]
    left_places, right_places, left_scratch, right_scratch = (
        address(places, 0),
        address(places, 1),
        scratch[:3],
        scratch[3:],
    )
    for meeting, start in enumerate(range(0, n_rows, step.batch)):
        stop = min(start + step.batch, n_rows)
        half = meeting % 2 * n_tiles
        for i in range(start, stop):
            cut = address(cuts, order[i])
            prefetch_rows(rows, i + step.batch, 0, len(table))
            for tile in range(len(tiles)):
                a, b = tiles[tile, 0], tiles[tile, 1]
                left = right = _gather(rows, cut, a, b, bounds, table, lanes, left_places, left_scratch)
                if a != b:
                    right = _gather(rows, cut, b, a, bounds, table, lanes, right_places, right_scratch)
                sampled = i * 8 % (right.n_fields * width(lanes)) // 8 * 8
                part, size = _score_pairs(left, right, a == b, sampled, lanes)
                squares[i - start, tile] = size / np.float32(8 * left.n_fields)
                if a == b:
                    for e in range(cut[a], cut[a + 1]):
                        part += address(scalars, feature[e])[WEIGHT] * value[e]
                    if left.has_lists:
                        part += _score_lists(rows, cut[a], cut[a + 1], bounds[a], left.blocks, length, lanes)
                partials[half + tiles[tile, 2], i - start] = part

        meet(arrivals, thread, meeting + 1)

        batch_bias = bias[WEIGHT]
        for i in range(start, stop):
            row_score, weight, cut = batch_bias, rows.weights[order[i]], address(cuts, order[i])
            for tile in range(n_tiles):
                row_score += partials[half + tile, i - start]
            slope = loss_slope(step.loss, row_score, rows.targets[order[i]], weight)
            step_bias(address(bias, 0), slope, step)
            if thread == 0:
                rows.scores[i] = row_score
            ahead = address(cuts, order[min(i + step.batch, n_rows - 1)])
            for tile in range(len(tiles)):
                a, b = tiles[tile, 0], tiles[tile, 1]
                push = Push(
                    slope, step.adaptive * slope * slope * squares[i - start, tile], weight * step.l2, step.rate
                )
                coming = address(feature, min(ahead[a], last)), address(feature, min(ahead[b], last))
                left = right = _gather(rows, cut, a, b, bounds, table, lanes, left_places, left_scratch)
                _size_steps(left, length, first_spare, push, lanes)
                if a != b:
                    right = _gather(rows, cut, b, a, bounds, table, lanes, right_places, right_scratch)
                    _size_steps(right, length, first_spare, push, lanes)
                _step_pairs(left, right, a == b, coming, length, lanes)
                _step_lists(rows, cut[a], cut[a + 1], bounds[a], left, a == b, length, push, lanes)
                if a != b:
                    _step_lists(rows, cut[b], cut[b + 1], bounds[b], right, False, length, push, lanes)
                    continue
                for p in range(left.n_fields):
                    prefetch(address(scalars, coming[0][p]))
                for e in range(cut[a], cut[a + 1]):
                    step_weight(address(scalars, feature[e]), feature[e], slope * value[e], weight, duals, step)
