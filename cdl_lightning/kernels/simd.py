"""A vector register as a numba value, and the operations on it.

The compiler cannot keep a tile of sums in registers, or fuse an update with an argmax, from
plain loops. With these few operations the kernels say so themselves, for any CPU and either
float type. A lane of int32 stands for a pair of int16, or for a sum of their products. Arrays
are two-dimensional and C-contiguous, and nothing checks their bounds.

Each operation is a numba intrinsic. Numba calls it with a typing context and the *types* of the
arguments. It returns the operation's signature, and a function that emits its LLVM instructions.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import config, types
from numba.core import cgutils, codegen
from numba.core.base import BaseContext as Context
from numba.core.datamodel import DataModelManager
from numba.core.types import Array, Boolean, Integer
from numba.core.typing import Context as Typing
from numba.core.typing import Signature
from numba.extending import intrinsic, models, register_model

Values = Sequence[Value]
Definition = tuple[Signature, Callable[[Context, IRBuilder, Signature, Values], Value | None]]


def register_bytes(features: list[str]) -> int:
    """The width of a vector register. Arm's NEON and x86 without AVX have 16 bytes."""
    if "+avx512f" in features:
        return 64
    if "+avx" in features:
        return 32
    return 16


def _cpu_features() -> list[str]:
    """The features that numba compiles for: this processor's, unless NUMBA_CPU_FEATURES is set."""
    if config.CPU_FEATURES is None:
        return codegen.get_host_cpu_features().split(",")
    return config.CPU_FEATURES.split(",")


_FEATURES = _cpu_features()
BYTES = register_bytes(_FEATURES)
CACHE_LINE_BYTES = 64
# Whether one instruction multiplies int16 in pairs, at twice the rate of float32.
HAS_INTEGER_PAIRS = ("+avx512bw" if BYTES == 64 else "+avx2") in _FEATURES


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    n_bytes = math.prod(shape) * dtype.itemsize
    buffer = np.empty(n_bytes + CACHE_LINE_BYTES, np.uint8)
    address = buffer.__array_interface__["data"][0]
    offset = -address % CACHE_LINE_BYTES
    return buffer[offset : offset + n_bytes].view(dtype).reshape(shape)


class Vector(types.Type):
    """The numba type of a register that holds ``count`` lanes of ``dtype``."""

    def __init__(self, dtype: types.Number) -> None:
        self.dtype = dtype
        self.count = BYTES * 8 // dtype.bitwidth
        super().__init__(name=f"Vector({dtype})")

    @property
    def llvm_suffix(self) -> str:
        """How the names of LLVM's functions spell this vector of floats, such as ``v16f32``."""
        return f"v{self.count}f{self.dtype.bitwidth}"


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


# Pieces of LLVM code that the operations share.


def _address(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
    """A pointer to the vector at ``array[row, column]``, which are the first three arguments."""
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, args[1:3])
    return builder.bitcast(pointer, context.get_value_type(Vector(array_type.dtype)).as_pointer())


def _call(builder: IRBuilder, name: str, result: ir.Type, args: Values, *fastmath: str) -> Value:
    """Call one of LLVM's own functions, which returns a value of the type ``result``."""
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args, fastmath=fastmath)


def _integers(n_bits: int, n_lanes: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(n_bits), n_lanes)


def _shuffle(builder: IRBuilder, a: Value, b: Value, lane_numbers: Iterable[int]) -> Value:
    """A vector of the given lanes. Those of ``b`` are numbered after those of ``a``."""
    numbers = list(lane_numbers)
    return builder.shuffle_vector(a, b, ir.Constant(_integers(32, len(numbers)), numbers))


def _concatenate(builder: IRBuilder, a: Value, b: Value) -> Value:
    return _shuffle(builder, a, b, range(2 * a.type.count))


def _comparison_bits(builder: IRBuilder, operator: str, a: Value, b: Value) -> Value:
    """An integer with one bit for each lane, which is set where the comparison holds."""
    return builder.bitcast(builder.fcmp_ordered(operator, a, b), ir.IntType(a.type.count))


# Making, loading and storing vectors.


