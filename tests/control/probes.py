"""Inspects the stored state of an agent that was driven over gRPC."""

from helpers import get_store, list_transitions
from watchlearn_server.agents.base import AgentContext
from watchlearn_server.buffers.demonstrations import create_demonstration_buffer
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.checkpoints import Checkpoint

ONE_STEP = {"n_step": 1, "gamma": 0.5}


def load_agent(service, name):
    """The agent as Redis has it, with its replay buffer and without its teachers."""
    file, pages, _ = get_store(service).agents.load(name)
    saved = SavedAgent.parse(file)
    saved.arrays.update(
        (key, array) for key, array in Checkpoint.decode(pages).arrays.items() if ".replay." in key
    )
    spaces = saved.description.spaces
    context = AgentContext(spaces, create_demonstration_buffer([], spaces, 0), 0)
    return saved.load_agent(saved.description.settings, context)


def load_parameters(service, name):
    return load_agent(service, name).get_policy().network.parameters.values


def load_learner(service, name):
    agent = load_agent(service, name)
    return getattr(agent, "base", getattr(agent, "dqn", agent)).learner


def load_replay(service, name):
    return load_learner(service, name).replay


def load_transitions(service, name):
    return list_transitions(load_replay(service, name))


def drive_counter(control, step_count, start=0, episode_length=50):
    """Observations count the steps, so each transition is unique. Returns the transitions."""
    action, expected = control.reset([start]), []
    for i in range(start, start + step_count):
        terminated = (i + 1) % episode_length == 0
        expected.append((i, action, i % 3, 0 if terminated else 0.5, i + 1))
        action = control.step([i + 1], i % 3, terminated, False)
        if terminated:
            action = control.reset([i + 1])
    return expected
