"""Action masks in all of Gymnasium's forms, converted to one flag for each action index."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.spaces.base import Mask, Shape, to_numeric_array

_EITHER_VALUE = 2  # In a MultiBinary mask, where 0 and 1 force that value.


def encode_mask(mask: Any, counts: list[int], shape: Shape, is_binary: bool) -> Mask:
    """`counts` has the value count of each axis, and `shape` is the shape of an action."""
    if shape and (axis_masks := _split_by_axis(mask, counts, shape)):
        per_axis = _combine_axes(axis_masks)
        if isinstance(mask, np.ndarray) and mask.shape == tuple(counts):
            _check_unambiguous(mask, per_axis, counts)
        return per_axis
    try:
        array = to_numeric_array(mask)
    except ValueError:
        raise ValueError(_describe_forms(f"{mask!r:.60}", counts)) from None
    if is_binary and array.shape == shape:
        if not np.isin(array, (0, 1, _EITHER_VALUE)).all():
            raise ValueError(f"a MultiBinary mask should contain 0, 1 and 2, not {array.tolist()}")
        return _combine_axes([np.array([value != 1, value != 0]) for value in array.flat])
    dimensions = _drop_unit_axes(array.shape)
    is_joint = dimensions in (_drop_unit_axes([math.prod(counts)]), _drop_unit_axes(counts))
    if len(counts) > 1 and dimensions == [sum(counts)]:
        per_axis = _combine_axes(np.split(array.ravel(), np.cumsum(counts)[:-1]))
        if is_joint:
            _check_unambiguous(array, per_axis, counts)
        return per_axis
    if not is_joint:
        raise ValueError(_describe_forms(f"an array of shape {array.shape}", counts))
    return _to_flags(array)


def _drop_unit_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _to_flags(array: NDArray[Any]) -> Mask:
    # An additive mask, of 0 and minus infinity, would otherwise be read as its opposite.
    if array.itemsize > 1 and not (array >= 0).all():
        raise ValueError(f"a mask should contain 0 (forbidden) and 1 (allowed), not {array.min()}")
    return array.astype(np.bool_).ravel()


def _split_by_axis(mask: Any, counts: list[int], shape: Shape) -> list[NDArray[Any]] | None:
    """The mask of each axis, if `mask` is a sequence of those, flat or nested like `shape`."""
    items = [mask]
    for _ in shape:
        if not all(_is_sequence(item) for item in items):
            return None
        items = [child for item in items for child in item]
        if [len(item) if _is_vector(item) else None for item in items] == counts:
            return [to_numeric_array(item) for item in items]
    return None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_vector(value: Any) -> bool:
    return _is_sequence(value) and not any(map(_is_sequence, value))


def _combine_axes(axis_masks: Sequence[NDArray[Any]]) -> Mask:
    combined: Mask = functools.reduce(np.logical_and.outer, map(_to_flags, axis_masks))
    return combined.ravel()


def _check_unambiguous(array: NDArray[Any], per_axis: Mask, counts: list[int]) -> None:
    joint = _to_flags(array)
    if not np.array_equal(joint, per_axis):
        first, second = (np.argwhere(flags.reshape(counts)).tolist() for flags in (per_axis, joint))
        raise ValueError(
            f"the mask {array.tolist()} is ambiguous: as a mask for each axis it allows {first}, "
            f"and as a mask of all combinations it allows {second}; give a tuple with one array "
            f"for each axis, or use Discrete({len(joint)}) to mask combinations"
        )


def _describe_forms(actual: str, counts: list[int]) -> str:
    forms = f"{math.prod(counts)} entries, one for each action"
    if len(counts) > 1:
        forms += f", or one array for each axis, of sizes {counts}"
    return f"a mask should have {forms}, but it is {actual}"
