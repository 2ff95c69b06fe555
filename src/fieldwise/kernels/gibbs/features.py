"""Scores the rows, and sweeps the features that are in no block."""

import numpy as np

from fieldwise.kernels.gibbs.columns import AHEAD, Columns, Sweep, draw, gather, load_tile, prefetch_row, scatter
from fieldwise.kernels.gibbs.tiles import TILE
from fieldwise.kernels.jit import kernel
from fieldwise.kernels.simd import Lanes, address, store, total, width, zeros
from fieldwise.kernels.team import part_in_hand, takes_a_part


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
    """Writes each row's score without the bias, and in `out` its s · (1, q), where s is in `roots`."""
    feature, value, parameters = address(features, 0), address(values, 0), address(table, 0)
    mask, n_lanes, last = address(is_factor, 0), width(lanes), len(features) - 1
    for r in range(len(scores)):
        first, end, row, root = offsets[r], offsets[r + 1], address(out, r), roots[r]
        pairs, linear = zeros(TILE), np.float32(0)
        for e in range(first, end):
            prefetch_row(address(parameters, feature[min(e + AHEAD, last)] * n_lanes), lanes)
            linear += parameters[feature[e] * n_lanes] * value[e]
        for lane in range(0, n_lanes, TILE):
            sums = paired = zeros(TILE)
            for e in range(first, end):
                vector = load_tile(parameters, feature[e] * n_lanes + lane) * value[e]
                sums, paired = sums + vector, paired + sums * vector
            store(address(row, lane), sums * root)
            pairs = pairs + paired * load_tile(mask, lane)
        row[0], scores[r] = root, linear + total(pairs)


@kernel
def find_runs(columns: Columns, run_of_row: np.ndarray, starts_run: np.ndarray) -> None:
    """Cuts the features into runs, in each of which no two share a row. `run_of_row` starts at 0."""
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
    team: np.ndarray,
    thread: int,
) -> None:
    """In each stage, draws the features from `stages[stage, part]` up to `stages[stage, part + 1]`.

    Parts share no row within a stage, so the result is that of one thread taking the features in order.
    `small`, of shape (TILE + 2, lanes), and `gathered` are this thread's scratch space.
    """
    tile, changes, out = address(small, 0), address(small, TILE + 1), address(gathered, 0)
    for stage in range(len(stages)):
        while takes_a_part(team, thread, stage):
            part = part_in_hand(team, thread)
            for j in range(stages[stage, part], stages[stage, part + 1]):
                n = columns.offsets[j + 1] - columns.offsets[j]
                if n == 0:
                    continue
                # An odd number of tiles, as a power of two would crowd one set of the CPU's cache.
                stride = (n + TILE - 1) // TILE * TILE | TILE
                gather(columns, j, sweep, lanes, tile, out, stride)
                residuals = address(out, width(lanes) * stride)
                before, change = out, np.float32(0)
                for lane in range(sweep.noise.shape[1]):
                    derivatives, squares, products = address(out, lane * stride), zeros(TILE), zeros(TILE)
                    for i in range(0, n, TILE):  # this pass also applies the change of the lane before
                        derivative = load_tile(derivatives, i)
                        residual = load_tile(residuals, i) - load_tile(before, i) * change
                        store(address(residuals, i), residual)
                        squares, products = squares + derivative * derivative, products + derivative * residual
                    before, change = derivatives, draw(sweep, j, lane, total(squares), total(products))
                    changes[lane] = change
                for i in range(0, n, TILE):
                    store(address(residuals, i), load_tile(residuals, i) - load_tile(before, i) * change)
                scatter(columns, j, sweep, lanes, changes, residuals)
