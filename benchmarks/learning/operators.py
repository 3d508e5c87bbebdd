"""Tasks with one unlabelled log of several operators. They were fixed before any tuning.

The MuJoCo tasks need the directory of teacher policies in the variable TEACHER_POLICIES: one
TASK-ALGORITHM.npz of network weights for each.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np

from learning import noisy_tasks, tasks

STEPS_PER_OPERATOR = 5000
REFERENCE_STEPS = 20_000  # For the mean return of the best operator, and of random play.
MUJOCO_ACTION_NOISE = 0.1
RANDOM = None  # An operator that takes uniformly random actions.


class LogTask(NamedTuple):
    env_id: str
    create_operators: Callable[[], list]  # The best is first.
    episode_limit: int  # Within which the deployed policy is to be as good as that one.
    evaluation_episodes: int
    held_out: bool = False


def load_mujoco_policy(name):
    arrays = dict(np.load(Path(os.environ["TEACHER_POLICIES"]) / f"{name}.npz"))
    layer_count = sum(name.startswith("weight_") for name in arrays)

    def select_action(observation):
        x = (observation - arrays["observation_mean"]) / arrays["observation_std"]
        x = x.clip(-arrays["observation_clip"], arrays["observation_clip"])
        for index in range(layer_count):
            if index:
                x = np.tanh(x) if arrays["tanh_hidden"] else x.clip(min=0)
            x = x @ arrays[f"weight_{index}"] + arrays[f"bias_{index}"]
        return (np.tanh(x) if arrays["tanh_output"] else x.clip(-1, 1)).astype(np.float32)

    return select_action


def create_mujoco_task(name, algorithms, held_out=False):
    def create_operators():
        return [each and load_mujoco_policy(f"{name}-{each}") for each in algorithms]

    return LogTask(f"{name}-v5", create_operators, 20, 10, held_out)


def create_classic_task(env_id):
    def create_operators():
        policies = tasks.TASKS[env_id].policies(0)
        return [policies.expert, policies.mediocre, policies.misleading, RANDOM]

    return LogTask(env_id, create_operators, 100, 30, tasks.TASKS[env_id].held_out)


LOG_TASKS = {
    task.env_id: task
    for task in [
        *map(
            create_classic_task, ["CartPole-v1", "MountainCar-v0", "Acrobot-v1", "LunarLander-v3"]
        ),
        LogTask("Inventory-v0", noisy_tasks.create_inventory_operators, 100, 200),
        LogTask("Dispatch-v0", noisy_tasks.create_dispatch_operators, 100, 200, held_out=True),
        create_mujoco_task("Hopper", ["ppo", "sac", "a2c"]),
        create_mujoco_task("Walker2d", ["sac", "ars", "a2c"]),
        create_mujoco_task("HalfCheetah", ["ppo", "a2c", "trpo"], held_out=True),
        create_mujoco_task("Swimmer", ["trpo", "a2c", RANDOM], held_out=True),
    ]
}


def record_episodes(env, operator, step_count, seed, noise=0.0):
    """Each episode's observations, actions and return, until there are `step_count` steps."""
    rng, episodes = np.random.default_rng(seed), []
    env.action_space.seed(seed)
    while step_count > 0:
        observation, info = env.reset(seed=int(rng.integers(2**31)))
        observations, actions, episode_return, is_done = [], [], 0.0, False
        while not is_done:
            if operator is RANDOM:
                mask = {"mask": info["action_mask"]} if "action_mask" in info else {}
                action = env.action_space.sample(**mask)
            else:
                action = operator(observation)
            if noise:
                action = np.float32(action + rng.normal(0, noise, action.shape)).clip(-1, 1)
            observations.append(observation)
            actions.append(action)
            observation, reward, terminated, truncated, info = env.step(action)
            episode_return, is_done = episode_return + reward, terminated or truncated
        episodes.append((observations[:step_count], actions[:step_count], episode_return))
        step_count -= len(actions)
    return episodes


def write_log(path, env_id, operators, seed):
    """With shuffled episodes, and no rewards. Returns each episode's operator."""
    env, episodes = gymnasium.make(env_id), []
    noise = MUJOCO_ACTION_NOISE if env.action_space.shape else 0.0
    for index, operator in enumerate(operators):
        recorded = record_episodes(env, operator, STEPS_PER_OPERATOR, 100 * seed + index, noise)
        episodes += [(observations, actions, index) for observations, actions, _ in recorded]
    order = np.random.default_rng(seed).permutation(len(episodes))
    observations, actions, indices = zip(*(episodes[index] for index in order), strict=True)
    np.savez(
        path,
        observations=np.concatenate(observations),
        actions=np.concatenate(actions),
        episode=np.arange(len(actions)).repeat(list(map(len, actions))),
    )
    return list(indices)


@functools.cache
def measure_reference_returns(env_id):
    """The mean returns of random play and of the best operator, which scores are normalised by."""
    env, best = gymnasium.make(env_id), LOG_TASKS[env_id].create_operators()[0]
    return [
        float(np.mean([each[2] for each in record_episodes(env, operator, REFERENCE_STEPS, 0)]))
        for operator in (RANDOM, best)
    ]
