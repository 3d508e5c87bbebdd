"""Matrix views into an array, at no cost in compiled code."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, type_callable
from numba.np.arrayobj import populate_array
from numpy.lib.stride_tricks import as_strided

from watchlearn_server.jit.records import FloatArray

_MATRIX = types.Array(types.float32, 2, "A")


def matrix_view(
    array: FloatArray, offset: int, row_count: int, column_count: int, stride: int
) -> FloatArray:
    """The matrix whose [r, c] is `array.flat[offset + r * stride + c]`, with no bounds check."""
    return as_strided(array.reshape(-1)[offset:], (row_count, column_count), (4 * stride, 4))


@type_callable(matrix_view)  # type: ignore[untyped-decorator]
def _type(context: Any) -> Any:
    return lambda array, offset, row_count, column_count, stride: _MATRIX


@lower_builtin(matrix_view, types.Array, *[types.Integer] * 4)  # type: ignore[untyped-decorator]
def _emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    source = context.make_array(signature.args[0])(context, builder, args[0])
    offset, row_count, column_count, stride = args[1:]
    return _create_matrix(
        context, builder, builder.gep(source.data, [offset]), [row_count, column_count], stride
    )


def _create_matrix(context: Any, builder: Any, data: Any, shape: list[Any], stride: Any) -> Any:
    item_size = context.get_constant(types.intp, 4)
    matrix, strides = (
        context.make_array(_MATRIX)(context, builder),
        [builder.mul(stride, item_size), item_size],
    )
    populate_array(matrix, data, shape, strides, itemsize=item_size, meminfo=None)
    return matrix._getvalue()


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def allocate_on_stack(typing: Any, row_count: Any, column_count: Any) -> Any:
    """An uninitialised matrix of a constant shape, valid until the compiled caller returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shape = row_count.literal_value, column_count.literal_value
        data = cgutils.alloca_once(builder, ir.FloatType(), size=shape[0] * shape[1])
        data.align = 64
        sizes = [context.get_constant(types.intp, size) for size in shape]
        return _create_matrix(context, builder, data, sizes, sizes[1])

    return _MATRIX(row_count, column_count), emit
