"""Making a dataset from any policy."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from watchlearn.errors import InvalidInput
from watchlearn.gym_wrappers import (
    NormalizationBypass,
    find_action_clipper,
    get_action_space,
    to_scalar_reward,
)
from watchlearn.models.base import Count, parse
from watchlearn.models.spaces import Spaces, as_spaces
from watchlearn.paths import RUNS, generate_id


@dataclass(frozen=True)
class Recording:
    """A file of demonstrations. It is accepted as a teacher, and wherever a path is."""

    path: Path
    steps: int
    returns: list[float]

    def __fspath__(self) -> str:
        return str(self.path)


def record(
    env: Any,
    policy: Callable[[Any], Any],
    episodes: int,
    file: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    bins: int | list[int] | None = None,
    max_steps: int = 10_000,
) -> Recording:
    """Run `policy(observation) -> action` in a Gymnasium environment, and save what it did as NPZ.

    `file` defaults to a new one in ./watchlearn-runs. An episode is truncated at `max_steps`.
    Under `NormalizeObservation` the policy gets normalized observations, and the file raw ones.
    """
    episode_count = parse(TypeAdapter(Count), episodes, "episodes")
    max_steps = parse(TypeAdapter(Count), max_steps, "max_steps")
    if not hasattr(env, "action_space"):
        raise InvalidInput.at("env", "should be an environment, such as gymnasium.make(ID) gives")
    rows, commands, rewards, episode_ids = [], [], [], []
    with NormalizationBypass(env) as bypass:
        spaces = as_spaces(bypass.observation_space, get_action_space(env), "env", bins)
        storage, clipper = spaces.storage, find_action_clipper(env)
        for episode in range(episode_count):
            observation, _ = env.reset(seed=seed + episode)
            policy_input = bypass.normalize(observation)
            for _ in range(max_steps):
                rows.append(_encode_observation(observation, spaces).astype(storage))
                action = policy(policy_input)
                commands.append(_to_command(action, spaces, clipper))
                observation, reward, terminated, truncated, _ = env.step(action)
                policy_input = bypass.normalize(observation)
                rewards.append(to_scalar_reward(reward))
                episode_ids.append(episode)
                if terminated or truncated:
                    break
    path = Path(file or RUNS / f"recording-{generate_id()}.npz").absolute()
    arrays: dict[str, Any] = {"observations": rows, "actions": commands, "rewards": rewards}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as output:
            np.savez_compressed(
                output, episode=episode_ids, spaces=spaces.model_dump_json(), **arrays
            )
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    return Recording(path, len(rows), np.bincount(episode_ids, rewards).tolist())


def _encode_observation(observation: Any, spaces: Spaces) -> NDArray[Any]:
    try:
        return spaces.observation.encode(observation)
    except (TypeError, ValueError) as error:
        raise InvalidInput.at("env", f"its observation is not in its space: {error}") from None


def _to_command(action: Any, spaces: Spaces, clipper: Any) -> NDArray[np.float64]:
    try:
        return spaces.action.to_commands(action if clipper is None else clipper.action(action))
    except (TypeError, ValueError) as error:
        message = f"it should return an action in {spaces.action.describe()}: {error}"
        raise InvalidInput.at("policy", message) from None
