"""The matrix kernels of a dense layer. They run compiled only.

BLAS spends longer on set-up than a small layer takes, and cannot fuse the bias and the ReLU.
Every matrix that is read or written by vectors has rows padded to a multiple of PADDING.
"""

from collections.abc import Callable

import numpy as np

from watchlearn_server.jit.binding import inline, jitable
from watchlearn_server.jit.matrix_view import allocate_on_stack
from watchlearn_server.jit.records import FloatArray
from watchlearn_server.jit.vectors import (
    HAS_AVX512,
    LANES,
    TILE,
    load,
    load_scalar,
    maximum,
    multiply,
    multiply_add,
    store,
    sum_lanes,
    transpose_tile,
    where_positive,
)

PADDING = 16  # The same on every processor, because saved weights are padded.
RMS_EPSILON = 1e-6


@inline
def get_padded_width(width: int) -> int:
    return (width + PADDING - 1) // PADDING * PADDING


def _create_tile_kernel(width: int, height: int) -> Callable[..., None]:
    @inline
    def compute_tiles(
        a: FloatArray,
        b: FloatArray,
        b_column: int,
        bias: FloatArray,
        floor: float,
        out: FloatArray,
        column: int,
        start: int,
        end: int,
    ) -> None:
        """`width` columns of the product, for rows `start` to `end`, in tiles of 4 or 6 rows.

        A tile that passes the last row computes that row more than once.
        """
        last = a.shape[0] - 1
        for row0 in range(start, end, height):
            row1, row2, row3 = min(row0 + 1, last), min(row0 + 2, last), min(row0 + 3, last)
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = load(bias, 0, column, width)
            for k in range(a.shape[1]):
                b_row = load(b, k, b_column, width)
                sum0 = multiply_add(load_scalar(a, row0, k), b_row, sum0)
                sum1 = multiply_add(load_scalar(a, row1, k), b_row, sum1)
                sum2 = multiply_add(load_scalar(a, row2, k), b_row, sum2)
                sum3 = multiply_add(load_scalar(a, row3, k), b_row, sum3)
                if height == 6:
                    sum4 = multiply_add(load_scalar(a, row0 + 4, k), b_row, sum4)
                    sum5 = multiply_add(load_scalar(a, row0 + 5, k), b_row, sum5)
            store(out, row0, column, maximum(sum0, floor))
            store(out, row1, column, maximum(sum1, floor))
            store(out, row2, column, maximum(sum2, floor))
            store(out, row3, column, maximum(sum3, floor))
            if height == 6:
                store(out, row0 + 4, column, maximum(sum4, floor))
                store(out, row0 + 5, column, maximum(sum5, floor))

    return compute_tiles


# As many sums as the registers hold, but a power of two: 24 lanes are ten times slower with AVX2.
_WIDE = LANES * (4 if HAS_AVX512 else 2)
_compute_tall_tiles = _create_tile_kernel(_WIDE, 6)
_compute_wide_tiles = _create_tile_kernel(_WIDE, 4)
_compute_double_tiles = _create_tile_kernel(2 * LANES, 4)
_compute_single_tiles = _create_tile_kernel(LANES, 4)
_MIN_PACKED_SIZE, _MAX_PACKED_ROWS = 96, 512


@jitable
def _compute_packed_strips(
    a: FloatArray, b: FloatArray, bias: FloatArray, floor: float, out: FloatArray
) -> int:
    """The whole strips of a large product. Returns how many columns they cover.

    Each strip of `b` is copied to contiguous memory, because rows that are a power of two apart
    would compete for the same sets of the cache.
    """
    row_count, packed = a.shape[0], allocate_on_stack(_MAX_PACKED_ROWS, _WIDE)
    tall_row_count, column_count = (row_count - 4) // 6 * 6, out.shape[1] // _WIDE * _WIDE
    for column in range(0, column_count, _WIDE):
        for k in range(a.shape[1]):
            store(packed, k, 0, load(b, k, column, _WIDE))
        _compute_tall_tiles(a, packed, 0, bias, floor, out, column, 0, tall_row_count)
        _compute_wide_tiles(a, packed, 0, bias, floor, out, column, tall_row_count, row_count)
    return int(column_count)


