"""Kernels for Gibbs sampling and ALS: each parameter in turn is drawn given all others.

A row's score is linear in any one parameter θ, with slope h. With row weights s², residuals e, a prior
N(μ, σ² / λ) and noise of variance σ²:

    P = Σ s²h² + λ,    θ ← (Σ s²h (e + θh) + λμ) / P + σ z / √P,    z ~ N(0, 1), or 0 for ALS

Row j of `table` is (w_j, v_j1 … v_jk, zeros). Row r of `cache` is s · (1, q_1 … q_k, zeros, e), where
q = Σ x_j v_j. The slopes of feature j are then x · (1, q − x v_j). They are gathered into one dense column
for each parameter, swept there, and scattered back.

A feature that a row has more than once also pairs with itself. With X = Σ x and S = Σ x² over its entries,
the score has the term ½ (X² − S) |v_j|², which a draw takes as linear: the slopes are (X, X q − S v_j).

The row of a block is a stand-in feature: its weight is the score of its entries, and its vector their q.

Loops go tile by tile because LLVM keeps a vector whose length is no power of two in scalars from one pass to the next.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.gibbs_tiles import TILE, transpose
from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import Lanes, address, load, prefetch, store, total, width, zeros
from fieldwise.kernels.team import meet

_AHEAD = 16
# What a block's row keeps while one lane is swept. Sums run over the rows that share it; t is their s · q without it.
_SS, _ST, _TT, _SE, _TE, _SUM, _SUM_CHANGE, _SCORE_CHANGE = range(8)
N_STATISTICS = 8


class Columns(NamedTuple):
    """Feature j occurs in `rows[offsets[j] : offsets[j + 1]]`, each of them once."""

    offsets: np.ndarray
    rows: np.ndarray
    values: np.ndarray  # X
    squares: np.ndarray  # S


class Sweep(NamedTuple):
    table: np.ndarray
    cache: np.ndarray
    is_factor: np.ndarray  # 1 in the lanes of factors, else 0
    groups: np.ndarray  # the prior of each feature
    means: np.ndarray  # μ, of shape (priors, k + 1)
    precisions: np.ndarray  # λ, likewise
    noise: np.ndarray  # σ z, of shape (features, k + 1)


class Shared(NamedTuple):
    """A block. Its row b is the stand-in feature `first_stand_in + b`."""

    columns: Columns  # of its own features, from `first_feature` on, over its own rows
    first_feature: int
    first_stand_in: int
    places: np.ndarray  # where each of its rows starts in a gathered column; multiples of TILE


@inline
def _prefetch_row(pointer: Any, lanes: Lanes) -> None:
    for offset in range(0, width(lanes), 16):
        prefetch(address(pointer, offset))
    prefetch(address(pointer, width(lanes) - 1))


@inline
def _tile(pointer: Any, offset: int) -> Any:
    return load(address(pointer, offset), TILE)


@inline
def _gather(columns: Columns, j: int, sweep: Sweep, lanes: Lanes, tile: Any, out: Any, stride: int) -> None:
    """Write feature j's slopes for lane i to column i of `out`, and its residuals to the column after the last.

    `tile` is scratch space for TILE + 1 rows.
    """
    n_lanes, first, end = width(lanes), columns.offsets[j], columns.offsets[j + 1]
    rows, values, squares = address(columns.rows, 0), address(columns.values, 0), address(columns.squares, 0)
    cache, residuals, last = address(sweep.cache, 0), address(out, n_lanes * stride), len(columns.rows) - 1
    own = address(tile, TILE * n_lanes)
    store(own, load(address(sweep.table, j), lanes) * load(address(sweep.is_factor, 0), lanes))
    for start in range(first, end, TILE):
        for e in range(start, start + TILE):
            slot = address(tile, (e - start) * n_lanes)
            if e < end:
                _prefetch_row(address(cache, rows[min(e + _AHEAD, last)] * n_lanes), lanes)
                row = address(cache, rows[e] * n_lanes)
                x, pull = values[e], squares[e] * row[0]
                for lane in range(0, n_lanes, TILE):
                    store(address(slot, lane), _tile(row, lane) * x - _tile(own, lane) * pull)
                residuals[e - first] = row[n_lanes - 1]
            else:
                store(slot, zeros(lanes))
                residuals[e - first] = 0
        for lane in range(0, n_lanes, TILE):
            transpose(address(tile, lane), n_lanes, address(out, lane * stride + start - first), stride)


@inline
def _scatter(columns: Columns, j: int, sweep: Sweep, lanes: Lanes, changes: Any, residuals: Any) -> None:
    """Tell feature j's rows of the `changes` to its factors, and of their new residuals."""
    n_lanes, first, end = width(lanes), columns.offsets[j], columns.offsets[j + 1]
    rows, values, squares = address(columns.rows, 0), address(columns.values, 0), address(columns.squares, 0)
    cache, change = address(sweep.cache, 0), load(changes, lanes) * load(address(sweep.is_factor, 0), lanes)
    store(changes, change)
    curve = np.float32(0.5) * total(change * change)
    for e in range(first, end):
        _prefetch_row(address(cache, rows[min(e + _AHEAD, end - 1)] * n_lanes), lanes)
        row, x = address(cache, rows[e] * n_lanes), values[e]
        root = row[0]
        for lane in range(0, n_lanes, TILE):
            store(address(row, lane), _tile(row, lane) + _tile(changes, lane) * (x * root))
        row[n_lanes - 1] = residuals[e - first] - (x * x - squares[e]) * curve * root


