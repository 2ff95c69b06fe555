"""Arrays as the kernels want them."""

import math

import numpy as np

_LINE = 16  # float32s in a cache line


def aligned_zeros(*shape: int) -> np.ndarray:
    """Float32 zeros that start a cache line, and share none with another array."""
    size = math.prod(shape)
    buffer = np.zeros(size + 2 * _LINE, np.float32)
    start = -buffer.ctypes.data // 4 % _LINE
    return buffer[start : start + size].reshape(shape)


def padded(n_factors: int) -> int:
    """The vector length that holds `n_factors`."""
    return max(math.ceil(n_factors / 4) * 4, 4)
