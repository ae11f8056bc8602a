"""A SIMD vector of sixteen float32 lanes, as a value type in numba kernels.

LLVM vectorises loops over memory, but does not keep a row of sums in registers across an outer loop. With these vectors
it does, in whatever registers the CPU has. Arrays must be contiguous. Positions are flat element indices and are not
bounds-checked. Vectors support +, - and *.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

SIMD_WIDTH = 16
_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), SIMD_WIDTH)
_INT32_VECTOR, _INT16_VECTOR, _INT8_VECTOR = (ir.VectorType(ir.IntType(bits), SIMD_WIDTH) for bits in (32, 16, 8))


class _SimdVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{SIMD_WIDTH}")


@register_model(_SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT32_VECTOR)


_simd_vector_type = _SimdVectorType()


def _emit_element_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of array.flat[position], for the first two `arguments`."""
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(_FLOAT32_VECTOR, None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), SIMD_WIDTH), None))


def _emit_bitmask(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(SIMD_WIDTH)), ir.IntType(64))


def _define_make_zero_vector(_: Any) -> Any:
    return _simd_vector_type(), lambda *_: ir.Constant(_FLOAT32_VECTOR, None)


def _define_load_element(_: Any, array: Any, position: Any) -> Any:
    """array.flat[position]."""
    return array.dtype(array, types.intp), lambda context, builder, *call: builder.load(
        _emit_element_address(context, builder, *call)
    )


def _define_broadcast_scalar(_: Any, scalar: Any) -> Any:
    return _simd_vector_type(types.float32), lambda context, builder, _, arguments: _emit_broadcast(
        builder, arguments[0]
    )


def _define_make_index_vector(_: Any) -> Any:
    """0, 1, ..., 15."""
    return _simd_vector_type(), lambda *_: ir.Constant(_FLOAT32_VECTOR, [float(lane) for lane in range(SIMD_WIDTH)])


def _make_int32_constant(value: int) -> Any:
    return ir.Constant(_INT32_VECTOR, [value] * SIMD_WIDTH)


def _define_load_vector(_: Any, array: Any, position: Any) -> Any:
    """Load from float32, bfloat16 held as int16, or uint8."""

    def generate_code(context: Any, builder: Any, *call: Any) -> Any:
        llvm_type = {types.int16: _INT16_VECTOR, types.uint8: _INT8_VECTOR}.get(array.dtype, _FLOAT32_VECTOR)
        value = builder.load(
            builder.bitcast(_emit_element_address(context, builder, *call), llvm_type.as_pointer()), align=1
        )
        if llvm_type is _INT16_VECTOR:
            return builder.bitcast(
                builder.shl(builder.zext(value, _INT32_VECTOR), _make_int32_constant(16)), _FLOAT32_VECTOR
            )
        return builder.uitofp(value, _FLOAT32_VECTOR) if llvm_type is _INT8_VECTOR else value

    return _simd_vector_type(array, types.intp), generate_code


def _define_store_vector(_: Any, array: Any, position: Any, value: Any) -> Any:
    """Store to any dtype that `load_vector` reads."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        value = arguments[2]
        if array.dtype == types.int16:
            rounded = builder.add(builder.bitcast(value, _INT32_VECTOR), _make_int32_constant(0x8000))
            value = builder.trunc(builder.lshr(rounded, _make_int32_constant(16)), _INT16_VECTOR)
        elif array.dtype == types.uint8:
            value = builder.trunc(builder.fptosi(value, _INT32_VECTOR), _INT8_VECTOR)
        address = builder.bitcast(
            _emit_element_address(context, builder, signature, arguments), value.type.as_pointer()
        )
        builder.store(value, address, align=1)

    return types.none(array, types.intp, _simd_vector_type), generate_code


def _define_multiply_add(_: Any, scalar: Any, value: Any, total: Any) -> Any:
    """scalar * value + total."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        llvm_type = ir.FunctionType(_FLOAT32_VECTOR, [_FLOAT32_VECTOR] * 3)
        function = get_or_insert_function(builder.module, llvm_type, f"llvm.fmuladd.v{SIMD_WIDTH}f32")
        return builder.call(function, [_emit_broadcast(builder, arguments[0]), *arguments[1:]])

    return _simd_vector_type(types.float32, _simd_vector_type, _simd_vector_type), generate_code


