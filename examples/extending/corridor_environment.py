"""A compiled environment of your own: walk right to the end of a corridor."""

from typing import NamedTuple

import numpy as np

from watchlearn.models.base import Count, Input
from watchlearn.models.spaces import as_spaces
from watchlearn_server.extend import Task, add_environment
from watchlearn_server.jit import BoolArray, FloatArray, Record, jit_struct


class CorridorState(Record):
    step_count: int = 0


@jit_struct
class Corridor(NamedTuple):
    observation: FloatArray
    mask: BoolArray
    state: CorridorState
    length: int

    def reset(self, seed, episode):
        self.observation[0] = self.state.step_count = 0

    def step(self, action):
        self.observation[0] = max(self.observation[0] + 2 * action[0] - 1, 0)
        self.state.step_count += 1
        terminated = self.observation[0] == self.length
        return 10.0 * terminated, terminated, self.state.step_count == 3 * self.length


class CorridorTask(Task):
    class Options(Input):
        length: Count = 5

    spaces = as_spaces(1, 2)
    compiled = deterministic = True

    def __init__(self, options):
        self.length = options.length

    def make(self, seed):
        return Corridor(np.zeros(1, np.float32), np.ones(2, np.bool_), CorridorState(), self.length)


add_environment("lab/corridor", CorridorTask)
