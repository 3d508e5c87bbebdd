"""Demonstrating: by teleoperation, say, or from a scripted controller."""

from __future__ import annotations

from typing import Any

from watchlearn.control.actions import create_wire_actions
from watchlearn.control.connection import ConnectionOwner, StreamConnection
from watchlearn.errors import InvalidStep
from watchlearn.models.spaces import Spaces
from watchlearn.transport import Transport
from watchlearn.v1 import control_pb2 as wire


class Demonstrator(ConnectionOwner):
    """When a call returns, what it did is on disk and has reached the agents that watch."""

    def __init__(self, transport: Transport, dataset: str, spaces: Spaces) -> None:
        role = wire.Demonstrate(dataset=dataset, spaces=spaces.model_dump_json())
        self._connection = StreamConnection(transport, wire.Open(demonstrate=role))
        self._space, self._actions = spaces.observation, create_wire_actions(spaces)
        self._starts_episode = True

    def show(self, observation: Any, action: Any) -> None:
        """In this observation, the demonstrator took this action."""
        show, local_error = wire.Show(starts_episode=self._starts_episode), None
        self._starts_episode, field = False, "observation"
        try:
            show.observations = self._space.pack(observation, ())
            field = "action"
            getattr(show, self._actions.field).extend(self._actions.encode_override(action, ()))
        except (TypeError, ValueError) as error:
            # The incomplete message is still sent, so that the server records the gap.
            local_error = InvalidStep.at(field, str(error))
        try:
            self._connection.call(wire.Request(show=show))
        except InvalidStep as error:
            raise local_error or error from None

    def end_episode(self) -> None:
        self._starts_episode = True

    def discard(self) -> None:
        """Remove the episode shown last, whether or not it has ended."""
        self._starts_episode = True
        self._connection.call(wire.Request(discard=wire.Discard()))
