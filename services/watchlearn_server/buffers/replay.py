"""The replay buffer: a ring of transitions for off-policy learning."""

from typing import Any, NamedTuple

import numpy as np

from watchlearn.models.spaces import Spaces
from watchlearn_server.buffers.frames import FrameStorage, get_stack_size
from watchlearn_server.jit import (
    Array,
    BoolArray,
    IntArray,
    Record,
    RecordArray,
    copy_into,
    jit_struct,
    stored_as,
)
from watchlearn_server.state_tree import Ring, Scope, Scoped, State

NO_OUTPUT = -1


class Transition(Record):
    """The scalars of a transition, which may span several steps."""

    reward: float = stored_as("reward")  # The discounted sum over those steps.
    discount: float = stored_as("discount")  # Of the next state's value. Zero after termination.
    # A second Q-network output with the same TD target (SLDRL's enact), or NO_OUTPUT.
    extra_output: int = stored_as("extra_output")


class CachedValue(Record):
    """A next state's value under a target network, valid until the next target update."""

    value: np.float32 = np.float32(0)
    target_version: np.int32 = np.int32(0)  # From 1. Zero means that nothing is cached.


def allocate_observations(spaces: Spaces, *shape: int) -> Array:
    """Rows in the most compact dtype that holds them: bytes for pixels."""
    return np.zeros((*shape, spaces.observation.size), spaces.storage)


def allocate_actions(spaces: Spaces, *shape: int) -> Array:
    return np.zeros((*shape, spaces.action.row_size), spaces.action.row_dtype)


@jit_struct
class ArrayStorage(NamedTuple):
    """The two observations of each transition, in full."""

    observations: Array
    next_observations: Array

    @staticmethod
    def create(capacity: int, spaces: Spaces) -> ArrayStorage:
        return ArrayStorage(*(allocate_observations(spaces, capacity) for _ in range(2)))

    def get_columns(self) -> State:
        """The saved arrays that have a row for each transition."""
        return {"observations": self.observations, "next_observations": self.next_observations}

    def get_state(self) -> State:
        return {}

    def store(self, row: int, oldest_row: int, observation: Array, next_observation: Array) -> None:
        copy_into(observation, self.observations[row])
        copy_into(next_observation, self.next_observations[row])


@jit_struct
class ReplayBuffer(NamedTuple):
    rows_written: IntArray  # One element.
    storage: ArrayStorage | FrameStorage
    observations: Any  # This and `next_observations` are the storage's, and take one row index.
    actions: Array
    transitions: RecordArray[Transition]
    next_observations: Any
    next_masks: BoolArray
    next_values: RecordArray[CachedValue]

    @staticmethod
    def create(capacity: int, spaces: Spaces, mask_size: int) -> ReplayBuffer:
        storage_class = FrameStorage if get_stack_size(spaces) > 1 else ArrayStorage
        storage = storage_class.create(capacity, spaces)
        return ReplayBuffer(
            np.zeros(1, np.int64),
            storage,
            storage.observations,
            allocate_actions(spaces, capacity),
            Transition.create_array(capacity),
            storage.next_observations,
            np.zeros((capacity, mask_size), np.bool_),
            CachedValue.create_array(capacity),
        )

    def get_state(self) -> Scoped:
        columns = {
            **self.storage.get_columns(),
            "actions": self.actions,
            "transitions": self.transitions,
            "next_masks": self.next_masks,
        }
        return Scoped(Scope.REPLAY, {"": Ring(self.rows_written, columns), "frames": self.storage})

    def get_size(self) -> int:
        return min(int(self.rows_written[0]), len(self.actions))

    def add(
        self,
        observation: Array,
        action: Array,
        transition: Transition,
        next_observation: Array,
        next_mask: BoolArray,
    ) -> None:
        capacity = len(self.actions)
        row = self.rows_written[0] % capacity
        self.rows_written[0] += 1
        oldest_row = self.rows_written[0] % capacity if self.rows_written[0] > capacity else 0
        self.storage.store(row, oldest_row, observation, next_observation)
        copy_into(action, self.actions[row])
        copy_into(next_mask, self.next_masks[row])
        stored = self.transitions[row]
        stored.reward, stored.discount = transition.reward, transition.discount
        stored.extra_output = transition.extra_output
        self.next_values[row].target_version = np.int32(0)

    def move_from(self, source: ReplayBuffer) -> None:
        """Adds the transitions of `source`, which must not have wrapped around, and empties it."""
        for row in range(source.get_size()):
            self.add(
                source.observations[row],
                source.actions[row],
                source.transitions[row],
                source.next_observations[row],
                source.next_masks[row],
            )
        source.rows_written[0] = 0

    def invalidate_next_values(self) -> None:
        for row in range(self.get_size()):
            self.next_values[row].target_version = np.int32(0)
