"""SIMD vectors for Numba, whose auto-vectorizer is ineffective on loops over eight or sixteen channels.

A `Vectors` value is one or more vectors of `VECTOR_WIDTH` float32 values. It supports `+`, `-` and `*`, with a
single vector broadcast against several. LLVM maps the vectors to the CPU's registers. Row lengths are multiples of 8.
Bounds are not checked, except that a vector of 16 is masked at the end of its row.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

VECTOR_WIDTH = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 8


intrinsic: Any = extending.intrinsic  # Its stubs do not know that callers omit the first argument.


_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_MASK = ir.VectorType(ir.IntType(1), VECTOR_WIDTH)

_ALIGNMENT = ir.IntType(32)(4)


class Vectors(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Vectors({count})")


@register_model(Vectors)
class _VectorsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vectors) -> None:
        super().__init__(manager, numba_type, ir.ArrayType(_VECTOR, numba_type.count))


@intrinsic
def load_vectors(_: Any, array: Any, rows: Any, shift: Any, column: Any) -> tuple:
    """Return `array[row + shift, column : column + VECTOR_WIDTH]` for each index in the tuple `rows`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses, mask = _compute_addresses(context, builder, signature, values, _VECTOR)
        vectors = [
            _emit_masked_call(builder, "load", _VECTOR, address, _ALIGNMENT, mask, _VECTOR(None))
            for address in addresses
        ]
        return cgutils.pack_array(builder, vectors)

    return Vectors(len(rows))(array, rows, types.intp, types.intp), generate_code


@intrinsic
def broadcast_values(_: Any, array: Any, rows: Any, shift: Any, column: Any) -> tuple:
    """Return a vector filled with `array[row + shift, column]` for each index in the tuple `rows`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zeros = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)(None)
        first = ir.IntType(32)(0)
        addresses, _ = _compute_addresses(context, builder, signature, values, ir.FloatType())
        vectors = [builder.insert_element(_VECTOR(None), builder.load(address), first) for address in addresses]
        return cgutils.pack_array(builder, [builder.shuffle_vector(vector, vector, zeros) for vector in vectors])

    return Vectors(len(rows))(array, rows, types.intp, types.intp), generate_code


@intrinsic
def store_vectors(_: Any, array: Any, rows: Any, shift: Any, column: Any, vectors: Any) -> tuple:
    """Write `vectors` to the positions that `load_vectors` reads."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        addresses, mask = _compute_addresses(context, builder, signature, values, _VECTOR)
        for vector, address in zip(cgutils.unpack_tuple(builder, values[4]), addresses, strict=True):
            _emit_masked_call(builder, "store", ir.VoidType(), vector, address, _ALIGNMENT, mask)

    return types.void(array, rows, types.intp, types.intp, vectors), generate_code


def _compute_addresses(context: Any, builder: Any, signature: Any, values: Any, pointee: Any) -> tuple[list, Any]:
    """Return the address of each row's vector, and the mask of the elements that lie within the row."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    rows, shift, column = values[1:4]
    row_stride, column_stride = cgutils.unpack_tuple(builder, array.strides)
    if signature.args[0].layout == "C":
        column_stride = column_stride.type(4)
    base = builder.bitcast(array.data, ir.IntType(8).as_pointer())
    base = builder.gep(base, [builder.add(builder.mul(shift, row_stride), builder.mul(column, column_stride))])
    if len(signature.args[1]) > 1:
        # Empty inline assembly makes `base` opaque. LLVM would give each row an induction variable, and spill them.
        base = builder.asm(ir.FunctionType(base.type, [base.type]), "", "=r,0", [base], side_effect=False)
    offsets = (builder.mul(row, row_stride) for row in cgutils.unpack_tuple(builder, rows))
    is_complete = builder.icmp_signed(
        ">=", builder.sub(builder.extract_value(array.shape, 1), column), column.type(VECTOR_WIDTH)
    )
    mask = (
        _MASK([1] * VECTOR_WIDTH)
        if VECTOR_WIDTH == 8
        else builder.select(is_complete, _MASK([1] * 16), _MASK([1] * 8 + [0] * 8))
    )
    return [builder.bitcast(builder.gep(base, [offset]), pointee.as_pointer()) for offset in offsets], mask


def _emit_masked_call(builder: Any, operation: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(
        builder.module, function_type, f"llvm.masked.{operation}.v{VECTOR_WIDTH}f32.p0"
    )
    return builder.call(function, arguments)


def _define_elementwise(instruction: Callable[[Any, Any, Any], Any], *operators: Callable) -> Any:
    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> tuple:
        count = max(left.count, right.count)

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [cgutils.unpack_tuple(builder, value) for value in values]
            pairs = zip(*(operand * (count // len(operand)) for operand in operands), strict=True)
            return cgutils.pack_array(builder, [instruction(builder, *pair) for pair in pairs])

        return Vectors(count)(left, right), generate_code

    for symbol in operators:
        overload(symbol)(
            lambda left, right: (
                (lambda left, right: apply_instruction(left, right)) if isinstance(left, Vectors) else None
            )
        )
    return apply_instruction


_define_elementwise(lambda builder, a, b: builder.fadd(a, b, flags=["contract"]), operator.add, operator.iadd)

_define_elementwise(lambda builder, a, b: builder.fsub(a, b, flags=["contract"]), operator.sub)

_define_elementwise(lambda builder, a, b: builder.fmul(a, b, flags=["contract"]), operator.mul)

select_where_positive = _define_elementwise(
    lambda builder, a, b: builder.select(builder.fcmp_unordered(">", a, _VECTOR(None)), b, _VECTOR(None))
)
"""Return the second operand where the first is positive or NaN, and 0 elsewhere."""
