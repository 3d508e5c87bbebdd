"""The interface between file formats and the shared reader: named columns, a row for each step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.errors import InvalidInput
from watchlearn.models.spaces import Spaces
from watchlearn_server.datasets import cells

FILE_FIELD = "file"
type Array = NDArray[Any]


def create_file_error(message: str) -> InvalidInput:
    return InvalidInput.at(FILE_FIELD, message)


class ColumnError(Exception):
    """A column's values have the wrong type. The message names the column."""


class Column(NamedTuple):
    name: str
    group: str = ""  # The top-level object, struct or HDF5 group that holds a nested column.
    exclusion: str = ""  # Why it gets no role unless the `columns` option names it.

    @property
    def root(self) -> str:
        return self.group or self.name

    @staticmethod
    def from_path(path: Sequence[str], separator: str = ".") -> Column:
        path = [key.encode(errors="replace").decode() for key in path]  # JSON allows surrogates.
        return Column(separator.join(path), path[0] if len(path) > 1 else "")


class Table:
    """Columns are read on demand, by their index, so those without a role stay unread."""

    def __init__(self, format_name: str, columns: Sequence[Column]) -> None:
        self.format_name = format_name
        self.columns = list(columns)
        self.notes: list[str] = []
        self.spaces: Spaces | None = None
        # Each row's episode, if the file's structure defines the episodes.
        self.episode_ids: Array | None = None
        # The columns that `episode_ids` was computed from, if any.
        self.boundary_columns: list[str] = []
        # Each row's environment, if the file holds a vector environment's buffer.
        self.env_ids: Array | None = None
        # Whether an episode id that comes back continues its episode.
        self.has_unique_ids = False
        # A name for each number of the observation, if the file has them apart from its columns.
        self.observation_names: list[str] = []

    def read_numbers(self, index: int) -> Array:
        """[row, ...], in the file's own precision, with NaN for a missing value."""
        raise NotImplementedError

    def read_labels(self, index: int) -> Array:
        return self.read_numbers(index)

    def read_label_texts(self, index: int, rows: Array) -> list[str]:
        return [str(label) for label in self.read_labels(index).ravel()[rows].tolist()]

    def read_times(self, index: int) -> Array:
        return self.read_numbers(index).astype(np.float64)

    def describe_row(self, row: int) -> str:
        return f"step {row + 1:,}"

    def describe_cell(self, row: int, index: int) -> str:
        return f"{self.describe_row(row)}, column {self.columns[index].name}"

    def exclude_column(self, index: int, reason: str) -> None:
        self.columns[index] = self.columns[index]._replace(exclusion=reason)


class CellTable(Table):
    """A table whose cells may hold text."""

    has_decimal_comma = False

    def get_cells(self, index: int) -> cells.Series:
        raise NotImplementedError

    def read_numbers(self, index: int) -> Array:
        return self._parse_column(cells.parse_values, index)

    def read_labels(self, index: int) -> Array:
        return self._parse_column(cells.parse_labels, index)

    def read_label_texts(self, index: int, rows: Array) -> list[str]:
        """Each as it is first spelled in the column."""
        _, first_rows, codes = np.unique(self.read_labels(index), True, True)
        return [str(cell).strip() for cell in self.get_cells(index).iloc[first_rows[codes[rows]]]]

    def read_times(self, index: int) -> Array:
        return self._parse_column(cells.parse_times, index)

    def _parse_column(self, parse: Callable[[cells.Series, bool], Array], index: int) -> Array:
        try:
            return parse(self.get_cells(index), self.has_decimal_comma)
        except cells.CellError as error:
            raise ColumnError(f"{self.describe_cell(error.row, index)}: {error.reason}") from None


def check_numeric(array: Array, name: str) -> Array:
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ColumnError(f"{name} should be an array of numbers, with an entry for each step")
    return array


def flatten_rows(array: Array) -> Array:
    """From [row, ...] to [row, number]."""
    return array.reshape(len(array), array[:1].size)
