"""An environment that was built in another process: enough is known of it to check a spec."""

import copy
from typing import Any, Literal, Self, cast

import numpy as np
from pydantic import BaseModel

from watchlearn.models.spaces import Spaces
from watchlearn_server.environments.base import Environment, ExpertEnvironment, Task


class TaskDescription(BaseModel, ser_json_inf_nan="constants"):
    spaces: Spaces
    metric: Literal["return", "path_length"]
    compiled: bool
    deterministic: bool
    max_evaluation_steps: int
    requires_observation_scaling: bool
    match_radius: list[float] | None
    agent_defaults: dict[str, Any]
    optimal_score: float | None  # For seed 0.
    has_expert: bool

    @staticmethod
    def create(task: Task) -> TaskDescription:
        return TaskDescription(
            spaces=task.spaces,
            metric=task.metric,
            compiled=task.compiled,
            deterministic=task.deterministic,
            max_evaluation_steps=task.max_evaluation_steps,
            requires_observation_scaling=task.requires_observation_scaling,
            match_radius=None if task.match_radius is None else task.match_radius.tolist(),
            agent_defaults=task.get_agent_defaults(),
            optimal_score=task.get_optimal_score(0),
            has_expert=task.create_expert_env(0) is not None,
        )


class DescribedTask(Task):
    def __init__(self, description: TaskDescription) -> None:
        self._description, self.spaces = description, description.spaces
        self.metric, self.compiled = description.metric, description.compiled
        self.deterministic = description.deterministic
        self.max_evaluation_steps = description.max_evaluation_steps
        self.requires_observation_scaling = description.requires_observation_scaling
        if description.match_radius is not None:
            self.match_radius = np.array(description.match_radius, np.float32)

    def with_spaces(self, spaces: Spaces) -> Self:
        task = copy.copy(self)
        task.spaces = spaces
        return task

    def make(self, seed: int) -> Environment:
        raise NotImplementedError("only a worker can run it")

    def create_expert_env(self, seed: int) -> ExpertEnvironment | None:
        """A placeholder, as a spec's check asks only whether there is one."""
        return cast(ExpertEnvironment, object()) if self._description.has_expert else None

    def get_optimal_score(self, seed: int) -> float | None:
        return self._description.optimal_score

    def get_agent_defaults(self) -> dict[str, float]:
        return dict(self._description.agent_defaults)
