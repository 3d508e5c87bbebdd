"""Compiled conversion between an agent's action rows and the step protocol's values."""

from typing import NamedTuple

import numpy as np

from watchlearn.models.spaces import BoxActions, Spaces
from watchlearn_server.environments.action_scaling import ActionScaler
from watchlearn_server.jit import Array, BoolArray, jit_struct

_ROUNDING = 1e-6  # Of an action that is scaled to [-1, 1].


@jit_struct
class DiscreteWireActions(NamedTuple):
    start: int
    action_count: int

    def allocate(self, env_count: int) -> Array:
        return np.zeros((env_count, 1), np.int64)

    def encode(self, action: Array, values: Array) -> None:
        values[0] = self.start + action[0]

    def decode(self, values: Array, action: Array) -> bool:
        """Returns whether the values are an action of the space."""
        action[0] = values[0] - self.start
        return bool(0 <= action[0] < self.action_count)

    def matches(self, values: Array, action: Array) -> bool:
        return bool(values[0] == self.start + action[0])

    def is_allowed(self, action: Array, mask: BoolArray) -> bool:
        return bool(mask[action[0]])

    def is_clipped(self, action: Array, selected: Array, previous: Array) -> bool:
        return False


@jit_struct
class ContinuousWireActions(NamedTuple):
    """`BoxActions.encode_actions` and `decode_actions`, for values in the environment's units."""

    scaler: ActionScaler
    tolerance: Array  # For the rounding of a client that has the action in the space's own dtype.

    def allocate(self, env_count: int) -> Array:
        return np.zeros((env_count, len(self.tolerance)))

    def encode(self, action: Array, values: Array) -> None:
        self.scaler.write_values(action, values)

    def decode(self, values: Array, action: Array) -> bool:
        for i in range(len(action)):
            low, high, value = self.scaler.low[i], self.scaler.high[i], values[i]
            is_in_bounds = low - self.tolerance[i] <= value <= high + self.tolerance[i]
            if not is_in_bounds or (self.scaler.is_integer and value != np.rint(value)):
                return False
            scaled = (2 * value - high - low) / (high - low) if high > low else 0.0
            action[i] = min(max(scaled, -1.0), 1.0)
        return True

    def matches(self, values: Array, action: Array) -> bool:
        is_match = True
        for i in range(len(action)):
            is_match &= abs(values[i] - self.scaler.get_value(action, i)) <= self.tolerance[i]
        return is_match

    def is_allowed(self, action: Array, mask: BoolArray) -> bool:
        return True

    def is_clipped(self, action: Array, selected: Array, previous: Array) -> bool:
        """Whether each component was only moved towards the centre, or to its previous value."""
        is_clipped = True
        for i in range(len(action)):
            low = min(selected[i], previous[i], 0.0) - _ROUNDING
            is_clipped &= low <= action[i] <= max(selected[i], previous[i], 0.0) + _ROUNDING
        return is_clipped


type WireActions = DiscreteWireActions | ContinuousWireActions


def create_wire_actions(spaces: Spaces) -> WireActions:
    if not isinstance(spaces.action, BoxActions):
        return DiscreteWireActions(spaces.action.start, spaces.action.n)
    bounds = spaces.action.bounds
    epsilon = 0 if bounds.is_integer else float(np.finfo(bounds.dtype).eps)
    tolerance = epsilon * np.maximum(np.abs(bounds.low), np.abs(bounds.high))
    return ContinuousWireActions(ActionScaler.create(spaces.action), tolerance)


def describe_non_member(spaces: Spaces, values: Array) -> str:
    if isinstance(spaces.action, BoxActions):
        return f"{values.tolist()} is not in {spaces.action.describe()}"
    return spaces.wire_actions.describe_non_member(values[0])
