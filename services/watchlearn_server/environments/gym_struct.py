"""The compiled side of a Gymnasium environment, which calls back into its `GymnasiumHost`."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn_server.environments.gym_host import (
    REWARD,
    TASK_REWARD,
    TERMINATED,
    TRUNCATED,
    GymnasiumHost,
)
from watchlearn_server.jit import Array, BoolArray, FloatArray, copy_into, inline, jit_struct
from watchlearn_server.state_tree import State


@inline
def is_step_finite(observation: Array, step_result: NDArray[np.float64]) -> bool:
    is_finite = math.isfinite(step_result[REWARD]) and math.isfinite(step_result[TASK_REWARD])
    for i in range(len(observation)):
        is_finite &= math.isfinite(observation[i])
    return is_finite


@jit_struct
class GymnasiumStruct(NamedTuple):
    observation: Array
    mask: BoolArray
    continuous_action: FloatArray
    step_result: NDArray[np.float64]
    host: GymnasiumHost

    @staticmethod
    def create(host: GymnasiumHost) -> GymnasiumStruct:
        return GymnasiumStruct(host.observation, host.mask, host.action, host.step_result, host)

    def get_state(self) -> State:
        """Empty, because a reset or a replay recreates it."""
        return {}

    def reset(self, seed: int, episode: int) -> None:
        self.host.reset(seed, episode)
        self.check_finite()

    def step(self, action: Array) -> tuple[float, bool, bool]:
        if len(self.mask):
            self.host.step(int(action[0]))
        else:
            copy_into(action, self.continuous_action)
            self.host.step_continuous()
        self.check_finite()
        result = self.step_result
        return result[REWARD], result[TERMINATED] != 0, result[TRUNCATED] != 0

    def get_task_reward(self, reward: float) -> float:
        return float(self.step_result[TASK_REWARD])

    def check_finite(self) -> None:
        if not is_step_finite(self.observation, self.step_result):
            self.host.raise_non_finite()
