"""Balancing a pole on a cart (Barto, Sutton and Anderson 1983), in 0.02 s Euler steps."""

import math
from typing import Literal, NamedTuple

import numpy as np

from watchlearn.models.base import Count, Input
from watchlearn.models.spaces import Box, Discrete, Spaces
from watchlearn_server.environments.base import Task
from watchlearn_server.jit import (
    BoolArray,
    FloatArray,
    Generator,
    IntArray,
    Record,
    jit_struct,
    stored_as,
)
from watchlearn_server.state_tree import State

GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, FORCE, TIME_STEP = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
TRACK_LIMIT, ANGLE_LIMIT = 2.4, math.radians(12)
START_RANGE = 0.05


class CartPoleOptions(Input):
    variant: Literal["gymnasium", "matlab"] = "gymnasium"
    """`matlab` starts at rest with a random angle, and rewards the terminal step with -5."""
    max_steps: Count = 500
    """The time limit."""


class CartPoleState(Record):
    position: float = 0.0
    velocity: float = 0.0
    angle: float = 0.0
    angular_velocity: float = stored_as("spin")
    step_count: int = stored_as("steps")


@jit_struct
class CartPole(NamedTuple):
    state: CartPoleState
    observation: FloatArray
    mask: BoolArray
    rng: Generator
    max_steps: int
    motion_range: float  # Of everything but the angle, at the start.
    fall_reward: float

    def get_state(self) -> State:
        return {
            "cart": self.state,
            "observation": self.observation,
            "mask": self.mask,
            "rng": self.rng,
        }

    def reset(self, seed: int, episode: int) -> None:
        state, rng = self.state, self.rng
        rng.reseed(seed, episode)
        state.position = (2 * rng.uniform() - 1) * self.motion_range
        state.velocity = (2 * rng.uniform() - 1) * self.motion_range
        state.angle = (2 * rng.uniform() - 1) * START_RANGE
        state.angular_velocity = (2 * rng.uniform() - 1) * self.motion_range
        state.step_count = 0
        self.write_observation()

    def step(self, action: IntArray) -> tuple[float, bool, bool]:
        state, mass = self.state, CART_MASS + POLE_MASS
        sin, cos = math.sin(state.angle), math.cos(state.angle)
        acceleration = (
            (2 * action[0] - 1) * FORCE + POLE_MASS * HALF_LENGTH * state.angular_velocity**2 * sin
        ) / mass
        angular_acceleration = (GRAVITY * sin - cos * acceleration) / (
            HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass)
        )
        state.position += TIME_STEP * state.velocity
        state.velocity += TIME_STEP * (
            acceleration - POLE_MASS * HALF_LENGTH * angular_acceleration * cos / mass
        )
        state.angle += TIME_STEP * state.angular_velocity
        state.angular_velocity += TIME_STEP * angular_acceleration
        state.step_count += 1
        self.write_observation()
        has_fallen = abs(state.position) > TRACK_LIMIT or abs(state.angle) > ANGLE_LIMIT
        return (
            self.fall_reward if has_fallen else 1.0,
            has_fallen,
            state.step_count >= self.max_steps,
        )

    def write_observation(self) -> None:
        state, observation = self.state, self.observation
        observation[0], observation[1], observation[2], observation[3] = (
            state.position,
            state.velocity,
            state.angle,
            state.angular_velocity,
        )

    def select_expert_action(self) -> int:
        """Push towards where the pole is heading, with a slight lean to the track's middle."""
        state = self.state
        return int(
            state.angle
            + 0.3 * state.angular_velocity
            + 0.03 * state.position
            + 0.08 * state.velocity
            > 0
        )


class CartPoleTask(Task):
    Options = CartPoleOptions
    spaces = Spaces(observation=Box(shape=[4]), action=Discrete(n=2))
    compiled = True

    def __init__(self, options: CartPoleOptions) -> None:
        self.options = options
        self.max_evaluation_steps = options.max_steps

    def make(self, seed: int) -> CartPole:
        matlab = self.options.variant == "matlab"
        return CartPole(
            CartPoleState(),
            np.zeros(4, np.float32),
            np.ones(2, np.bool_),
            Generator.from_labels(seed),
            self.options.max_steps,
            motion_range=0.0 if matlab else START_RANGE,
            fall_reward=-5.0 if matlab else 1.0,
        )

    def create_expert_env(self, seed: int) -> CartPole:
        return self.make(seed)

    def get_optimal_score(self, seed: int) -> float:
        return self.options.max_steps
