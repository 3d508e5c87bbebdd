"""The Python side of a Gymnasium environment: it validates and converts each step."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from watchlearn.errors import InvalidInput, JobFailed
from watchlearn.gym_wrappers import (
    NormalizationBypass,
    RewardRecorder,
    get_action_space,
    list_layers,
    to_scalar_reward,
)
from watchlearn.models.spaces import BoxActions, Discrete, Spaces, as_spaces
from watchlearn.models.spaces.compatibility import is_flattening_of
from watchlearn_server.environments import wrappers
from watchlearn_server.environments.action_scaling import ActionScaler
from watchlearn_server.jit import Array, PythonCallback, bind, derive_seed

REWARD, TERMINATED, TRUNCATED, TASK_REWARD = range(4)


class GymnasiumHost(PythonCallback):
    """Exchanges data with an `GymnasiumStruct` through shared arrays.

    `spaces` may be those of a saved agent, if they are compatible with the environment's.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], spaces: Spaces) -> None:
        self.env, self._action_space = env, spaces.action
        self.initial_wrapper_state = wrappers.get_state(env)
        self.observation = np.zeros(spaces.observation.size, spaces.observation_dtype)
        self.mask = np.ones(spaces.action.n, np.bool_)
        self.action = np.zeros(spaces.action.row_size, np.float32)
        self.step_result = np.zeros(4)
        """The reward, terminated, truncated, and the reward before any wrapper."""
        self._step_result: Any = self.step_result.data
        self._bypass = NormalizationBypass(env)
        self._rewards = RewardRecorder(env) if wrappers.may_change_rewards(env) else None

        bins = getattr(spaces.action, "bins", None)
        self._env_action_space = get_action_space(env)
        env_spaces = as_spaces(self._bypass.observation_space, self._env_action_space, "env", bins)
        pair = spaces.observation, env_spaces.observation
        is_flattened = is_flattening_of(*pair) or is_flattening_of(*pair[::-1])
        encoder = env_spaces.observation if is_flattened else spaces.observation
        self._write_observation = encoder.create_writer(self.observation)
        self._needs_conversion = spaces.action != env_spaces.action
        self._has_integer_actions = isinstance(spaces.action, Discrete)
        self._choices: Any = None
        if isinstance(spaces.action, BoxActions):
            values, scaler = np.zeros(len(self.action)), ActionScaler.create(spaces.action)
            self._write_action_values = bind(ActionScaler.write_values, scaler, self.action, values)
            self._action_values = values.reshape(spaces.action.action_shape)
            self._action_dtype = spaces.action.bounds.dtype
        else:
            choices = self._to_env_actions(spaces.action.list_actions(), (spaces.action.n,))
            self._choices = choices.tolist() if self._has_integer_actions else choices

        self._mask_key, self._mask_method = env_spaces.mask_key, _find_mask_method(env)
        self._has_mask_source = bool(self._mask_key or self._mask_method)
        self._needs_mask_update = self._has_mask_source

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.env.close()

    @property
    def has_masks(self) -> bool:
        """As of the last observation."""
        return self._needs_mask_update

    def reset(self, seed: int, episode: int) -> None:
        observation, info = self.env.reset(seed=derive_seed(seed, episode) >> 32)
        self.step_result[:] = 0
        if self._rewards is not None:
            self._rewards.clear()
        self._observe(observation, info)

    def step(self, index: int) -> None:
        action = self._choices[index]
        self._apply(action if self._has_integer_actions else np.array(action))

    def step_continuous(self) -> None:
        """Takes the action in the shared row `action`, which is scaled to [-1, 1]."""
        self._write_action_values()
        action = self._action_values.astype(self._action_dtype)
        self._apply(self._to_env_actions(action, ()) if self._needs_conversion else action)

    def _to_env_actions(self, actions: NDArray[Any], leading: tuple[int, ...]) -> NDArray[Any]:
        """A saved agent's actions can differ from the environment's in dtype and by rounding."""
        space = self._env_action_space
        converted = actions.reshape((*leading, *space.shape)).astype(space.dtype)
        if isinstance(space, gymnasium.spaces.Box):
            converted.clip(space.low, space.high, out=converted)
        return converted

    def _apply(self, action: Any) -> None:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not isinstance(reward, float):
            reward = float(reward) if type(reward) is int else to_scalar_reward(reward)
        step_result = self._step_result
        step_result[REWARD] = step_result[TASK_REWARD] = reward
        step_result[TERMINATED] = 1.0 if terminated else 0.0
        step_result[TRUNCATED] = 1.0 if truncated else 0.0
        if self._rewards is not None:
            step_result[TASK_REWARD] = to_scalar_reward(self._rewards.pop_reward(reward))
        self._observe(observation, info)

    def _observe(self, observation: Any, info: dict[str, Any]) -> None:
        try:
            self._write_observation(observation)
        except (TypeError, ValueError) as error:
            raise create_observation_error(error) from None
        if self._needs_mask_update or "action_mask" in info:
            self._update_mask(observation, info)

    def _update_mask(self, observation: Any, info: dict[str, Any]) -> None:
        """An action is allowed only if every source of masks allows it."""
        is_terminated = self._step_result[TERMINATED]
        masks = {"info['action_mask']": info.get("action_mask")}
        if self._mask_key:
            masks[f"observation[{self._mask_key!r}]"] = observation[self._mask_key]
        if self._mask_method and not is_terminated:
            masks["action_masks()"] = self._mask_method()
        self._needs_mask_update = self._has_mask_source or "action_mask" in info
        self.mask[:] = True
        for source, mask in masks.items():
            try:
                if mask is not None:
                    self.mask &= self._action_space.encode_mask(mask)
            except ValueError as error:
                raise InvalidInput.at("env", f"its {source} is invalid: {error}") from None
        if len(self.mask) and not self.mask.any():
            if not (is_terminated or self._step_result[TRUNCATED]):
                raise JobFailed("the environment's action_mask allows no action")
            self.mask[:] = True

    def raise_non_finite(self) -> None:
        raise create_non_finite_error(self.observation, self.step_result)


def create_observation_error(error: Exception) -> JobFailed:
    return JobFailed(f"the environment's observation is not in its space: {error}")


def create_non_finite_error(observation: Array, step_result: Array) -> JobFailed:
    return JobFailed(
        "the environment gave a number that is not finite: "
        f"observation {observation}, reward {step_result[REWARD]}, "
        f"reward before wrappers {step_result[TASK_REWARD]}"
    )


def _find_mask_method(env: gymnasium.Env[Any, Any]) -> Callable[[], Any] | None:
    """sb3-contrib's convention. It is looked up in the class, as a property may need a reset."""
    for layer in reversed(list_layers(env)):
        if hasattr(type(layer), "action_masks") or "action_masks" in vars(layer):
            return functools.partial(_get_action_masks, layer)
    return None


def _get_action_masks(layer: Any) -> Any:
    masks = layer.action_masks
    return masks() if callable(masks) else masks
