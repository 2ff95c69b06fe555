"""What a cross would add to a model, judged without training it.

The rows that share a value of the cross form a cell. With the loss's gradients g and second derivatives h at the
model's scores, their sums G and H over a cell, and an L2 penalty λ, a Newton step gives the cell the weight
−G / (H + λ). Each row is judged by the weight e that the other rows of its cell would give it:

    e = −(G − g) / (H − h + λ),    gain = −(g e + ½ h e²)
"""

import numpy as np

from fieldwise.kernels.jit import kernel
from fieldwise.kernels.simd import address, load, store, zeros

N_PENALTIES = 8  # the lanes of one vector, which are judged at once
_BLOCK = 1024  # rows whose gains are added in float32 before they join the float64 total


@kernel
def leave_one_out_gains(
    cells: np.ndarray,
    gradients: np.ndarray,
    hessians: np.ndarray,
    penalties: np.ndarray,
    sums: np.ndarray,
    scratch: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Adds to `gains[0]` the rows' total gain for each of the `penalties`, and to `gains[1]` the sum of its squares.

    `sums`, of shape (cells, 2), starts at zero. `scratch` has the shape of `gains`.
    """
    for row in range(len(cells)):
        cell = address(sums, cells[row])
        cell[0] += gradients[row]
        cell[1] += hessians[row]
    penalty = load(address(penalties, 0), N_PENALTIES)
    for start in range(0, len(cells), _BLOCK):
        total = squares = zeros(N_PENALTIES)
        for row in range(start, min(start + _BLOCK, len(cells))):
            cell, g, h = address(sums, cells[row]), gradients[row], hessians[row]
            weight = (zeros(N_PENALTIES) + (g - cell[0])) / (penalty + (cell[1] - h))
            gain = weight * (weight * (np.float32(-0.5) * h) - g)
            total, squares = total + gain, squares + gain * gain
        store(address(scratch, 0), total)
        store(address(scratch, 1), squares)
        for lane in range(N_PENALTIES):
            gains[0, lane] += scratch[0, lane]
            gains[1, lane] += scratch[1, lane]
