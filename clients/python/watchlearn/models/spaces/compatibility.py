"""Comparison of spaces by structure and bounds, and conversion of rows between compatible ones."""

from __future__ import annotations

import numpy as np

from watchlearn.models.spaces.base import ActionSpace, LeafPath, ObservationSpace, Rows
from watchlearn.models.spaces.continuous import Bounds, BoxActions
from watchlearn.models.spaces.discrete import Bins
from watchlearn.models.spaces.nested import NestedSpace
from watchlearn.models.spaces.simple import Box, Text


def _is_image(space: ObservationSpace) -> bool:
    return isinstance(space, Box) and space.image_shape is not None


def is_flattening_of(vector: ObservationSpace, space: ObservationSpace) -> bool:
    """Whether `vector` is what Gymnasium's `flatten` makes of a Box, Dict or Tuple `space`."""
    return (
        isinstance(vector, Box)
        and vector.shape == [space.size]
        and isinstance(space, Box | NestedSpace)
        and not any(isinstance(leaf, Text) or _is_image(leaf) for leaf in space.leaves())
    )


def _format_path(path: LeafPath) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def find_observation_difference(
    expected: ObservationSpace, actual: ObservationSpace, path: LeafPath = ()
) -> str | None:
    """Key order, float precision and the encoding of text are not differences."""
    if not path and (is_flattening_of(expected, actual) or is_flattening_of(actual, expected)):
        return None
    if isinstance(expected, Box) and isinstance(actual, Box):
        is_same = expected.shape == actual.shape and (
            (expected.dtype == "uint8") == (actual.dtype == "uint8")
            or not (_is_image(expected) or _is_image(actual))
        )
    else:
        is_same = expected.describe() == actual.describe()
    if not is_same:
        return f"its {_format_path(path)} is {actual.describe()}, not {expected.describe()}"
    if isinstance(expected, NestedSpace) and isinstance(actual, NestedSpace):
        actual_members = actual.get_members()
        for key, member in expected.get_members().items():
            if difference := find_observation_difference(member, actual_members[key], (*path, key)):
                return difference
    return None


def _have_same_bounds(expected: Bounds, actual: Bounds) -> bool:
    """To within the precision of float32, if either has no more than that."""
    tolerance = 0.0 if min(expected.dtype.itemsize, actual.dtype.itemsize) == 8 else 2.0**-22
    pairs = (expected.low, actual.low), (expected.high, actual.high)
    return all(np.allclose(first, second, rtol=tolerance, atol=0) for first, second in pairs)


def find_action_difference(expected: ActionSpace, actual: ActionSpace) -> str | None:
    if isinstance(expected, Bins | BoxActions) and isinstance(actual, Bins | BoxActions):
        # A log has flat actions, whatever their shape in the environment.
        shapes = {space.action_shape for space in (expected, actual) if space.shape is not None}
        is_same = (
            expected.command_size == actual.command_size
            and len(shapes) <= 1
            and getattr(expected, "bins", None) == getattr(actual, "bins", None)
            and (isinstance(actual, Bins) or expected.bounds.is_integer == actual.bounds.is_integer)
            and _have_same_bounds(expected.bounds, actual.bounds)
        )
    else:
        is_same = expected.describe() == actual.describe()
    return None if is_same else f"its actions are {actual.describe()}, not {expected.describe()}"


def rearrange_rows(rows: Rows, source: ObservationSpace, target: ObservationSpace) -> Rows:
    """From the layout of `source` to that of `target`. Raises ValueError if that is impossible."""
    if difference := find_observation_difference(target, source):
        raise ValueError(difference)
    if rows.shape[-1] != source.size:
        raise ValueError(f"a row should have {source.size} values, not {rows.shape[-1]}")
    if source == target or is_flattening_of(source, target) or is_flattening_of(target, source):
        return rows
    source_leaves, parts = source.locate_leaves(), []
    for path, leaf in target.iter_leaves():
        source_leaf, span = source_leaves[path]
        if isinstance(leaf, Text) and isinstance(source_leaf, Text):
            _check_text_convertible(source_leaf, leaf, path)
        parts.append(rows[..., span.start : span.start + leaf.size])
    return np.concatenate(parts, axis=-1)


def _check_text_convertible(source: Text, target: Text, path: LeafPath) -> None:
    """The bag of words comes first, so a row with bytes starts with the row without them."""
    if target.words != source.words or target.length not in (None, source.length):
        raise ValueError(
            f"its {_format_path(path)} is text encoded as {source.model_dump()}, "
            f"which cannot be converted to {target.model_dump()}; record it again"
        )
