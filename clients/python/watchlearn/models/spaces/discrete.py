"""Spaces of finitely many values. An observation is one-hot, and an action's row is its index."""

from __future__ import annotations

import functools
import math
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from watchlearn.models.base import Integer
from watchlearn.models.spaces import masks
from watchlearn.models.spaces.base import (
    ActionSpace,
    FiniteReal,
    Float64Array,
    IntegerDtype,
    Mask,
    NumericDtype,
    ObservationSpace,
    Rows,
    Shape,
    ShapeField,
    check_shape,
    to_numeric_array,
)
from watchlearn.models.spaces.continuous import Bounds
from watchlearn.models.spaces.simple import NO_INDEX

Indices = NDArray[np.int64]
ValueCount = Annotated[Integer, Field(ge=1, le=100_000)]
Start = Annotated[Integer, Field(gt=-(2**30), lt=2**30)]


class _ActionTable:
    """Hides a cached array from the comparison of two models."""

    def __init__(self, actions: NDArray[Any]) -> None:
        self.actions = actions


class DiscreteActions(ActionSpace):
    """Every combination of the values of some axes. The last axis changes fastest."""

    is_continuous: ClassVar[bool] = False
    row_dtype: ClassVar[Any] = np.int64
    omitted_defaults = ("dtype",)

    @property
    def counts(self) -> list[int]:
        """The number of values of each axis."""
        raise NotImplementedError

    def get_axis_values(self) -> list[NDArray[Any]]:
        """In ascending order, with the dtype of the space."""
        raise NotImplementedError

    @property
    def row_size(self) -> int:
        return 1

    @property
    def command_size(self) -> int:
        return len(self.counts)

    @property
    def is_multi_binary(self) -> bool:
        return False

    def commands(self) -> NDArray[Any]:
        """[action index, axis]"""
        grids = np.meshgrid(*self.get_axis_values(), indexing="ij")
        return np.stack(grids, -1).reshape(-1, self.command_size)

    def list_actions(self) -> NDArray[Any]:
        """The action of each index, with the dtype and shape of the space."""
        return self.commands().reshape(-1, *self.action_shape)

    @functools.cached_property
    def _table(self) -> _ActionTable:
        return _ActionTable(self.list_actions())

    def _find_on_axis(self, axis_values: NDArray[Any], values: Float64Array) -> Indices:
        first, last = int(axis_values[0]), int(axis_values[-1])
        is_member = (values == np.rint(values)) & (first <= values) & (values <= last)
        return np.where(is_member, values - first, NO_INDEX).astype(np.int64)

    def index(self, commands: Any) -> Indices:
        """The action index of each command, or NO_INDEX."""
        table = np.asarray(commands, np.float64).reshape(-1, self.command_size)
        columns = zip(self.get_axis_values(), table.T, strict=True)
        axis_indices = np.array([self._find_on_axis(axis, values) for axis, values in columns])
        indices = np.ravel_multi_index(tuple(axis_indices), self.counts, mode="clip")
        return np.where((axis_indices == NO_INDEX).any(axis=0), NO_INDEX, indices)

    def to_commands(self, values: Any, leading: Shape = ()) -> Float64Array:
        commands = self._flatten_actions(values, leading)
        for command in commands.reshape(-1, self.command_size)[self.index(commands) == NO_INDEX]:
            raise ValueError(self.describe_non_member(command.squeeze()))
        return commands.astype(np.float64)

    def encode_actions(self, values: Any, leading: Shape = ()) -> Rows:
        return self.index(self.to_commands(values, leading)).reshape(*leading, 1)

    def decode_actions(self, rows: Any) -> NDArray[Any]:
        indices, actions = np.asarray(rows)[..., 0], self._table.actions
        if ((indices < 0) | (indices >= len(actions))).any():
            raise ValueError(f"action indices should be from 0 to {len(actions) - 1}: {indices}")
        decoded: NDArray[Any] = actions.take(indices, axis=0)
        return decoded

    def encode_mask(self, mask: Any) -> Mask:
        return masks.encode_mask(mask, self.counts, self.action_shape, self.is_multi_binary)

    def describe_non_member(self, value: object) -> str:
        """The error message for a value outside the space."""
        ranges = " by ".join(f"{axis[0]:g} to {axis[-1]:g}" for axis in self.get_axis_values())
        return f"{value} is not one of {ranges}"


class _IntegerSpace(ObservationSpace, DiscreteActions):
    """Consecutive integers on each axis, as an observation or as an action."""

    kind: ClassVar[str] = "one_hot"

    @property
    def first_values(self) -> list[int]:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def columns(self) -> int:
        return len(self.counts)

    def _create_ranges(self, dtype: str) -> list[NDArray[Any]]:
        pairs = zip(self.first_values, self.counts, strict=True)
        return [np.arange(first, first + count).astype(dtype) for first, count in pairs]

    def _check_dtype(self, dtype: str) -> None:
        limits = np.iinfo(dtype)
        for first, count in zip(self.first_values, self.counts, strict=True):
            if first < limits.min or first + count - 1 > limits.max:
                raise ValueError(f"{dtype} cannot hold {first} to {first + count - 1}")

    def from_columns(self, table: NDArray[Any]) -> Rows:
        counts = np.array(self.counts)
        offsets = table - np.array(self.first_values, np.float64)
        is_member = (offsets >= 0) & (offsets < counts) & (offsets == np.rint(offsets))
        if not is_member.all():
            raise ValueError(self.describe_non_member(table[~is_member.all(axis=1)][0].squeeze()))
        rows = np.zeros((len(table), self.size), np.float32)
        rows[
            np.arange(len(table))[:, None], offsets.astype(np.int64) + counts.cumsum() - counts
        ] = 1
        return rows

    def encode(self, values: Any, leading: Shape = ()) -> Rows:
        array = check_shape(to_numeric_array(values), (*leading, *self.action_shape))
        return self.from_columns(array.reshape(-1, self.columns)).reshape(*leading, self.size)


