"""Matrix products whose bits, unlike those of BLAS, depend on neither the threads nor the shapes.

Each result is one sum in order of depth. The work is done in tiles of TILE_ROWS rows that stay in registers.
"""

from typing import Any

import numpy as np
from numba.core import codegen, config

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.ranking.vectors import LANES
from fieldwise.kernels.simd import address, load, store, zeros

TILE_ROWS = 4
# A tile takes half of the vector registers: AVX-512 has 32 of 16 floats, and AVX2 has 16 of 8.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_WIDE = 4 * LANES if "+avx512f" in _FEATURES else LANES
_DEPTH = 128  # this many rows of a wide panel of the right matrix stay in the first-level cache


def _tile_of(width: int) -> Any:
    @inline
    def tile(
        out: Any, out_step: int, left: Any, down: int, across: int, right: Any, right_step: int, depth: int, adds: bool
    ) -> None:
        a = b = c = d = zeros(width)
        if adds:
            a, b = load(out, width), load(address(out, out_step), width)
            c, d = load(address(out, 2 * out_step), width), load(address(out, 3 * out_step), width)
        for level in range(depth):
            vector, scalars = load(address(right, level * right_step), width), address(left, level * across)
            a, b = a + vector * scalars[0], b + vector * scalars[down]
            c, d = c + vector * scalars[2 * down], d + vector * scalars[3 * down]
        store(out, a)
        store(address(out, out_step), b)
        store(address(out, 2 * out_step), c)
        store(address(out, 3 * out_step), d)

    return tile


_wide_tile, _narrow_tile = _tile_of(_WIDE), _tile_of(LANES)


@kernel
def _multiply(
    out: Any, out_step: int, left: Any, down: int, across: int, right: Any, right_step: int, shape: tuple[int, int, int]
) -> None:
    """Sets out[i, :] = Σ_d left[i · down + d · across] · right[d, :]. The steps are those between rows."""
    n_rows, depth, width = shape
    for level in range(0, depth, _DEPTH):
        n_levels, adds, column = min(_DEPTH, depth - level), level > 0, 0
        while column < width:
            is_wide, panel = width - column >= _WIDE, address(right, level * right_step + column)
            for row in range(0, n_rows, TILE_ROWS):
                corner, scalars = address(out, row * out_step + column), address(left, row * down + level * across)
                if is_wide:
                    _wide_tile(corner, out_step, scalars, down, across, panel, right_step, n_levels, adds)
                else:
                    _narrow_tile(corner, out_step, scalars, down, across, panel, right_step, n_levels, adds)
            column += _WIDE if is_wide else LANES


@inline
def product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Sets `out` to left @ right. It needs a multiple of TILE_ROWS rows and of LANES columns.

    All three may be slices, and `left` may be transposed.
    """
    size, shape = out.itemsize, (len(out), len(right), out.shape[1])
    down, across = left.strides[0] // size, left.strides[1] // size
    out_step, right_step = out.strides[0] // size, right.strides[0] // size
    _multiply(address(out, 0), out_step, address(left, 0), down, across, address(right, 0), right_step, shape)


@kernel
def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Calls `product` from Python."""
    product(left, right, out)
