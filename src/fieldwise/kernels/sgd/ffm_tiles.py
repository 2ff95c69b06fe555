"""Trains an FFM of many fields, whose rows have at most one entry in each.

Such a row reads and writes tens of kilobytes, which must not pass from core to core as they would in ffm.py. So threads
own *tiles*. With the fields in groups of n, as in field_blocks.py, tile (p, q) is the vectors of group p's features
towards group q, and those of group q's towards p. No pair term needs two tiles. A batch has three phases:

1. By rows: find the gradients of the batch before, and lay out this one's entries in slots, one for each field.
2. By groups: step the scalars of the batch before, which sizes the steps of its vectors.
3. By tiles: take each row's step, and then score the row in its place in this batch.

A tile's share of a score is rounded to a fixed grid. The shares then add up exactly, and so in any order.
"""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.sgd.field_blocks import by_strip, load_square, off_diagonal, side, store_square, transposed
from fieldwise.kernels.sgd.updates import (
    RUN,
    WEIGHT,
    Batch,
    Parameters,
    Step,
    TrainingRows,
    add_to_run,
    find_gradients,
    look_ahead,
    size_run,
    step_bias,
    step_weight,
)
from fieldwise.kernels.simd import Lanes, address, pair, prefetch, prefetch_to_write, total, width
from fieldwise.kernels.team import count_parts, part_in_hand, takes_a_part

_ROUNDER = 1.5 * 2.0**28  # A float64 near this is a multiple of 2⁻²⁴.
_PAIRS, _SQUARES = range(2)  # what tiles add up for each row
_P, _Q, _TOWARDS_P, _TOWARDS_Q, _TILE_LENGTH = range(5)


class Slots(NamedTuple):
    """Each array has a line for each group, of n slots for each row and RUN to spare. Batches use two sets in turn."""

    features: np.ndarray  # −1 where the field is empty
    places: np.ndarray  # the feature times the layout's stride. An empty field has a spare feature, of zeros
    values: np.ndarray
    paired_values: np.ndarray
    keep: np.ndarray  # The step is  v ← keep · v − move · t.
    move: np.ndarray


class Tiles(NamedTuple):
    groups: np.ndarray  # for each tile p and q, and then the layout's `towards` of each
    starts: np.ndarray  # of each part's tiles
    sums: np.ndarray  # float64 scratch, with a line for each part and two numbers for each row
    stride: int  # the layout's
    first_spare: int  # the spare feature of field 0


@inline
def _rounded(number: float) -> float:
    return np.float64(number) + _ROUNDER - _ROUNDER


@inline
def _scaled(square: Any, scales: np.ndarray, slot: int, lanes: Lanes) -> Any:
    return square * by_strip(address(address(scales, 0), slot), lanes)


@inline
def _stepped(square: Any, partners: Any, slots: Slots, slot: int, lanes: Lanes) -> Any:
    return _scaled(square, slots.keep, slot, lanes) - _scaled(transposed(partners, lanes), slots.move, slot, lanes)


@inline
def _prefetch_square(start: Any, places: Any, lanes: Lanes) -> None:
    for strip in range(side(lanes)):
        for offset in range(0, width(lanes), 16):
            prefetch(address(start, places[strip] + offset))


@inline
def _step_row(factors: Any, slots: Slots, first: int, coming: int, tiles: Any, n_tiles: int, lanes: Lanes) -> None:
    """Steps the tiles of the row whose slots start at `first`, and prefetches those of the row `coming` slots on."""
    places, line = address(slots.places, 0), slots.places.shape[1]
    for number in range(n_tiles):
        tile = address(tiles, number * _TILE_LENGTH)
        left, towards_q = first + tile[_P] * line, address(factors, tile[_TOWARDS_Q])
        right, towards_p = first + tile[_Q] * line, address(factors, tile[_TOWARDS_P])
        _prefetch_square(towards_q, address(places, left + coming), lanes)
        u = load_square(towards_q, address(places, left), lanes)
        scaled_u = _scaled(u, slots.paired_values, left, lanes)
        if left == right:  # A field's vector towards itself is in no pair.
            u = _stepped(u, scaled_u * off_diagonal(lanes), slots, left, lanes)
            store_square(towards_q, address(places, left), u, lanes)
            continue
        _prefetch_square(towards_p, address(places, right + coming), lanes)
        v = load_square(towards_p, address(places, right), lanes)
        u = _stepped(u, _scaled(v, slots.paired_values, right, lanes), slots, left, lanes)
        v = _stepped(v, scaled_u, slots, right, lanes)
        store_square(towards_q, address(places, left), u, lanes)
        store_square(towards_p, address(places, right), v, lanes)


