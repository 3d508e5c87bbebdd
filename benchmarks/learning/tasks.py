"""The tasks, teachers, seeds, targets and step limits. They were fixed before any tuning."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import numpy as np

from watchlearn_server.environments import foraging

FIRST_TUNING_SEED = 10_000  # Reported results use seeds from 0.
RECORDING_COUNT = 10  # For each teacher. Seeds cycle through them; on foraging, through maps too.
DEMONSTRATION_STEPS = 5000
TEACHERS = ["expert", "half-random", "mediocre", "partial", "random", "misleading"]
MIXED_BAD_TEACHERS = ["random", "misleading", "constant", "random-2"]


class Policies(NamedTuple):
    expert: Callable
    mediocre: Callable
    misleading: Callable
    in_expert_region: Callable  # The partial teacher is an expert here, and random elsewhere.


class Task(NamedTuple):
    env_id: str
    policies: Callable[[int], Policies]
    target: float | str
    max_score: float | None  # An upper bound on the mean score, used to stop evaluations early.
    max_steps: int
    seed_count: int
    held_out: bool = False


def create_cartpole_policies(_):
    def balance_pole(state, angle_offset=0.0, centring_gain=1.0):
        centring = centring_gain * (0.03 * state[0] + 0.08 * state[1])
        return int(state[2] + angle_offset + 0.3 * state[3] + centring > 0)

    return Policies(
        balance_pole,
        lambda state: balance_pole(state, 0.04, 0),
        lambda state: 1 - balance_pole(state),
        lambda state: state[2] > 0,
    )


def create_mountain_car_policies(_):
    def follow_velocity(state):
        return 2 if state[1] >= 0 else 0

    return Policies(
        follow_velocity,
        lambda state: 1 if -0.02 < state[1] < 0 else follow_velocity(state),
        lambda state: 2 - follow_velocity(state),
        lambda state: state[0] > -0.6,
    )


def create_acrobot_policies(_):
    def apply_torque(state):
        return 2 if state[5] - state[4] > 0 else 0

    return Policies(
        apply_torque,
        lambda state: max(apply_torque(state), 1),
        lambda state: 2 - apply_torque(state),
        lambda state: state[0] > 0.7,
    )


def create_lunar_lander_policies(_):
    from gymnasium.envs.box2d.lunar_lander import LunarLander, heuristic

    heuristic_policy = functools.partial(heuristic, LunarLander())
    return Policies(
        heuristic_policy,
        lambda state: heuristic_policy(state + np.array([0.5, 0, 0, 0, 0, 0, 0, 0])),
        lambda state: [0, 3, 2, 1][heuristic_policy(state)],
        lambda state: state[1] > 0.4,
    )


ORTHOGONAL_MOVES = [0, 2, 4, 6]


def find_shortest_paths(rows, goal, moves):
    """By breadth-first search: each cell's distance to `goal`, and its first move."""
    paths, frontier = {goal: (0, 0)}, [goal]
    for position in frontier:
        for move in moves:
            row, column = (a - b for a, b in zip(position, foraging.MOVES[move], strict=True))
            in_bounds = 0 <= row < len(rows) and 0 <= column < len(rows)
            if in_bounds and rows[row][column] != "#" and (row, column) not in paths:
                paths[row, column] = paths[position][0] + 1, move
                frontier.append((row, column))
    return paths


@functools.cache
def generate_map(recording_index, size=12):
    """A fifth walls, with the food 9 to 13 moves away, and 3 more without diagonal moves."""
    rng = np.random.default_rng(recording_index)
    while True:
        grid = np.where(rng.random((size, size)) < 0.2, "#", ".")
        start, food = map(tuple, rng.integers(size, size=(2, 2)).tolist())
        grid[start], grid[food] = "S", "1"
        rows = ["".join(row) for row in grid]
        shortest, orthogonal = (
            find_shortest_paths(rows, food, moves).get(start, [0])[0]
            for moves in (range(8), ORTHOGONAL_MOVES)
        )
        if 9 <= shortest <= 13 and orthogonal >= shortest + 3:
            return rows, start, food


def create_foraging_policies(recording_index):
    rows, start, food = generate_map(recording_index)
    shortest = find_shortest_paths(rows, food, range(8))
    orthogonal = find_shortest_paths(rows, food, ORTHOGONAL_MOVES)
    from_start = find_shortest_paths(rows, start, range(8))
    decoy = max(shortest, key=lambda cell: min(shortest[cell][0], from_start[cell][0]))
    to_decoy = find_shortest_paths(rows, decoy, range(8))

    def get_cell(state):
        return tuple(np.rint((state[::-1] + 1) * (len(rows) - 1) / 2).astype(int).tolist())

    return Policies(
        lambda state: shortest[get_cell(state)][1],
        lambda state: orthogonal[get_cell(state)][1],
        lambda state: to_decoy[get_cell(state)][1],
        lambda state: shortest[get_cell(state)][0] > shortest[start][0] / 2,
    )


TASKS = {
    task.env_id: task
    for task in [
        Task("foraging", create_foraging_policies, "optimal", None, 20_000, 100),
        Task("CartPole-v1", create_cartpole_policies, 475, 500, 50_000, 100),
        Task("MountainCar-v0", create_mountain_car_policies, -130, -95, 120_000, 100),
        Task("Acrobot-v1", create_acrobot_policies, -100, -70, 120_000, 40, held_out=True),
        Task("LunarLander-v3", create_lunar_lander_policies, 200, 290, 500_000, 10, held_out=True),
    ]
}


def create_env_spec(task_name, recording_index):
    if task_name == "foraging":
        return {"id": task_name, "options": {"map": generate_map(recording_index)[0]}}
    return {"id": task_name}


def create_recording_env(task_name, recording_index):
    """The environment that teachers are recorded in."""
    spec = create_env_spec(task_name, recording_index)
    if task_name == "foraging":
        return gymnasium.make("watchlearn/Foraging-v0", max_steps=48, **spec["options"])
    return gymnasium.make(spec["id"], disable_env_checker=True)


def create_teacher_policy(task_name, teacher, recording_index, action_count):
    policies = TASKS[task_name].policies(recording_index)
    rng = np.random.default_rng([recording_index, len(teacher)])

    def sample_action(_):
        return int(rng.integers(action_count))

    def act_partially(state):
        return policies.expert(state) if policies.in_expert_region(state) else sample_action(state)

    return {
        **policies._asdict(),
        "partial": act_partially,
        "random": sample_action,
        "random-2": sample_action,
        "constant": lambda _: 0,
    }[teacher]
