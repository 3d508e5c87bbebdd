"""Any Gymnasium environment, behind the engine's interface."""

import copy
import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import gymnasium
import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn.gym_wrappers import NormalizationBypass, get_action_space, list_layers
from watchlearn.models.spaces import BoxActions, Spaces, as_spaces
from watchlearn.models.specs import EnvSpec
from watchlearn_server.environments import atari, gym_vector, wrappers
from watchlearn_server.environments.base import (
    BatchOptions,
    EnvBatch,
    Environment,
    ExpertEnvironment,
    Task,
)
from watchlearn_server.environments.cartpole import CartPoleOptions, CartPoleTask
from watchlearn_server.environments.construction import use_fixed_entropy
from watchlearn_server.environments.gym_host import GymnasiumHost
from watchlearn_server.environments.gym_replay import ReplayableBatch, ReplayableHost
from watchlearn_server.environments.gym_struct import GymnasiumStruct

Factory = Callable[..., gymnasium.Env[Any, Any]]
_DEFAULT_WRAPPERS = {gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing}


class GymnasiumTask(Task):
    """It holds its factory, so another process needs no registration to make copies."""

    max_episode_steps = 100_000

    def __init__(self, spec: EnvSpec, factory: Factory | None = None) -> None:
        self.spec, options = spec, dict[str, Any](spec.options)
        bins = options.pop("bins", None)
        if options.get("render_mode") == "human":
            raise InvalidInput.at("env.options.render_mode", "jobs open no window; leave it out")
        may_reuse_instance = True
        self._vector_factory: Callable[..., gym_vector.VectorEnv] | None = None
        self._is_registered = factory is None
        if factory is None:
            registered = gymnasium.registry[spec.id]
            may_reuse_instance = not isinstance(registered.entry_point, str | type)
            factory = functools.partial(gymnasium.make, registered, disable_env_checker=True)
            if atari.pop_preprocessing_option(registered, options):
                factory = functools.partial(atari.create_preprocessed_env, registered)
            elif registered.vector_entry_point and not registered.additional_wrappers:
                self._vector_factory = functools.partial(
                    gymnasium.make_vec,
                    registered,
                    vectorization_mode="vector_entry_point",
                    **options,
                )
        self._factory = functools.partial(factory, **options)
        field = "env.options" if options else "env"
        with self._create_checked_env(field) as env:
            if may_reuse_instance:
                self._check_distinct(env, field)
            with NormalizationBypass(env) as bypass:
                self.requires_observation_scaling = bypass.is_active
                self.spaces = as_spaces(
                    bypass.observation_space, get_action_space(env), "env", bins
                )
            self.max_evaluation_steps = _get_time_limit(env) or self.max_evaluation_steps
            self.can_render = "rgb_array" in (
                env.render_mode,
                *env.metadata.get("render_modes", ()),
            )
        if _has_ambiguous_mask_size(self.spaces):  # Refuse such a mask before the job starts.
            self.create_host().reset(0, 0)

    def _create_env(self) -> gymnasium.Env[Any, Any]:
        with use_fixed_entropy():
            return self._factory()

    def create_rendering_env(self) -> gymnasium.Env[Any, Any]:
        """A user's factory takes no `render_mode`, so there the attribute is set afterwards."""
        with use_fixed_entropy():
            env = self._factory(render_mode="rgb_array") if self._is_registered else self._factory()
        env.unwrapped.render_mode = "rgb_array"
        return env

    def _create_checked_env(self, field: str) -> gymnasium.Env[Any, Any]:
        try:
            env: object = self._create_env()
        except Exception as error:  # An environment's constructor can raise anything.
            raise InvalidInput.at(field, f"{self.spec.id} cannot be made: {error}") from error
        if not isinstance(env, gymnasium.Env):
            message = f"the factory should give one Gymnasium environment, not {type(env).__name__}"
            raise InvalidInput.at("env", message)
        return env

    def _check_distinct(self, env: gymnasium.Env[Any, Any], field: str) -> None:
        with self._create_checked_env(field) as second:
            if second.unwrapped is env.unwrapped:
                raise InvalidInput.at(
                    "env",
                    "the factory returned the same instance twice, so evaluation would disturb "
                    "training; construct the environment inside the factory",
                )

    def make(self, seed: int) -> GymnasiumStruct:
        return GymnasiumStruct.create(self.create_host())

    def make_batch(self, seed: int, options: BatchOptions) -> EnvBatch:
        if options.env_count == 1:
            return super().make_batch(seed, options)
        if (env := self._create_vector_env(options)) is not None:
            host = gym_vector.VectorHost(
                env, self.spaces, options.episode_seed, self.max_evaluation_steps
            )
            return gym_vector.VectorBatch(self, host)
        hosts = [ReplayableHost(self._create_env(), self.spaces) for _ in range(options.env_count)]
        return ReplayableBatch(self, hosts)

    def _create_vector_env(self, options: BatchOptions) -> gym_vector.VectorEnv | None:
        """The task's own vector environment, if it is faster than copies and equivalent to them."""
        if (
            self._vector_factory is None
            or options.needs_holds
            or options.env_count < gym_vector.MIN_ENV_COUNT
            or self.max_evaluation_steps > gym_vector.MAX_TIME_LIMIT
        ):
            return None
        single = self.create_host()
        single.reset(0, 0)
        wrapper_types = {type(layer) for layer in list_layers(single.env)[1:]}
        if single.has_masks or not wrapper_types <= _DEFAULT_WRAPPERS:
            return None
        try:
            with use_fixed_entropy():
                env = self._vector_factory(num_envs=options.env_count)
        except TypeError:  # Its constructor lacks one of the options.
            return None
        bins = getattr(self.spaces.action, "bins", None)
        spaces = as_spaces(env.single_observation_space, env.single_action_space, "env", bins)
        mode = env.metadata.get("autoreset_mode")
        # Only this mode returns an episode's final observation from `step`, and then resets.
        is_next_step = mode is gymnasium.vector.AutoresetMode.NEXT_STEP
        if is_next_step and spaces == self.spaces and env.unwrapped is env:
            return env
        env.close()
        return None

    def create_host(self) -> GymnasiumHost:
        return GymnasiumHost(self._create_env(), self.spaces)

    def with_spaces(self, spaces: Spaces) -> Self:
        task = copy.copy(self)
        task.spaces = spaces
        return task

    def create_expert_env(self, seed: int) -> ExpertEnvironment | None:
        same_physics = self.spec.id == "CartPole-v1"
        return CartPoleTask(CartPoleOptions()).make(seed) if same_physics else None

    def can_checkpoint(self, env: Environment) -> bool:
        return wrappers.is_state_numeric(_get_host(env).env)

    def get_wrapper_state(self, env: Environment) -> wrappers.WrapperState:
        """An attribute that never changed is a setting, which another run may set differently."""
        host = _get_host(env)
        initial = host.initial_wrapper_state
        return {
            name: array
            for name, array in wrappers.get_state(host.env).items()
            if name not in initial or not np.array_equal(array, initial[name])
        }

    def set_wrapper_state(
        self, env: Environment, state: wrappers.WrapperState, frozen: bool
    ) -> None:
        host = _get_host(env)
        wrappers.set_state(host.env, host.initial_wrapper_state | state, frozen)


def _get_host(env: Environment) -> GymnasiumHost:
    assert isinstance(env, GymnasiumStruct)
    return env.host


def _get_time_limit(env: gymnasium.Env[Any, Any]) -> int | None:
    limits = (getattr(layer, "_max_episode_steps", None) for layer in list_layers(env))
    finite = [limit for limit in limits if isinstance(limit, Real) and 0 < float(limit) < math.inf]
    return math.ceil(min(map(float, finite))) if finite else None


def _has_ambiguous_mask_size(spaces: Spaces) -> bool:
    """Whether the masks of all axes, concatenated, are as long as a mask of all combinations."""
    action = spaces.action
    if isinstance(action, BoxActions):
        return False
    return len(action.counts) > 1 and sum(action.counts) == action.n
