"""The paper's grid world: walk from S to the food, the only source of reward."""

import functools
from collections import deque
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from watchlearn.models.base import Count, Input, Real
from watchlearn.models.spaces import Box, Discrete, Spaces
from watchlearn_server.environments.base import Task
from watchlearn_server.jit import BoolArray, FloatArray, IntArray, Record, jit_struct, stored_as
from watchlearn_server.state_tree import State

DEFAULT_MAP = [
    "S.........",
    "..........",
    "...#..#..1",
    "...#..#...",
    "...#..#...",
    "......#..2",
    "......#...",
    "..........",
    "..##..#...",
    "......#..3",
]
# As (row, column), clockwise from north. A diagonal move may cut a corner.
MOVES = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))
MAX_SIDE = 256
UNREACHABLE = -1
Cell = tuple[int, int]


def _split_rows(value: Any) -> Any:
    return value.split() if isinstance(value, str) else value


def find_cells(rows: list[str], symbols: str) -> list[Cell]:
    """Where these symbols stand, in the symbols' order."""
    marks = [(s, r, c) for r, row in enumerate(rows) for c, s in enumerate(row) if s in symbols]
    return [(r, c) for _, r, c in sorted(marks)]


@functools.lru_cache(maxsize=64)
def compute_distances(rows: tuple[str, ...], goal: Cell) -> IntArray:
    """The fewest steps from each cell to `goal`."""
    steps = np.full((len(rows), len(rows[0])), UNREACHABLE)
    steps[goal] = 0
    frontier = deque([goal])
    while frontier:
        here = frontier.popleft()
        for down, right in MOVES:
            r, c = here[0] + down, here[1] + right
            inside = 0 <= r < len(rows) and 0 <= c < len(rows[0])
            if inside and rows[r][c] != "#" and steps[r, c] == UNREACHABLE:
                steps[r, c] = steps[here] + 1
                frontier.append((r, c))
    return steps


class ForagingOptions(Input):
    map: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_SIDE)]],
        Field(min_length=1, max_length=MAX_SIDE),
        BeforeValidator(_split_rows),
    ] = DEFAULT_MAP
    """Rows of `S` start, `#` wall, `.` floor and digits for targets, which seeds take in turn."""
    reward: Real = 100.0
    """The reward for reaching the food."""
    step_reward: Real = 0.0
    """The reward for every other step."""
    max_steps: Count | None = None
    """A time limit for training episodes. The paper has none."""

    @field_validator("map")
    @classmethod
    def _check_map(cls, rows: list[str]) -> list[str]:
        for number, row in enumerate(rows, 1):
            if len(row) != len(rows[0]):
                raise ValueError(f"row {number} has {len(row)} cells, but row 1 has {len(rows[0])}")
            if unknown := set(row) - set("S#.0123456789"):
                raise ValueError(f"row {number} has {min(unknown)!r}; use S, #, . and digits")
        starts, targets = find_cells(rows, "S"), find_cells(rows, "0123456789")
        if len(starts) != 1:
            raise ValueError(f"the map needs one start, S, but has {len(starts)}")
        if not 1 <= len(targets) <= 10:
            raise ValueError(f"the map needs 1 to 10 targets (digits), but has {len(targets)}")
        for r, c in targets:
            if compute_distances(tuple(rows), starts[0])[r, c] == UNREACHABLE:
                raise ValueError(f"walls cut target {rows[r][c]} off from S")
        return rows


class ForagerState(Record):
    row: int = stored_as("row")
    column: int = stored_as("column")
    step_count: int = stored_as("steps")


