"""A stream that demonstrates. Each message is on disk before its reply."""

import asyncio
from collections.abc import Awaitable, Callable

import numpy as np
from pydantic import BaseModel, TypeAdapter

from watchlearn import spec_files
from watchlearn.errors import InvalidInput, InvalidStep
from watchlearn.models.base import Name, parse
from watchlearn.models.spaces import Spaces
from watchlearn.v1 import control_pb2 as wire
from watchlearn_server.buffers.demonstrations import Demonstrations
from watchlearn_server.buffers.replay import allocate_actions
from watchlearn_server.control.codec import decode_observations, get_action_values
from watchlearn_server.control.step_batch import describe_non_finite, replace_non_finite
from watchlearn_server.control.streams import WriteThroughStream
from watchlearn_server.control.wire_actions import create_wire_actions, describe_non_member
from watchlearn_server.jit import Array, derive_seed
from watchlearn_server.store.datasets import DatasetStore, DatasetUpdate

Notify = Callable[[str], Awaitable[None]]


class DemonstratorState(BaseModel):
    """The stream's state: its latest episode, which a refused step cuts into segments."""

    sequence: int = 0
    reply: str = ""
    closed: bool = False
    pieces: dict[int, int] = {}  # Each segment's number in the dataset, and its length.
    current: int | None = None


class DemonstratingStream(WriteThroughStream):
    def __init__(self, store: DatasetStore, stream_id: str, opening: wire.Open, notify: Notify):
        """It blocks on Redis."""
        self._store, self._notify = store, notify
        self.dataset = parse(TypeAdapter(Name), opening.demonstrate.dataset, "dataset")
        given = spec_files.decode(opening.demonstrate.spaces.encode(), is_json=True)
        self._spaces = parse(TypeAdapter(Spaces), given, "spaces")
        self._generation, self._stored_spaces = store.ensure(self.dataset, self._spaces, "spaces")
        stored = store.get_stream_state(self.dataset, stream_id)
        self._state = (
            DemonstratorState.model_validate_json(stored)
            if stored
            else DemonstratorState(sequence=opening.resume_after)
        )
        super().__init__(stream_id, self._state.sequence, self._state.reply)
        self.closed = self._state.closed
        self._steps, self._discarded = (
            Demonstrations.create_empty(self._stored_spaces),
            dict[int, int](),
        )

    def apply(self, request: wire.Request, kind: str | None) -> wire.Reply:
        state = self._state
        if kind == "show":
            if request.show.starts_episode:
                state.pieces, state.current = {}, None
            current, state.current = state.current, None  # It stays so if the steps are refused.
            observations, actions = self._decode_steps(request.show)
            state.current = current or derive_seed(self.id, request.sequence) >> 11
            state.pieces[state.current] = state.pieces.get(state.current, 0) + len(actions)
            self._steps = Demonstrations(
                observations, actions, np.full(len(actions), state.current)
            )
        elif kind == "discard":
            self._discarded, state.pieces, state.current = state.pieces, {}, None
        elif kind == "close":
            self.closed = state.closed = True
        else:
            raise InvalidInput("a stream that demonstrates takes Show, Discard and Close")
        return wire.Reply()

    def _decode_steps(self, show: wire.Show) -> tuple[Array, Array]:
        spaces, wire_actions = self._spaces, create_wire_actions(self._spaces)
        values, row_size = (
            get_action_values(show, spaces.action.is_continuous),
            spaces.action.row_size,
        )
        if not values or len(values) % row_size:
            message = f"there are {len(values)} values, and should be {row_size} for each step"
            raise InvalidStep.at("actions", message)
        value_rows = np.reshape(values, (-1, row_size))
        shape = len(value_rows), spaces.observation.size
        observations = decode_observations(show.observations, shape, spaces.observation_dtype)
        for step in np.flatnonzero(~np.isfinite(observations).all(axis=1)).tolist():
            index = replace_non_finite(observations[step], spaces.observation.get_replacements())
            if index >= 0:
                message = describe_non_finite(observations[step, index])
                raise InvalidStep.at(f"observations[{step}][{index}]", message)
        try:
            observations = self._stored_spaces.convert_rows(observations, spaces)
        except ValueError as error:
            raise InvalidStep.at("observations", str(error)) from None
        actions = allocate_actions(spaces, len(value_rows))
        for step, (row, action) in enumerate(zip(value_rows, actions, strict=True)):
            if not wire_actions.decode(row, action):
                raise InvalidStep.at(f"actions[{step}]", describe_non_member(spaces, row))
        return observations, actions

    async def write(self, reply: str) -> None:
        self._state.sequence, self._state.reply = self.sequence, reply
        state = self._state.model_dump_json().encode()
        entry = DatasetUpdate(
            self.id, self.sequence, state, self._stored_spaces, self._steps, self._discarded
        )
        await asyncio.to_thread(self._store.append, self.dataset, self._generation, entry)
        self._steps, self._discarded = Demonstrations.create_empty(self._stored_spaces), {}
        await self._notify(self.dataset)
