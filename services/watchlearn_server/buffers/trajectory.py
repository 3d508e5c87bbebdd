"""A log of steps, which compiled code fills and Python reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.spaces import Spaces
from watchlearn_server.buffers.demonstrations import Demonstrations
from watchlearn_server.buffers.replay import allocate_actions
from watchlearn_server.jit import Array, IntArray, copy_into, jit_struct
from watchlearn_server.state_tree import State


@jit_struct
class TrajectoryBuffer(NamedTuple):
    length: IntArray  # One element.
    observations: Array
    actions: Array
    episodes: IntArray
    rewards: NDArray[np.float64]

    @staticmethod
    def create(capacity: int, spaces: Spaces) -> TrajectoryBuffer:
        return TrajectoryBuffer(
            np.zeros(1, np.int64),
            np.zeros((capacity, spaces.observation.size), spaces.observation_dtype),
            allocate_actions(spaces, capacity),
            np.zeros(capacity, np.int64),
            np.zeros(capacity),
        )

    def get_state(self) -> State:
        return {
            "length": self.length,
            "observations": self.observations,
            "actions": self.actions,
            "episodes": self.episodes,
            "rewards": self.rewards,
        }

    def append(self, observation: Array, action: Array, episode: int) -> None:
        """Does nothing if the buffer is full."""
        row = self.length[0]
        if row < len(self.episodes):
            copy_into(observation, self.observations[row])
            copy_into(action, self.actions[row])
            self.episodes[row] = episode
            self.length[0] += 1

    def clear(self) -> None:
        self.length[0] = 0

    def get_demonstrations(self) -> Demonstrations:
        """A view of the steps so far."""
        length = self.length[0]
        return Demonstrations(
            self.observations[:length], self.actions[:length], self.episodes[:length]
        )