@inline
def _draw(sweep: Sweep, j: int, lane: int, squares: float, products: float) -> float:
    """Draw a parameter, given Σ s²h² and Σ s²he. Returns its change."""
    group, parameters = address(sweep.groups, 0)[j], address(sweep.table, j)
    old, prior = parameters[lane], address(sweep.precisions, group)[lane]
    inverse = np.float32(1) / (squares + prior) if squares + prior > 1e-30 else np.float32(0)
    rest = (old * squares + prior * address(sweep.means, group)[lane]) * inverse
    parameters[lane] = products * inverse + (rest + address(sweep.noise, j)[lane] * math.sqrt(inverse))
    return parameters[lane] - old


@kernel
def summarize(
    offsets: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    table: np.ndarray,
    is_factor: np.ndarray,
    roots: np.ndarray,
    lanes: Lanes,
    out: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Each row's score without the bias, and in `out` its s · (1, q), where s is in `roots`."""
    feature, value, parameters = address(features, 0), address(values, 0), address(table, 0)
    mask, n_lanes, last = address(is_factor, 0), width(lanes), len(features) - 1
    for r in range(len(scores)):
        first, end, row, root = offsets[r], offsets[r + 1], address(out, r), roots[r]
        pairs, linear = zeros(TILE), np.float32(0)
        for e in range(first, end):
            _prefetch_row(address(parameters, feature[min(e + _AHEAD, last)] * n_lanes), lanes)
            linear += parameters[feature[e] * n_lanes] * value[e]
        for lane in range(0, n_lanes, TILE):
            sums = paired = zeros(TILE)
            for e in range(first, end):
                vector = _tile(parameters, feature[e] * n_lanes + lane) * value[e]
                sums, paired = sums + vector, paired + sums * vector
            store(address(row, lane), sums * root)
            pairs = pairs + paired * _tile(mask, lane)
        row[0], scores[r] = root, linear + total(pairs)


@kernel
def find_runs(columns: Columns, run_of_row: np.ndarray, starts_run: np.ndarray) -> None:
    """Cut the features into runs, in each of which no two share a row. `run_of_row` starts at 0."""
    rows, seen, run = address(columns.rows, 0), address(run_of_row, 0), 1
    for j in range(len(starts_run)):
        for e in range(columns.offsets[j], columns.offsets[j + 1]):
            starts_run[j] |= seen[rows[e]] == run
        run += starts_run[j]
        for e in range(columns.offsets[j], columns.offsets[j + 1]):
            seen[rows[e]] = run


@kernel
def sweep_features(
    columns: Columns,
    sweep: Sweep,
    lanes: Lanes,
    stages: np.ndarray,
    small: np.ndarray,
    gathered: np.ndarray,
    arrivals: np.ndarray,
    thread: int,
) -> None:
    """In each stage, draw the features from `stages[stage, thread]` up to `stages[stage, thread + 1]`.

    Threads share no row within a stage, so the result is that of one thread taking the features in order.
    `small`, of shape (TILE + 2, lanes), and `gathered` are this thread's scratch space.
    """
    tile, changes, out = address(small, 0), address(small, TILE + 1), address(gathered, 0)
    for stage in range(len(stages)):
        for j in range(stages[stage, thread], stages[stage, thread + 1]):
            n = columns.offsets[j + 1] - columns.offsets[j]
            if n == 0:
                continue
            stride = (n + TILE - 1) // TILE * TILE | TILE  # a power of two would crowd one set of the CPU's cache
            _gather(columns, j, sweep, lanes, tile, out, stride)
            residuals = address(out, width(lanes) * stride)
            before, change = out, np.float32(0)
            for lane in range(sweep.noise.shape[1]):
                slopes, squares, products = address(out, lane * stride), zeros(TILE), zeros(TILE)
                for i in range(0, n, TILE):  # this pass also applies the change of the lane before
                    slope = _tile(slopes, i)
                    residual = _tile(residuals, i) - _tile(before, i) * change
                    store(address(residuals, i), residual)
                    squares, products = squares + slope * slope, products + slope * residual
                before, change = slopes, _draw(sweep, j, lane, total(squares), total(products))
                changes[lane] = change
            for i in range(0, n, TILE):
                store(address(residuals, i), _tile(residuals, i) - _tile(before, i) * change)
            _scatter(columns, j, sweep, lanes, changes, residuals)
        meet(arrivals, thread, stage + 1)


@inline
def _sweep_lane(block: Shared, sweep: Sweep, lane: int, statistics: Any) -> None:
    """Draw one lane of a block's features. In a row that shares block row b, s · h = X t + u s."""
    offsets, is_factor = block.columns.offsets, sweep.is_factor[lane]
    rows, values = address(block.columns.rows, 0), address(block.columns.values, 0)
    value_squares = address(block.columns.squares, 0)
    for i in range(len(offsets) - 1):
        if offsets[i] == offsets[i + 1]:
            continue
        j, squares, products = block.first_feature + i, 0.0, 0.0
        factor = address(sweep.table, j)[lane] * is_factor
        for e in range(offsets[i], offsets[i + 1]):
            own, x = address(statistics, rows[e] * N_STATISTICS), values[e]
            u = x * own[_SUM] - value_squares[e] * factor
            squares += x * (x * own[_TT] + 2 * u * own[_ST]) + u * u * own[_SS]
            products += x * own[_TE] + u * own[_SE]
        change = _draw(sweep, j, lane, np.float32(max(squares, 0.0)), np.float32(products))
        curve = np.float32(0.5) * change * is_factor
        for e in range(offsets[i], offsets[i + 1]):
            own, x = address(statistics, rows[e] * N_STATISTICS), values[e]
            u = x * own[_SUM] - value_squares[e] * factor
            sum_change, score_change = x * change, (u + (x * x - value_squares[e]) * curve) * change
            own[_SE] -= sum_change * own[_ST] + score_change * own[_SS]
            own[_TE] -= sum_change * own[_TT] + score_change * own[_ST]
            own[_SUM] += sum_change * is_factor
            own[_SUM_CHANGE] += sum_change
            own[_SCORE_CHANGE] += score_change


@kernel
def sweep_block(
    columns: Columns,
    block: Shared,
    sweep: Sweep,
    lanes: Lanes,
    bounds: np.ndarray,
    small: np.ndarray,
    gathered: np.ndarray,
    statistics: np.ndarray,
    changes: np.ndarray,
    arrivals: np.ndarray,
    thread: int,
) -> None:
    """Draw a block's features, at the cost of its own entries plus one entry for each row that shares it.

    This thread sums over the block's rows `bounds[thread]` up to `bounds[thread + 1]`, and thread 0 draws.
    `statistics` and `changes` have a row for each of the block's. Only `small` is this thread's own.
    """
    places, first, end = block.places, bounds[thread], bounds[thread + 1]
    out, stride = address(gathered, 0), places[-1] | TILE
    residuals = address(out, width(lanes) * stride)
    for b in range(first, end):
        _gather(columns, block.first_stand_in + b, sweep, lanes, address(small, 0), address(out, places[b]), stride)
    for lane in range(sweep.noise.shape[1]):
        partners = address(out, lane * stride)
        for b in range(first, end):
            ss = st = tt = se = te = zeros(TILE)
            for i in range(places[b], places[b + 1], TILE):
                s, t, e = _tile(out, i), _tile(partners, i), _tile(residuals, i)
                ss, st, tt, se, te = ss + s * s, st + s * t, tt + t * t, se + s * e, te + t * e
            own = address(statistics, b)
            own[_SS], own[_ST], own[_TT], own[_SE], own[_TE] = total(ss), total(st), total(tt), total(se), total(te)
            own[_SUM] = address(sweep.table, block.first_stand_in + b)[lane] * sweep.is_factor[lane]
            own[_SUM_CHANGE] = own[_SCORE_CHANGE] = 0
        meet(arrivals, thread, 2 * lane + 1)
        if thread == 0:
            _sweep_lane(block, sweep, lane, address(statistics, 0))
        meet(arrivals, thread, 2 * lane + 2)
        for b in range(first, end):
            own = address(statistics, b)
            address(changes, b)[lane] = own[_SUM_CHANGE]
            for i in range(places[b], places[b + 1], TILE):
                moved = _tile(partners, i) * own[_SUM_CHANGE]
                moved = moved + _tile(out, i) * own[_SCORE_CHANGE]
                store(address(residuals, i), _tile(residuals, i) - moved)
    for b in range(first, end):
        _scatter(columns, block.first_stand_in + b, sweep, lanes, address(changes, b), address(residuals, places[b]))
