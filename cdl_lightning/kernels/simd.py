"""A vector register as a numba value.

The compiler cannot keep a tile of sums in registers, or fuse an update with an argmax, from
plain loops. With these few operations the kernels say so themselves, for any CPU and either
float type. A lane of int32 stands for a pair of int16, or for a sum of their products. Arrays
are two-dimensional and C-contiguous, and nothing checks their bounds.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

# Those that numba compiles for: this processor's, unless NUMBA_CPU_FEATURES names others.
_FEATURES = config.CPU_FEATURES
_FEATURES = (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES).split(",")


def register_bytes(features: list[str]) -> int:
    """The width of a vector register. Arm's NEON and x86 without AVX have 16 bytes."""
    if "+avx512f" in features:
        return 64
    return 32 if "+avx" in features else 16


BYTES = register_bytes(_FEATURES)
# Whether one instruction multiplies int16 in pairs, at twice the rate of float32.
HAS_INTEGER_PAIRS = ("+avx512bw" if BYTES == 64 else "+avx2") in _FEATURES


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


def _pick(builder: Any, vector: Any, chosen: Iterable[int]) -> Any:
    numbers = list(chosen)
    order = ir.Constant(ir.VectorType(ir.IntType(32), len(numbers)), numbers)
    return builder.shuffle_vector(vector, vector, order)


def _join(builder: Any, a: Any, b: Any) -> Any:
    count = 2 * a.type.count
    order = ir.Constant(ir.VectorType(ir.IntType(32), count), list(range(count)))
    return builder.shuffle_vector(a, b, order)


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
    """``a * b + c``. For pairs of int16, both products are added to the lane of ``c``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if a.dtype != types.int32:
            return _call(builder, "fmuladd.{}", a, args[0].type, args)
        # The compiler turns this pattern into one instruction, pmaddwd.
        halves = ir.VectorType(ir.IntType(16), 2 * a.count)
        wide = ir.VectorType(ir.IntType(32), 2 * a.count)
        factors = [builder.sext(builder.bitcast(pairs, halves), wide) for pairs in args[:2]]
        products = builder.mul(*factors)
        even = _pick(builder, products, range(0, 2 * a.count, 2))
        odd = _pick(builder, products, range(1, 2 * a.count, 2))
        return builder.add(builder.add(even, odd), args[2])

    return a(a, b, c), build


@intrinsic
def as_float(_: Any, a: Any) -> Any:
    """Sums of int32 as float32. Floats stay as they are."""
    if a.dtype != types.int32:
        return a(a), lambda _, __, ___, args: args[0]
    kind = ir.VectorType(ir.FloatType(), a.count)
    return Vector(types.float32)(a), lambda _, builder, __, args: builder.sitofp(args[0], kind)


@intrinsic
def round_to_int16(_: Any, a: Any) -> Any:
    """Pairs whose first halves are these float32, rounded. Their second halves mean nothing."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # From 2**23 to 2**24 the floats are whole numbers, so the sum's last bits are the integer.
        shifted = builder.fadd(args[0], args[0].type(1.5 * 2**23))
        return builder.bitcast(shifted, ir.VectorType(ir.IntType(32), a.count))

    return Vector(types.int32)(a), build


@intrinsic
def pair_up(_: Any, a: Any, b: Any) -> Any:
    """Pairs of the first half of ``a`` and the first half of ``b``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        return builder.or_(builder.and_(args[0], kind(0xFFFF)), builder.shl(args[1], kind(16)))

    return a(a, b), build


@intrinsic
def store_sums(_: Any, array: Any, row: Any, column: Any, four: Any) -> Any:
    """Stores the sums across the lanes of four vectors, in a third of the steps of ``summed``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, b, c, d = cgutils.unpack_tuple(builder, args[3])
        width = a.type.count
        sums = _join(builder, _join(builder, a, b), _join(builder, c, d))
        while width > 1:  # Fold each of the four in half.
            half = width // 2
            front = [lane for lane in range(4 * width) if lane % width < half]
            back = [lane + half for lane in front]
            sums = builder.fadd(_pick(builder, sums, front), _pick(builder, sums, back))
            width = half
        address = builder.bitcast(
            _address(context, builder, signature, args), sums.type.as_pointer()
        )
        builder.store(sums, address, align=1)

    return types.none(array, types.intp, types.intp, four), build


@intrinsic
def lanes_at_least(_: Any, a: Any, b: Any) -> Any:
    """An integer with a bit for each lane in which ``a >= b``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">=", *args), ir.IntType(a.count))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, b), build


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set."""
    return bits(bits), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return a(a, b), build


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


@intrinsic
def fetch_add(_: Any, counters: Any, which: Any, amount: Any) -> Any:
    """Adds to ``counters[which]`` in one step that other threads see; returns what it held."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(counters)(context, builder, args[0])
        pointer = cgutils.get_item_pointer(context, builder, counters, array, args[1:2])
        return builder.atomic_rmw("add", pointer, args[2], "seq_cst")

    return counters.dtype(counters, types.intp, counters.dtype), build