@inline
def _score_row(
    factors: Any, slots: Slots, first: int, tiles: Any, n_tiles: int, turn: int, out: Any, lanes: Lanes
) -> None:
    """Writes the tiles' pair terms, and a sample for mean(t²): the squares of tiles that have each group once."""
    places, line, n_groups = address(slots.places, 0), slots.places.shape[1], len(slots.places) // 2
    pairs = squares = 0.0
    for number in range(n_tiles):
        tile = address(tiles, number * _TILE_LENGTH)
        left, right = first + tile[_P] * line, first + tile[_Q] * line
        u = load_square(address(factors, tile[_TOWARDS_Q]), address(places, left), lanes)
        u = _scaled(u, slots.paired_values, left, lanes)
        if left == right:  # This square has each pair twice.
            v = u * (off_diagonal(lanes) * np.float32(0.5))
        else:
            v = load_square(address(factors, tile[_TOWARDS_P]), address(places, right), lanes)
            v = _scaled(v, slots.paired_values, right, lanes)
        pairs += _rounded(total(u * transposed(v, lanes)))
        if tile[_P] + tile[_Q] == turn or tile[_P] + tile[_Q] == turn + n_groups:
            squares += _rounded(total(u * u) if left == right else total(u * u + v * v))
    out[_PAIRS], out[_SQUARES] = pairs, squares


@inline
def _add_tiles(
    rows: TrainingRows,
    offsets: np.ndarray,
    start: int,
    stop: int,
    at: int,
    parameters: Parameters,
    tiles: Tiles,
    batch: Batch,
    n_sampled: int,
) -> None:
    """Writes the score and mean(t²) of the rows from `start` on, which are the batch's from `at` on."""
    feature, value, scalars = address(rows.features, 0), address(rows.values, 0), address(parameters.scalars, 0)
    for i in range(stop - start):
        cut, ahead = address(offsets, address(rows.order, start)[i]), look_ahead(rows, offsets, start + i, 1, 0, 1)
        linear, pairs, squares = address(parameters.bias, 0)[WEIGHT], 0.0, 0.0
        for e in range(cut[0], cut[1]):
            prefetch(address(scalars, feature[e + ahead] * 4))
            linear += scalars[feature[e] * 4 + WEIGHT] * value[e]
        for part in range(len(tiles.sums)):
            sums = address(address(tiles.sums, part), 2 * (at + i))
            pairs, squares = pairs + sums[_PAIRS], squares + sums[_SQUARES]
        address(rows.scores, start)[i], address(batch.mean_squares, at)[i] = linear + pairs, squares / n_sampled


