"""A vector register as a numba value.

The compiler cannot keep a tile of sums in registers, or fuse an update with an argmax, from
plain loops. With these few operations the kernels say so themselves, for any CPU and either
float type. Arrays are two-dimensional and C-contiguous, and nothing checks their bounds.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

# Those that numba compiles for: this processor's, unless NUMBA_CPU_FEATURES names others.
_FEATURES = config.CPU_FEATURES
_FEATURES = (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES).split(",")
BYTES = 64 if "+avx512f" in _FEATURES else 32


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    offset = -raw.__array_interface__["data"][0] % 64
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


def _call(builder: Any, name: str, vector: Vector, result: Any, args: Any, *flags: str) -> Any:
    name = "llvm." + name.format(f"v{vector.count}f{vector.dtype.bitwidth}")
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, args, fastmath=flags)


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
def load_rest(_: Any, array: Any, row: Any, column: Any) -> Any:
    """What is left of the row from ``column`` on, and zeros after it."""
    vector = Vector(array.dtype)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shape = context.make_array(array)(context, builder, args[0]).shape
        count = builder.sub(builder.extract_value(shape, 1), args[2])
        one, flags = count.type(1), ir.IntType(vector.count)
        mask = builder.trunc(builder.sub(builder.shl(one, count), one), flags)
        mask = builder.bitcast(mask, ir.VectorType(ir.IntType(1), vector.count))
        zeros = ir.Constant(context.get_value_type(vector), None)
        given = [_address(context, builder, signature, args), cgutils.int32_t(1), mask, zeros]
        return _call(builder, "masked.load.{}.p0", vector, zeros.type, given)

    return vector(array, types.intp, types.intp), build


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, signature, args), align=1)

    return types.none(array, types.intp, types.intp, vector), build


@intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    """A hint to the cache. It is harmless past the end of the array."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # Read, keep, data.

    return types.none(array, types.intp, types.intp), build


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
    return a(a, b, c), lambda _, code, __, args: _call(code, "fmuladd.{}", a, args[0].type, args)


@intrinsic
def any_greater(_: Any, a: Any, b: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(a.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(a, b), build


@intrinsic
def sizes(_: Any, a: Any, signed: Any) -> Any:
    """``abs(a)`` if ``signed``, and else ``a``; with no branch."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = ir.VectorType(ir.IntType(a.dtype.bitwidth), a.count)
        kept = builder.select(args[1], bits(2 ** (a.dtype.bitwidth - 1) - 1), bits(-1))
        return builder.bitcast(builder.and_(builder.bitcast(args[0], bits), kept), args[0].type)

    return a(a, types.boolean), build


@intrinsic
def if_greater(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return a(a, b, then, otherwise), build


def _across_lanes(name: str) -> Any:
    @intrinsic
    def reduction(_: Any, a: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind = args[0].type.element
            given, flag = ([kind(0), *args], "reassoc") if name == "fadd" else (args, "nnan")
            return _call(builder, f"vector.reduce.{name}.{{}}", a, kind, given, flag, "nsz")

        return a.dtype(a), build

    return reduction


largest, smallest, summed = map(_across_lanes, ("fmax", "fmin", "fadd"))
