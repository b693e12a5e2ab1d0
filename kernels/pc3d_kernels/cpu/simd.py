"""Explicit vectors for Numba kernels.

A vector is an LLVM vector of any length, which LLVM maps onto the registers the processor has
(AVX-512, AVX2, NEON). Vectors take Python's arithmetic, bit and comparison operators, with another
vector or a scalar, and keep their element type: sums of uint8 wrap instead of widening. Lane counts
must be compile-time constants. Nothing is bounds-checked, and indices may not be negative.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

HAS_AVX512 = "+avx512f" in (
    llvmlite.binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
BYTE_LANES = 64 if HAS_AVX512 else 32

_literal_intrinsic = intrinsic(prefer_literal=True)
_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `lanes` values of `dtype`. Comparisons return vectors of booleans."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = types.unliteral(dtype), lanes
        super().__init__(f"Vector({self.dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _is_float(vector: Vector) -> bool:
    return isinstance(vector.dtype, types.Float)


def _select_by_dtype(vector: Vector, if_float: Any, if_signed: Any, if_unsigned: Any) -> Any:
    """Return the alternative that matches the element type of `vector`."""
    if _is_float(vector):
        return if_float
    return if_signed if getattr(vector.dtype, "signed", False) else if_unsigned


def _shuffle_lanes(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(lanes))(lanes))


def _as_vector(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    undefined = context.get_value_type(vector)(ir.Undefined)
    scalar = context.cast(builder, value, value_type, vector.dtype)
    first_lane_vector = builder.insert_element(undefined, scalar, _INT32(0))
    return _shuffle_lanes(builder, first_lane_vector, undefined, [0] * vector.lanes)


def _get_common_vector_type(*operand_types: Any) -> Any:
    """Return the only vector type in `operand_types`, or None if there is not exactly one."""
    vector_types = {value_type for value_type in operand_types if isinstance(value_type, Vector)}
    return vector_types.pop() if len(vector_types) == 1 else None


def _make_lanewise_generator(emit_code: Callable[..., Any]) -> Callable[..., Any]:
    """Return a code generator that broadcasts scalar operands, then calls `emit_code`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _get_common_vector_type(*signature.args)
        typed_args = zip(args, signature.args, strict=True)
        return emit_code(builder, vector, *(_as_vector(context, builder, *pair, vector) for pair in typed_args))

    return generate_code


def _call_llvm(builder: Any, name: str, *args: Any, returns: Any = None) -> Any:
    vector = args[0].type
    suffix = f"v{vector.count}{vector.element.intrinsic_name}"
    prototype = ir.FunctionType(returns or vector, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, prototype, f"llvm.{name}.{suffix}")
    return builder.call(function, args)


def _compare_lanes(builder: Any, vector: Vector, symbol: str, left: Any, right: Any) -> Any:
    compare = _select_by_dtype(vector, builder.fcmp_ordered, builder.icmp_signed, builder.icmp_unsigned)
    return compare(symbol, left, right)


def _define_operator(function: Any, emit_code: Callable[..., Any], *, mask: bool = False) -> None:
    def infer_type(left: Any, right: Any) -> Any:
        vector = _get_common_vector_type(left, right)
        return Vector(types.boolean, vector.lanes) if vector and mask else vector

    type_callable(function)(lambda context: infer_type)
    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *operands)(_make_lanewise_generator(emit_code))


def _define_arithmetic(name: str, *instructions: str | None) -> None:
    def emit_code(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        # "contract" lets a product and a sum become one fused instruction.
        flags = ("contract",) if _is_float(vector) else ()
        return getattr(builder, _select_by_dtype(vector, *instructions))(left, right, flags=flags)

    _define_operator(getattr(operator, f"__{name}__"), emit_code)
    _define_operator(getattr(operator, f"__i{name}__"), emit_code)


def _define_comparison(function: Any, symbol: str) -> None:
    _define_operator(function, lambda b, vector, x, y: _compare_lanes(b, vector, symbol, x, y), mask=True)


def _define_min_max(function: Any, symbol: str) -> None:
    _define_operator(function, lambda b, v, x, y: b.select(_compare_lanes(b, v, symbol, x, y), x, y))


def minimum(left: Any, right: Any) -> Any:
    """Return the lane-wise minimum."""
    raise NotImplementedError("this function is only callable from a compiled kernel")


def maximum(left: Any, right: Any) -> Any:
    """Return the lane-wise maximum."""
    raise NotImplementedError("this function is only callable from a compiled kernel")


_define_arithmetic("add", "fadd", "add", "add")
_define_arithmetic("sub", "fsub", "sub", "sub")
_define_arithmetic("mul", "fmul", "mul", "mul")
_define_arithmetic("truediv", "fdiv", None, None)
_define_arithmetic("and", None, "and_", "and_")
_define_arithmetic("or", None, "or_", "or_")
_define_arithmetic("xor", None, "xor", "xor")
_define_arithmetic("lshift", None, "shl", "shl")
_define_arithmetic("rshift", None, "ashr", "lshr")
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.eq, "==")
_define_min_max(minimum, "<")
_define_min_max(maximum, ">")