@jitable
def affine(a: FloatArray, b: FloatArray, bias: FloatArray, floor: float, out: FloatArray) -> None:
    """out = maximum(a @ b + bias, floor). `a` may have any strides."""
    row_count, depth = a.shape
    is_large = min(row_count, depth) >= _MIN_PACKED_SIZE and depth <= _MAX_PACKED_ROWS
    column = _compute_packed_strips(a, b, bias, floor, out) if is_large else 0
    while column < out.shape[1]:
        remaining = out.shape[1] - column
        if remaining > _WIDE - LANES:
            _compute_wide_tiles(a, b, column, bias, floor, out, column, 0, row_count)
            column += _WIDE
        elif remaining > LANES:
            _compute_double_tiles(a, b, column, bias, floor, out, column, 0, row_count)
            column += 2 * LANES
        else:
            _compute_single_tiles(a, b, column, bias, floor, out, column, 0, row_count)
            column += LANES


@jitable
def sum_rows(matrix: FloatArray, zeros: FloatArray, out: FloatArray) -> None:
    for column in range(0, matrix.shape[1], LANES):
        total = load(zeros, 0, column, LANES)
        for row in range(matrix.shape[0]):
            total = multiply_add(np.float32(1), load(matrix, row, column, LANES), total)
        store(out, 0, column, total)


@jitable
def apply_relu_mask(matrix: FloatArray, activations: FloatArray) -> None:
    """matrix[activations <= 0] = 0"""
    for row in range(matrix.shape[0]):
        for column in range(0, matrix.shape[1], LANES):
            kept = where_positive(
                load(activations, row, column, LANES), load(matrix, row, column, LANES)
            )
            store(matrix, row, column, kept)


@inline
def _dot_rows(a: FloatArray, b: FloatArray, row: int) -> float:
    """The padding must be zeros."""
    total = multiply(np.float32(0), load(b, row, 0, PADDING))
    for column in range(0, a.shape[1], PADDING):
        total = multiply_add(load(a, row, column, PADDING), load(b, row, column, PADDING), total)
    dot: float = sum_lanes(total)
    return dot


@jitable
def apply_rms_norm_relu(matrix: FloatArray, inverse_rms: FloatArray, out: FloatArray) -> None:
    """Divides each row of `matrix` by its root mean square, and writes its ReLU to `out`."""
    for row in range(matrix.shape[0]):
        mean_square = _dot_rows(matrix, matrix, row) / np.float32(matrix.shape[1])
        inverse_rms[row] = np.float32(1) / np.sqrt(mean_square + np.float32(RMS_EPSILON))
    for row in range(matrix.shape[0]):
        for column in range(0, matrix.shape[1], PADDING):
            normalized = multiply(inverse_rms[row], load(matrix, row, column, PADDING))
            store(matrix, row, column, normalized)
            store(out, row, column, maximum(normalized, 0.0))


@jitable
def backpropagate_rms_norm(
    gradients: FloatArray, normalized: FloatArray, inverse_rms: FloatArray
) -> None:
    """In place, from the gradient of the normalised rows to that of the original ones."""
    for row in range(gradients.shape[0]):
        factor = -_dot_rows(gradients, normalized, row) / np.float32(gradients.shape[1])
        for column in range(0, gradients.shape[1], PADDING):
            gradient = load(gradients, row, column, PADDING)
            gradient = multiply_add(factor, load(normalized, row, column, PADDING), gradient)
            store(gradients, row, column, multiply(inverse_rms[row], gradient))


@jitable
def transpose(matrix: FloatArray, out: FloatArray) -> None:
    rows, columns = matrix.shape
    tiled_rows, tiled_columns = rows // TILE * TILE, columns // TILE * TILE
    for column in range(0, tiled_columns, TILE):  # Scattered reads cost less than scattered writes.
        for row in range(0, tiled_rows, TILE):
            transpose_tile(matrix, row, column, out)
    for column in range(columns):
        for row in range(tiled_rows if column < tiled_columns else 0, rows):
            out[np.uintp(column), np.uintp(row)] = load_scalar(matrix, row, column)
