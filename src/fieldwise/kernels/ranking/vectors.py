"""Vector operations that the ranking kernels share. Lengths are padded to a multiple of LANES."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fieldwise.kernels.jit import inline
from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.simd import VectorType, address, load, parts_of, places_of, shuffle, store, total, zeros

LANES = 16  # floats in a cache line, and in the widest register


def padded(n: int) -> int:
    """Rounds a length up to a positive multiple of LANES."""
    return max(-(-n // LANES), 1) * LANES


def spaced_zeros(n_rows: int, width: int) -> np.ndarray:
    """Makes zeros with a gap after each row, since rows of 2ⁿ floats would collide in the cache."""
    return aligned_zeros(n_rows, width + LANES)[:, :width]


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@intrinsic
def maximum(_: Any, vector: Any, other: Any) -> Any:
    """Takes the larger of each lane and the same lane of `other`, which may be a scalar."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(
            cgutils.unpack_tuple(builder, args[0]), parts_of(context, builder, args[1], other, vector), strict=True
        )
        return cgutils.pack_array(builder, [_larger(builder, left, right) for left, right in pairs])

    return vector(vector, other), build


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """Gives the largest of a vector's LANES lanes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (lanes,) = cgutils.unpack_tuple(builder, args[0])
        while half := lanes.type.count // 2:
            low, high = (shuffle(builder, lanes, lanes, range(first, first + half)) for first in (0, half))
            lanes = _larger(builder, low, high)
        return builder.extract_element(lanes, ir.IntType(32)(0))

    return types.float32(vector), build


@intrinsic
def outer(_: Any, scalars: Any, vector: Any) -> Any:
    """Gives the LANES × LANES matrix whose row r is `scalars[r] * vector`, as one long vector."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (lanes,), rows = cgutils.unpack_tuple(builder, args[1]), []
        for row in range(LANES):
            scalar = builder.load(builder.gep(args[0], [ir.IntType(32)(row)]))
            (repeated,) = parts_of(context, builder, scalar, types.float32, vector)
            rows.append(builder.fmul(repeated, lanes, flags=("contract",)))
        return cgutils.pack_array(builder, rows)

    return VectorType(LANES * LANES)(scalars, vector), build


@intrinsic
def transpose(_: Any, source: Any, source_step: Any, out: Any, out_step: Any) -> Any:
    """Copies a LANES × LANES matrix transposed. Taking the even lanes and then the odd ones, four times, does that."""
    vector = VectorType(LANES)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def places(start: Any, step: Any) -> list[Any]:
            pointers = (builder.gep(start, [builder.mul(step, step.type(row))]) for row in range(LANES))
            return [places_of(builder, pointer, vector)[0] for pointer in pointers]

        rows = [builder.load(place, align=4) for place in places(args[0], args[1])]
        for _ in range(LANES.bit_length() - 1):
            pairs = list(zip(rows[::2], rows[1::2], strict=True))
            rows = [shuffle(builder, *pair, range(parity, 2 * LANES, 2)) for parity in (0, 1) for pair in pairs]
        for row, place in zip(rows, places(args[2], args[3]), strict=True):
            builder.store(row, place, align=4)

    return types.void(source, types.int64, out, types.int64), build


@inline
def copy_scaled(out: Any, vector: Any, scale: float, n: int) -> None:
    for at in range(0, n, LANES):
        store(address(out, at), load(address(vector, at), LANES) * scale)


@inline
def add_scaled(out: Any, vector: Any, scale: float, n: int) -> None:
    for at in range(0, n, LANES):
        store(address(out, at), load(address(out, at), LANES) + load(address(vector, at), LANES) * scale)


@inline
def clear(out: Any, n: int) -> None:
    for at in range(0, n, LANES):
        store(address(out, at), zeros(LANES))


@inline
def dot(left: Any, right: Any, n: int) -> float:
    products = zeros(LANES)
    for at in range(0, n, LANES):
        products = products + load(address(left, at), LANES) * load(address(right, at), LANES)
    return total(products)
