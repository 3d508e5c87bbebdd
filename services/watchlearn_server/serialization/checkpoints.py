"""The checkpoint format: a state tree (see state_tree.py) as pages of named arrays.

The page "core" holds every ordinary array, under its path in the tree. A ring buffer is cut into
pages of rows, whose arrays are named `path.column#first_row`, so that a checkpoint writes only the
pages that changed. Rows that are mostly zero are stored as the fields of `SparseRows` instead, as
in `path.column#first_row.indices`.

Loading is strict: a missing, unknown or misshapen array is an error.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.errors import InvalidInput
from watchlearn_server.serialization import migrations
from watchlearn_server.serialization.arrays import (
    FORMAT_VERSION,
    add_prefix,
    decode_with_version,
    encode_arrays,
)
from watchlearn_server.serialization.frame_stacks import upgrade_frame_stacks
from watchlearn_server.serialization.sparse_rows import SparseRows
from watchlearn_server.serialization.trust_migration import add_new_trust_arrays
from watchlearn_server.state_tree import NamedArrays, Ring, Scope, iterate_leaves

type Pages = dict[str, bytes]  # An empty value deletes a page.

PAGE_BYTES = 256 * 1024
CORE_PAGE = "core"
_ROWS_WRITTEN = ".rows_written"
_DENSE_PART = ""


class StateMismatch(InvalidInput):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"the saved state does not match the agent: array {name!r} {problem}")


class CheckpointCursor(NamedTuple):
    """What the stored pages hold, so that the next checkpoint can be incremental."""

    rows_written: Mapping[str, int] = {}  # For each ring.
    outdated_pages: tuple[str, ...] = ()  # Of an earlier format. The next checkpoint replaces them.


class StateSnapshot(NamedTuple):
    """Copies of a state tree's arrays."""

    core: NamedArrays
    ring_pages: dict[str, NamedArrays]
    previous_cursor: CheckpointCursor

    def get_arrays(self) -> NamedArrays:
        return self.core | {n: a for page in self.ring_pages.values() for n, a in page.items()}

    def get_cursor(self) -> CheckpointCursor:
        """The cursor after these pages have been stored."""
        return _create_cursor(self.core)

    def encode(self) -> Pages:
        pages = self.ring_pages | {CORE_PAGE: self.core}
        deletions = dict.fromkeys(self.previous_cursor.outdated_pages, b"")
        return deletions | {name: encode_arrays(arrays) for name, arrays in pages.items()}


def capture_state(
    state: Any, scopes: Scope = Scope.ALL, cursor: CheckpointCursor | None = None
) -> StateSnapshot:
    """With a `cursor`, only the ring pages that were written after it are copied."""
    capture = StateSnapshot({}, {}, cursor or CheckpointCursor())
    for name, value, scope in iterate_leaves(state):
        if scope in scopes and isinstance(value, Ring):
            capture.core[name + _ROWS_WRITTEN] = value.rows_written.copy()
            start = capture.previous_cursor.rows_written.get(name + _ROWS_WRITTEN, 0)
            capture.ring_pages.update(_capture_ring(value, name, start))
        elif scope in scopes and isinstance(value, np.ndarray):
            capture.core[name] = value.copy()
    return capture


