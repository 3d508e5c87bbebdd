"""Tables for formats that hold named arrays: one set for all steps, or one for each episode."""

from collections.abc import Callable, Sequence

import numpy as np

from watchlearn.models.datasets import Layout
from watchlearn_server.datasets.columns import ColumnMapping, map_columns
from watchlearn_server.datasets.table import (
    Array,
    Column,
    Table,
    check_numeric,
    create_file_error,
    flatten_rows,
)

# Arrays with an entry for each episode. The imitation library writes `indices`.
_BOUNDARY_NAMES = ("indices", "episode_ends", "episode_lengths")
_MARKER_ROLES = ("episode", "done", "start", "step", "time")


class ArrayTable(Table):
    """An array for each column. `load` takes a column's index."""

    def __init__(
        self,
        format_name: str,
        columns: Sequence[Column],
        load: Callable[[int], Array],
        layout: Layout,
    ) -> None:
        super().__init__(format_name, columns)
        self._load = load
        self._arrays: dict[int, Array] = {}
        mapping = map_columns(self.columns, layout)
        self._drop_batch_axis(mapping)
        self._flatten_vector_buffer(mapping)
        self._read_boundaries(mapping)

    def read_labels(self, index: int) -> Array:
        if index not in self._arrays:
            self._arrays[index] = self._load(index)
        return self._arrays[index]

    def read_numbers(self, index: int) -> Array:
        return check_numeric(self.read_labels(index), self.columns[index].name)

    def _read_first(self, mapping: ColumnMapping, role: str) -> Array:
        return self.read_numbers(mapping.roles[role][0])

    def _transform_arrays(
        self, mapping: ColumnMapping, shape: tuple[int, ...], transform: Callable[[Array], Array]
    ) -> None:
        """Applies to each mapped array whose shape starts with `shape` and has two axes or more."""
        for indices in mapping.roles.values():
            for index in indices:
                array = self.read_labels(index)
                if array.ndim > 1 and array.shape[: len(shape)] == shape:
                    self._arrays[index] = transform(array)

    def _drop_batch_axis(self, mapping: ColumnMapping) -> None:
        """[1, step, ...] is a batch of one trajectory."""
        observations, actions = (self._read_first(mapping, r) for r in ("observation", "action"))
        is_batch = observations.ndim > 2 and actions.ndim > 1 and len(actions) == 1
        if is_batch and observations.shape[1] - actions.shape[1] in (0, 1):
            self._transform_arrays(mapping, (1,), lambda array: array[0])

    def _flatten_vector_buffer(self, mapping: ColumnMapping) -> None:
        """Stable-Baselines3's buffers are [step, environment, ...], and preallocated with zeros."""
        observations, actions = (self._read_first(mapping, r) for r in ("observation", "action"))
        shape = actions.shape[:2]
        if actions.ndim < 2 or observations.shape[:2] != shape or not actions.size:
            return
        step_count, env_count = shape
        flags = [self.read_labels(i) for i in mapping.roles["done"] + mapping.roles["start"]]
        has_one_env = env_count == 1 and actions.ndim > 2
        if not (has_one_env or any(_is_time_major(each, shape) for each in flags)):
            return
        is_filled = np.zeros(step_count, np.bool_)
        for role in "observation", "action", "reward", "done":
            for array in map(self.read_numbers, mapping.roles[role]):
                if len(array) == step_count:
                    is_filled |= flatten_rows(array).any(axis=1)
        filled_count = step_count - int(is_filled[::-1].argmax())
        if filled_count < step_count:
            self.notes.append(
                f"The last {step_count - filled_count:,} rows hold only zeros, "
                "so they are left out as the unfilled part of a buffer."
            )
        self._transform_arrays(mapping, shape, lambda array: _join_envs(array[:filled_count]))
        for index, array in self._arrays.items():
            if array.shape == (step_count,):
                self._arrays[index] = np.tile(array[:filled_count], env_count)
        self.env_ids = np.arange(env_count).repeat(filled_count)
        self.notes.append(f"The arrays are [step, environment, ...], with {env_count:,} on axis 1.")

    def _read_boundaries(self, mapping: ColumnMapping) -> None:
        step_count = len(self._read_first(mapping, "action"))
        used: list[int] = []
        for index, column in enumerate(self.columns):
            if column.name not in _BOUNDARY_NAMES:
                continue
            values = self.read_numbers(index).ravel()
            if len(values) == step_count and not _is_one_step_each(column.name, values):
                continue  # Flags, or another value for each step.
            ends = _get_episode_ends(column.name, values, step_count)
            episode_ids = np.searchsorted(ends, np.arange(step_count), side="right")
            if self.episode_ids is not None and not np.array_equal(self.episode_ids, episode_ids):
                other = self.columns[used[0]].name
                raise create_file_error(f"{column.name} and {other} define different episodes")
            self.episode_ids = episode_ids
            used.append(index)
        if used:
            reason = f"{self.columns[used[0]].name} defines the episodes"
            for role in _MARKER_ROLES:
                for index in mapping.roles[role]:
                    self.exclude_column(index, reason)
            self.boundary_columns = [self.columns[index].name for index in used]
            for index in used:
                self.exclude_column(index, reason)


