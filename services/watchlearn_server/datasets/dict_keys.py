"""Matches named observation columns to the keys of a Dict space."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.datasets import abbreviate_names
from watchlearn.models.spaces import Dict
from watchlearn.models.spaces.base import ObservationSpace
from watchlearn_server.datasets.columns import get_numbers, is_numbered, split_name

type KeyPath = tuple[str, ...]
_OBSERVATION_PREFIXES = {"obs", "observation", "observations", "state", "states"}


class NamedColumn(NamedTuple):
    name: str
    width: int


def get_members(space: ObservationSpace) -> dict[KeyPath, ObservationSpace]:
    """The members of nested Dicts, in row order. Any other space is its own only member."""
    if not isinstance(space, Dict):
        return {(): space}
    return {
        (key, *path): leaf
        for key, member in space.get_members().items()
        for path, leaf in get_members(member).items()
    }


def get_unprefixed_words(name: str) -> list[str]:
    words = split_name(name)
    return words[1:] if words and words[0] in _OBSERVATION_PREFIXES else words


def are_named(names: Sequence[str]) -> bool:
    """False for one vector, and for obs_0, obs_1 and so on."""
    words = (word for name in names for word in get_unprefixed_words(name))
    return len(names) > 1 and not all(word.isdigit() for word in words)


def reorder_members(
    rows: NDArray[Any], source_widths: dict[KeyPath, int], space: ObservationSpace
) -> NDArray[Any]:
    """From members with the order and widths of `source_widths`, to the space's order."""
    positions = dict(zip(source_widths, _iterate_positions(source_widths.values()), strict=True))
    return _select_positions(rows, [positions[path] for path in get_members(space)])


def reorder_columns(
    rows: NDArray[Any], columns: Sequence[NamedColumn], space: ObservationSpace, is_explicit: bool
) -> NDArray[Any]:
    """Puts the columns in the space's order, or raises `ValueError`.

    Unnamed columns are in that order already. So are those of an explicit `columns.observation`
    whose names are not the keys.
    """
    members, names = get_members(space), [column.name for column in columns]
    if len(members) == 1 or not are_named(names):
        return rows
    paths = {"".join(split_name("_".join(path))): path for path in members}
    matches: dict[KeyPath | None, list[int]] = {}
    for index, name in enumerate(names):
        matches.setdefault(_find_path(name, paths), []).append(index)
    if matches.keys() != members.keys():
        if is_explicit:
            return rows
        keys = abbreviate_names([".".join(path) for path in members])
        raise ValueError(
            f"its columns {abbreviate_names(names)} do not match the observation's keys {keys}; "
            "rename them, or list them in the keys' order as columns.observation"
        )
    positions = list(_iterate_positions([column.width for column in columns]))
    selected = []
    for path, member in members.items():
        indices = matches[path]
        if is_numbered([names[index] for index in indices]):
            indices.sort(key=lambda index: get_numbers(names[index]))
        width = sum(columns[index].width for index in indices)
        expected_width = member.size if rows.shape[1] == space.size else member.columns
        if width != expected_width:
            raise ValueError(
                f"its columns for the key {'.'.join(path)} have {width} numbers, "
                f"but here it has {expected_width}"
            )
        selected += [positions[index] for index in indices]
    return _select_positions(rows, selected)


def _find_path(name: str, paths: dict[str, KeyPath]) -> KeyPath | None:
    """The longest key that the name starts with: obs_position_x belongs to `position`."""
    for words in get_unprefixed_words(name), split_name(name):
        for prefix in reversed(list(itertools.accumulate(words))):
            if prefix in paths:
                return paths[prefix]
    return None


def _iterate_positions(widths: Iterable[int]) -> Iterator[range]:
    return itertools.starmap(range, itertools.pairwise(itertools.accumulate(widths, initial=0)))


def _select_positions(rows: NDArray[Any], ranges: list[range]) -> NDArray[Any]:
    positions = np.concatenate(ranges)
    return rows if (np.diff(positions) == 1).all() else rows.take(positions, axis=1)
