"""Conversion between Step and Reply messages and the arrays of a `StepBatch`.

The processor's caches go cold between two messages, and then each call into NumPy costs as much as
selecting an action. So this module copies through `struct` and memory views.
"""

import functools
import math
import struct
from typing import Any

import numpy as np

from watchlearn.errors import InvalidInput, InvalidStep
from watchlearn.v1 import control_pb2 as wire
from watchlearn_server.control.step_batch import StepBatch
from watchlearn_server.jit import Array


class MessageCodec:
    def __init__(self, batch: StepBatch) -> None:
        self._batch, count = batch, len(batch.statuses)
        self._is_continuous = batch.executed_values.dtype.kind == "f"
        self._pack_statuses = struct.Struct(f"{count}q").pack_into
        self._pack_rewards = struct.Struct(f"{count}d").pack_into
        action_format = f"{batch.executed_values.size}{'d' if self._is_continuous else 'q'}"
        self._pack_actions = struct.Struct(action_format).pack_into
        self._statuses, self._rewards = batch.statuses.data, batch.rewards.data
        self._executed_values = batch.executed_values.data
        self._reply_values = batch.reply_values.reshape(-1).data
        self._decisions, self._policy_version = (
            batch.reply_decisions.data,
            batch.policy_version.data,
        )
        self._observations = batch.observations.data.cast("B")
        self._masks = batch.masks.reshape(-1).data
        self._has_corrections = batch.has_corrections.data
        self._no_rewards, self._all_allowed = [math.nan] * count, b"\1" * len(self._masks)

    def decode_step(self, step: wire.Step) -> bool:
        """Returns whether the message says which actions were executed."""
        actions, observations = get_action_values(step, self._is_continuous), step.observations
        try:
            self._pack_statuses(self._statuses, 0, *step.statuses[:])
            if len(observations) == len(self._observations):
                self._observations[:] = observations
            else:
                rows = self._batch.observations
                rows[:] = decode_observations(observations, rows.shape, rows.dtype)
            self._pack_rewards(self._rewards, 0, *(step.rewards[:] or self._no_rewards))
            if actions:
                self._pack_actions(self._executed_values, 0, *actions)
            self._masks[:] = step.masks or self._all_allowed
        except struct.error, ValueError:
            raise self._describe_length_error(step, actions) from None
        self._has_corrections[0] = step.corrected
        return bool(actions)

    def _describe_length_error(self, step: wire.Step, actions: list[Any]) -> InvalidInput:
        count, action_size = len(self._statuses), self._batch.executed_values.size
        lengths = {
            "statuses": (len(step.statuses), count),
            "rewards": (len(step.rewards) or count, count),
            "actions": (len(actions) or action_size, action_size),
            "masks": (len(step.masks) or len(self._masks), len(self._masks)),
        }
        return next(
            InvalidStep.at(name, f"there are {actual} values, and should be {expected}")
            for name, (actual, expected) in lengths.items()
            if actual != expected
        )

    def encode_reply(self) -> wire.Reply:
        indices = b"" if self._is_continuous else self._reply_values.tobytes()
        reply = wire.Reply.FromString(_serialize_reply(self._decisions.tobytes(), indices))
        reply.policy_version = self._policy_version[0]
        if self._is_continuous:
            reply.continuous_actions.extend(self._reply_values.tolist())
        return reply


def get_action_values(message: wire.Step | wire.Show, is_continuous: bool) -> list[Any]:
    """Raises `InvalidStep` if they are in the field for the other kind of action."""
    if is_continuous and message.actions:
        raise InvalidStep.at("actions", "these actions are continuous; use continuous_actions")
    if not is_continuous and message.continuous_actions:
        raise InvalidStep.at("continuous_actions", "these actions are discrete; use actions")
    return message.continuous_actions[:] if is_continuous else message.actions[:]


def decode_observations(content: bytes, shape: tuple[int, ...], dtype: Any) -> Array:
    """From float32 values or, if `dtype` is float64, from those too. Raises `InvalidStep`."""
    size = math.prod(shape)
    for wire_dtype in np.dtype(np.float32), np.dtype(dtype):
        if len(content) == size * wire_dtype.itemsize:
            return np.frombuffer(content, wire_dtype).reshape(shape).astype(dtype)
    actual = len(content) / np.dtype(dtype).itemsize
    raise InvalidStep.at("observations", f"there are {actual:g} values, and should be {size}")


@functools.lru_cache(maxsize=128)
def _serialize_reply(decisions: bytes, actions: bytes) -> bytes:
    """Parsing lists is faster than building them, and one environment has few distinct replies."""
    lists: Any = np.frombuffer(decisions, np.int64).reshape(2, -1).tolist()
    reasons, teachers = lists
    indices = np.frombuffer(actions, np.int64).tolist()
    return wire.Reply(actions=indices, reasons=reasons, teachers=teachers).SerializeToString()