@inline
def _fill_slots(
    rows: TrainingRows, cut: Any, slots: Slots, first: int, tiles: Tiles, scalars: Any, lanes: Lanes
) -> None:
    """Lays out the entries from `cut[0]` up to `cut[1]`. The slot of field 0 is `first` in the flat arrays."""
    feature, field, value = address(rows.features, 0), address(rows.fields, 0), address(rows.values, 0)
    features, places = address(slots.features, 0), address(slots.places, 0)
    values, paired_values = address(slots.values, 0), address(slots.paired_values, 0)
    e, end = cut[0], cut[1]
    for group in range(len(slots.places) // 2):
        for member in range(side(lanes)):
            f, slot = group * side(lanes) + member, first + group * slots.places.shape[1] + member
            if e < end and field[e] == f:
                prefetch(address(scalars, feature[e] * 4))
                features[slot], places[slot], values[slot] = feature[e], feature[e] * tiles.stride, value[e]
                paired_values[slot] = value[e] * address(rows.dropout, e & len(rows.dropout) - 1)[0]
                e += 1
            else:
                features[slot], places[slot], paired_values[slot] = -1, (tiles.first_spare + f) * tiles.stride, 0


@inline
def _size_steps(
    slots: Slots, line: int, n_rows: int, scalars: Any, duals: Any, batch: Batch, step: Step, run: Any, lanes: Lanes
) -> None:
    """Steps the scalars of the features in one line of slots, and fills its `keep` and `move`."""
    features, values, paired_values = (
        address(slots.features, line),
        address(slots.values, line),
        address(slots.paired_values, line),
    )
    keep, move = address(slots.keep, line), address(slots.move, line)
    for first in range(0, n_rows * side(lanes), RUN):
        end = min(first + RUN, n_rows * side(lanes))
        for slot in range(first, end):
            if features[slot] >= 0:
                terms = address(batch.terms, np.uint32(slot) // np.uint32(side(lanes)))
                add_to_run(
                    run,
                    slot - first,
                    scalars,
                    duals,
                    features[slot],
                    pair(values[slot], paired_values[slot]),
                    terms,
                    step,
                )
        size_run(run, end - first, step)
        for slot in range(first, end):
            prefetch_to_write(address(scalars, features[slot + RUN] * 4))
            if features[slot] >= 0:
                keep[slot], move[slot] = step_weight(run, slot - first, scalars, duals, features[slot])
            else:
                keep[slot] = move[slot] = 0


@kernel
def train(
    rows: TrainingRows,
    offsets: np.ndarray,
    parameters: Parameters,
    duals: Any,
    step: Step,
    lanes: Lanes,
    tiles: Tiles,
    slots: Slots,
    batch: Batch,
    run_scratch: np.ndarray,
    query: Any,
    team: np.ndarray,
    thread: int,
) -> None:
    """Takes one step for each row. `run_scratch` and `query` are this thread's own."""
    n, n_groups, line, n_parts = side(lanes), len(slots.places) // 2, slots.places.shape[1], count_parts(team)
    n_batches, run = (len(rows.starts) - 1) // n_parts, address(run_scratch, 0)
    factors, scalars = address(parameters.factors, 0), address(parameters.scalars, 0)
    for number in range(n_batches + 1):
        old, new = address(rows.starts, (number - 1) * n_parts), address(rows.starts, number * n_parts)
        n_old, n_new = new[0] - old[0] if number > 0 else 0, new[n_parts] - new[0] if number < n_batches else 0
        old_set, new_set = (number + 1) % 2 * n_groups, number % 2 * n_groups

        while takes_a_part(team, thread, 3 * number):
            part = part_in_hand(team, thread)
            if n_old:
                start, stop, at = old[part], old[part + 1], old[part] - old[0]
                _add_tiles(rows, offsets, start, stop, at, parameters, tiles, batch, n_groups * n * n)
                find_gradients(rows, step, start, stop, batch, at, query)
            for i in range(new[part] if n_new else 0, new[part + 1] if n_new else 0):
                look_ahead(rows, offsets, i, 1, 0, 1)
                cut = address(offsets, address(rows.order, i)[0])
                _fill_slots(rows, cut, slots, new_set * line + (i - new[0]) * n, tiles, scalars, lanes)

        while takes_a_part(team, thread, 3 * number + 1):
            part = part_in_hand(team, thread)
            if part == 0:
                step_bias(address(parameters.bias, 0), address(batch.gradients, 0), n_old, step)
            for group in range(part * n_groups // n_parts, (part + 1) * n_groups // n_parts):
                _size_steps(slots, old_set + group, n_old, scalars, duals, batch, step, run, lanes)

        while takes_a_part(team, thread, 3 * number + 2):
            part = part_in_hand(team, thread)
            bounds, sums = address(tiles.starts, part), address(tiles.sums, part)
            own, n_tiles = address(tiles.groups, bounds[0]), bounds[1] - bounds[0]
            # Rows step and are scored in turn, so that the one's arithmetic hides the other's cache misses.
            for i in range(max(n_old, n_new)):
                if i < n_old:
                    _step_row(
                        factors, slots, old_set * line + i * n, (new_set - old_set) * line + n, own, n_tiles, lanes
                    )
                if i < n_new:
                    out = address(sums, 2 * i)
                    _score_row(factors, slots, new_set * line + i * n, own, n_tiles, number % n_groups, out, lanes)
