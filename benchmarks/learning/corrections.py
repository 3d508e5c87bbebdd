"""`trust` under step control, with a scripted operator who overrides it, and with no other teacher.

Each row has the interventions of the last episodes as a share of the first ones', and the return of
the deployed policy with no operator, normalised from random play (0) to the operator (1).
"""

import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

from learning import mixed_logs, operators, table, tasks
from service_process import run_service

EPISODE_COUNT, FIRST_EPISODES, LAST_EPISODES, EVALUATION_EPISODES = 60, 2, 20, 20
balance_pole = tasks.create_cartpole_policies(0).expert


def swing_pendulum(observation):
    cosine, sine, speed = observation
    energy = speed**2 / 2 + 15 * (cosine - 1)
    torque = -10 * np.arctan2(sine, cosine) - 2 * speed if cosine > 0.85 else -energy * speed
    return np.float32([torque]).clip(-2, 2)


def override_cartpole(observation, action):
    """Only where the pole is already falling."""
    is_unsafe = abs(observation[2] + 0.3 * observation[3]) > 0.1 or abs(observation[0]) > 1.5
    return balance_pole(observation) if is_unsafe else action


def override_pendulum(observation, action):
    torque = swing_pendulum(observation)
    return torque if abs(torque - action)[0] > 1 else action


OPERATORS = {
    "CartPole-v1": (balance_pole, override_cartpole),
    "Pendulum-v1": (swing_pendulum, override_pendulum),
}


def run_episode(env, control, override, seed):
    """Returns its return, and the share of its steps that were overridden."""
    observation, episode_return, overrides = env.reset(seed=seed)[0], 0.0, []
    action = control.reset(observation)
    while action is not None:
        executed = override(observation, action)
        overrides.append(not np.array_equal(executed, action))
        observation, reward, terminated, truncated, _ = env.step(executed)
        action = control.step(observation, reward, terminated, truncated, action=executed)
        episode_return += reward
    return episode_return, np.mean(overrides)


def train_with_operator(agent, env_id, seed, episode_count=EPISODE_COUNT):
    """Returns each episode's intervention rate, and the deployed policy's mean return."""
    env, seeds = gymnasium.make(env_id), iter(range(1000 * seed, 1000 * seed + 1000))
    with agent.connect() as control:
        rates = [
            run_episode(env, control, OPERATORS[env_id][1], next(seeds))[1]
            for _ in range(episode_count)
        ]
    with agent.connect(learn=False) as control:
        returns = [
            run_episode(env, control, lambda _, action: action, next(seeds))[0]
            for _ in range(EVALUATION_EPISODES)
        ]
    return rates, np.mean(returns)


def print_task_row(client, env_id, seeds):
    env, ratios, scores = gymnasium.make(env_id), [], []
    low, high = (
        np.mean([each[2] for each in operators.record_episodes(env, policy, 20_000, 0)])
        for policy in (operators.RANDOM, OPERATORS[env_id][0])
    )
    for seed in seeds:
        spaces = env.observation_space, env.action_space
        agent = client.agents.create(f"{env_id} {seed}", *spaces, seed=seed)
        rates, mean_return = train_with_operator(agent, env_id, seed)
        ratios.append(np.mean(rates[-LAST_EPISODES:]) / np.mean(rates[:FIRST_EPISODES]))
        scores.append((mean_return - low) / (high - low))
    table.print_row(env_id, mixed_logs.format_mean(ratios), mixed_logs.format_mean(scores))


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:] or [10]))
    print("| Task | Interventions that remain | Autonomous score |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        with run_service(Path(directory), "--workers=0") as service, service.client() as client:
            for env_id in OPERATORS:
                print_task_row(client, env_id, seeds)