@jit_struct
class Foraging(NamedTuple):
    forager: ForagerState
    observation: FloatArray  # Column and row, each from -1 to 1.
    mask: BoolArray
    goal_distances: IntArray  # UNREACHABLE on walls.
    start: IntArray
    reward: float
    step_reward: float
    max_steps: int

    def get_state(self) -> State:
        return {"forager": self.forager, "observation": self.observation, "mask": self.mask}

    def reset(self, seed: int, episode: int) -> None:
        self.forager.step_count = 0
        self.set_position(self.start[0], self.start[1])

    def step(self, action: IntArray) -> tuple[float, bool, bool]:
        forager, move = self.forager, MOVES[action[0]]
        if self.get_distance_after(action[0]) != UNREACHABLE:
            self.set_position(forager.row + move[0], forager.column + move[1])
        forager.step_count += 1
        has_arrived = self.goal_distances[forager.row, forager.column] == 0
        return (
            self.reward if has_arrived else self.step_reward,
            has_arrived,
            forager.step_count == self.max_steps,
        )

    def set_position(self, row: int, column: int) -> None:
        height, width = self.goal_distances.shape
        self.forager.row, self.forager.column = row, column
        self.observation[0] = 2 * column / max(width - 1, 1) - 1
        self.observation[1] = 2 * row / max(height - 1, 1) - 1

    def get_distance_after(self, action: int) -> int:
        row, column = self.forager.row + MOVES[action][0], self.forager.column + MOVES[action][1]
        height, width = self.goal_distances.shape
        return self.goal_distances[row, column] if 0 <= row < height and 0 <= column < width else -1

    def select_expert_action(self) -> int:
        """The first move, clockwise from north, that lies on a shortest path."""
        next_distance = self.goal_distances[self.forager.row, self.forager.column] - 1
        for action in range(len(MOVES)):
            if self.get_distance_after(action) == next_distance:
                break
        return action


class ForagingTask(Task):
    Options = ForagingOptions
    spaces = Spaces(observation=Box(shape=[2]), action=Discrete(n=len(MOVES)))
    metric = "path_length"
    compiled = True
    deterministic = True

    def __init__(self, options: ForagingOptions) -> None:
        self.options = options
        self.rows = tuple(options.map)
        self.start = find_cells(options.map, "S")[0]
        self.targets = find_cells(options.map, "0123456789")
        height, width = len(self.rows), len(self.rows[0])
        self.cell_size = 2 / np.maximum([width - 1, height - 1], 1)
        self.match_radius = (1.5 * self.cell_size).astype(np.float32)
        self.max_path_length = int(
            max(self.get_optimal_score(seed) for seed in range(len(self.targets)))
        )
        self.max_evaluation_steps = 2 * max(height + width, self.max_path_length)

    def get_agent_defaults(self) -> dict[str, float]:
        """With one reward a few steps away, a discount of 0.99 hardly notices a detour."""
        return {
            "gamma": max(round(1 - 1 / self.max_path_length, 3), 0.9),
            "epsilon_decay": max(10 * len(self.rows) * len(self.rows[0]), 1000),
            "epsilon_end": 0.2,
            "n_step": 3,
            "learning_rate": 0.003,
            "batch_size": 128,
            "train_every": 1,
            "target_sync": 50,
        }

    def get_target(self, seed: int) -> Cell:
        return self.targets[seed % len(self.targets)]

    def make(self, seed: int) -> Foraging:
        return Foraging(
            ForagerState(),
            np.zeros(2, np.float32),
            np.ones(len(MOVES), np.bool_),
            compute_distances(self.rows, self.get_target(seed)),
            np.array(self.start),
            self.options.reward,
            self.options.step_reward,
            self.options.max_steps or 0,
        )

    def create_expert_env(self, seed: int) -> Foraging:
        return self.make(seed)

    def get_optimal_score(self, seed: int) -> float:
        return float(compute_distances(self.rows, self.start)[self.get_target(seed)])

    def get_cell(self, observation: FloatArray) -> Cell:
        column, row = np.rint((observation + 1) / self.cell_size)
        return int(row), int(column)

    def trace_path(self, start: Cell, actions: Iterable[int]) -> list[Cell]:
        """The cells visited, from the start on."""
        env = self.make(0)
        env.set_position(*start)
        path = [start]
        for action in actions:
            env.step(np.array([action]))
            path.append((int(env.forager.row), int(env.forager.column)))
        return path
