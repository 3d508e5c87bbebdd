"""Parquet: a row for each step. Cells may hold lists, and a struct's fields are columns."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from watchlearn.models.datasets import Layout
from watchlearn_server.datasets import cells
from watchlearn_server.datasets.formats.source import SourceFile
from watchlearn_server.datasets.limits import ByteBudget
from watchlearn_server.datasets.table import (
    Array,
    CellTable,
    Column,
    ColumnError,
    Table,
    create_file_error,
)

_BYTES_PER_VALUE = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # Any other type counts as 8.
_BATCH_ROWS = 16_384
_RAGGED_LIST_MESSAGE = "its list has another length than the first; write a row for each step"


def matches_file(file: SourceFile) -> bool:
    return file.content.startswith(b"PAR1\x15") or file.content.endswith(b"\0PAR1")


def open_table(file: SourceFile, layout: Layout) -> Table:
    return ParquetTable("Parquet", {"the Parquet file": file.content})


@contextlib.contextmanager
def _translate_errors(file_name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise create_file_error(f"{file_name} is damaged or incomplete: {error}") from None


class ParquetTable(CellTable):
    """The rows of one or more files with the same columns, read a batch of a column at a time."""

    def __init__(self, format_name: str, contents: dict[str, bytes]) -> None:
        import pyarrow

        self._files, self._budget = {}, ByteBudget()
        for name, content in contents.items():
            with _translate_errors(name):
                self._files[name] = _open_file(content)
                if len(self._files) == 1:
                    self._fields = list(_iterate_fields(self._files[name].schema_arrow))
        self.row_count = sum(file.metadata.num_rows for file in self._files.values())
        if self.row_count <= 0:
            raise create_file_error("it has no steps")
        super().__init__(format_name, [Column.from_path(path) for path, _ in self._fields])
        paths = {path for path, _ in self._fields}
        for index, (path, data_type) in enumerate(self._fields):
            # Hugging Face stores an image as a struct of `bytes` and `path`.
            is_image_path = path[-1] == "path" and (*path[:-1], "bytes") in paths
            if is_image_path or data_type in (pyarrow.binary(), pyarrow.large_binary()):
                self.exclude_column(index, "encoded images or other binary data")

    def describe_row(self, row: int) -> str:
        return f"row {row + 1:,}"

    def get_cells(self, index: int) -> cells.Series:
        import pandas
        import pyarrow

        if pyarrow.types.is_nested(self._fields[index][1]):
            return pandas.Series(self.read_numbers(index).ravel())
        batches = self._iterate_batches(index)
        return pandas.concat([each.to_pandas() for each in batches], ignore_index=True)

    def read_numbers(self, index: int) -> Array:
        import pyarrow

        data_type = self._fields[index][1]
        if data_type in (pyarrow.string(), pyarrow.large_string()):
            return super().read_numbers(index)
        parts, row = list[Array](), 0
        for batch in self._iterate_batches(index):
            try:
                parts.append(_convert_to_numpy(batch))
            except cells.CellError as error:
                location = self.describe_cell(row + error.row, index)
                raise ColumnError(f"{location}: {error.reason}") from None
            row += len(batch)
        return self._concatenate_parts(parts, index)

    def _concatenate_parts(self, parts: list[Array], index: int) -> Array:
        shape = next((part.shape[1:] for part in parts if part.size), parts[0].shape[1:])
        row = 0
        for position, part in enumerate(parts):
            if part.size == 0:  # Every list in the batch is null.
                self._budget.reserve(8 * len(part) * int(np.prod(shape)))
                parts[position] = np.full((len(part), *shape), np.nan)
            elif part.shape[1:] != shape:
                raise ColumnError(f"{self.describe_cell(row, index)}: {_RAGGED_LIST_MESSAGE}")
            row += len(part)
        return np.concatenate(parts)

    def _iterate_batches(self, index: int) -> Iterator[Any]:
        import pyarrow.compute

        path = self._fields[index][0]
        for name, file in self._files.items():
            with _translate_errors(name):
                self._budget.reserve(_get_decoded_size(file, ".".join(path)))
                row_count = 0
                for batch in file.iter_batches(_BATCH_ROWS, columns=[".".join(path)]):
                    column = batch.column(path[0])
                    values = functools.reduce(pyarrow.compute.struct_field, path[1:], column)
                    row_count += len(values)
                    yield self._decode_dictionary(values)
            if row_count != file.metadata.num_rows:
                raise create_file_error(
                    f"{name} is damaged: {self.columns[index].name} has {row_count:,} rows "
                    f"of {file.metadata.num_rows:,}"
                )

    def _decode_dictionary(self, values: Any) -> Any:
        import pyarrow.compute

        if not pyarrow.types.is_dictionary(values.type):
            return values
        if not pyarrow.types.is_primitive(values.type.value_type):
            lengths = pyarrow.compute.binary_length(values.dictionary).take(values.indices)
            self._budget.reserve(pyarrow.compute.sum(lengths, min_count=0).as_py())
        return values.dictionary_decode()


def _open_file(content: bytes) -> Any:
    """Text stays dictionary-encoded until its size is known."""
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(pyarrow.BufferReader(content))
    text_paths = [leaf.path for leaf in metadata.schema if leaf.physical_type == "BYTE_ARRAY"]
    return pyarrow.parquet.ParquetFile(
        pyarrow.BufferReader(content),
        metadata=metadata,
        read_dictionary=text_paths,
        pre_buffer=True,
    )


def _iterate_fields(
    fields: Sequence[Any], prefix: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The path and the type of each column, with structs flattened."""
    import pyarrow

    for field in fields:
        path, data_type = (*prefix, field.name), getattr(field.type, "storage_type", field.type)
        if pyarrow.types.is_struct(data_type):
            yield from _iterate_fields(data_type, path)
        else:
            yield (
                path,
                data_type.value_type if pyarrow.types.is_dictionary(data_type) else data_type,
            )


