"""Compiled conversion of continuous actions from [-1, 1] to the environment's units."""

import math
from typing import NamedTuple

import numpy as np

from watchlearn.models.spaces import BoxActions
from watchlearn_server.jit import Array, jit_struct


@jit_struct
class ActionScaler(NamedTuple):
    """Computes the values of `BoxActions.decode_actions`, as float64."""

    low: Array
    high: Array
    is_integer: bool

    @staticmethod
    def create(space: BoxActions) -> ActionScaler:
        return ActionScaler(space.bounds.low, space.bounds.high, space.bounds.is_integer)

    def get_value(self, action: Array, i: int) -> float:
        low, high = self.low[i], self.high[i]
        scaled = 0.0 if math.isnan(action[i]) else min(max(action[i], -1.0), 1.0)
        value: float = min(max((high + low) / 2 + (high - low) / 2 * scaled, low), high)
        return np.rint(value) if self.is_integer else value

    def write_values(self, action: Array, values: Array) -> None:
        for i in range(len(action)):
            values[i] = self.get_value(action, i)
