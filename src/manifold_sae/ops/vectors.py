"""Explicit SIMD vectors for kernels that LLVM's auto-vectorizer does not handle.

A vector is `LANES` float32 values with + and ×. LLVM splits it to fit any CPU's registers. Arrays
must be C-contiguous, indices are flat, and bounds are not checked.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 64

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)


class _Vector(types.Type):
    pass


_VECTOR = _Vector("vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, ir_type: Any) -> None:
        super().__init__(manager, ir_type, _FLOATS)


def _get_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _is_flat_float32(array: Any) -> bool:
    return bool(array.dtype == types.float32 and array.layout == "C")


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Load a vector.

    Args:
        array: A C-contiguous float32 array.
        index: The flat index of the first lane.

    Returns:
        The vector.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _get_address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return (_VECTOR(array, types.intp), emit_ir) if _is_flat_float32(array) else None


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a vector.

    Args:
        array: A C-contiguous float32 array.
        index: The flat index of the first lane.
        vector: The values to write.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _get_address(context, builder, signature, arguments)
        builder.store(arguments[2], builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return (types.void(array, types.intp, vector), emit_ir) if _is_flat_float32(array) else None


@intrinsic
def prefetch_line(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of `array[index]` into L2."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _get_address(context, builder, signature, arguments)
        ir_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, ir_type, "llvm.prefetch.p0")
        for_reading, into_l2, as_data = _INT32(0), _INT32(2), _INT32(1)
        address = builder.bitcast(address, cgutils.voidptr_t)
        builder.call(function, [address, for_reading, into_l2, as_data])

    return types.void(array, types.intp), emit_ir


@intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Broadcast a scalar to a vector.

    Args:
        value: A float32.

    Returns:
        A vector with `value` in every lane.
    """

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), arguments[0], _INT32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))

    return _VECTOR(types.float32), emit_ir


@intrinsic
def compare_greater(_: Any, left: Any, right: Any) -> Any:
    """Return a bit mask whose bit i is set if left[i] > right[i]."""

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(">", *arguments), ir.IntType(LANES))

    return types.uint64(left, right), emit_ir


@intrinsic
def count_set_bits(_: Any, word: Any) -> Any:
    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit_ir


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Count the trailing zero bits of a word.

    Args:
        word: A uint64.

    Returns:
        The index of the lowest set bit, or 64 if there is none.
    """

    def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), emit_ir


def _overload_operator(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        def emit_ir(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return _VECTOR(left, right), emit_ir

    @overload(operation, strict=False)
    def select_implementation(a: Any, b: Any) -> Any:
        return (lambda a, b: apply_instruction(a, b)) if a == b == _VECTOR else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.iadd, "fadd")
_overload_operator(operator.mul, "fmul")