@intrinsic
def lanes(_: Typing, like: Array | Vector) -> Definition:
    """How many of ``like``'s elements fit one vector. To the compiler this is a constant."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        return context.get_constant(types.intp, Vector(like.dtype).count)

    return types.intp(like), emit


@intrinsic
def splat(_: Typing, value: types.Number, like: Array | Vector) -> Definition:
    """A vector with ``value`` in every lane, cast to the element type of ``like``."""
    vector = Vector(like.dtype)

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        zeros = ir.Constant(context.get_value_type(vector), None)
        in_first_lane = builder.insert_element(zeros, args[0], cgutils.int32_t(0))
        return _shuffle(builder, in_first_lane, zeros, [0] * vector.count)

    return vector(like.dtype, like), emit


@intrinsic
def ramp(_: Typing, like: Vector) -> Definition:
    """The vector 0, 1, 2, ..., in the float type of ``like``."""
    vector = Vector(like.dtype)

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        numbers = [float(lane) for lane in range(vector.count)]
        return ir.Constant(context.get_value_type(vector), numbers)

    return vector(like), emit


@intrinsic
def load(_: Typing, array: Array, row: Integer, column: Integer) -> Definition:
    """The vector that starts at ``array[row, column]``."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        return builder.load(_address(context, builder, signature, args), align=1)

    return Vector(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def load_tail(_: Typing, array: Array, row: Integer, column: Integer) -> Definition:
    """``array[row, column:]``, which must be shorter than a vector, followed by zeros."""
    vector = Vector(array.dtype)

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        shape = context.make_array(array)(context, builder, args[0]).shape
        tail_length = builder.sub(builder.extract_value(shape, 1), args[2])

        # The mask has the bits of (1 << tail_length) - 1.
        lowest = tail_length.type(1)
        bits = builder.sub(builder.shl(lowest, tail_length), lowest)
        bits = builder.trunc(bits, ir.IntType(vector.count))
        mask = builder.bitcast(bits, _integers(1, vector.count))

        address = _address(context, builder, signature, args)
        alignment = cgutils.int32_t(1)
        zeros = ir.Constant(context.get_value_type(vector), None)
        name = f"llvm.masked.load.{vector.llvm_suffix}.p0"
        return _call(builder, name, zeros.type, [address, alignment, mask, zeros])

    return vector(array, types.intp, types.intp), emit


@intrinsic
def store(_: Typing, array: Array, row: Integer, column: Integer, vector: Vector) -> Definition:
    """Write the vector from ``array[row, column]`` on."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> None:
        builder.store(args[3], _address(context, builder, signature, args), align=1)

    return types.none(array, types.intp, types.intp, vector), emit


@intrinsic
def prefetch(_: Typing, array: Array, row: Integer, column: Integer) -> Definition:
    """Ask for the cache line of ``array[row, column]``. This is harmless outside the array."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        for_reading = cgutils.int32_t(0)
        in_all_caches = cgutils.int32_t(3)
        as_data = cgutils.int32_t(1)
        hints = [for_reading, in_all_caches, as_data]
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *hints])

    return types.none(array, types.intp, types.intp), emit


# Arithmetic, lane by lane.


def _lanewise(instruction: Callable[[IRBuilder, Value, Value], Value]) -> Callable[..., Vector]:
    @intrinsic
    def operation(_: Typing, a: Vector, b: Vector) -> Definition:
        def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
            return instruction(builder, *args)

        return a(a, b), emit

    return operation


add = _lanewise(IRBuilder.fadd)
subtract = _lanewise(IRBuilder.fsub)
multiply = _lanewise(IRBuilder.fmul)
divide = _lanewise(IRBuilder.fdiv)


@intrinsic
def fma(_: Typing, a: Vector, b: Vector, c: Vector) -> Definition:
    """``a * b + c``. For pairs of int16, both products are added to the lane of ``c``."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        if a.dtype == types.int32:
            return builder.add(_multiply_pairs(builder, args[0], args[1]), args[2])
        return _call(builder, f"llvm.fmuladd.{a.llvm_suffix}", args[0].type, args)

    return a(a, b, c), emit


def _multiply_pairs(builder: IRBuilder, a: Value, b: Value) -> Value:
    """``a[0] * b[0] + a[1] * b[1]`` for each lane's pairs. LLVM makes this one ``pmaddwd``."""
    n_halves = 2 * a.type.count
    wide_a = builder.sext(builder.bitcast(a, _integers(16, n_halves)), _integers(32, n_halves))
    wide_b = builder.sext(builder.bitcast(b, _integers(16, n_halves)), _integers(32, n_halves))
    products = builder.mul(wide_a, wide_b)
    even = _shuffle(builder, products, products, range(0, n_halves, 2))
    odd = _shuffle(builder, products, products, range(1, n_halves, 2))
    return builder.add(even, odd)


@intrinsic
def maximum(_: Typing, a: Vector, b: Vector) -> Definition:
    """The larger of the two in each lane, and ``b`` where either is NaN."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return a(a, b), emit


@intrinsic
def if_greater(_: Typing, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Definition:
    """``where(a > b, then, otherwise)``."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        return builder.select(builder.fcmp_ordered(">", args[0], args[1]), args[2], args[3])

    return a(a, b, then, otherwise), emit


