"""An actor's state in each of its environments."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from watchlearn.models.spaces import Spaces
from watchlearn_server.jit import (
    Array,
    BoolArray,
    FloatArray,
    Record,
    RecordArray,
    copy_into,
    jit_struct,
    stored_as,
)
from watchlearn_server.networks.base import Network
from watchlearn_server.state_tree import Scope, Scoped

NO_TEACHER = -1


class Reason(IntEnum):
    """Why an action was selected. The values are those of control.proto."""

    OWN = 1
    EXPLORING = 2
    COPIED = 3
    WATCHING = 4


class Decision(Record):
    """What `select_action` reports beside the action."""

    is_hold: bool = stored_as("hold")  # No action: the environment waits while the agent watches.
    reason: int = stored_as("reason", Reason.OWN)
    teacher: int = stored_as("teacher", NO_TEACHER)  # The one that is copied or watched.
    policy_version: int = stored_as("policy_version")  # The update count of the selecting network.


class EnvOptions(NamedTuple):
    env_count: int = 1
    can_hold: bool = True
    max_epsilon: float = 1.0


@jit_struct
class EnvStates(NamedTuple):
    observations: Array  # [environment, input]: the current ones.
    masks: BoolArray  # [environment, action]: what may be selected now.
    decisions: RecordArray[Decision]
    outputs: FloatArray  # [environment, output] of the acting network.
    has_outputs: BoolArray  # Whether they are those of the current observation.
    can_hold: int
    max_epsilon: float

    @staticmethod
    def create(spaces: Spaces, output_size: int = 0, extra_actions: int = 0) -> EnvStates:
        """For one environment. An agent may add `extra_actions` of its own to the mask."""
        return EnvStates(
            np.zeros((1, spaces.observation.size), spaces.observation_dtype),
            np.zeros((1, spaces.action.n + extra_actions), np.bool_),
            Decision.create_array(1),
            np.zeros((1, output_size), np.float32),
            np.zeros(1, np.bool_),
            can_hold=True,
            max_epsilon=1.0,
        )

    def with_envs(self, options: EnvOptions) -> EnvStates:
        return EnvStates(
            np.zeros((options.env_count, self.observations.shape[1]), self.observations.dtype),
            np.zeros((options.env_count, self.masks.shape[1]), np.bool_),
            Decision.create_array(options.env_count),
            np.zeros((options.env_count, self.outputs.shape[1]), np.float32),
            np.zeros(options.env_count, np.bool_),
            options.can_hold,
            float(options.max_epsilon),
        )

    def get_state(self) -> Scoped:
        state = {"observations": self.observations, "masks": self.masks}
        return Scoped(Scope.ENV, state | {"decisions": self.decisions})

    def set_observation(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        copy_into(observation, self.observations[env_index])
        copy_into(mask, self.masks[env_index])
        self.has_outputs[env_index] = False

    def compute_all_outputs(self, network: Network) -> None:
        env_count, batch_size = len(self.observations), len(network.outputs)
        for start in range(0, env_count, batch_size):
            row_count = min(batch_size, env_count - start)
            for row in range(row_count):
                network.set_input(row, self.observations[start + row])
            network.forward(row_count)
            for row in range(row_count):
                copy_into(network.outputs[row], self.outputs[start + row])
                self.has_outputs[start + row] = True

    def compute_outputs(self, network: Network, env_index: int) -> None:
        """Fills `outputs[env_index]`, unless `compute_all_outputs` has just done so."""
        if not self.has_outputs[env_index]:
            network.predict(self.observations[env_index])
            copy_into(network.outputs[0], self.outputs[env_index])
        self.has_outputs[env_index] = False

    def set_decision(
        self, env_index: int, reason: Reason, teacher: int, policy_version: int
    ) -> Decision:
        decision = self.decisions[env_index]
        decision.is_hold = reason == Reason.WATCHING
        decision.reason, decision.teacher = reason.value, teacher
        decision.policy_version = policy_version
        return decision
