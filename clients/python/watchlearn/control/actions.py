"""Conversion between an environment's actions and their values in the step protocol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.spaces import BoxActions, Discrete, DiscreteActions, Spaces
from watchlearn.models.spaces.base import ActionSpace, Mask


@dataclass(frozen=True)
class MaskIntersection:
    """The masks of one environment from several sources. With none, every action is allowed."""

    masks: Sequence[Any]


class WireActions:
    """Each environment's action takes `width` consecutive values of the message field `field`."""

    field = "actions"
    width = 1
    placeholder: list[Any]
    """The values of some valid action."""
    _space: ActionSpace

    def decode_one(self, values: list[Any], env_index: int) -> Any:
        raise NotImplementedError

    def decode_batch(self, values: list[Any]) -> NDArray[Any]:
        raise NotImplementedError

    def encode(self, actions: Any, leading: tuple[int, ...]) -> list[Any]:
        """Raises ValueError or TypeError for an action outside the space."""
        raise NotImplementedError

    def encode_override(self, actions: Any, leading: tuple[int, ...]) -> list[Any]:
        """Like `encode`, but it may leave the range check to the server."""
        return self.encode(actions, leading)

    def encode_mask(self, mask: Any) -> Mask:
        return self._space.encode_mask(mask)


class _IndexedActions(WireActions):
    def __init__(self, space: DiscreteActions) -> None:
        self._space, self._choices = space, space.list_actions()
        self.placeholder = [0]

    def decode_one(self, values: list[Any], env_index: int) -> Any:
        return self._choices[values[env_index], ...].copy()

    def decode_batch(self, values: list[Any]) -> NDArray[Any]:
        return self._choices[values]

    def encode(self, actions: Any, leading: tuple[int, ...]) -> list[Any]:
        indices = self._space.encode_actions(actions, leading)
        return list((indices.ravel() + self.placeholder[0]).tolist())

    def encode_mask(self, mask: Any) -> Mask:
        if not isinstance(mask, MaskIntersection):
            return super().encode_mask(mask)
        allowed = np.ones(len(self._choices), np.bool_)
        for each in mask.masks:
            allowed &= self.encode_mask(each)
        return allowed


class _IntegerActions(_IndexedActions):
    """A Discrete action is transmitted as itself."""

    def __init__(self, space: Discrete) -> None:
        super().__init__(space)
        self.placeholder = [space.start]

    def decode_one(self, values: list[Any], env_index: int) -> Any:
        return values[env_index]

    def decode_batch(self, values: list[Any]) -> NDArray[Any]:
        return np.array(values, self._choices.dtype)

    def encode_override(self, actions: Any, leading: tuple[int, ...]) -> list[Any]:
        array = np.asarray(actions)
        if array.dtype.kind in "iu" and array.shape == leading:
            return list(array.ravel().tolist())
        return self.encode(actions, leading)


class _ContinuousActions(WireActions):
    field = "continuous_actions"

    def __init__(self, space: BoxActions) -> None:
        self._space, self._dtype, self._shape = space, np.dtype(space.dtype), space.action_shape
        self.width = space.command_size
        self.placeholder = self.encode(space.decode_actions(np.zeros(self.width)), ())

    def decode_one(self, values: list[Any], env_index: int) -> Any:
        start = env_index * self.width
        action = np.array(values[start : start + self.width], self._dtype)
        return action if len(self._shape) == 1 else action.reshape(self._shape)

    def decode_batch(self, values: list[Any]) -> NDArray[Any]:
        return np.array(values, self._dtype).reshape(-1, *self._shape)

    def encode(self, actions: Any, leading: tuple[int, ...]) -> list[Any]:
        commands = self._space.to_commands(actions, leading)
        return list(commands.astype(self._dtype).astype(np.float64).ravel().tolist())


def create_wire_actions(spaces: Spaces) -> WireActions:
    space = spaces.action
    if isinstance(space, BoxActions):
        return _ContinuousActions(space)
    return _IntegerActions(space) if isinstance(space, Discrete) else _IndexedActions(space)