def _get_vector_address(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> Any:
    """Return a vector pointer to `array[index]`, where these are the first two of `args`."""
    array, index = signature.args[:2]
    if isinstance(index, types.BaseTuple):
        typed_indices = list(zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True))
    else:
        typed_indices = [(args[1], index)]
    indices = [context.cast(builder, value, value_type, types.intp) for value, value_type in typed_indices]
    data = context.make_array(array)(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, array, data, indices)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


@_literal_intrinsic
def load_vector(typing_context: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Load `lanes` adjacent values of `array` at `index`: an integer, or one integer per axis."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(array.dtype, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_vector_address(context, builder, signature, args, vector)
        return builder.load(address, align=1, typ=context.get_value_type(vector))

    return vector(array, index, lanes), generate_code


class _VolatileStore(ir.StoreInstr):
    """A volatile store, which LLVM cannot turn into a masked store of the changed lanes.

    On AVX2, AMD's masked stores make a neighbour search take three times as long.
    """

    def descr(self, text: list[str]) -> None:
        super().descr(text)
        text[-1] = text[-1].replace("store", "store volatile", 1)


@_literal_intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector`, which must have the dtype of `array`, at `index`."""
    if vector.dtype != array.dtype:
        return None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_vector_address(context, builder, signature, args, vector)
        builder.store(args[2], address, align=1).__class__ = _VolatileStore

    return types.none(array, index, vector), generate_code


@_literal_intrinsic
def broadcast_scalar(typing_context: Any, scalar: Any, lanes: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector = Vector(scalar, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as_vector(context, builder, args[0], scalar, vector)

    return vector(scalar, lanes), generate_code


@_literal_intrinsic
def select_lanes(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask` is set, else `if_false`. One may be a scalar."""
    vector = _get_common_vector_type(if_true, if_false)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = (_as_vector(context, builder, args[i], signature.args[i], vector) for i in (1, 2))
        return builder.select(args[0], *operands)

    return vector(mask, if_true, if_false), generate_code


@_literal_intrinsic
def is_any_lane_set(typing_context: Any, mask: Any) -> Any:
    """Return whether any lane of `mask` is set."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "vector.reduce.or", args[0], returns=ir.IntType(1))

    return types.boolean(mask), generate_code


@_literal_intrinsic
def reinterpret_lanes(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Bit-cast `vector` to lanes of a NumPy `dtype` such as `np.int32`."""
    element = dtype.instance_type
    result_type = Vector(element, vector.lanes * vector.dtype.bitwidth // element.bitwidth)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(vector, dtype), generate_code


@_literal_intrinsic
def count_bits(typing_context: Any, vector: Any) -> Any:
    """Return the number of set bits in each lane."""
    return vector(vector), _make_lanewise_generator(lambda builder, _, bits: _call_llvm(builder, "ctpop", bits))


@_literal_intrinsic
def add_saturating(typing_context: Any, vector: Any, addend: Any) -> Any:
    """Return the unsigned sum, saturated at the dtype's maximum."""
    return vector(vector, addend), _make_lanewise_generator(lambda b, _, x, y: _call_llvm(b, "uadd.sat", x, y))


@_literal_intrinsic
def average_lanes(typing_context: Any, left_type: Any, right_type: Any) -> Any:
    """Return the lane-wise mean of two unsigned vectors, rounded up."""

    def emit_code(builder: Any, vector: Vector, left: Any, right: Any) -> Any:
        # LLVM recognises this pattern, and emits one instruction for it.
        wide_type = ir.VectorType(ir.IntType(2 * vector.dtype.bitwidth), vector.lanes)
        ones = wide_type([1] * vector.lanes)
        lane_sums = builder.add(builder.zext(left, wide_type), builder.zext(right, wide_type))
        return builder.trunc(builder.lshr(builder.add(lane_sums, ones), ones), left.type)

    return left_type(left_type, right_type), _make_lanewise_generator(emit_code)


@_literal_intrinsic
def widen_lanes(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Zero-extend the lanes of `vector` to the wider NumPy integer `dtype`."""
    result_type = Vector(dtype.instance_type, vector.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(args[0], context.get_value_type(result_type))

    return result_type(vector, dtype), generate_code


@_literal_intrinsic
def slide_lanes(typing_context: Any, low: Any, high: Any, start: Any) -> Any:
    """Return one vector from the concatenation of `low` and `high`, at the constant `start`."""
    if not isinstance(start, types.IntegerLiteral):
        return None
    lanes = [start.literal_value + lane for lane in range(low.lanes)]

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _shuffle_lanes(builder, args[0], args[1], lanes)

    return low(low, high, start), generate_code


@_literal_intrinsic
def reduce_min(typing_context: Any, vector: Any) -> Any:
    """Return the minimum of the unsigned lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "vector.reduce.umin", args[0], returns=args[0].type.element)

    return vector.dtype(vector), generate_code


@_literal_intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the integer lanes, in their dtype."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "vector.reduce.add", args[0], returns=args[0].type.element)

    return vector.dtype(vector), generate_code


@_literal_intrinsic
def find_first_lane(typing_context: Any, mask: Any) -> Any:
    """Return the index of the first set lane of `mask`, or the lane count if none is set."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(mask.lanes))
        return builder.zext(builder.cttz(bits, ir.IntType(1)(0)), ir.IntType(64))

    return types.int64(mask), generate_code
