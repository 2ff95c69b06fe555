"""Transposition of 8 × 8 tiles of float32, in generic LLVM."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

TILE = 8  # the float32 lanes of a 256-bit vector

# Each round combines vectors `distance` apart. On x86 these are unpack, shuffle and permute.
_ROUNDS = (
    (1, (0, 8, 2, 10, 4, 12, 6, 14), (1, 9, 3, 11, 5, 13, 7, 15)),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
    (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
)


@intrinsic
def transpose(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Sets `target[j · target_stride + i] = source[i · source_stride + j]` for i and j below 8."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def line(pointer: Any, stride: Any, i: int) -> Any:
            start = builder.gep(pointer, [builder.mul(stride, stride.type(i))])
            return builder.bitcast(start, ir.VectorType(ir.FloatType(), TILE).as_pointer())

        vectors = [builder.load(line(args[0], args[1], i), align=4) for i in range(TILE)]
        for distance, *picks in _ROUNDS:
            masks = [ir.Constant(ir.VectorType(ir.IntType(32), TILE), list(pick)) for pick in picks]
            vectors = [
                builder.shuffle_vector(vectors[i & ~distance], vectors[i | distance], masks[bool(i & distance)])
                for i in range(TILE)
            ]
        for i, vector in enumerate(vectors):
            builder.store(vector, line(args[2], args[3], i), align=4)

    return types.void(source, types.intp, target, types.intp), build
