"""Rows that are mostly zero, such as one-hot observations, as the indices of their other values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_OVERHEAD_BYTES = 512  # Of the additional arrays' entries in a file's header.


class SparseRows(NamedTuple):
    """The fields' names are part of the checkpoint format."""

    shape: NDArray[np.int64]  # The numbers of rows and columns.
    indices: NDArray[np.int32]  # Into the flattened rows.
    values: NDArray[Any]

    @staticmethod
    def compress(rows: NDArray[Any]) -> SparseRows | None:
        """Return None unless `rows` is a matrix of floats, and this takes under half its size."""
        if rows.ndim != 2 or rows.dtype.kind != "f":
            return None
        is_stored = rows.view(f"u{rows.itemsize}") != 0  # By bits, so that -0.0 is kept.
        byte_count = np.count_nonzero(is_stored) * (4 + rows.itemsize) + _OVERHEAD_BYTES
        if 2 * byte_count > rows.nbytes:
            return None
        indices = np.flatnonzero(is_stored).astype(np.int32)
        return SparseRows(np.array(rows.shape, np.int64), indices, rows.take(indices))

    @staticmethod
    def parse(arrays: Mapping[str, NDArray[Any]], column: NDArray[Any]) -> SparseRows:
        """Raise ValueError unless `arrays` are the fields of rows that fit `column`."""
        if arrays.keys() != set(SparseRows._fields):
            raise ValueError(f"has the parts {sorted(arrays)}, not {sorted(SparseRows._fields)}")
        shape, indices, values = rows = SparseRows(**arrays)
        is_valid = (
            shape.dtype == np.int64
            and indices.dtype == np.int32
            and values.dtype == column.dtype
            and shape.shape == (2,) == (column.ndim,)
            and indices.shape == values.shape == (indices.size,)
            and shape[0] > 0
            and shape[1] == column.shape[1]
            and np.all((indices >= 0) & (indices // shape[1] < shape[0]))
        )
        if not is_valid:
            raise ValueError(f"is not sparse rows of {column.dtype} {column.shape[1:]}")
        return rows

    def copy_rows(self, first_row: int, destination: NDArray[Any]) -> None:
        """Fill `destination` with the rows from `first_row` on."""
        offsets = self.indices.astype(np.int64) - first_row * destination.shape[1]
        is_selected = (offsets >= 0) & (offsets < destination.size)
        destination[...] = 0
        destination.flat[offsets[is_selected]] = self.values[is_selected]