def _define_select_where_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then if left < right else otherwise`, lane by lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return _simd_vector_type(*[_simd_vector_type] * 4), generate_code


def _define_select_where_equal(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", *arguments[:2]), *arguments[2:])

    return _simd_vector_type(*[_simd_vector_type] * 4), generate_code


def _define_select_minimum(_: Any, value: Any, minimum: Any) -> Any:
    """The lane-wise minimum. A NaN lane of `value` is ignored."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), *arguments)

    return _simd_vector_type(_simd_vector_type, _simd_vector_type), generate_code


def _define_select_maximum(_: Any, value: Any, maximum: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return _simd_vector_type(_simd_vector_type, _simd_vector_type), generate_code


def _define_reduce_maximum(_: Any, value: Any) -> Any:
    """No lane may be NaN."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        llvm_type = ir.FunctionType(ir.FloatType(), [_FLOAT32_VECTOR])
        function = get_or_insert_function(builder.module, llvm_type, f"llvm.vector.reduce.fmax.v{SIMD_WIDTH}f32")
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return types.float32(_simd_vector_type), generate_code


def _define_compute_nonzero_bitmask(_: Any, value: Any) -> Any:
    """An integer whose bit i is set if lane i is nonzero."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_bitmask(builder, builder.fcmp_unordered("!=", arguments[0], ir.Constant(_FLOAT32_VECTOR, None)))

    return types.uint64(_simd_vector_type), generate_code


def _define_compute_less_equal_bitmask(_: Any, value: Any, limit: Any) -> Any:
    """An integer whose bit i is set if lane i of `value` is at most that of `limit`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_bitmask(builder, builder.fcmp_ordered("<=", *arguments))

    return types.uint64(_simd_vector_type, _simd_vector_type), generate_code


def _define_count_trailing_zeros(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit. `bits` must be nonzero."""
    return types.intp(types.uint64), lambda context, builder, _, arguments: builder.cttz(arguments[0], ir.IntType(1)(1))


def _define_count_set_bits(_: Any, bits: Any) -> Any:
    return types.intp(types.uint64), lambda context, builder, _, arguments: builder.ctpop(arguments[0])


def _define_arithmetic(function: Any, instruction: str) -> None:
    type_callable(function)(
        lambda _: lambda left, right: _simd_vector_type if left == right == _simd_vector_type else None
    )
    lower_builtin(function, _SimdVectorType, _SimdVectorType)(
        lambda context, builder, _, arguments: getattr(builder, instruction)(*arguments)
    )


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")

# Numba supplies each one's first argument, which a type checker cannot know.
_make_intrinsic: Any = intrinsic
make_zero_vector, broadcast_scalar, make_index_vector, load_element, load_vector, store_vector = map(
    _make_intrinsic,
    (
        _define_make_zero_vector,
        _define_broadcast_scalar,
        _define_make_index_vector,
        _define_load_element,
        _define_load_vector,
        _define_store_vector,
    ),
)
multiply_add, select_minimum, select_maximum, reduce_maximum = map(
    _make_intrinsic, (_define_multiply_add, _define_select_minimum, _define_select_maximum, _define_reduce_maximum)
)
select_where_less, select_where_equal = map(_make_intrinsic, (_define_select_where_less, _define_select_where_equal))
compute_nonzero_bitmask, compute_less_equal_bitmask, count_trailing_zeros, count_set_bits = map(
    _make_intrinsic,
    (
        _define_compute_nonzero_bitmask,
        _define_compute_less_equal_bitmask,
        _define_count_trailing_zeros,
        _define_count_set_bits,
    ),
)