def _is_time_major(flags: Array, shape: tuple[int, ...]) -> bool:
    """In [episode, step], most rows have one run of flags, or the flags are all at one end."""
    if flags.shape[:2] != shape or flags.dtype.kind not in "biuf" or shape[0] <= shape[1]:
        return False
    is_set = flags.reshape(*shape, -1).any(axis=2)
    has_flag = is_set.any(axis=1)
    run_counts = is_set[:, 0] + (is_set[:, 1:] & ~is_set[:, :-1]).sum(axis=1)
    is_at_one_end = not (is_set[:, 1:].any() and is_set[:, :-1].any())
    has_several_runs = run_counts.max() > 1 and not has_flag.all()
    return not is_at_one_end and bool(has_flag.mean() < 0.5 or has_several_runs)


def _join_envs(array: Array) -> Array:
    return array.swapaxes(0, 1).reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _is_one_step_each(name: str, values: Array) -> bool:
    ends = values.cumsum() if name == "episode_lengths" else values
    return name != "indices" and np.array_equal(ends, np.arange(1, len(values) + 1))


def _get_episode_ends(name: str, values: Array, step_count: int) -> Array:
    """The exclusive end of each episode. `indices` omits the last."""
    ends = values.astype(np.float64)
    if name == "episode_lengths":
        ends = ends.cumsum()
    elif name == "indices":
        ends = np.append(ends, step_count)
    if not (np.array_equal(ends, np.rint(ends)) and (np.diff(ends, prepend=0) >= 0).all()):
        raise create_file_error(
            f"{name} should hold whole numbers that split the {step_count:,} actions in order"
        )
    if (covered := ends[-1] if len(ends) else 0) != step_count:
        raise create_file_error(f"{name} covers {covered:,.0f} steps of {step_count:,} actions")
    return np.unique(ends[ends > 0])


class EpisodeTable(Table):
    """A set of arrays for each episode. `load` takes an episode's index and a column's."""

    def __init__(
        self,
        format_name: str,
        columns: Sequence[Column],
        episode_names: Sequence[str],
        load: Callable[[int, int], Array],
        layout: Layout,
    ) -> None:
        super().__init__(format_name, columns)
        self._episode_names, self._load = episode_names, load
        roles = map_columns(self.columns, layout).roles
        self._exact_length_columns = roles["action"] + roles["reward"]
        self.lengths = [len(load(i, roles["action"][0])) for i in range(len(episode_names))]
        if not any(self.lengths):
            raise create_file_error("it has no steps")
        self._starts = np.cumsum([0, *self.lengths])
        self.episode_ids = np.arange(len(self.lengths)).repeat(self.lengths)

    def read_labels(self, index: int) -> Array:
        """Without the entry for an episode's final observation, if it has one."""
        name, parts = self.columns[index].name, list[Array]()
        extra_counts = (0,) if index in self._exact_length_columns else (0, 1)
        for episode, length in enumerate(self.lengths):
            array, prefix = self._load(episode, index), self._episode_names[episode]
            if len(array) - length not in extra_counts:
                raise create_file_error(
                    f"{prefix} has {len(array):,} values of {name} for {length:,} actions"
                )
            if length and parts and array.shape[1:] != parts[0].shape[1:]:
                raise create_file_error(
                    f"{prefix} has {name} of shape {list(array.shape[1:])}, "
                    f"but the first has {list(parts[0].shape[1:])}"
                )
            if length:
                parts.append(array[:length])
        return np.concatenate(parts)

    def read_numbers(self, index: int) -> Array:
        return check_numeric(self.read_labels(index), self.columns[index].name)

    def describe_row(self, row: int) -> str:
        episode = int(np.searchsorted(self._starts, row, side="right")) - 1
        return f"{self._episode_names[episode]}, step {row - self._starts[episode] + 1:,}"
