"""The rollout buffer: on-policy transitions of any number of environments, in arrival order."""

from typing import NamedTuple

import numpy as np

from watchlearn.models.spaces import Spaces
from watchlearn_server.buffers.replay import allocate_actions, allocate_observations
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
from watchlearn_server.state_tree import Ring, Scope, Scoped

NO_POSITION = -1


class RolloutStep(Record):
    reward: float = stored_as("reward")
    discount: float = stored_as("discount")  # Of the next state's value. Zero after termination.
    previous_position: int = stored_as("previous")  # Of its trajectory, or NO_POSITION.


@jit_struct
class RolloutBuffer(NamedTuple):
    """A ring, in which a position counts all rows ever written. The rollout starts at `start`."""

    rows_written: IntArray  # One element, as is `start`.
    start: IntArray
    observations: Array
    masks: BoolArray
    actions: Array
    steps: RecordArray[RolloutStep]
    next_observations: Array

    @staticmethod
    def create(capacity: int, spaces: Spaces) -> RolloutBuffer:
        return RolloutBuffer(
            np.zeros(1, np.int64),
            np.zeros(1, np.int64),
            allocate_observations(spaces, capacity),
            np.zeros((capacity, spaces.action.n), np.bool_),
            allocate_actions(spaces, capacity),
            RolloutStep.create_array(capacity),
            allocate_observations(spaces, capacity),
        )

    def get_state(self) -> Scoped:
        columns = {
            "observations": self.observations,
            "masks": self.masks,
            "actions": self.actions,
            "steps": self.steps,
            "next_observations": self.next_observations,
        }
        return Scoped(Scope.RUN, {"start": self.start, "rows": Ring(self.rows_written, columns)})

    def get_size(self) -> int:
        return int(self.rows_written[0] - self.start[0])

    def get_row(self, index: int) -> int:
        """Of the rollout's step at this index."""
        return int((self.start[0] + index) % len(self.steps))

    def get_previous_index(self, index: int) -> int:
        """Of the step before this one in its trajectory. Negative if the rollout has none."""
        return int(self.steps[self.get_row(index)].previous_position - self.start[0])

    def add(
        self,
        observation: Array,
        mask: BoolArray,
        action: Array,
        reward: float,
        discount: float,
        next_observation: Array,
        previous_position: int,
    ) -> int:
        """Returns the step's position. If the buffer is full, the oldest step is dropped."""
        position = int(self.rows_written[0])
        row = position % len(self.steps)
        self.rows_written[0] += 1
        self.start[0] = max(self.start[0], self.rows_written[0] - len(self.steps))
        copy_into(observation, self.observations[row])
        copy_into(mask, self.masks[row])
        copy_into(action, self.actions[row])
        copy_into(next_observation, self.next_observations[row])
        step = self.steps[row]
        step.reward, step.discount, step.previous_position = reward, discount, previous_position
        return position

    def clear(self) -> None:
        self.start[0] = self.rows_written[0]
