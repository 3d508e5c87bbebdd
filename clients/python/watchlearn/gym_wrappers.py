"""Reading a Gymnasium environment's own observations and rewards through its wrappers.

Jobs, `record` and `drive` share this. Classes are recognized by name, without Gymnasium.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn.models.spaces.conversion import get_class_names


def list_layers(env: Any) -> list[Any]:
    """The unwrapped environment, followed by its wrappers from the innermost outwards."""
    layers = [env]
    while get_class_names(layers[-1]) & {"Wrapper", "VectorWrapper"}:
        layers.append(layers[-1].env)
    return layers[::-1]


def find_action_clipper(env: Any) -> Any:
    """The `ClipAction` wrapper that hides the bounds of the action space of `env`, or None."""
    for layer in list_layers(env):
        if "ClipAction" in get_class_names(layer) and layer.action_space is env.action_space:
            return layer
    return None


def get_action_space(env: Any) -> Any:
    clipper = find_action_clipper(env)
    return env.action_space if clipper is None else clipper.env.action_space


def to_scalar_reward(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InvalidInput.at(
            "env",
            f"a reward should be one number, not {reward!r:.60}; "
            "combine a vector of rewards in a wrapper",
        )
    return float(array.item())


@contextlib.contextmanager
def _override_method(instance: Any, name: str, replacement: Any) -> Iterator[None]:
    attributes = vars(instance)
    previous, attributes[name] = attributes.get(name), replacement
    try:
        yield
    finally:
        if previous is None:
            del attributes[name]
        else:
            attributes[name] = previous


class RewardRecorder(contextlib.ExitStack):
    """Until closed, sums the rewards of the unwrapped environment, over skipped frames too."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        unwrapped = list_layers(env)[0]
        self._step = unwrapped.step
        self._total: Any = None
        self.enter_context(_override_method(unwrapped, "step", self._record_step))

    def _record_step(self, action: Any) -> Any:
        result = self._step(action)
        if (reward := np.asarray(result[1])).dtype.kind in "biuf":
            self._total = reward.astype(np.float64) + (0 if self._total is None else self._total)
        return result

    def clear(self) -> None:
        self._total = None

    def pop_reward(self, wrapped_reward: Any) -> Any:
        """The sum since the last call or `clear`.

        If the unwrapped environment gave no reward, or a vector that a wrapper has reduced, then
        the wrapper defines the task, and `wrapped_reward` is returned.
        """
        total, self._total = self._total, None
        if total is None or total.size != np.size(wrapped_reward):
            return wrapped_reward
        return total


class NormalizationBypass(contextlib.ExitStack):
    """Until closed, makes an environment return observations without running normalization.

    An agent standardizes observations itself, with statistics that are saved with its policy.
    `is_normalized` says that the environments inside a vector environment had such a wrapper.
    """

    def __init__(self, env: Any, is_normalized: bool = False) -> None:
        super().__init__()
        self.observation_space = env.observation_space
        self._transforms: list[Callable[[Any], Any]] = []
        self._latest_observation = b""
        layers = list_layers(env)
        for layer in layers[1:]:
            _check_statistics(layer)
        normalizers = [i for i, layer in enumerate(layers) if _is_normalizer(layer)]
        self.is_active = is_normalized or bool(normalizers)
        if not self.is_active:
            return
        source, *outer = layers[0 if is_normalized else normalizers[0] - 1 :]
        self.observation_space = source.observation_space
        for layer in outer:
            _check_bypassable(layer)
        self._trace_observations(source, must_match=False)
        for layer in outer:
            if name := _get_transform_name(layer):
                self._transforms.append(getattr(layer, name))
                self.enter_context(_override_method(layer, name, lambda observation: observation))
            self._trace_observations(layer, must_match=True)

    def normalize(self, observation: Any) -> Any:
        """What the bypassed wrappers would have returned. It updates their statistics."""
        for transform in self._transforms:
            observation = transform(observation)
        return observation

    def _trace_observations(self, layer: Any, must_match: bool) -> None:
        """Only running a wrapper shows whether its `step` or `reset` changes the observation."""

        def trace(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = method(*args, **kwargs)
                observation = np.asarray(result[0]).tobytes()
                if must_match and observation != self._latest_observation:
                    raise _create_order_error(layer)
                self._latest_observation = observation
                return result

            return call

        for name in "step", "reset":
            self.enter_context(_override_method(layer, name, trace(getattr(layer, name))))


def _is_normalizer(layer: Any) -> bool:
    return "NormalizeObservation" in get_class_names(layer) and bool(_get_transform_name(layer))


def _get_transform_name(layer: Any) -> str | None:
    class_names = get_class_names(layer)
    if "VectorObservationWrapper" in class_names:
        return "observations"
    return "observation" if "ObservationWrapper" in class_names else None


def _check_statistics(layer: Any) -> None:
    attributes = vars(layer)
    has_moments = any("RunningMeanStd" in get_class_names(value) for value in attributes.values())
    if not _is_normalizer(layer) and (
        "obs_rms" in attributes or (has_moments and _get_transform_name(layer))
    ):
        raise InvalidInput.at(
            "env",
            f"{type(layer).__name__} keeps running statistics of observations, which cannot be "
            "saved with a policy; remove it, as agents standardize observations themselves",
        )


def _check_bypassable(layer: Any) -> None:
    name = _get_transform_name(layer)
    shape = layer.env.observation_space.shape
    if layer.observation_space.shape != shape or (
        name and not _is_normalizer(layer) and not _is_clipping(getattr(layer, name), shape)
    ):
        raise _create_order_error(layer)


def _is_clipping(transform: Callable[[Any], Any], shape: tuple[int, ...]) -> bool:
    """Whether it only limits outliers, as an agent's own standardization does."""
    low, high = (np.array(transform(np.full(shape, limit, np.float32))) for limit in (-1e9, 1e9))
    if low.shape != shape or (low > -1).any() or (high < 1).any():
        return False
    rng = np.random.default_rng(0)
    samples = (rng.normal(0, scale, shape).astype(np.float32) for scale in [0.1, 1, 10, 100] * 4)
    return all(np.array_equal(np.clip(sample, low, high), transform(sample)) for sample in samples)


def _create_order_error(layer: Any) -> InvalidInput:
    return InvalidInput.at(
        "env",
        f"{type(layer).__name__} changes observations after NormalizeObservation, which cannot be "
        "saved with a policy; apply it before NormalizeObservation, or remove "
        "NormalizeObservation, as agents standardize observations themselves",
    )
