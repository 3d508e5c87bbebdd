"""The built-in environments as Gymnasium environments, for use with other tools."""

from typing import Any

import gymnasium
import numpy as np

from watchlearn.models.specs import EnvSpec
from watchlearn_server.environments import create_task
from watchlearn_server.jit import FloatArray, bind


class GymnasiumView(gymnasium.Env[FloatArray, np.int64]):
    """`variant_seed` picks among a task's variants: on a map, the target."""

    def __init__(
        self, name: str, variant_seed: int = 0, render_mode: None = None, **options: Any
    ) -> None:
        task = create_task(EnvSpec(id=name, options=options))
        self._env = env = task.make(variant_seed)
        self._reset, self._step = bind(type(env).reset, env), bind(type(env).step, env)
        limit = float(np.finfo(np.float32).max) if task.match_radius is None else 1.0
        self.observation_space = gymnasium.spaces.Box(-limit, limit, env.observation.shape)
        self.action_space = gymnasium.spaces.Discrete(len(env.mask))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[FloatArray, dict[str, Any]]:
        super().reset(seed=seed)
        self._reset(int(self.np_random.integers(2**62)), 0)
        return self._env.observation.copy(), {}

    def step(self, action: np.int64) -> tuple[FloatArray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(self._env.mask):
            raise ValueError(f"action {action} is not in {self.action_space}")
        reward, terminated, truncated = self._step(np.array([action], np.int64))
        return self._env.observation.copy(), reward, terminated, truncated, {}
