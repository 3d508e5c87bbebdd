"""Continuous actions. An agent's row has each component scaled to [-1, 1]."""

from __future__ import annotations

import functools
import math
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from watchlearn.models.spaces.base import (
    ActionSpace,
    FiniteReal,
    Float64Array,
    Mask,
    NumericDtype,
    Rows,
    Shape,
    ShapeField,
)

_RANGE_TOLERANCE = 1e-6


class Bounds:
    """The values of a dtype that lie between `low` and `high`, for each component."""

    def __init__(self, low: list[float], high: list[float], dtype: str) -> None:
        self.dtype = np.dtype(dtype)
        self.is_integer = self.dtype.kind != "f"
        self.low, self.high = self._round_up(np.array(low)), 0.0 - self._round_up(-np.array(high))
        if self.is_integer:
            limits = np.iinfo(self.dtype) if self.dtype.kind != "b" else None
            smallest, largest = (limits.min, limits.max) if limits else (0, 1)
            if float(self.low.min()) < smallest or float(self.high.max()) > largest:
                raise ValueError(f"low and high should be within the range of {dtype}")
        if (np.array(low) > high).any():
            raise ValueError("low should not be above high")
        if (is_empty := self.low > self.high).any():
            if self.is_integer:
                raise ValueError("there should be an integer between low and high")
            # The bounds are closer than the precision of the dtype.
            self.low[is_empty] = self.high[is_empty] = np.array(low, self.dtype)[is_empty]
        self.center, self.radius = (self.high + self.low) / 2, (self.high - self.low) / 2

    def _round_up(self, values: Float64Array) -> Float64Array:
        if self.is_integer:
            return np.ceil(values)
        with np.errstate(over="ignore"):
            rounded = values.astype(self.dtype)
            successors = np.nextafter(rounded, self.dtype.type(np.inf))
        return np.where(rounded < values, successors, rounded).astype(np.float64)

    def clip(self, commands: NDArray[Any]) -> Float64Array:
        """The nearest values within the bounds."""
        clipped: Float64Array = np.minimum(np.maximum(commands, self.low), self.high)
        return np.rint(clipped) if self.is_integer else clipped

    def validate(self, commands: NDArray[Any]) -> Float64Array:
        """Clips rounding error. Raises ValueError for a command that is further out."""
        clipped = self.clip(commands)
        if (clipped == commands).all():
            return clipped
        dtypes = [dtype for dtype in (self.dtype, commands.dtype) if dtype.kind == "f"]
        epsilon = max((float(np.finfo(dtype).eps) for dtype in dtypes), default=0.0)
        tolerance = 2 * epsilon * np.abs(clipped)
        if not self.is_integer:
            tolerance += _RANGE_TOLERANCE * self.radius
        for index in np.argwhere(~(np.abs(commands - clipped) <= tolerance)):
            component, kind = index[-1], "an integer" if self.is_integer else "a number"
            raise ValueError(
                f"component {component} of the action is {commands[tuple(index)]}, and should be "
                f"{kind} from {self.low[component]:g} to {self.high[component]:g}"
            )
        return clipped

    def contains(self, other: Bounds) -> bool:
        margin = _RANGE_TOLERANCE * self.radius
        return bool(((self.low - margin <= other.low) & (other.high <= self.high + margin)).all())

    def describe(self) -> str:
        return f"from {_format_bound(self.low)} to {_format_bound(self.high)}"


def _format_bound(bound: Float64Array) -> str:
    if (bound == bound[0]).all():
        return f"{bound[0]:.7g}"
    return f"[{', '.join(f'{value:.7g}' for value in bound)}]"


class BoxActions(ActionSpace):
    """Arrays with finite bounds. `low` and `high` are flattened row by row."""

    is_continuous: ClassVar[bool] = True
    row_dtype: ClassVar[Any] = np.float32

    low: Annotated[list[FiniteReal], Field(min_length=1, max_length=10_000)]
    high: Annotated[list[FiniteReal], Field(min_length=1, max_length=10_000)]
    shape: ShapeField | None = None
    """The default is a vector."""
    dtype: NumericDtype = "float32"
    """Actions of an integer dtype are rounded."""

    @model_validator(mode="after")
    def _check_consistent(self) -> BoxActions:
        if not len(self.low) == len(self.high) == math.prod(self.action_shape):
            raise ValueError("low, high and shape should all have the same size")
        Bounds(self.low, self.high, self.dtype)
        return self

    @functools.cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.low, self.high, self.dtype)

    @property
    def n(self) -> int:
        return 0

    @property
    def start(self) -> int:
        return 0

    @property
    def action_shape(self) -> Shape:
        return (len(self.low),) if self.shape is None else tuple(self.shape)

    @property
    def row_size(self) -> int:
        return len(self.low)

    @property
    def command_size(self) -> int:
        return len(self.low)

    def describe(self) -> str:
        return f"{self.dtype} Box{self.action_shape} {self.bounds.describe()}"

    def to_commands(self, values: Any, leading: Shape = ()) -> Float64Array:
        return self.bounds.validate(self._flatten_actions(values, leading))

    def encode_actions(self, values: Any, leading: Shape = ()) -> Rows:
        bounds = self.bounds
        offsets = self.to_commands(values, leading) - bounds.center
        scaled = offsets / np.where(bounds.radius > 0, bounds.radius, 1)
        return np.asarray(scaled.clip(-1, 1), np.float32)

    def decode_actions(self, rows: Any) -> NDArray[Any]:
        """Values outside [-1, 1] are clipped, and NaN gives the middle of the range."""
        bounds = self.bounds
        scaled = np.minimum(np.maximum(rows, -1.0), 1.0)
        scaled[np.isnan(scaled)] = 0
        commands = bounds.clip(bounds.center + bounds.radius * scaled)
        return commands.astype(bounds.dtype).reshape(scaled.shape[:-1] + self.action_shape)

    def encode_mask(self, mask: Any) -> Mask:
        raise ValueError("a mask applies only to discrete actions, and these are continuous")