class Discrete(_IntegerSpace):
    """The integers from `start` to `start + n - 1`."""

    n: ValueCount
    start: Start = 0
    dtype: IntegerDtype = "int64"
    """The dtype of actions."""

    @model_validator(mode="after")
    def _check_consistent(self) -> Discrete:
        self._check_dtype(self.dtype)
        return self

    @property
    def counts(self) -> list[int]:
        return [self.n]

    @property
    def first_values(self) -> list[int]:
        return [self.start]

    @property
    def action_shape(self) -> Shape:
        return ()

    def describe(self) -> str:
        return f"Discrete({self.n}, start={self.start})" if self.start else f"Discrete({self.n})"

    def get_axis_values(self) -> list[NDArray[Any]]:
        return self._create_ranges(self.dtype)

    def encode(self, values: Any, leading: Shape = ()) -> Rows:
        is_scalar = not leading and isinstance(values, int | np.integer)
        if is_scalar and 0 <= (index := int(values) - self.start) < self.n:
            row = np.zeros(self.n, np.float32)
            row[index] = 1
            return row
        return super().encode(values, leading)


class _ArrayActions(DiscreteActions):
    """Actions that are arrays. The step protocol transmits their indices."""

    shape: ShapeField | None = None
    """The default is a vector."""

    @property
    def n(self) -> int:
        return math.prod(self.counts)

    @property
    def start(self) -> int:
        return 0

    @property
    def action_shape(self) -> Shape:
        return (len(self.counts),) if self.shape is None else tuple(self.shape)

    def _check_lengths(self, *lists: list[Any] | None) -> None:
        if {len(each) for each in lists if each is not None} != {math.prod(self.action_shape)}:
            raise ValueError("its lists and its shape should all have the same size")


class MultiDiscrete(_IntegerSpace, _ArrayActions):
    """Several Discrete values at once."""

    nvec: Annotated[list[ValueCount], Field(min_length=1, max_length=10_000)]
    starts: list[Start] | None = None
    dtype: IntegerDtype = "int64"
    """The dtype of actions."""

    @model_validator(mode="after")
    def _check_consistent(self) -> MultiDiscrete:
        self._check_lengths(self.nvec, self.starts)
        self._check_dtype(self.dtype)
        return self

    @property
    def counts(self) -> list[int]:
        return self.nvec

    @property
    def first_values(self) -> list[int]:
        return self.starts or [0] * len(self.nvec)

    @property
    def is_multi_binary(self) -> bool:
        """The description of a Gymnasium MultiDiscrete always has `starts`."""
        return self.starts is None and set(self.nvec) == {2}

    def describe(self) -> str:
        start = f", start={self.starts}" if any(self.first_values) else ""
        return f"MultiDiscrete({np.reshape(self.nvec, self.action_shape).tolist()}{start})"

    def get_axis_values(self) -> list[NDArray[Any]]:
        return self._create_ranges(self.dtype)


class Bins(_ArrayActions):
    """A Box, discretized to `bins` evenly spaced values from `low` to `high` on each axis."""

    low: list[FiniteReal]
    high: list[FiniteReal]
    bins: Annotated[list[Annotated[ValueCount, Field(ge=2)]], Field(min_length=1, max_length=100)]
    dtype: NumericDtype = "float32"
    """The values are rounded for an integer dtype."""

    @model_validator(mode="after")
    def _check_consistent(self) -> Bins:
        self._check_lengths(self.low, self.high, self.bins)
        Bounds(self.low, self.high, self.dtype)
        return self

    @functools.cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.low, self.high, self.dtype)

    @property
    def counts(self) -> list[int]:
        return self.bins

    def describe(self) -> str:
        return f"Box{self.action_shape} {self.bounds.describe()} with bins {self.bins}"

    def get_axis_values(self) -> list[NDArray[Any]]:
        bounds, axes = self.bounds, []
        for i, count in enumerate(self.bins):
            values = np.linspace(self.low[i], self.high[i], count)
            values = np.rint(values) if bounds.is_integer else values
            axes.append(values.clip(bounds.low[i], bounds.high[i]).astype(self.dtype))
        return axes

    def to_commands(self, values: Any, leading: Shape = ()) -> Float64Array:
        return self.bounds.validate(self._flatten_actions(values, leading))

    def _find_on_axis(self, axis_values: NDArray[Any], values: Float64Array) -> Indices:
        """The nearest value, even for a command outside the bounds."""
        axis = axis_values.astype(np.result_type(axis_values.dtype, np.float32))
        nearest = np.searchsorted((axis[1:] + axis[:-1]) / 2, values)
        return np.where(np.isfinite(values), nearest, NO_INDEX)
