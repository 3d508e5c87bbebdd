"""A task's own Gymnasium vector environment, as a batch of `Environment` views.

Its sub-environments reset themselves and may share one generator, so it can be replayed only from
a reset of the whole. The steps between two such resets are a generation. To bound the replay, an
old generation starts no more episodes, and ends with the last one in progress. None is cut short.
"""

import contextlib
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import NDArray

from watchlearn.errors import JobFailed
from watchlearn.models.spaces import Spaces
from watchlearn_server.environments.base import EnvBatch, Task
from watchlearn_server.environments.gym_host import (
    REWARD,
    TASK_REWARD,
    TERMINATED,
    TRUNCATED,
    create_non_finite_error,
    create_observation_error,
)
from watchlearn_server.environments.gym_struct import is_step_finite
from watchlearn_server.environments.wrappers import WrapperState
from watchlearn_server.jit import (
    Array,
    BoolArray,
    PythonCallback,
    copy_into,
    derive_seed,
    jit_struct,
)
from watchlearn_server.state_tree import NamedArrays, State

MIN_ENV_COUNT = 8  # Below this, NumPy's overhead for each call outweighs the gain.
MAX_TIME_LIMIT = 1000
TIME_LIMITS_PER_GENERATION = 4  # Finishing its last episodes takes at most one more.
MAX_LOG_BYTES = 16 * 2**20  # A generation whose logged actions reach this is old too.

type VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]


class VectorHost(PythonCallback):
    """Exchanges data with `SubEnvironment`s through shared arrays, which have a row for each."""

    def __init__(self, env: VectorEnv, spaces: Spaces, seed: int, time_limit: int) -> None:
        self._env, self._spaces, self._seed = env, spaces, seed
        count, action = env.num_envs, spaces.action
        self.observations = np.zeros((count, spaces.observation.size), spaces.observation_dtype)
        self.actions = np.zeros((count, action.row_size), action.row_dtype)
        self.step_results = np.zeros((count, 4))
        self.is_ready = np.zeros(count, np.bool_)  # Whether a row's next action takes effect.
        self._awaits_reset = np.ones(count, np.bool_)  # It waits for the next generation.
        self._generation = -1
        self._action_log: list[Array] = []
        self._log_dtype = (
            self.actions.dtype if action.is_continuous else np.min_scalar_type(action.n)
        )
        self._generation_length = min(
            TIME_LIMITS_PER_GENERATION * time_limit,
            MAX_LOG_BYTES // (self.actions.size * self._log_dtype.itemsize),
        )

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self._env.close()

    def step(self) -> None:
        if self._awaits_reset.all():
            self._start_generation(self._generation + 1)
        else:
            self._apply_actions()

    def _start_generation(self, generation: int) -> None:
        self._generation = generation
        self._action_log.clear()
        self._observe(*self._env.reset(seed=derive_seed(self._seed, generation) >> 32))
        self.step_results[:] = 0
        self.is_ready[:], self._awaits_reset[:] = True, False

    def _apply_actions(self) -> None:
        self._action_log.append(self.actions.astype(self._log_dtype))
        actions = self._spaces.action.decode_actions(self.actions)
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        self._observe(observations, info)
        results = self.step_results
        results[:, REWARD] = results[:, TASK_REWARD] = rewards
        results[:, TERMINATED], results[:, TRUNCATED] = terminated, truncated
        has_ended = np.logical_or(terminated, truncated)  # Its next step only resets it.
        if len(self._action_log) >= self._generation_length:
            self._awaits_reset |= has_ended
        np.logical_not(has_ended | self._awaits_reset, out=self.is_ready)

    def _observe(self, observations: Any, info: dict[str, Any]) -> None:
        try:
            self.observations[:] = self._spaces.observation.encode(
                observations, self.is_ready.shape
            )
        except (TypeError, ValueError) as error:
            raise create_observation_error(error) from None
        if "action_mask" in info:
            raise JobFailed(
                "the vector environment returned info['action_mask'], but the environment's reset "
                "did not; return a mask from reset too, or set env_count to 1"
            )

    def raise_non_finite(self, index: int) -> None:
        raise create_non_finite_error(self.observations[index], self.step_results[index])

    def capture(self) -> NamedArrays:
        return {
            "generation": np.array([self._generation]),
            "actions": np.array(self._action_log, self._log_dtype),
            "observations": self.observations.copy(),
            "results": self.step_results.copy(),
        }

    def restore(self, arrays: NamedArrays) -> bool:
        """Returns whether the replay reached the saved state. If not, the generation ends."""
        if (generation := int(arrays["generation"][0])) >= 0:
            self._start_generation(generation)
        for actions in arrays["actions"]:
            self.actions[:] = actions
            self._apply_actions()
        outputs = {"observations": self.observations, "results": self.step_results}
        if all(np.array_equal(array, arrays[name], True) for name, array in outputs.items()):
            return True
        self.is_ready[:], self._awaits_reset[:] = False, True
        return False


@jit_struct
class SubEnvironment(NamedTuple):
    """One row of a `VectorHost`. `step_batch` does the work, and `step` reads its result."""

    env_index: int
    observation: Array
    mask: BoolArray
    step_result: NDArray[np.float64]
    is_ready: BoolArray  # These two have a row for each sub-environment.
    actions: Array
    host: VectorHost

    def get_state(self) -> State:
        return {}

    def can_reset(self) -> bool:
        return bool(self.is_ready[self.env_index])

    def reset(self, seed: int, episode: int) -> None:
        self.check_finite()

    def step_batch(self, actions: Array) -> None:
        for row in range(len(actions)):
            if self.is_ready[row]:
                copy_into(actions[row], self.actions[row])
            else:  # The loop's row is stale, and is in no checkpoint.
                for i in range(actions.shape[1]):
                    self.actions[row, i] = 0
        self.host.step()

    def step(self, action: Array) -> tuple[float, bool, bool]:
        self.check_finite()
        result = self.step_result
        return result[REWARD], result[TERMINATED] != 0, result[TRUNCATED] != 0

    def check_finite(self) -> None:
        if not is_step_finite(self.observation, self.step_result):
            self.host.raise_non_finite(self.env_index)


class VectorBatch(EnvBatch):
    can_hold = False

    def __init__(self, task: Task, host: VectorHost) -> None:
        mask = np.ones(task.spaces.action.n, np.bool_)
        rows = enumerate(zip(host.observations, host.step_results, strict=True))
        envs = [
            SubEnvironment(index, observation, mask, result, host.is_ready, host.actions, host)
            for index, (observation, result) in rows
        ]
        super().__init__(task, envs)
        self._host = host

    def get_wrapper_state(self) -> WrapperState:
        return {}

    def set_wrapper_state(self, state: WrapperState) -> None:
        """It has no wrappers."""

    def can_checkpoint(self, in_episode: bool) -> bool:
        return True

    def capture(self) -> NamedArrays:
        return self._host.capture()

    def restore(self, arrays: NamedArrays) -> list[int]:
        return [] if self._host.restore(arrays) else list(range(len(self.envs)))