@intrinsic
def abs_if(_: Typing, a: Vector, condition: Boolean) -> Definition:
    """``abs(a)`` if the condition holds, and otherwise ``a``, with no branch."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        as_bits = _integers(a.dtype.bitwidth, a.count)
        all_but_sign = as_bits(2 ** (a.dtype.bitwidth - 1) - 1)
        mask = builder.select(args[1], all_but_sign, as_bits(-1))
        masked = builder.and_(builder.bitcast(args[0], as_bits), mask)
        return builder.bitcast(masked, args[0].type)

    return a(a, types.boolean), emit


# Between floats and pairs of int16.


@intrinsic
def as_float(_: Typing, a: Vector) -> Definition:
    """Convert sums of int32 to float32. Floats stay as they are."""
    is_integer = a.dtype == types.int32
    result = Vector(types.float32) if is_integer else a

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        if is_integer:
            return builder.sitofp(args[0], context.get_value_type(result))
        return args[0]

    return result(a), emit


@intrinsic
def round_to_int16(_: Typing, a: Vector) -> Definition:
    """Round float32 into the first halves of pairs of int16. The second halves mean nothing."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        # From 2**23 to 2**24 the floats are whole numbers, so the sum's last bits are the integer.
        shifted = builder.fadd(args[0], args[0].type(1.5 * 2**23))
        return builder.bitcast(shifted, _integers(32, a.count))

    return Vector(types.int32)(a), emit


@intrinsic
def pair_up(_: Typing, a: Vector, b: Vector) -> Definition:
    """Pair the first half of each lane of ``a`` with the first half of that lane of ``b``."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        constant = args[0].type
        low_halves = builder.and_(args[0], constant(0xFFFF))
        high_halves = builder.shl(args[1], constant(16))
        return builder.or_(low_halves, high_halves)

    return a(a, b), emit


# Across the lanes.


def _extreme_lane(reduction: str) -> Callable[..., float]:
    @intrinsic
    def operation(_: Typing, a: Vector) -> Definition:
        def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
            name = f"llvm.vector.reduce.{reduction}.{a.llvm_suffix}"
            return _call(builder, name, args[0].type.element, args, "nnan", "nsz")

        return a.dtype(a), emit

    return operation


largest = _extreme_lane("fmax")
smallest = _extreme_lane("fmin")


@intrinsic
def summed(_: Typing, a: Vector) -> Definition:
    """The sum of the lanes."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        element = args[0].type.element
        name = f"llvm.vector.reduce.fadd.{a.llvm_suffix}"
        return _call(builder, name, element, [element(0), args[0]], "reassoc", "nsz")

    return a.dtype(a), emit


@intrinsic
def store_sums(
    _: Typing, array: Array, row: Integer, column: Integer, four: types.UniTuple
) -> Definition:
    """Store the sums of the lanes of four vectors, in a third of the steps of four ``summed``."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> None:
        a, b, c, d = cgutils.unpack_tuple(builder, args[3])
        sums = _concatenate(builder, _concatenate(builder, a, b), _concatenate(builder, c, d))

        # Each turn adds the back half of each of the four parts to its front half.
        width = a.type.count
        while width > 1:
            half = width // 2
            front_lanes = [lane for lane in range(4 * width) if lane % width < half]
            fronts = _shuffle(builder, sums, sums, front_lanes)
            backs = _shuffle(builder, sums, sums, [lane + half for lane in front_lanes])
            sums = builder.fadd(fronts, backs)
            width = half

        address = _address(context, builder, signature, args)
        builder.store(sums, builder.bitcast(address, sums.type.as_pointer()), align=1)

    return types.none(array, types.intp, types.intp, four), emit


@intrinsic
def any_greater(_: Typing, a: Vector, b: Vector) -> Definition:
    """Whether ``a > b`` in any lane."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        bits = _comparison_bits(builder, ">", *args)
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(a, b), emit


@intrinsic
def lanes_at_least(_: Typing, a: Vector, b: Vector) -> Definition:
    """An integer whose bit k is set if ``a >= b`` in lane k."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        return builder.zext(_comparison_bits(builder, ">=", *args), ir.IntType(64))

    return types.int64(a, b), emit


# Instructions on single integers that numba lacks.


@intrinsic
def lowest_bit(_: Typing, bits: Integer) -> Definition:
    """The position of the lowest bit that is set. There must be one."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        return builder.cttz(args[0], cgutils.true_bit)

    return bits(bits), emit


@intrinsic
def fetch_add(_: Typing, counters: Array, index: Integer, amount: Integer) -> Definition:
    """Add to ``counters[index]`` atomically, and return the value that it had before."""

    def emit(context: Context, builder: IRBuilder, signature: Signature, args: Values) -> Value:
        array = context.make_array(counters)(context, builder, args[0])
        pointer = cgutils.get_item_pointer(context, builder, counters, array, args[1:2])
        return builder.atomic_rmw("add", pointer, args[2], "seq_cst")

    return counters.dtype(counters, types.intp, counters.dtype), emit
