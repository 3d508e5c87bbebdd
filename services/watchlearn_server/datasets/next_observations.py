"""Finds next observations among the inferred inputs, by their values and shapes.

A clone that is given the next observation reads the action from it, and learns no policy.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn_server.datasets.columns import (
    NEXT_OBSERVATION,
    ColumnMapping,
    create_leak_error,
    is_numbered,
    normalize_name,
    split_name,
)
from watchlearn_server.datasets.table import Array, ColumnError, Table, flatten_rows

MAX_SAMPLED_TRANSITIONS = 256
MAX_COMPARED_COLUMNS = 1024  # Every pair is compared.
_HISTORY_WORDS = {"prev", "previous", "last", "old", "lag", "past", "history"}
_BARE_NAME = r"obs|observations?|states?"


def exclude_next_observations(
    mapping: ColumnMapping, arrays: dict[int, Array], rows: Array, episodes: Array
) -> None:
    """`arrays` has each observation column, and `rows` their row for each step."""
    if mapping.is_explicit("observation") or len(arrays) == 1:
        return
    names = {index: mapping.columns[index].name for index in arrays}
    words = {index: Counter(split_name(name)) for index, name in names.items()}
    pairs = list(_find_shifted_pairs(arrays, rows, episodes))
    predecessors, successors = ({pair[side] for pair in pairs} for side in (0, 1))
    is_fully_paired = predecessors ^ successors == arrays.keys()
    is_plain_vector = is_numbered(list(names.values()))
    history = {index for index in arrays if words[index].keys() & _HISTORY_WORDS}
    for current, successor in pairs:
        is_history = current in history or words[successor] < words[current]
        if is_history and not is_fully_paired:
            history.add(current)
        elif not is_history and (words[current] < words[successor] or arrays[current][0].size > 1):
            if successor in mapping.roles["observation"]:
                mapping.exclude("observation", successor, NEXT_OBSERVATION)
        # Part of a vector often repeats another part: a frame stack, or a one-hot position.
        elif is_fully_paired or (not is_plain_vector and len(np.unique(arrays[current])) > 2):
            raise _create_shift_error(mapping, current, successor)
    _check_same_shaped_columns(mapping, arrays, history)


def check_alternative_observations(
    table: Table, mapping: ColumnMapping, arrays: dict[int, Array], rows: Array, episodes: Array
) -> None:
    """In a log of (state, action, observation), `observation` is the next one."""
    if mapping.is_explicit("observation"):
        return
    alternatives, shapes = {}, {array.shape for array in arrays.values()}
    for index in mapping.alternative_observations:
        with contextlib.suppress(ColumnError, InvalidInput):  # It has no role, so it may be text.
            if (array := table.read_numbers(index)).shape in shapes:
                alternatives[index] = array
    if alternatives:
        for current, successor in _find_shifted_pairs(arrays | alternatives, rows, episodes):
            if current in alternatives and successor in arrays:
                raise _create_shift_error(mapping, current, successor)


def _create_shift_error(mapping: ColumnMapping, current: int, successor: int) -> InvalidInput:
    evidence = f": it equals {mapping.columns[current].name} a step later"
    return create_leak_error(mapping.columns[successor].name, evidence)


def _find_shifted_pairs(
    arrays: dict[int, Array], rows: Array, episodes: Array
) -> Iterator[tuple[int, int]]:
    """Pairs (a, b) of columns for which b[t] equals a[t + 1] within episodes."""
    steps = np.flatnonzero(np.diff(episodes) == 0)
    if len(steps) == 0 or len(arrays) > MAX_COMPARED_COLUMNS:
        return
    steps = np.random.default_rng(0).permutation(steps)[:MAX_SAMPLED_TRANSITIONS]
    indices = list(arrays)
    current = np.array([_project_rows(array[rows[steps]]) for array in arrays.values()])
    following = np.array([_project_rows(array[rows[steps + 1]]) for array in arrays.values()])
    pairs = set()
    for position, index in enumerate(indices):
        change = np.abs(following[position] - current[position])
        # Chance matches are common among few values. Among many, the lower threshold allows
        # for episode boundaries that the file does not mark.
        is_continuous = len(np.unique(current[position])) > 0.9 * len(steps)
        min_changes, min_agreement = (8, 0.6) if is_continuous else (16, 0.9)
        if np.count_nonzero(change) < min_changes:
            continue
        is_equal = np.abs(current - following[position]) <= 0.01 * change
        agreement = np.minimum(is_equal.mean(axis=1), is_equal[:, change > 0].mean(axis=1))
        pairs |= {(index, indices[other]) for other in np.flatnonzero(agreement >= min_agreement)}
    yield from sorted(pair for pair in pairs if pair[::-1] not in pairs)


def _project_rows(array: Array) -> Array:
    """One number for each row, which is equal for equal rows."""
    values = np.nan_to_num(flatten_rows(array).astype(np.float64), posinf=0, neginf=0)
    weights = np.random.default_rng(0).uniform(0.5, 1, values.shape[1])
    return np.asarray(np.clip(values, -1e100, 1e100) @ weights)


def _check_same_shaped_columns(
    mapping: ColumnMapping, arrays: dict[int, Array], history: set[int]
) -> None:
    """For shuffled transitions, whose values show no shift: `obs` beside `obs2`, or the like."""
    members: dict[str, list[int]] = {}
    for index in mapping.roles["observation"]:
        if index not in history:
            members.setdefault(mapping.columns[index].root, []).append(index)
    shapes = {root: [arrays[i].shape[1:] for i in indices] for root, indices in members.items()}
    is_vector = {
        root: sum(arrays[index][:1].size for index in indices) > 1
        for root, indices in members.items()
    }
    is_pair = len(members) == 2
    bare = next((root for root in members if re.fullmatch(_BARE_NAME, normalize_name(root))), None)
    reference = bare or next(iter(members), "")
    for root in members:
        if root == reference or shapes[root] != shapes[reference]:
            continue
        if bare and is_pair and is_vector[root] and split_name(root) == [*split_name(bare), "2"]:
            for index in members[root]:
                mapping.exclude("observation", index, NEXT_OBSERVATION)
        elif (is_pair or is_vector[root]) if bare else _is_numbered_pair(is_vector):
            raise create_leak_error(root, f": it has the shape of {reference}")


def _is_numbered_pair(is_vector: dict[str, bool]) -> bool:
    """Two vectors such as obs0 and obs1."""
    return len(is_vector) == 2 and all(is_vector.values()) and is_numbered(list(is_vector))
