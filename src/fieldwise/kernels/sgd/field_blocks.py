"""The FFM's unit of work: the vectors of n features towards n fields, held in registers as one long vector.

Such an n × n block of vectors of length k is a square. Its row i, a strip, is one feature's n vectors, and is read at
`start + places[i]`. n is chosen so that a strip fills a cache line of 16 floats, and is 1 where k is larger.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fieldwise.kernels.simd import VectorType, load_parts, parts_of, places_of, shuffle, store_parts

_INT32 = ir.IntType(32)


def side_of(k: int) -> int:
    """Gives n, the number of fields along a square's side."""
    return max(16 // k, 1)


def _square(lanes: Any) -> VectorType:
    return VectorType(side_of(lanes.count) ** 2 * lanes.count)


def _strip(lanes: Any) -> VectorType:
    return VectorType(side_of(lanes.count) * lanes.count)


def _first(builder: Any, pointer: Any, lanes: Any) -> list[Any]:
    """Loads the n values at `pointer`."""
    return [builder.load(builder.gep(pointer, [_INT32(i)])) for i in range(side_of(lanes.count))]


def _places(builder: Any, start: Any, places: Any, lanes: Any) -> list[Any]:
    strips = (builder.gep(start, [place]) for place in _first(builder, places, lanes))
    return [place for strip in strips for place in places_of(builder, strip, _strip(lanes))]


@intrinsic
def side(_: Any, lanes: Any) -> Any:
    """Gives n as a compile-time constant."""
    return types.intp(lanes), lambda context, *_: context.get_constant(types.intp, side_of(lanes.count))


@intrinsic
def load_square(_: Any, start: Any, places: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return load_parts(builder, _places(builder, args[0], args[1], lanes))

    return _square(lanes)(start, places, lanes), build


@intrinsic
def store_square(_: Any, start: Any, places: Any, square: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        store_parts(builder, args[2], _places(builder, args[0], args[1], lanes))

    return types.void(start, places, square, lanes), build


@intrinsic
def by_strip(_: Any, scalars: Any, lanes: Any) -> Any:
    """Makes a square whose strip i is filled with `scalars[i]`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        strips = (parts_of(context, builder, x, types.float32, _strip(lanes)) for x in _first(builder, args[0], lanes))
        return cgutils.pack_array(builder, [part for strip in strips for part in strip])

    return _square(lanes)(scalars, lanes), build


@intrinsic
def transposed(_: Any, square: Any, lanes: Any) -> Any:
    """Taking the even vectors and then the odd ones, log₂ n times, swaps strips and columns."""
    k, n = lanes.count, side_of(lanes.count)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        strips = cgutils.unpack_tuple(builder, args[0])
        picks = [[lane for lane in range(2 * n * k) if lane // k % 2 == parity] for parity in range(2)]
        for _ in range(n.bit_length() - 1):
            strips = [shuffle(builder, strips[i], strips[i + 1], pick) for pick in picks for i in range(0, n, 2)]
        return cgutils.pack_array(builder, strips)

    return square(square, lanes), build


@intrinsic
def off_diagonal(_: Any, lanes: Any) -> Any:
    """Makes a square of ones, with zero vectors on its diagonal."""
    square, k, n = _square(lanes), lanes.count, side_of(lanes.count)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ones = [float(lane // k % n != lane // (k * n)) for lane in range(square.count)]
        parts = [ones[first : first + square.part] for first in range(0, square.count, square.part)]
        return cgutils.pack_array(builder, [ir.Constant(square.part_type, part) for part in parts])

    return square(lanes), build
