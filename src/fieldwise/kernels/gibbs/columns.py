"""Gathers one feature's rows into dense columns, draws a parameter there, and scatters the changes back."""

import math
from typing import Any, NamedTuple

import numpy as np

from fieldwise.kernels.gibbs.tiles import TILE, transpose
from fieldwise.kernels.jit import inline
from fieldwise.kernels.simd import Lanes, address, load, prefetch, store, total, width, zeros

AHEAD = 16  # entries between a prefetch and its use, which covers the wait for memory
_FLOATS_PER_CACHE_LINE = 16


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


@inline
def prefetch_row(pointer: Any, lanes: Lanes) -> None:
    for offset in range(0, width(lanes), _FLOATS_PER_CACHE_LINE):
        prefetch(address(pointer, offset))
    prefetch(address(pointer, width(lanes) - 1))


@inline
def load_tile(pointer: Any, offset: int) -> Any:
    return load(address(pointer, offset), TILE)


@inline
def gather(columns: Columns, j: int, sweep: Sweep, lanes: Lanes, tile: Any, out: Any, stride: int) -> None:
    """Writes feature j's derivatives for lane i to column i of `out`, and its residuals to the column after the last.

    `tile` is scratch space for TILE + 1 rows.
    """
    n_lanes, first, end = width(lanes), columns.offsets[j], columns.offsets[j + 1]
    rows, values, squares = address(columns.rows, 0), address(columns.values, 0), address(columns.squares, 0)
    cache, residuals, last = address(sweep.cache, 0), address(out, n_lanes * stride), len(columns.rows) - 1
    vector = address(tile, TILE * n_lanes)
    store(vector, load(address(sweep.table, j), lanes) * load(address(sweep.is_factor, 0), lanes))
    for start in range(first, end, TILE):
        for e in range(start, start + TILE):
            slot = address(tile, (e - start) * n_lanes)
            if e < end:
                prefetch_row(address(cache, rows[min(e + AHEAD, last)] * n_lanes), lanes)
                row = address(cache, rows[e] * n_lanes)
                x, self_pair = values[e], squares[e] * row[0]
                for lane in range(0, n_lanes, TILE):
                    store(address(slot, lane), load_tile(row, lane) * x - load_tile(vector, lane) * self_pair)
                residuals[e - first] = row[n_lanes - 1]
            else:
                store(slot, zeros(lanes))
                residuals[e - first] = 0
        for lane in range(0, n_lanes, TILE):
            transpose(address(tile, lane), n_lanes, address(out, lane * stride + start - first), stride)


@inline
def scatter(columns: Columns, j: int, sweep: Sweep, lanes: Lanes, changes: Any, residuals: Any) -> None:
    """Tells feature j's rows of the `changes` to its factors, and of their new residuals."""
    n_lanes, first, end = width(lanes), columns.offsets[j], columns.offsets[j + 1]
    rows, values, squares = address(columns.rows, 0), address(columns.values, 0), address(columns.squares, 0)
    cache, change = address(sweep.cache, 0), load(changes, lanes) * load(address(sweep.is_factor, 0), lanes)
    store(changes, change)
    curvature = np.float32(0.5) * total(change * change)
    for e in range(first, end):
        prefetch_row(address(cache, rows[min(e + AHEAD, end - 1)] * n_lanes), lanes)
        row, x = address(cache, rows[e] * n_lanes), values[e]
        root = row[0]
        for lane in range(0, n_lanes, TILE):
            store(address(row, lane), load_tile(row, lane) + load_tile(changes, lane) * (x * root))
        row[n_lanes - 1] = residuals[e - first] - (x * x - squares[e]) * curvature * root


@inline
def draw(sweep: Sweep, j: int, lane: int, squares: float, products: float) -> float:
    """Draws a parameter, given Σ s²h² and Σ s²he, and returns its change. With no rows and no prior it becomes 0."""
    group, parameters = address(sweep.groups, 0)[j], address(sweep.table, j)
    old, prior = parameters[lane], address(sweep.precisions, group)[lane]
    inverse = np.float32(1) / (squares + prior) if squares + prior > 1e-30 else np.float32(0)
    rest = (old * squares + prior * address(sweep.means, group)[lane]) * inverse
    parameters[lane] = products * inverse + (rest + address(sweep.noise, j)[lane] * math.sqrt(inverse))
    return parameters[lane] - old
