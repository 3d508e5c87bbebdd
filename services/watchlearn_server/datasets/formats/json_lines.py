"""JSON Lines, or one JSON array: an object for each step, each episode, or each batch of steps."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from watchlearn.models.datasets import Layout
from watchlearn_server import sheets
from watchlearn_server.datasets import cells
from watchlearn_server.datasets.columns import ENV_ID_PATTERN, ColumnMapping, map_columns
from watchlearn_server.datasets.formats.arrays import EpisodeTable
from watchlearn_server.datasets.formats.source import SourceFile
from watchlearn_server.datasets.limits import ByteBudget
from watchlearn_server.datasets.table import (
    FILE_FIELD,
    Array,
    CellTable,
    Column,
    ColumnError,
    Table,
    create_file_error,
)

type KeyPath = tuple[str, ...]
_FORMAT_NAME = "JSON Lines"
_SIGNATURE = re.compile(rb'^(\xef\xbb\xbf)?[\s\[]*\{\s*"', re.MULTILINE)


def matches_file(file: SourceFile) -> bool:
    return not file.is_archive and bool(_SIGNATURE.search(file.content[:4096]))


def open_table(file: SourceFile, layout: Layout) -> Table:
    records = Records(iterate_objects(file))
    if _has_sequences(records, map_columns(records.get_columns(), layout)):
        return create_sequence_table(_FORMAT_NAME, records, layout)
    return StepTable(records)


def iterate_objects(file: SourceFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line number, or with its number in a JSON array."""
    text, number = sheets.decode_text(file.content, FILE_FIELD), 0
    is_document = bool(re.match(r"\s*(\[|\{[ \t]*[\r\n])", text))
    try:
        items: Any = json.loads(text) if is_document else io.StringIO(text, None)
        items = [items] if isinstance(items, dict) else items
        for number, item in enumerate(items, 1):
            if is_document or item.strip():
                fields = item if is_document else json.loads(item)
                if not isinstance(fields, dict):
                    raise ValueError('it should be an object, such as {"obs": [0.5], "action": 1}')
                yield number, fields
    except (ValueError, RecursionError) as error:
        raise create_file_error(f"line {max(number, 1):,} is not JSON Lines: {error}") from None


class Records:
    """The objects' values by column. Nested objects are flattened, in the order of their keys."""

    def __init__(self, objects: Iterable[tuple[int, dict[str, Any]]]) -> None:
        self.line_numbers: list[int] = []
        # Sparse, so that keys which few lines have take little memory.
        self._entries: dict[KeyPath, tuple[list[int], list[Any]]] = {}
        for row, (line, fields) in enumerate(objects):
            self.line_numbers.append(line)
            self._add_fields(row, (), fields)
        self._sort_paths()
        if not self._paths:
            raise create_file_error("it has no steps")

    def _add_fields(self, row: int, prefix: KeyPath, fields: dict[str, Any]) -> None:
        pending = [(prefix, fields)]
        while pending:
            prefix, fields = pending.pop()
            for key, value in fields.items():
                if isinstance(value, dict):
                    pending.append(((*prefix, key), value))
                    continue
                rows, values = self._entries.setdefault((*prefix, key), ([], []))
                if value is not None:
                    rows.append(row)
                    values.append(value)

    def _sort_paths(self) -> None:
        roots = {root: rank for rank, root in enumerate({path[0]: 0 for path in self._entries})}
        parents = {path[:-1] for path in self._entries}
        paths = [path for path, (rows, _) in self._entries.items() if rows or path not in parents]
        self._paths = sorted(paths, key=lambda path: (roots[path[0]], path))

    def transpose_object_lists(self) -> None:
        """Makes a column of each key in a sequence of objects: [{"x": 1}, {"x": 2}]."""
        while paths := [p for p, (_, values) in self._entries.items() if _are_objects(values)]:
            for path in paths:
                for row, objects in zip(*self._entries.pop(path), strict=True):
                    keys = {key: None for each in objects for key in each}
                    lists = {key: [each[key] for each in objects if key in each] for key in keys}
                    self._add_fields(row, path, lists)
        self._sort_paths()

    def get_columns(self) -> list[Column]:
        return [Column.from_path(path) for path in self._paths]

    def get_values(self, index: int) -> list[Any]:
        """A value for each line: None where the key is missing."""
        values: list[Any] = [None] * len(self.line_numbers)
        for row, value in zip(*self._entries[self._paths[index]], strict=True):
            values[row] = value
        return values

    def get_first_value(self, index: int) -> Any:
        """The first that is not null, if any."""
        return next(iter(self._entries[self._paths[index]][1]), None)


def _are_objects(values: list[Any]) -> bool:
    return all(
        isinstance(value, list) and all(isinstance(item, dict) for item in value)
        for value in values
    ) and any(values)


def _has_sequences(records: Records, mapping: ColumnMapping) -> bool:
    """Whether a line has a list of actions, with a list of as many observations, or one more."""
    observation_index, action_index = (mapping.roles[r][0] for r in ("observation", "action"))
    actions = records.get_values(action_index)
    if not all(isinstance(each, list) for each in actions):
        return False
    lengths = set(map(len, actions))
    is_plural = sheets.normalize_key(mapping.columns[action_index].root).endswith("s")
    if lengths == {1} and not is_plural:
        return False
    for index in mapping.roles["reward"]:
        if (reward := records.get_first_value(index)) is not None:
            return isinstance(reward, list) or len(lengths) > 1
    for index in mapping.roles["done"] + mapping.roles["episode"]:
        if isinstance(records.get_first_value(index), list):
            return True
    first = records.get_first_value(observation_index)
    if not (isinstance(first, list) and len(first) - len(actions[0]) in (0, 1)):
        return len(lengths) > 1
    if len(lengths) > 1 or any(isinstance(each, list | dict) for each in first[:1]):
        return True
    observation_name = sheets.normalize_key(mapping.columns[observation_index].root)
    if is_plural and observation_name in ("obs", "observations", "states"):
        raise create_file_error(
            "a line could be one step or one episode; for steps name the key `action`, "
            "and for episodes put each observation in a list of its own"
        )
    return False


