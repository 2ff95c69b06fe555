"""Explicit float32 vectors, pointers and prefetch for Numba.

Everything here is generic LLVM, which splits a vector of any length into the registers that the CPU has.
Vectors support `+`, `-`, `*` and `/`, with each other and with scalars, and `math.sqrt`.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
    typeof_impl,
    unbox,
)

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)


@dataclass(frozen=True)
class Lanes:
    """A vector length as an argument: a kernel is compiled, and cached, once for each length."""

    count: int


class _LanesType(types.Opaque):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")


class VectorType(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        self.part = min(count & -count, 16)  # LLVM keeps a vector in registers only if its length is a power of two
        self.n_parts = count // self.part
        self.part_type = ir.VectorType(_FLOAT, self.part)
        super().__init__(f"Vector({count})")


register_model(_LanesType)(models.OpaqueModel)
typeof_impl.register(Lanes)(lambda lanes, _: _LanesType(lanes.count))
unbox(_LanesType)(lambda _type, _object, c: NativeValue(c.context.get_dummy_value()))


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.ArrayType(vector.part_type, vector.n_parts))


def _count(lanes: Any) -> int:
    return lanes.count if isinstance(lanes, _LanesType) else lanes.literal_value


def shuffle(builder: Any, first: Any, second: Any, picks: Iterable[int]) -> Any:
    lanes = list(picks)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes))


def _halved(builder: Any, part: Any) -> list[Any]:
    half = part.type.count // 2
    return [shuffle(builder, part, part, range(first, first + half)) for first in (0, half)]


def parts_of(context: Any, builder: Any, value: Any, kind: Any, vector: VectorType) -> list[Any]:
    """Those of a vector, or of a scalar in every lane."""
    if isinstance(kind, VectorType):
        return cgutils.unpack_tuple(builder, value)
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(ir.Constant(ir.VectorType(_FLOAT, 1), None), scalar, _INT32(0))
    return [shuffle(builder, first, first, [0] * vector.part)] * vector.n_parts


def places_of(builder: Any, pointer: Any, vector: VectorType) -> list[Any]:
    start = builder.bitcast(pointer, vector.part_type.as_pointer())
    return [builder.gep(start, [_INT32(part)]) for part in range(vector.n_parts)]


def load_parts(builder: Any, places: list[Any]) -> Any:
    return cgutils.pack_array(builder, [builder.load(place, align=4) for place in places])


def store_parts(builder: Any, vector: Any, places: list[Any]) -> None:
    for part, place in zip(cgutils.unpack_tuple(builder, vector), places, strict=True):
        builder.store(part, place, align=4)


@intrinsic
def width(_: Any, lanes: Any) -> Any:
    """The vector length, as a constant."""
    return types.intp(lanes), lambda context, *_: context.get_constant(types.intp, lanes.count)


@intrinsic
def address(_: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]`. Indexing it skips Numba's test for negative indices."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        position = context.cast(builder, args[1], index, types.intp)
        if isinstance(array, types.CPointer):
            return builder.gep(args[0], [position])
        view = context.make_array(array)(context, builder, args[0])
        if array.ndim == 1 and array.layout == "C":
            return builder.gep(view.data, [position])
        stride = builder.extract_value(view.strides, 0)
        start = builder.bitcast(view.data, cgutils.voidptr_t)
        return builder.bitcast(builder.gep(start, [builder.mul(position, stride)]), view.data.type)

    return types.CPointer(array.dtype)(array, index), build


@intrinsic
def floats_at(_: Any, pointer: Any) -> Any:
    """The same address, as that of float32s."""
    floats = types.CPointer(types.float32)
    return floats(pointer), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(floats))


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Any:
    vector = VectorType(_count(lanes))
    return vector(lanes), lambda context, *_: context.get_constant_null(vector)


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, lanes: Any) -> Any:
    vector = VectorType(_count(lanes))

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return load_parts(builder, places_of(builder, args[0], vector))

    return vector(pointer, lanes), build


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        store_parts(builder, args[1], places_of(builder, args[0], vector))

    return types.void(pointer, vector), build


@intrinsic
def pair(_: Any, first: Any, second: Any) -> Any:
    """A vector of two floats."""
    vector = VectorType(2)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = ir.Constant(vector.part_type, None)
        for place, value in enumerate(args):
            lanes = builder.insert_element(lanes, value, _INT32(place))
        return cgutils.pack_array(builder, [lanes])

    return vector(types.float32, types.float32), build


@intrinsic
def first_of(_: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(builder.extract_value(args[0], 0), _INT32(0))

    return types.float32(vector), build


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, added in halves: the order is the same on every CPU."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = reduce(builder.fadd, cgutils.unpack_tuple(builder, args[0]))
        while lanes.type.count > 1:
            lanes = builder.fadd(*_halved(builder, lanes))
        return builder.extract_element(lanes, _INT32(0))

    return types.float32(vector), build


def _prefetching(will_write: int) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [builder.bitcast(args[0], cgutils.voidptr_t), _INT32(will_write), _INT32(3), _INT32(1)])

    return build


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start loading the cache line at `pointer`. Any address is safe."""
    return types.void(pointer), _prefetching(will_write=0)


@intrinsic
def prefetch_to_write(_: Any, pointer: Any) -> Any:
    """As `prefetch`, and also take the line from the caches of other cores."""
    return types.void(pointer), _prefetching(will_write=1)


@type_callable(operator.add)
@type_callable(operator.sub)
@type_callable(operator.mul)
@type_callable(operator.truediv)
def _arithmetic_type(_: Any) -> Any:
    return lambda left, right: next((kind for kind in (left, right) if isinstance(kind, VectorType)), None)


def _lower_arithmetic(python_operator: Any, instruction: str) -> None:
    @lower_builtin(python_operator, VectorType, VectorType)
    @lower_builtin(python_operator, VectorType, types.Number)
    @lower_builtin(python_operator, types.Number, VectorType)
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, operate = signature.return_type, getattr(builder, instruction)
        left, right = (
            parts_of(context, builder, *operand, vector) for operand in zip(args, signature.args, strict=True)
        )
        # "contract" allows fused multiply-add.
        return cgutils.pack_array(
            builder, [operate(a, b, flags=("contract",)) for a, b in zip(left, right, strict=True)]
        )


_lower_arithmetic(operator.add, "fadd")
_lower_arithmetic(operator.sub, "fsub")
_lower_arithmetic(operator.mul, "fmul")
_lower_arithmetic(operator.truediv, "fdiv")


@type_callable(math.sqrt)
def _root_type(_: Any) -> Any:
    return lambda vector: vector if isinstance(vector, VectorType) else None


@lower_builtin(math.sqrt, VectorType)
def _root(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector = signature.return_type
    kind = ir.FunctionType(vector.part_type, [vector.part_type])
    root = cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{vector.part}f32")
    return cgutils.pack_array(builder, [builder.call(root, [part]) for part in cgutils.unpack_tuple(builder, args[0])])
