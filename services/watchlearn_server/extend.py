"""Registration and building blocks for the extensions that `--env-module` imports."""

from collections.abc import Callable
from typing import Any

from watchlearn.errors import InvalidInput
from watchlearn_server.agents.base import Agent, AgentContext, Counters, LearnerSplit, StepCounters
from watchlearn_server.agents.dqn import Dqn
from watchlearn_server.agents.env_states import NO_TEACHER, Decision, EnvOptions, EnvStates, Reason
from watchlearn_server.agents.metrics import MetricSums
from watchlearn_server.agents.policy import (
    ContinuousPolicy,
    GreedyPolicy,
    Policy,
    select_greedy,
    select_random,
)
from watchlearn_server.agents.registry import ALGORITHMS, Algorithm
from watchlearn_server.bandits.models import Parameter, register_model
from watchlearn_server.bandits.rules import apply_softmax
from watchlearn_server.buffers.demonstrations import DemonstrationBuffer, Demonstrations
from watchlearn_server.buffers.n_step import NStepBuffer
from watchlearn_server.buffers.replay import NO_OUTPUT, ReplayBuffer
from watchlearn_server.buffers.rollout import RolloutBuffer
from watchlearn_server.environments import BUILT_IN
from watchlearn_server.environments.base import Environment, Task
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.feature_extractors import FEATURE_EXTRACTORS, ModuleSource
from watchlearn_server.networks.flat_network import create_network
from watchlearn_server.networks.losses import (
    compute_clipped_surrogate_loss,
    compute_cross_entropy_loss,
    compute_regression_loss,
    compute_td_loss,
    compute_td_target,
)
from watchlearn_server.networks.normalization import RunningMoments
from watchlearn_server.state_tree import Scope, Scoped
from watchlearn_server.training.teachers import RECORDERS, RecordingContext

__all__ = [
    "NO_OUTPUT",
    "NO_TEACHER",
    "Agent",
    "AgentContext",
    "ContinuousPolicy",
    "Counters",
    "Decision",
    "DemonstrationBuffer",
    "Demonstrations",
    "Dqn",
    "EnvOptions",
    "EnvStates",
    "Environment",
    "GreedyPolicy",
    "LearnerSplit",
    "MetricSums",
    "NStepBuffer",
    "Network",
    "Parameter",
    "Policy",
    "Reason",
    "RecordingContext",
    "ReplayBuffer",
    "RolloutBuffer",
    "RunningMoments",
    "Scope",
    "Scoped",
    "StepCounters",
    "Task",
    "add_agent",
    "add_choice_model",
    "add_environment",
    "add_feature_extractor",
    "add_teacher",
    "apply_softmax",
    "compute_clipped_surrogate_loss",
    "compute_cross_entropy_loss",
    "compute_regression_loss",
    "compute_td_loss",
    "compute_td_target",
    "create_network",
    "select_greedy",
    "select_random",
]


def add_agent(
    name: str, create: Callable[[Any, AgentContext], Agent], watches: bool = False
) -> None:
    ALGORITHMS[_check_name(name)] = Algorithm(create, watches)


def add_teacher(name: str, record: Callable[[Any, RecordingContext], Demonstrations]) -> None:
    RECORDERS[_check_name(name)] = record


def add_environment(name: str, task: type[Task]) -> None:
    """The class is called with an instance of its `Options`."""
    BUILT_IN[_check_name(name)] = task


def add_feature_extractor(name: str, module: ModuleSource) -> None:
    """`module` is a `torch.nn.Module`, or is called with the observation space to create one."""
    FEATURE_EXTRACTORS[_check_name(name)] = module


def add_choice_model(
    name: str,
    struct: type,
    parameters: dict[str, Parameter],
    social_parameters: dict[str, Parameter] | None = None,
) -> None:
    """Each social parameter's lower bound must make the model ignore demonstrations."""
    register_model(_check_name(name), struct, parameters, social_parameters or {})


def _check_name(name: str) -> str:
    if "/" not in name:
        raise InvalidInput(f"{name!r} could clash with a built-in name; use one like 'lab/{name}'")
    return name
