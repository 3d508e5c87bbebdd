"""The environments. `extend.add_environment` adds compiled ones."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import gymnasium
from pydantic import TypeAdapter

from watchlearn.errors import InvalidInput
from watchlearn.models.base import format_suggestion, parse
from watchlearn.models.specs import FACTORY, EnvSpec
from watchlearn_server.environments import registry
from watchlearn_server.environments.base import Task
from watchlearn_server.environments.cartpole import CartPoleTask
from watchlearn_server.environments.foraging import ForagingTask
from watchlearn_server.environments.gym_adapter import GymnasiumTask

BUILT_IN: dict[str, Any] = {"foraging": ForagingTask, "cartpole": CartPoleTask}


def list_environment_ids() -> list[str]:
    """The ids that this process can run."""
    return [*BUILT_IN, *registry.usable_ids()]


_task_factory: ContextVar[Callable[[EnvSpec], Task] | None] = ContextVar("factory", default=None)


@contextlib.contextmanager
def override_task_factory(factory: Callable[[EnvSpec], Task] | None) -> Iterator[None]:
    """Within the block and in this thread, `create_task` delegates to `factory`."""
    token = _task_factory.set(factory)
    try:
        yield
    finally:
        _task_factory.reset(token)


def create_task(spec: EnvSpec) -> Task:
    return (_task_factory.get() or create_local_task)(spec)


def can_make(name: str) -> bool:
    return name in BUILT_IN or registry.is_usable(name)


def create_local_task(spec: EnvSpec) -> Task:
    if spec.id in BUILT_IN:
        task_class = BUILT_IN[spec.id]
        task: Task = task_class(parse(TypeAdapter(task_class.Options), spec.options, "env.options"))
        return task
    # Only what is registered: `gymnasium.make("module:Id")` would import what a request names.
    if not registry.is_registered(spec.id):
        raise create_unknown_environment_error(spec.id, [*BUILT_IN, *gymnasium.registry])
    return GymnasiumTask(spec)


def create_unknown_environment_error(name: str, known: Iterable[str]) -> InvalidInput:
    suggestion = format_suggestion(name, known, otherwise="register it with --env-module")
    if name.startswith(FACTORY):
        suggestion = "pass the factory again, as `watchlearn.run(spec, env=...)`"
    return InvalidInput.at("env", f"unknown environment {name!r}; {suggestion}")


for _name, _title in {"foraging": "Foraging", "cartpole": "CartPole"}.items():
    gymnasium.register(
        f"watchlearn/{_title}-v0",
        entry_point="watchlearn_server.environments.gym_view:GymnasiumView",
        kwargs={"name": _name},
    )
