"""A vector register as a numba value.

The compiler cannot keep a tile of sums in registers, or fuse an update with an argmax, from
plain loops. With these few operations the kernels say so themselves, for any CPU and either
float type. Arrays are two-dimensional and C-contiguous, and nothing checks their bounds.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_GENERIC_TARGET = config.CPU_NAME is not None
BYTES = 64 if not _GENERIC_TARGET and binding.get_host_cpu_features().get("avx512f") else 32


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(dtype).reshape(shape)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.count = dtype, BYTES * 8 // dtype.bitwidth
        super().__init__(name=f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, kind, array, args[1:3])
    return builder.bitcast(pointer, context.get_value_type(Vector(kind.dtype)).as_pointer())


def _call(builder: Any, name: str, vector: Vector, result: Any, args: Any) -> Any:
    name = f"llvm.{name}.v{vector.count}f{vector.dtype.bitwidth}"
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, args, fastmath=("nnan", "nsz"))


@intrinsic
def lanes(_: Any, like: Any) -> Any:
    """How many of ``like``'s elements fit one vector; a constant to the compiler."""
    count = Vector(like.dtype).count
    return types.intp(like), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=1)

    return Vector(array.dtype)(array, types.intp, types.intp), build


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, signature, args), align=1)

    return types.none(array, types.intp, types.intp, vector), build


@intrinsic
def splat(_: Any, value: Any, like: Any) -> Any:
    """``value`` in every lane, in the float type of ``like``."""
    vector = Vector(like.dtype)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        blank = ir.Constant(context.get_value_type(vector), None)
        first = builder.insert_element(blank, args[0], ir.IntType(32)(0))
        zeros = ir.Constant(ir.VectorType(ir.IntType(32), vector.count), None)
        return builder.shuffle_vector(first, blank, zeros)

    return vector(like.dtype, like), build


@intrinsic
def ramp(_: Any, like: Any) -> Any:
    """0, 1, 2, ... across the lanes."""
    vector = Vector(like.dtype)
    numbers = [float(lane) for lane in range(vector.count)]
    return vector(like), lambda context, *_: ir.Constant(context.get_value_type(vector), numbers)


def _lanewise(instruction: str) -> Any:
    @intrinsic
    def operation(_: Any, a: Any, b: Any) -> Any:
        return a(a, b), lambda _, builder, __, args: getattr(builder, instruction)(*args)

    return operation


add, subtract, multiply, divide = map(_lanewise, ("fadd", "fsub", "fmul", "fdiv"))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``."""
    return a(a, b, c), lambda _, builder, __, args: _call(builder, "fmuladd", a, args[0].type, args)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return a(a), lambda _, builder, __, args: _call(builder, "fabs", a, args[0].type, args)


@intrinsic
def if_greater(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return a(a, b, then, otherwise), build


def _across_lanes(name: str) -> Any:
    @intrinsic
    def reduction(_: Any, a: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _call(builder, f"vector.reduce.{name}", a, args[0].type.element, args)

        return a.dtype(a), build

    return reduction


largest, smallest = _across_lanes("fmax"), _across_lanes("fmin")
