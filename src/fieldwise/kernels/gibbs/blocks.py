"""Sweeps the features of a block, whose rows many training rows share (Rendle 2013)."""

from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.gibbs.columns import Columns, Sweep, draw, gather, load_tile, scatter
from fieldwise.kernels.gibbs.tiles import TILE
from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import Lanes, address, store, total, width, zeros
from fieldwise.kernels.team import part_in_hand, takes_a_part

# What a block's row keeps while one lane is swept. Sums run over the rows that share it; t is their s · q without it.
_SS, _ST, _TT, _SE, _TE, _SUM, _SUM_CHANGE, _SCORE_CHANGE = range(8)
N_STATISTICS = 8


class SharedRows(NamedTuple):
    """Holds rows that many training rows share. Its row b is the stand-in feature `first_stand_in + b`."""

    columns: Columns  # of its own features, from `first_feature` on, over its own rows
    first_feature: int
    first_stand_in: int
    places: np.ndarray  # where each of its rows starts in a gathered column; multiples of TILE


@inline
def _sweep_lane(block: SharedRows, sweep: Sweep, lane: int, statistics: Any) -> None:
    """Draws one lane of a block's features. In a row that shares block row b, s · h = X t + u s."""
    offsets, is_factor = block.columns.offsets, sweep.is_factor[lane]
    rows, values = address(block.columns.rows, 0), address(block.columns.values, 0)
    value_squares = address(block.columns.squares, 0)
    for i in range(len(offsets) - 1):
        if offsets[i] == offsets[i + 1]:
            continue
        j, squares, products = block.first_feature + i, 0.0, 0.0
        factor = address(sweep.table, j)[lane] * is_factor
        for e in range(offsets[i], offsets[i + 1]):
            sums, x = address(statistics, rows[e] * N_STATISTICS), values[e]
            u = x * sums[_SUM] - value_squares[e] * factor
            squares += x * (x * sums[_TT] + 2 * u * sums[_ST]) + u * u * sums[_SS]
            products += x * sums[_TE] + u * sums[_SE]
        change = draw(sweep, j, lane, np.float32(max(squares, 0.0)), np.float32(products))
        curvature = np.float32(0.5) * change * is_factor
        for e in range(offsets[i], offsets[i + 1]):
            sums, x = address(statistics, rows[e] * N_STATISTICS), values[e]
            u = x * sums[_SUM] - value_squares[e] * factor
            sum_change, score_change = x * change, (u + (x * x - value_squares[e]) * curvature) * change
            sums[_SE] -= sum_change * sums[_ST] + score_change * sums[_SS]
            sums[_TE] -= sum_change * sums[_TT] + score_change * sums[_ST]
            sums[_SUM] += sum_change * is_factor
            sums[_SUM_CHANGE] += sum_change
            sums[_SCORE_CHANGE] += score_change


@kernel
def sweep_block(
    columns: Columns,
    block: SharedRows,
    sweep: Sweep,
    lanes: Lanes,
    bounds: np.ndarray,
    small: np.ndarray,
    gathered: np.ndarray,
    statistics: np.ndarray,
    changes: np.ndarray,
    team: np.ndarray,
    thread: int,
) -> None:
    """Draws a block's features, at the cost of its own entries plus one entry for each row that shares it.

    A part sums over the block's rows `bounds[part]` up to `bounds[part + 1]`, and part 0 draws.
    `statistics` and `changes` have a row for each of the block's. Only `small` is this thread's own.
    """
    places, n_drawn = block.places, sweep.noise.shape[1]
    out, stride = address(gathered, 0), places[-1] | TILE
    residuals = address(out, width(lanes) * stride)
    for lane in range(n_drawn + 1):
        partners = address(out, lane * stride)
        while takes_a_part(team, thread, 2 * lane):
            part = part_in_hand(team, thread)
            for b in range(bounds[part], bounds[part + 1]):
                stand_in, sums = block.first_stand_in + b, address(statistics, b)
                if lane == 0:
                    gather(columns, stand_in, sweep, lanes, address(small, 0), address(out, places[b]), stride)
                else:  # The residuals follow the draws of the lane before.
                    address(changes, b)[lane - 1] = sums[_SUM_CHANGE]
                    for i in range(places[b], places[b + 1], TILE):
                        moved = load_tile(partners, i - stride) * sums[_SUM_CHANGE]
                        moved = moved + load_tile(out, i) * sums[_SCORE_CHANGE]
                        store(address(residuals, i), load_tile(residuals, i) - moved)
                if lane == n_drawn:
                    scatter(columns, stand_in, sweep, lanes, address(changes, b), address(residuals, places[b]))
                    continue
                ss = st = tt = se = te = zeros(TILE)
                for i in range(places[b], places[b + 1], TILE):
                    s, t, e = load_tile(out, i), load_tile(partners, i), load_tile(residuals, i)
                    ss, st, tt, se, te = ss + s * s, st + s * t, tt + t * t, se + s * e, te + t * e
                sums[_SS], sums[_ST], sums[_TT] = total(ss), total(st), total(tt)
                sums[_SE], sums[_TE] = total(se), total(te)
                sums[_SUM] = address(sweep.table, stand_in)[lane] * sweep.is_factor[lane]
                sums[_SUM_CHANGE] = sums[_SCORE_CHANGE] = 0
        while takes_a_part(team, thread, 2 * lane + 1):
            part = part_in_hand(team, thread)
            if part == 0 and lane < n_drawn:
                _sweep_lane(block, sweep, lane, address(statistics, 0))
