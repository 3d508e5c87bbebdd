"""Evaluation: a policy's score over whole episodes, in an environment of its own."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.errors import JobFailed
from watchlearn_server.agents.policy import Policy, PolicyActor
from watchlearn_server.buffers.trajectory import TrajectoryBuffer
from watchlearn_server.environments.base import Environment, Task
from watchlearn_server.jit import Array, derive_seed
from watchlearn_server.state_tree import NamedArrays
from watchlearn_server.training.loop import UNLIMITED, LoopState, bind_loop


class EpisodeResult(NamedTuple):
    score: float
    length: int
    is_capped: bool  # The task's `max_evaluation_steps` ended it, so its return is incomplete.
    observations: Array  # With the final one. These three are empty unless they are recorded.
    actions: Array
    rewards: NDArray[np.float64]


class Evaluator:
    """It changes nothing that training uses."""

    def __init__(
        self,
        task: Task,
        policy: Policy,
        seed: int,
        max_recorded_steps: int = 0,
        env: Environment | None = None,
    ) -> None:
        self._task, self._seed = task, seed
        self._env = task.make(seed) if env is None else env
        self._actor = PolicyActor.create(policy, task.spaces, seed)
        self._state = LoopState(max_episode_steps=task.max_evaluation_steps)
        self._trajectory = TrajectoryBuffer.create(max_recorded_steps, task.spaces)
        self._run = bind_loop(self._actor, self._env, self._state, task.spaces, self._trajectory)

    def run_episodes(
        self, seed_label: object, indices: range, wrapper_state: NamedArrays
    ) -> Iterator[EpisodeResult]:
        """The seed and `seed_label` determine a sequence of episodes, which `indices` index.

        Each starts from `wrapper_state`, that of the wrappers of the agent's training environment.
        """
        state, trajectory = self._state, self._trajectory
        state.seed = derive_seed(self._seed, "evaluation", seed_label)
        for index in indices:
            self._task.set_wrapper_state(self._env, wrapper_state, frozen=True)
            state.episode_count, state.capped_count = index, 0
            trajectory.clear()
            self._actor.rng.state[0] = state.seed + index
            self._run(UNLIMITED, index + 1)
            length, capacity = int(state.episode_length), len(trajectory.episodes)
            if 0 < capacity < length:
                raise JobFailed(
                    f"episode {index} has {length:,} steps, and this job can record {capacity:,} "
                    "for each; evaluate fewer episodes, or leave out `record`"
                )
            is_path = self._task.metric == "path_length"  # There the cap is a failure's score.
            observations = trajectory.observations[:length]
            yield EpisodeResult(
                float(length if is_path else state.episode_return),
                length,
                bool(state.capped_count) and not is_path,
                np.vstack([observations, self._env.observation]) if capacity else observations,
                trajectory.actions[:length].copy(),
                trajectory.rewards[:length].copy(),
            )
