"""Explicit SIMD for Numba: a few float32 lanes of a matrix row, held in registers.

LLVM maps these to whatever the processor has. Each lane is computed on its own and in the same
order at every width, so the width never changes a result.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.extending import intrinsic, models, register_model

HAS_AVX512 = "+avx512f" in (config.CPU_FEATURES or codegen.get_host_cpu_features())
LANES = 16 if HAS_AVX512 else 8
TILE = 8


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.width))


def _intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(prefer_literal=True)(define)  # type: ignore[no-any-return]


def _get_address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> Any:
    """The address of matrix[row, column], these being the call's first three arguments."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    index = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    item = cgutils.get_item_pointer(context, builder, signature.args[0], matrix, index)
    return builder.bitcast(item, pointee.as_pointer())


@_intrinsic
def load(typing: Any, matrix: Any, row: Any, column: Any, width: Any) -> Any:
    """matrix[row, column : column + width]"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_get_address(context, builder, signature, args, vector), align=4)

    return _Vector(width.literal_value)(matrix, row, column, width), emit


@_intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """matrix[row, column : column + width] = vector"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(
            args[3], _get_address(context, builder, signature, args, args[3].type), align=4
        )

    return types.void(matrix, row, column, vector), emit


@_intrinsic
def load_scalar(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column], with no check for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_address(context, builder, signature, args, ir.FloatType()))

    return types.float32(matrix, row, column), emit


@_intrinsic
def transpose_tile(typing: Any, matrix: Any, row: Any, column: Any, out: Any) -> Any:
    """The TILE by TILE square from matrix[row, column] goes, transposed, to out[column, row]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def get_row_address(array: int, row: int, column: int, offset: int) -> Any:
            index = args[array], builder.add(args[row], args[row].type(offset)), args[column]
            kinds = types.void(*(signature.args[i] for i in (array, row, column)))
            return _get_address(context, builder, kinds, index, ir.VectorType(ir.FloatType(), TILE))

        half, indices = TILE // 2, ir.VectorType(ir.IntType(32), TILE)
        shuffles = [
            indices([first + i // 2 + i % 2 * TILE for i in range(TILE)]) for first in (0, half)
        ]
        rows = [builder.load(get_row_address(0, 1, 2, i), align=4) for i in range(TILE)]
        for _ in range(half.bit_length()):  # Interleaving the halves log2(TILE) times transposes.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, order) for a, b in pairs for order in shuffles]
        for i, values in enumerate(rows):
            builder.store(values, get_row_address(3, 2, 1, i), align=4)

    return types.void(matrix, row, column, out), emit


def _broadcast(builder: Any, scalar: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.count)(None))


@_intrinsic
def multiply_add(typing: Any, factor: Any, vector: Any, total: Any) -> Any:
    """factor * vector + total. `factor` is a scalar or a vector."""
    is_scalar = not isinstance(factor, _Vector)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = args[1].type
        fused = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector_type, [vector_type] * 3),
            f"llvm.fmuladd.v{vector_type.count}f32",
        )
        factors = _broadcast(builder, args[0], vector_type) if is_scalar else args[0]
        return builder.call(fused, [factors, args[1], args[2]])

    return vector(types.float32 if is_scalar else factor, vector, total), emit


@_intrinsic
def multiply(typing: Any, scalar: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(_broadcast(builder, args[0], args[1].type), args[1])

    return vector(types.float32, vector), emit


@_intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    """By repeated halving, so the result depends on the vector's width and not on the processor."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        while (half := total.type.count // 2) > 0:
            indices = ir.VectorType(ir.IntType(32), half)
            halves = [indices(list(range(start, start + half))) for start in (0, half)]
            total = builder.fadd(*(builder.shuffle_vector(total, total, each) for each in halves))
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(vector), emit


@_intrinsic
def maximum(typing: Any, vector: Any, floor: Any) -> Any:
    """maximum(vector, floor). NaN stays NaN, so that a diverged network shows."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floors = _broadcast(builder, args[1], args[0].type)
        return builder.select(builder.fcmp_ordered("<", args[0], floors), floors, args[0])

    return vector(vector, types.float32), emit


@_intrinsic
def where_positive(typing: Any, condition: Any, vector: Any) -> Any:
    """where(condition > 0, vector, 0)"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = args[0].type(None)
        return builder.select(builder.fcmp_ordered(">", args[0], zeros), args[1], zeros)

    return vector(condition, vector), emit
