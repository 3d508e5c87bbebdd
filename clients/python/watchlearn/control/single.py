"""Driving one environment."""

from __future__ import annotations

import enum
from typing import Any, SupportsFloat

from numpy.typing import ArrayLike

from watchlearn.control.connection import ConnectionOwner
from watchlearn.control.vector import Decision, VectorControl
from watchlearn.v1 import control_pb2 as wire


class _Hold(enum.Enum):
    HOLD = "hold"


HOLD = _Hold.HOLD
"""In place of an action, only with `can_hold`: stand still, then call `hold`."""


class Control(ConnectionOwner):
    def __init__(self, vector: VectorControl) -> None:
        self._vector, self._connection = vector, vector._connection
        self._observation: Any = None
        self._mask: ArrayLike | None = None

    def reset(self, observation: Any, mask: ArrayLike | None = None) -> Any:
        """Start an episode, and get its first action. One still going counts as truncated."""
        return self._exchange(wire.STATUS_START, observation, None, mask, None)

    def step(
        self,
        observation: Any,
        reward: SupportsFloat,
        terminated: bool = False,
        truncated: bool = False,
        mask: ArrayLike | None = None,
        action: Any = None,
        corrected: bool = True,
    ) -> Any:
        """Report what the last action led to, and get the next: None once the episode is over.

        `mask` says which actions are allowed next. `action` is the one really taken, if not ours.
        It counts as an operator's correction, unless `corrected` is false.
        """
        if action is None and self._vector.reasons[0] == wire.REASON_WATCHING:
            raise self._vector.reject_step(
                "action", "the agent asked to hold: call hold, or give it"
            )
        status = wire.STATUS_TRUNCATED if truncated else wire.STATUS_RUNNING
        status = wire.STATUS_TERMINATED if terminated else status
        return self._exchange(status, observation, [reward], mask, action, corrected)

    def hold(self) -> Any:
        """The environment stood still, as `HOLD` asked. Gives an action, or `HOLD` again."""
        return self._exchange(wire.STATUS_HELD, self._observation, None, self._mask, None)

    def _exchange(
        self,
        status: int,
        observation: Any,
        rewards: Any,
        mask: Any,
        action: Any,
        corrected: bool = False,
    ) -> Any:
        vector, self._observation, self._mask = self._vector, observation, mask
        vector.exchange(
            [status], observation, rewards, None if mask is None else [mask], action, corrected
        )
        if (reason := vector.reasons[0]) == wire.REASON_NONE:
            return None
        return HOLD if reason == wire.REASON_WATCHING else vector.action(0)

    @property
    def decision(self) -> Decision:
        """Why the last action was chosen."""
        return self._vector.decision(0)

    @property
    def trust(self) -> list[float]:
        """A `trust` agent's trust in each of its teachers, from 0 to 1."""
        return self._vector.trust

    @property
    def missed(self) -> int:
        """Steps that took the fallback."""
        return self._vector.missed

    @property
    def dropped(self) -> int:
        """Steps that were never sent, because the backlog was full."""
        return self._vector.dropped