class StepTable(CellTable):
    def __init__(self, records: Records) -> None:
        super().__init__(_FORMAT_NAME, records.get_columns())
        self._records = records

    def describe_row(self, row: int) -> str:
        return f"line {self._records.line_numbers[row]:,}"

    def get_cells(self, index: int) -> cells.Series:
        import pandas

        return pandas.Series(self._records.get_values(index))

    def read_numbers(self, index: int) -> Array:
        if isinstance(self._records.get_first_value(index), str):
            return super().read_numbers(index)
        try:
            return _convert_to_array(self._records.get_values(index))
        except cells.CellError as error:
            raise ColumnError(f"{self.describe_cell(error.row, index)}: {error.reason}") from None


def create_sequence_table(format_name: str, records: Records, layout: Layout) -> Table:
    """For lines that hold lists with an entry for each step."""
    records.transpose_object_lists()
    columns = records.get_columns()
    mapping = map_columns(columns, layout)
    used = itertools.chain(*mapping.roles.values(), mapping.alternative_observations)
    values = {index: records.get_values(index) for index in used}
    line_names = [f"line {number:,}" for number in records.line_numbers]
    id_columns = _find_episode_id_columns(mapping, values)
    for role in mapping.roles.keys() - {"observation", "action"}:
        for index in set(mapping.roles[role]) - set(id_columns):
            if not all(isinstance(value, list) for value in values[index]):
                columns[index] = columns[index]._replace(exclusion="not a list on every line")

    def load(row: int, index: int) -> Array:
        value, name = values[index][row], columns[index].name
        if index in mapping.roles["episode"]:
            step_count = len(values[mapping.roles["action"][0]][row])
            return np.array(
                list(map(str, value if isinstance(value, list) else [value] * step_count))
            )
        if not isinstance(value, list):
            message = f"{name} should be a list, with an entry for each step"
            raise create_file_error(f"{line_names[row]}: {message}")
        try:
            return _convert_to_array(value)
        except cells.CellError as error:
            raise ColumnError(f"{line_names[row]}, {name}[{error.row}]: {error.reason}") from None

    table = EpisodeTable(format_name, columns, line_names, load, layout)
    if id_columns or _has_batches(table, map_columns(columns, layout)):
        table.episode_ids = None
        table.has_unique_ids = any(isinstance(values[index][0], list) for index in id_columns)
        table.notes.append("A line is a batch of steps, so an episode can span lines.")
    return table


def _find_episode_id_columns(mapping: ColumnMapping, values: dict[int, list[Any]]) -> list[int]:
    """Columns with an id for each step, or with one id that consecutive lines share."""
    indices = []
    for index in mapping.roles["episode"]:
        ids = values[index]
        changes = [previous != current for previous, current in itertools.pairwise(ids)]
        joins_lines = any(changes) and not all(changes) and None not in ids
        is_per_step = all(isinstance(value, list) for value in ids)
        if (is_per_step or joins_lines) and not mapping.matches_pattern(index, ENV_ID_PATTERN):
            indices.append(index)
    return indices


def _has_batches(table: EpisodeTable, mapping: ColumnMapping) -> bool:
    """Whether the done flags show that lines are cut at a fixed size, and not at episode ends."""
    assert table.episode_ids is not None
    is_done = np.zeros(len(table.episode_ids), np.bool_)
    for index in mapping.roles["done"]:
        flags = table.read_numbers(index).ravel()
        if flags.shape == is_done.shape and np.isin(flags, [0, 1]).all():
            is_done |= flags == 1
    is_line_end = np.diff(table.episode_ids, append=-1) != 0
    ends_inside_line = (is_done[:-1] & ~is_done[1:] & ~is_line_end[:-1]).any()
    has_fixed_size = len(set(table.lengths)) == 1
    some_lines_continue = is_done.any() and not is_done[is_line_end][:-1].all()
    return bool(ends_inside_line or (has_fixed_size and some_lines_continue))


def _flatten_value(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        return [leaf for item in value for leaf in _flatten_value(item)]
    return [value]


def _convert_to_array(values: list[Any]) -> Array:
    """NaN for null. Values that are not rectangular, such as tuples of arrays, are flattened."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        array = np.array(values, np.float64)
        are_pixels = array.ndim > 2 and np.array_equal(array, np.clip(np.rint(array), 0, 255))
        return array.astype(np.uint8) if are_pixels else array
    rows = None
    for row, value in enumerate(values):
        if value is None:
            continue
        try:
            numbers = np.array(_flatten_value(value), np.float64)
            if rows is None:
                ByteBudget().reserve(len(values) * numbers.nbytes)
                rows = np.full((len(values), len(numbers)), np.nan)
            rows[row] = numbers.reshape(rows.shape[1])
        except TypeError, ValueError, OverflowError, RecursionError:
            raise cells.CellError(row, "it should be numbers, shaped like the first") from None
    assert rows is not None, "a column of only nulls converts at the first attempt"
    return rows