def _capture_ring(ring: Ring, name: str, start: int) -> dict[str, NamedArrays]:
    columns, rows_written = _get_columns(ring, name), int(ring.rows_written[0])
    capacity = len(next(iter(columns.values())))
    page_rows = max(PAGE_BYTES // sum(column[0].nbytes for column in columns.values()), 1)
    position, pages = max(start, rows_written - capacity), {}
    while position < rows_written:
        first = position % capacity // page_rows * page_rows
        end = min(first + page_rows, capacity)
        pages[f"{name}#{first}"] = page = dict[str, NDArray[Any]]()
        for column_name, column in columns.items():
            page |= _capture_rows(f"{column_name}#{first}", column[first : min(end, rows_written)])
        position += end - position % capacity
    return pages


def _capture_rows(name: str, rows: NDArray[Any]) -> NamedArrays:
    sparse = SparseRows.compress(rows)
    return add_prefix(f"{name}.", sparse._asdict()) if sparse else {name: rows.copy()}


def _get_columns(ring: Ring, name: str) -> dict[str, Any]:
    return {leaf.name: leaf.value for leaf in iterate_leaves(ring.columns, name)}


def _create_cursor(arrays: NamedArrays) -> CheckpointCursor:
    return CheckpointCursor({n: int(a[0]) for n, a in arrays.items() if n.endswith(_ROWS_WRITTEN)})


class Checkpoint(NamedTuple):
    arrays: NamedArrays  # In the current format.
    cursor: CheckpointCursor
    format_version: int  # As it was stored.

    @staticmethod
    def decode(pages: Mapping[str, bytes]) -> Checkpoint:
        arrays: NamedArrays = {}
        version = FORMAT_VERSION
        for page in filter(None, pages.values()):  # One checkpoint's pages have one format.
            page_arrays, version = decode_with_version(page)
            arrays |= page_arrays
        if version == FORMAT_VERSION:
            return Checkpoint(arrays, _create_cursor(arrays), version)
        cursor = CheckpointCursor(outdated_pages=tuple(pages))
        return Checkpoint(migrations.upgrade_arrays(arrays), cursor, version)


def restore_state(state: Any, arrays: NamedArrays, scopes: Scope = Scope.ALL) -> None:
    """Overwrites a newly created state tree with exactly these arrays."""
    remaining, pages = {}, dict[str, dict[int, NamedArrays]]()
    arrays = add_new_trust_arrays(state, arrays, scopes)
    for key, array in upgrade_frame_stacks(state, arrays).items():
        name, _, suffix = key.partition("#")
        first_row, _, part = suffix.partition(".")
        if first_row.isdecimal():
            pages.setdefault(name, {}).setdefault(int(first_row), {})[part] = array
        else:
            remaining[key] = array
    for name, value, scope in iterate_leaves(state):
        if scope in scopes and isinstance(value, Ring):
            _restore_array(value.rows_written, name + _ROWS_WRITTEN, remaining)
            _restore_ring(value, name, pages)
        elif scope in scopes:
            _restore_array(value, name, remaining)
    for name in remaining | pages:
        raise StateMismatch(name, "is unknown")


def _restore_array(destination: Any, name: str, arrays: NamedArrays) -> None:
    if name not in arrays:
        raise StateMismatch(name, "is missing")
    source = arrays.pop(name)
    _check_array(name, source, destination.shape, destination.dtype)
    destination[...] = source


def _check_array(name: str, array: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if (array.shape, array.dtype) != (shape, dtype):
        raise StateMismatch(name, f"is {array.dtype} {array.shape}, not {dtype} {shape}")


class _ColumnPage(NamedTuple):
    first_row: int
    end_row: int
    rows: NDArray[Any] | SparseRows


def _restore_ring(ring: Ring, ring_name: str, pages: dict[str, dict[int, NamedArrays]]) -> None:
    """If the capacity has changed, the newest rows are kept, from row 0 on."""
    rows_written = int(ring.rows_written[0])
    for name, column in _get_columns(ring, ring_name).items():
        column_pages = _parse_column_pages(name, pages.pop(name, {}), column)
        row_count = column_pages[-1].end_row if column_pages else 0
        if not (0 < row_count <= rows_written or row_count == rows_written == 0):
            raise StateMismatch(name, "has too many rows" if column_pages else "is missing")
        if row_count == min(rows_written, len(column)):
            _copy_rows(column_pages, 0, column[:row_count])
        else:
            kept_count = min(row_count, len(column))
            oldest_row = (rows_written - kept_count) % row_count
            count_before_wrap = min(kept_count, row_count - oldest_row)
            _copy_rows(column_pages, oldest_row, column[:count_before_wrap])
            _copy_rows(column_pages, 0, column[count_before_wrap:kept_count])
            ring.rows_written[0] = kept_count


def _parse_column_pages(
    name: str, pages: dict[int, NamedArrays], column: NDArray[Any]
) -> list[_ColumnPage]:
    parsed, end_row = [], 0
    for first_row, parts in sorted(pages.items()):
        rows: NDArray[Any] | SparseRows
        if first_row != end_row:
            raise StateMismatch(name, f"lacks row {end_row}")
        if parts.keys() == {_DENSE_PART}:
            rows = parts[_DENSE_PART]
            _check_array(name, rows, (*(rows.shape[:1] or [1]), *column.shape[1:]), column.dtype)
        else:
            try:
                rows = SparseRows.parse(parts, column)
            except ValueError as error:
                raise StateMismatch(name, str(error)) from None
        end_row += int(rows.shape[0])
        parsed.append(_ColumnPage(first_row, end_row, rows))
    return parsed


def _copy_rows(pages: list[_ColumnPage], start: int, destination: NDArray[Any]) -> None:
    """Fills `destination` with the saved rows from `start` on."""
    for first_row, end_row, rows in pages:
        low, high = max(first_row, start), min(end_row, start + len(destination))
        if low >= high:
            continue
        target = destination[low - start : high - start]
        if isinstance(rows, SparseRows):
            rows.copy_rows(low - first_row, target)
        else:
            target[...] = rows[low - first_row : high - first_row]
