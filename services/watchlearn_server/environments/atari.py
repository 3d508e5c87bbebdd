"""The standard preprocessing of the Atari games of ale-py (Machado et al. 2018)."""

from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

from watchlearn.errors import InvalidInput

OPTION = "atari_preprocessing"
FRAME_SKIP, FRAME_SIDE, STACK_SIZE, MAX_NOOPS = 4, 84, 4, 30


def pop_preprocessing_option(registered: EnvSpec, options: dict[str, Any]) -> bool:
    """Whether the environment is an Atari game whose screen is to be preprocessed."""
    if not str(registered.entry_point).startswith("ale_py."):
        return False
    has_screen = (registered.kwargs | options).get("obs_type") != "ram"
    is_enabled = options.pop(OPTION, has_screen)
    if not isinstance(is_enabled, bool):
        raise InvalidInput.at(f"env.options.{OPTION}", "should be true or false")
    return is_enabled


def create_preprocessed_env(
    registered: EnvSpec, frameskip: int = FRAME_SKIP, **options: Any
) -> gymnasium.Env[Any, Any]:
    """The wrapper skips the frames, because it takes the maximum of the last two."""
    env = gymnasium.make(registered, disable_env_checker=True, frameskip=1, **options)
    env = wrappers.AtariPreprocessing(env, MAX_NOOPS, frameskip, FRAME_SIDE)
    return wrappers.FrameStackObservation(wrappers.ClipReward(env, -1, 1), STACK_SIZE)
