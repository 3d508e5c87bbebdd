"""For each environment, the latest steps, held until their n-step returns are complete."""

from typing import NamedTuple

import numpy as np

from watchlearn.models.spaces import Spaces
from watchlearn_server.buffers.replay import ReplayBuffer, Transition, allocate_actions
from watchlearn_server.jit import (
    Array,
    BoolArray,
    Record,
    RecordArray,
    copy_into,
    jit_struct,
    stored_as,
)
from watchlearn_server.state_tree import Scope, Scoped


class Window(Record):
    """The occupied rows of one environment's ring."""

    start: int = stored_as("start")
    length: int = stored_as("length")


@jit_struct
class NStepBuffer(NamedTuple):
    windows: RecordArray[Window]
    observations: Array  # [environment, row, input]
    actions: Array
    transitions: RecordArray[Transition]

    @staticmethod
    def create(spaces: Spaces, env_count: int, n_step: int) -> NStepBuffer:
        return NStepBuffer(
            Window.create_array(env_count),
            np.zeros((env_count, n_step, spaces.observation.size), spaces.observation_dtype),
            allocate_actions(spaces, env_count, n_step),
            Transition.create_array((env_count, n_step)),
        )

    def with_env_count(self, env_count: int) -> NStepBuffer:
        return NStepBuffer(
            Window.create_array(env_count),
            np.zeros((env_count, *self.observations.shape[1:]), self.observations.dtype),
            np.zeros((env_count, *self.actions.shape[1:]), self.actions.dtype),
            Transition.create_array((env_count, self.observations.shape[1])),
        )

    def get_state(self) -> Scoped:
        state = {
            "windows": self.windows,
            "observations": self.observations,
            "actions": self.actions,
            "transitions": self.transitions,
        }
        return Scoped(Scope.ENV, state)

    def add(
        self,
        env_index: int,
        observation: Array,
        action: Array,
        extra_output: int,
        reward: float,
        discount: float,
    ) -> None:
        """Appends a step, and adds its reward to the return of every step in the window."""
        window, n_step = self.windows[env_index], self.observations.shape[1]
        row = (window.start + window.length) % n_step
        window.length += 1
        copy_into(observation, self.observations[env_index, row])
        copy_into(action, self.actions[env_index, row])
        transition = self.transitions[env_index, row]
        transition.reward, transition.discount, transition.extra_output = 0.0, 1.0, extra_output
        for offset in range(window.length):
            transition = self.transitions[env_index, (window.start + offset) % n_step]
            transition.reward += transition.discount * reward
            transition.discount *= discount

    def flush(
        self,
        env_index: int,
        next_observation: Array,
        next_mask: BoolArray,
        is_episode_end: bool,
        replay: ReplayBuffer,
    ) -> None:
        """Moves the transitions that span n steps, or the episode's end, to the replay buffer."""
        window, n_step = self.windows[env_index], self.observations.shape[1]
        while window.length > (0 if is_episode_end else n_step - 1):
            replay.add(
                self.observations[env_index, window.start],
                self.actions[env_index, window.start],
                self.transitions[env_index, window.start],
                next_observation,
                next_mask,
            )
            window.start = (window.start + 1) % n_step
            window.length -= 1
