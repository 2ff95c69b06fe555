"""Gathers and scatters chosen rows of a table, faster than NumPy's indexing of a strided view.

Each row of `table` is `width` contiguous floats, and `packed` has such a row for each of `rows`.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import address, prefetch

_ROWS_AHEAD = 8  # a row arrives from memory in about the time that it takes to copy this many


@inline
def _row(table: np.ndarray, rows: np.ndarray, i: int, width: int) -> Any:
    """Points at row `rows[i]`, and prefetches a later one."""
    ahead = address(table, rows[min(i + _ROWS_AHEAD, len(rows) - 1)])
    for offset in range(0, width, 16):
        prefetch(address(ahead, offset))
    return address(table, rows[i])


@kernel
def gather(table: np.ndarray, rows: np.ndarray, packed: np.ndarray, width: int) -> None:
    for i in range(len(rows)):
        source, out = _row(table, rows, i, width), address(packed, i)
        for j in range(width):
            out[j] = source[j]


@kernel
def scatter(table: np.ndarray, rows: np.ndarray, packed: np.ndarray, width: int) -> None:
    for i in range(len(rows)):
        source, out = address(packed, i), _row(table, rows, i, width)
        for j in range(width):
            out[j] = source[j]


@kernel
def scatter_add(table: np.ndarray, rows: np.ndarray, packed: np.ndarray, width: int) -> None:
    for i in range(len(rows)):
        source, out = address(packed, i), _row(table, rows, i, width)
        for j in range(width):
            out[j] += source[j]


@kernel
def mark(offsets: np.ndarray, features: np.ndarray, order: np.ndarray, marks: np.ndarray) -> None:
    """Marks the features of the encoded rows `order`."""
    out, feature = address(marks, 0), address(features, 0)
    for i in range(len(order)):
        ahead = offsets[order[min(i + _ROWS_AHEAD, len(order) - 1)]]
        prefetch(address(feature, ahead))
        prefetch(address(feature, ahead + 16))
        for e in range(offsets[order[i]], offsets[order[i] + 1]):
            out[feature[e]] = 1
