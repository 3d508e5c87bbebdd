"""The loop for a Gymnasium vector environment, in any of its three autoreset modes."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from watchlearn.control.actions import MaskIntersection
from watchlearn.control.vector import VectorControl, get_batch_item
from watchlearn.errors import InvalidInput
from watchlearn.gym_wrappers import NormalizationBypass, RewardRecorder, list_layers
from watchlearn.models.spaces import Bins, BoxActions, Spaces, as_spaces
from watchlearn.models.spaces.conversion import get_class_names


def drive(control: VectorControl, envs: Any, steps: int, seed: int | None = None) -> list[float]:
    """Returns the return of each finished episode, before any reward wrapper."""
    if control.options.can_hold:
        raise InvalidInput.at("can_hold", "a vector environment cannot hold one of its members")
    _check_action_space(control.spaces, envs.single_action_space)
    with contextlib.ExitStack() as stack:
        _bypass_normalization(envs, stack)
        recorders = [
            stack.enter_context(RewardRecorder(env)) for env in _list_sub_envs(envs) or [envs]
        ]
        return _run_steps(control, envs, steps, seed, recorders)


def _run_steps(
    control: VectorControl, envs: Any, steps: int, seed: int | None, recorders: list[RewardRecorder]
) -> list[float]:
    mode = envs.metadata.get("autoreset_mode", "NextStep")
    mode = getattr(mode, "value", mode)
    count, call_mask_method = control.count, _find_mask_method(envs)
    action_dtype = envs.single_action_space.dtype

    def get_masks(info: Any) -> list[MaskIntersection] | None:
        return _combine_masks(_get_info_values(info, "action_mask", count), call_mask_method())

    observations, info = envs.reset(seed=seed)
    actions = control.reset(observations, get_masks(info))
    returns, running_returns, is_done = [], np.zeros(count), np.zeros(count, np.bool_)
    for _ in range(steps):
        for recorder in recorders:
            recorder.clear()
        observations, rewards, terminated, truncated, info = envs.step(actions.astype(action_dtype))
        running_returns += _pop_task_rewards(recorders, rewards, count)
        if mode == "NextStep":  # This step only reset the environments that were done.
            running_returns[is_done] = 0
        is_done, masks = np.logical_or(terminated, truncated), get_masks(info)
        returns += running_returns[is_done].tolist()
        running_returns[is_done] = 0
        if mode == "NextStep" or not is_done.any():
            actions = control.step(observations, rewards, terminated, truncated, masks)
            continue
        if mode == "SameStep":  # The observations and masks already belong to the next episodes.
            final_observations, final_masks = _get_final_step(is_done, observations, masks, info)
            control.step(final_observations, rewards, terminated, truncated, final_masks)
        else:
            control.step(observations, rewards, terminated, truncated, masks)
            observations, info = envs.reset(options={"reset_mask": is_done})
            masks = get_masks(info)
        actions = control.reset(observations, masks, only=is_done)
    return returns


def _check_action_space(spaces: Spaces, env_space: Any) -> None:
    """An agent may use a part of a Box. Any other space must be the same."""
    action = spaces.action
    if isinstance(action, Bins | BoxActions) and hasattr(env_space, "low"):
        low, high = env_space.low.ravel(), env_space.high.ravel()
        if len(low) == action.command_size and (
            (action.bounds.low.astype(low.dtype) >= low).all()
            and (action.bounds.high.astype(high.dtype) <= high).all()
        ):
            return
    bins = action.bins[0] if isinstance(action, Bins) and hasattr(env_space, "low") else None
    env_spaces = as_spaces(spaces.observation, env_space, "envs", bins)
    env_spaces.check_compatible(spaces, "envs", "the agent")


def _list_sub_envs(envs: Any) -> list[Any]:
    """The individual environments, if they are in this process."""
    base = list_layers(envs)[0]
    return list(base.envs) if "SyncVectorEnv" in get_class_names(base) else []


def _has_sub_env_attribute(envs: Any, name: str) -> bool:
    base = list_layers(envs)[0]
    return hasattr(base, "env_fns") and any(base.call("has_wrapper_attr", name))


def _bypass_normalization(envs: Any, stack: contextlib.ExitStack) -> None:
    bypasses = [stack.enter_context(NormalizationBypass(env)) for env in _list_sub_envs(envs)]
    if not bypasses and _has_sub_env_attribute(envs, "obs_rms"):
        raise InvalidInput.at(
            "envs",
            "NormalizeObservation cannot be bypassed inside a subprocess; remove it, as agents "
            "standardize observations themselves, or apply it to the vector environment",
        )
    stack.enter_context(NormalizationBypass(envs, any(each.is_active for each in bypasses)))


def _pop_task_rewards(recorders: list[RewardRecorder], rewards: Any, count: int) -> NDArray[Any]:
    if np.size(rewards) != count:
        message = f"there should be one reward for each environment, not shape {np.shape(rewards)}"
        raise InvalidInput.at("envs", message)
    shares = np.reshape(rewards, (len(recorders), -1))
    pairs = zip(recorders, shares, strict=True)
    return np.concatenate([recorder.pop_reward(share) for recorder, share in pairs], axis=None)


def _find_mask_method(envs: Any) -> Callable[[], Any]:
    """A function that returns the result of `action_masks` for each environment, or None."""
    layers = list_layers(envs)
    for layer in reversed(layers):
        if callable(method := getattr(layer, "action_masks", None)):
            return method  # type: ignore[no-any-return]
    if _has_sub_env_attribute(envs, "action_masks"):
        return lambda: layers[0].call("action_masks")
    return lambda: None


def _get_info_values(info: Any, key: str, count: int) -> list[Any] | None:
    """The value for each environment, with None where it has none, or None if none has any."""
    if not isinstance(info, Mapping):  # A list, as under DictInfoToList.
        values = [each.get(key) if each else None for each in info]
        return values if any(value is not None for value in values) else None
    if info.get(key) is None:
        return None
    is_present = info.get(f"_{key}", [True] * count)
    return [get_batch_item(info[key], i) if is_present[i] else None for i in range(count)]


def _combine_masks(*batches: Any) -> list[MaskIntersection] | None:
    present = [batch for batch in batches if batch is not None]
    return [
        MaskIntersection([mask for mask in masks if mask is not None])
        for masks in zip(*present, strict=True)
    ] or None


def _get_final_step(
    is_done: NDArray[np.bool_], observations: Any, masks: Any, info: Any
) -> tuple[list[Any], list[MaskIntersection] | None]:
    """The observations and masks as they were before the reset. ALE has no `final_info`."""
    count = len(is_done)
    final_observations = _get_info_values(info, "final_obs", count)
    if final_observations is None:
        raise InvalidInput.at("envs", "with SameStep autoreset, info should contain final_obs")
    if isinstance(info, Mapping):
        final_info = info.get("final_info", {})
    else:
        final_info = [each.get("final_info") for each in info]
    final_masks = _get_info_values(final_info, "action_mask", count)
    merged_observations = [
        final_observations[i] if is_done[i] else get_batch_item(observations, i)
        for i in range(count)
    ]
    if masks is None and final_masks is None:
        return merged_observations, None
    no_masks = [None] * count
    pairs = zip(is_done, final_masks or no_masks, masks or no_masks, strict=True)
    return merged_observations, _combine_masks([last if done else now for done, last, now in pairs])