def _get_decoded_size(file: Any, name: str) -> int:
    """From the value counts, because run-length encoding makes the stored size meaningless."""
    metadata = file.metadata
    paths = (metadata.schema.column(index).path for index in range(metadata.num_columns))
    leaves = [i for i, path in enumerate(paths) if f"{path}.".startswith(f"{name}.")]
    # pyarrow aborts the process when Python accesses a damaged column chunk's metadata. Its
    # reader raises an exception instead, so it parses the metadata first, and reads no rows.
    next(file.reader.iter_batches(0, range(metadata.num_row_groups), leaves), None)
    chunks = (
        metadata.row_group(group).column(leaf)
        for group in range(metadata.num_row_groups)
        for leaf in leaves
    )
    return sum(
        max(
            each.num_values * _BYTES_PER_VALUE.get(each.physical_type, 8),
            each.total_uncompressed_size,
        )
        for each in chunks
    )


def _convert_to_numpy(values: Any) -> Array:
    """[row, ...], with NaN for a null value or an empty list."""
    import pyarrow
    import pyarrow.compute

    values, types = getattr(values, "storage", values), pyarrow.types
    if types.is_boolean(values.type):
        values = values.cast(pyarrow.int8())
    elif types.is_decimal(values.type) or types.is_null(values.type):
        values = values.cast(pyarrow.float64())
    if types.is_integer(values.type) or types.is_floating(values.type):
        return np.array(values.to_numpy(zero_copy_only=False))
    if not isinstance(
        values, pyarrow.ListArray | pyarrow.LargeListArray | pyarrow.FixedSizeListArray
    ):
        raise cells.CellError(0, f"its type is {values.type}, which is not a number")
    lengths = pyarrow.compute.list_value_length(values).fill_null(0).to_numpy()
    rows = np.flatnonzero(lengths)
    if len(rows) == 0:
        return np.empty((len(values), 0))
    length = int(lengths[rows[0]])
    for row in rows[lengths[rows] != length]:
        raise cells.CellError(row, _RAGGED_LIST_MESSAGE)
    try:
        items = _convert_to_numpy(values.flatten())
    except cells.CellError as error:
        raise cells.CellError(rows[error.row // length], error.reason) from None
    items = items.reshape(len(rows), length, *items.shape[1:])
    if len(rows) == len(values):
        return items
    ByteBudget().reserve(8 * len(values) * items[0].size)
    padded = np.full((len(values), *items.shape[1:]), np.nan)
    padded[rows] = items
    return padded
