"""From the settings a user gave to the full settings that an agent runs with."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn.models.agents import (
    AGENT_SPEC,
    AgentSpec,
    CloningSettings,
    QLearningSettings,
    SacSettings,
)
from watchlearn.models.base import parse
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents import memory_limits
from watchlearn_server.agents.registry import check_action_space
from watchlearn_server.networks.feature_extractors import resolve_feature_extractor

DEFAULT_REPLAY = 100_000  # With a million, LunarLander took half as long again to learn.
DEFAULT_REPLAY_BYTES = 2**30

# With continuous actions, `bc` and `trust` build on SAC.
SAC_DEFAULTS = SacSettings().model_dump(
    include={
        "hidden",
        "learning_rate",
        "gamma",
        "batch_size",
        "n_step",
        "train_every",
        "learning_starts",
    }
)
WARM_UP_SHARE, MAX_WARM_UP_STEPS = 0.05, 5000
# The steps of a good prior are nearly on-policy, so longer returns are safe, and quicker to learn.
SAC_WITH_PRIOR_DEFAULTS = {"n_step": 3, "clone_updates": 6000}

# The convolutions are those of Mnih et al. 2013.
IMAGE_DEFAULTS = {
    "conv": [[16, 8, 4], [32, 4, 2]],
    "gamma": 0.99,
    "clone_pace": 2,
    "clone_updates": 1000,
    "hidden": [128],
    "batch_size": 32,
    "train_every": 4,
    "target_sync": 125,
    "learning_rate": 0.0005,
}

# Table A1 of the paper, read as docs/sldrl-paper.md says. An algorithm takes the settings it has.
PAPER = {
    "hidden": [24, 24],
    "learning_rate": 0.01,
    "n_step": 1,
    "batch_size": 64,
    "train_every": 1,
    "learning_starts": 64,
    "target_sync": 100,
    "replay_size": 10_000,
    "scale_observations": False,
    "max_hold": 1,
    "free_demos": True,
    "handover": "weights",
    "sequence_length": 5,
    "memory_size": 10,
    "similarity_threshold": 0.99,
    "learn_imitate": True,
}
PAPER_GRID = {"gamma": 0.9, "epsilon_start": 0.3, "epsilon_end": 0.3, "learn_enact": False}
PAPER_NON_GRID = {"gamma": 0.99, "epsilon_start": 1.0, "epsilon_end": 0.01, "learn_enact": True}


class TaskInfo(NamedTuple):
    """What the defaults depend on. Step control has no budget."""

    spaces: Spaces
    is_grid: bool = False
    steps: int | None = None
    episodes: int | None = None
    agent_defaults: Mapping[str, Any] = {}  # The task's own, for agents without a preset.
    has_teachers: bool = False  # Whether the job gives this agent its shared ones.


def get_offline_defaults(spaces: Spaces) -> dict[str, Any]:
    """With no environment, regression has weight decay, which allows a deeper network."""
    if spaces.action.is_continuous and not spaces.list_images():
        return {"hidden": [128, 128, 128], "clone_learning_rate": 0.003}
    return {}


def _get_warm_up(task: TaskInfo) -> dict[str, Any]:
    """SAC that learns from its first few steps keeps the first behaviour that earns a reward."""
    step_count = min(int(WARM_UP_SHARE * (task.steps or 0)), MAX_WARM_UP_STEPS)
    return {"learning_starts": max(step_count, SAC_DEFAULTS["learning_starts"])}


def resolve_settings(given: AgentSpec, task: TaskInfo, field: str) -> AgentSpec:
    """Fill in the preset and the defaults that depend on the task. It is idempotent."""
    check_action_space(given.algorithm, task.spaces, f"{field}.algorithm")
    values = given.model_dump(mode="json")
    preset = _get_paper_preset(task) if given.preset == "paper" else task.agent_defaults
    if given.preset and not (isinstance(given, QLearningSettings) and task.spaces.action.n):
        raise InvalidInput.at(
            f"{field}.preset", "the paper's settings are for DQN, with discrete actions"
        )
    has_teachers = isinstance(given, CloningSettings) and bool(task.has_teachers or given.teachers)
    if isinstance(given, CloningSettings | SacSettings) and task.spaces.action.is_continuous:
        preset = preset if has_teachers else {**_get_warm_up(task), **preset}
    if isinstance(given, CloningSettings) and task.spaces.action.is_continuous:
        has_prior = given.algorithm == "trust" and has_teachers
        preset = {**SAC_DEFAULTS, **(SAC_WITH_PRIOR_DEFAULTS if has_prior else {}), **preset}
        if values.get("handover") == "weights":
            raise InvalidInput.at(f"{field}.handover", "`weights` needs discrete actions")
    if task.spaces.list_images() and given.conv != []:
        preset = {**IMAGE_DEFAULTS, "scale_observations": task.spaces.storage != np.uint8, **preset}
    elif given.conv:
        raise InvalidInput.at(f"{field}.conv", "the observation has no image of 16 by 16 or more")
    values |= {k: preset[k] for k in preset.keys() & values.keys() - given.model_fields_set}
    if "epsilon_decay" in given.model_fields_set:
        values["epsilon_unit"] = given.model_dump()["epsilon_unit"]
    if values.get("replay_size", 0) is None:
        max_size = DEFAULT_REPLAY_BYTES // memory_limits.estimate_transition_bytes(task.spaces)
        values["replay_size"] = min(task.steps or DEFAULT_REPLAY, DEFAULT_REPLAY, max_size)
    if values["conv"] is None:
        values["conv"] = preset.get("conv", [])
    values |= resolve_feature_extractor(given, task.spaces, field)
    if values.get("matching") == "auto":
        values["matching"] = "neighbours" if task.is_grid else "cosine"
    settings = parse(AGENT_SPEC, values, field)
    if values.get("matching") == "neighbours" and not task.is_grid:
        raise InvalidInput.at(f"{field}.matching", "only a grid has neighbours; use cosine")
    memory_limits.check_memory(memory_limits.estimate_agent_bytes(settings, task.spaces), field)
    return settings


def _get_paper_preset(task: TaskInfo) -> dict[str, Any]:
    values = PAPER | (PAPER_GRID if task.is_grid else PAPER_NON_GRID)
    if task.episodes:
        return values | {"epsilon_decay": task.episodes, "epsilon_unit": "episodes"}
    return values | ({"epsilon_decay": task.steps} if task.steps else {})
