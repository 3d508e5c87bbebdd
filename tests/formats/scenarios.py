"""Runs whose outcomes release 0.1.0 recorded in release-0.1.0/expected.json.

They use the public API alone, so the same code produced the records and checks them.
"""

import zlib

import gymnasium
import numpy as np
from gymnasium import spaces

import watchlearn

ALGORITHMS = ["dqn", "bc", "sldrl", "trust"]
REPEATABLE = ALGORITHMS[:3]  # `trust` has another method now. Its saved agents keep their policies.
SMALL = {"hidden": [16], "replay_size": 300, "batch_size": 16, "epsilon_decay": 500}


def get_agents(algorithms=REPEATABLE, **settings):
    return dict.fromkeys(algorithms, SMALL | settings)


class CueEnv(gymnasium.Env):
    """Ten steps with a binary cue. The observation is an image, or a Dict with unsorted keys."""

    action_space = spaces.Discrete(2)

    def __init__(self, kind):
        self.kind = kind
        self.observation_space = {
            "image": spaces.Box(0, 255, (16, 16), np.uint8),
            "dict": spaces.Dict(
                velocity=spaces.Box(0, 1), position=spaces.Box(0, 1), mission=spaces.Text(9)
            ),
        }[kind]

    def draw_observation(self):
        self.cue = cue = int(self.np_random.integers(2))
        if self.kind == "image":
            return np.full((16, 16), 200 * cue, np.uint8)
        velocity, position = np.float32([[cue], [1 - cue]])
        return {"velocity": velocity, "position": position, "mission": "go"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.draw_observation(), {}

    def step(self, action):
        reward = float(action == self.cue)
        self.step_count += 1
        return self.draw_observation(), reward, self.step_count == 10, False, {}


gymnasium.register("ImageCue-v0", CueEnv, kwargs={"kind": "image"})
gymnasium.register("DictCue-v0", CueEnv, kwargs={"kind": "dict"})

_BASE = {"steps": 1500, "eval": {"every": 300, "episodes": 3}}
_TEACHERS = [{"kind": "expert", "steps": 400, "noise": 0.2}, {"kind": "random", "steps": 200}]
JOBS = {
    "cartpole": _BASE | {"env": "cartpole", "teachers": _TEACHERS, "agents": get_agents()},
    "defaults": _BASE | {"env": "cartpole", "teachers": ["expert"], "agents": REPEATABLE},
    "paper": _BASE
    | {
        "env": "foraging",
        "teachers": ["expert", "compass"],
        "agents": {algorithm: {"preset": "paper"} for algorithm in REPEATABLE},
    },
    "peers": _BASE
    | {
        "env": "cartpole",
        "teachers": [{"kind": "experienced", "steps": 100, "trained_steps": 300}],
        "agents": get_agents(["sldrl"], population=2),
    },
    "gymnasium": _BASE | {"env": "CartPole-v1", "teachers": _TEACHERS, "agents": get_agents()},
    "masks": _BASE | {"env": "Taxi-v4", "agents": get_agents(["dqn"])},
    "bins": _BASE
    | {"env": {"id": "Pendulum-v1", "options": {"bins": 3}}, "agents": get_agents(["dqn"])},
}


def get_runs(result):
    fields = {"steps", "scores", "activity", "trust", "members", "kept_step"}
    return {
        name: [run.model_dump(include=fields) for run in agent.runs]
        for name, agent in result.agents.items()
    }


def balance_pole(observation):
    return int(observation[2] + 0.3 * observation[3] > 0)


def record_demonstrations(path):
    return watchlearn.record(gymnasium.make("CartPole-v1"), balance_pole, 3, path, max_steps=100)


def get_offline_spec(path):
    teachers = [{"kind": "dataset", "path": str(path)}]
    return {
        "steps": 400,
        "eval": {"every": 100},
        "teachers": teachers,
        "agents": get_agents(["bc"]),
    }


def drive_cartpole(control, step_count, seed):
    """Returns a checksum of the actions and their reasons."""
    env, decisions = gymnasium.make("CartPole-v1"), []
    action = control.reset(env.reset(seed=seed)[0])
    for _ in range(step_count):
        decisions.append(
            control.decision.reason + ("" if action is watchlearn.HOLD else str(action))
        )
        if action is watchlearn.HOLD:
            action = control.hold()
        elif action is None:
            action = control.reset(env.reset()[0])
        else:
            action = control.step(*env.step(action)[:4])
    return zlib.crc32(" ".join(decisions).encode())


def create_agent(client, name, algorithm, dataset):
    env, teachers = gymnasium.make("CartPole-v1"), [{"kind": "dataset", "id": dataset}]
    settings = SMALL | {"algorithm": algorithm, "teachers": teachers * (algorithm != "dqn")}
    return client.agents.create(name, env.observation_space, env.action_space, **settings)


def run_step_control(client, algorithm, dataset):
    """One agent through each way of driving it, in turn."""
    agent, outcomes = create_agent(client, f"driven {algorithm}", algorithm, dataset), []
    for options in {"can_hold": True}, {"action_repeat": 2, "max_epsilon": 0.3}, {"learn": False}:
        with agent.connect(**options) as control:
            outcomes.append(drive_cartpole(control, 500, seed=0))
    envs = gymnasium.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    return [*outcomes, agent.drive(envs, 150, seed=0)]
