"""Small Gymnasium environments. The tests' service loads this with --env-module."""

import os
import time

import gymnasium
import numpy as np
from gymnasium.envs.registration import WrapperSpec


class Match(gymnasium.Env):
    """One step: observe -1 or 1, and earn 1 for the matching action. The actions are -1 and 0."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2, start=-1)

    def __init__(self, fault=None):
        self.fault, self.observation = fault, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation[0] = self.np_random.choice([-1, 1])
        return self.observation, {}

    def step(self, action):
        if self.fault == "raise":
            raise RuntimeError("the motor is on fire")
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "crash":
            os._exit(3)
        reward = (
            np.nan if self.fault == "nan" else float((action == 0) == (self.observation[0] > 0))
        )
        return self.observation, reward, True, False, {}


class Recall(gymnasium.Env):
    """One step in any spaces: one of two observations is drawn, and each has its correct action."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(1)
        self.cues = [observation_space.sample() for _ in range(2)]
        low, high = getattr(action_space, "low", None), getattr(action_space, "high", None)
        if low is None:
            low = getattr(action_space, "start", np.zeros(action_space.shape, np.int8))
            high = low + getattr(action_space, "nvec", getattr(action_space, "n", 2)) - 1
        self.answers = [low, high]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        observation = self.cues[self.cue]
        is_shuffled = isinstance(observation, dict) and self.np_random.random() < 0.5
        return dict(reversed(observation.items())) if is_shuffled else observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        is_correct = np.array_equal(action, self.answers[self.cue])
        return self.cues[self.cue], float(is_correct), True, False, {}


class Counter(gymnasium.Env):
    """Counts its steps in one array that it reuses, pays `reward` for each, and never ends."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.observation, self.reward = np.zeros(1), reward

    def reset(self, *, seed=None, options=None):
        self.observation[0] = 0
        return self.observation, {}

    def step(self, action):
        self.observation += 1
        return self.observation, self.reward, False, False, {}


gymnasium.register("Match-v0", Match)
gymnasium.register("Counter-v0", Counter)
if extra := os.environ.get("EXTRA_ENVIRONMENT"):
    gymnasium.register(extra, Match)
gymnasium.register(
    "ScaledCartPole-v0",
    "gymnasium.envs.classic_control:CartPoleEnv",
    max_episode_steps=200,
    additional_wrappers=(
        WrapperSpec("NormalizeObservation", "gymnasium.wrappers:NormalizeObservation", {}),
    ),
)
