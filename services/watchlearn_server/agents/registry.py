"""The registry of algorithms. `extend.add_agent` adds others."""

from collections.abc import Callable
from typing import Any, NamedTuple

from watchlearn.errors import InvalidInput
from watchlearn.models.agents import AgentSettings
from watchlearn.models.base import format_suggestion
from watchlearn.models.spaces import Spaces
from watchlearn.models.teachers import TeacherSpec
from watchlearn_server.agents.base import Agent, AgentContext
from watchlearn_server.agents.bc import Bc
from watchlearn_server.agents.dqn import Dqn
from watchlearn_server.agents.ppo import Ppo
from watchlearn_server.agents.sac import Sac
from watchlearn_server.agents.sldrl.agent import Sldrl
from watchlearn_server.agents.trust.agent import Trust


class Algorithm(NamedTuple):
    create: Callable[[Any, AgentContext], Agent]
    watches: bool  # Whether it takes teachers.
    needs_teacher: bool = False
    supports_discrete: bool = True
    supports_continuous: bool = True


ALGORITHMS = {
    "dqn": Algorithm(Dqn.create, watches=False, supports_continuous=False),
    "sac": Algorithm(Sac.create, watches=False, supports_discrete=False),
    "ppo": Algorithm(Ppo.create, watches=False),
    "bc": Algorithm(Bc.create, watches=True, needs_teacher=True),
    "sldrl": Algorithm(Sldrl.create, watches=True, needs_teacher=True, supports_continuous=False),
    "trust": Algorithm(Trust.create, watches=True),
}


def create_agent(settings: AgentSettings, context: AgentContext) -> Agent:
    return _get_algorithm(settings.algorithm, "algorithm").create(settings, context)


def _get_algorithm(name: str, field: str) -> Algorithm:
    if name not in ALGORITHMS:
        advice = format_suggestion(name, ALGORITHMS, "add it with --env-module")
        raise InvalidInput.at(field, f"unknown algorithm {name!r}; {advice}")
    return ALGORITHMS[name]


def check_action_space(name: str, spaces: Spaces, field: str) -> None:
    def is_supported(algorithm: Algorithm) -> bool:
        return algorithm.supports_continuous if is_continuous else algorithm.supports_discrete

    is_continuous = spaces.action.is_continuous
    if not is_supported(_get_algorithm(name, field)):
        names = [
            other for other, each in ALGORITHMS.items() if is_supported(each) and "/" not in other
        ]
        raise InvalidInput.at(
            field,
            f"{name} does not support {'continuous' if is_continuous else 'discrete'} actions, and "
            f"these are {spaces.action.describe()}; use {', '.join(names[:-1])} or {names[-1]}"
            + (", or discretise them with the option `bins`, such as 5" if is_continuous else ""),
        )


def resolve_teachers(
    settings: AgentSettings, shared: list[TeacherSpec], field: str
) -> list[TeacherSpec]:
    """The teachers that this agent will watch: its own, or else the shared ones."""
    name = settings.algorithm
    if not _get_algorithm(name, f"{field}.algorithm").watches:
        if settings.teachers:
            raise InvalidInput.at(f"{field}.teachers", f"{name} does not watch; use trust or bc")
        return []
    teachers = shared if settings.teachers is None else settings.teachers
    has_other_source = (
        settings.start_from or settings.population > 1 or getattr(settings, "demos_from", None)
    )
    if ALGORITHMS[name].needs_teacher and not (teachers or has_other_source):
        advice = "add one, such as `teachers: [{kind: expert}]`, or use dqn, sac or ppo"
        raise InvalidInput.at(f"{field}.teachers", f"{name} needs a teacher to watch; {advice}")
    return teachers
