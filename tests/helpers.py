import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from watchlearn.models.agents import AGENT_SPEC
from watchlearn.models.spaces import as_spaces
from watchlearn_server.agents import presets
from watchlearn_server.agents.base import AgentContext
from watchlearn_server.agents.registry import create_agent
from watchlearn_server.buffers.demonstrations import (
    Demonstrations,
    TeacherBufferOptions,
    create_demonstration_buffer,
)
from watchlearn_server.store import Store

ROOT = Path(__file__).parents[1]
SMALL = {
    "env": "foraging",
    "steps": 1500,
    "seeds": 3,
    "target": "optimal",
    "teachers": ["expert"],
    "agents": {name: {"preset": "paper"} for name in ("dqn", "bc", "sldrl")},
}
ENDLESS = {"env": "cartpole", "steps": 10**9, "eval": {"every": 10**8}, "agents": ["dqn"]}


def create_test_agent(input_count, action_count, demonstrated=None, **settings):
    """`demonstrated` is one teacher's observations, action indices and episodes."""
    spaces, sources = as_spaces(input_count, action_count), []
    if demonstrated:
        observations, actions, episodes = demonstrated
        steps = Demonstrations(np.float32(observations), np.vstack(actions), np.array(episodes))
        sources = [(TeacherBufferOptions(len(episodes)), steps)]
    given = AGENT_SPEC.validate_python({"algorithm": "dqn"} | settings)
    resolved = presets.resolve_settings(given, presets.TaskInfo(spaces), "")
    return create_agent(
        resolved, AgentContext(spaces, create_demonstration_buffer(sources, spaces, 0), seed=0)
    )


def create_vector(*values):
    return np.array(values, np.float32)


def list_transitions(replay):
    """(first input, action, reward, discount, next first input) of each transition."""
    return [
        (
            replay.observations[row, 0],
            replay.actions[row, 0],
            replay.transitions[row].reward,
            replay.transitions[row].discount,
            replay.next_observations[row, 0],
        )
        for row in range(replay.get_size())
    ]


def get_runs(result):
    return {name: agent.runs for name, agent in result.agents.items()}


def run_cli(*arguments, env=None, code=0):
    command = [sys.executable, "-m", "watchlearn", *map(str, arguments)]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == code, process.stderr
    return process


def find_service_processes(service, name):
    children = psutil.Process(service.process.pid).children()
    return [child for child in children if name in " ".join([*child.cmdline()[-1:], child.name()])]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {seconds} s"
        time.sleep(0.05)
    return value


def get_store(service):
    command = psutil.Process(service.process.pid).cmdline()
    data_directory = Path(command[command.index("--data-dir") + 1])
    return Store((data_directory / "redis-url").read_text())
