"""What the rest of the engine needs from an environment."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, Self

from watchlearn.errors import InvalidInput
from watchlearn.models.spaces import Spaces
from watchlearn_server.environments.wrappers import WrapperState
from watchlearn_server.jit import Array, BoolArray, FloatArray, overridable
from watchlearn_server.state_tree import NamedArrays

DEFAULT_MAX_EVALUATION_STEPS = 250_000


class Environment(Protocol):
    """One running copy: a `jit_struct`, whose arrays are checkpointed."""

    @property
    def observation(self) -> Array:
        """Overwritten in place by `reset` and `step`."""

    @property
    def mask(self) -> BoolArray:
        """The actions allowed now. Overwritten in place too, and never all false."""

    def reset(self, seed: int, episode: int) -> None: ...

    def step(self, action: Array) -> tuple[float, bool, bool]:
        """Takes an action's row. Returns the reward, terminated and truncated."""


@overridable
def get_task_reward(env: Environment, reward: float) -> float:
    """The last step's reward before any reward wrapper. Scores are sums of these."""
    return reward


@overridable
def can_reset(env: Environment) -> bool:
    """False while a sub-environment of a vector environment waits for its next episode."""
    return True


@overridable
def step_batch(env: Environment, actions: Array) -> None:
    """An optional method for copies that step together: called on the first, before any `step`."""


class BatchOptions(NamedTuple):
    env_count: int
    episode_seed: int  # The one that the loop passes to `reset`.
    needs_holds: bool  # The agent may leave some copies unstepped while it watches.


class EnvBatch:
    """The copies of an environment that one agent trains in."""

    can_hold = True

    def __init__(self, task: Task, envs: Sequence[Environment]) -> None:
        self._task, self.envs = task, list(envs)

    def get_wrapper_state(self) -> WrapperState:
        """Of the first copy, which stands for all in evaluation and in a saved agent."""
        return self._task.get_wrapper_state(self.envs[0])

    def set_wrapper_state(self, state: WrapperState) -> None:
        for env in self.envs:
            self._task.set_wrapper_state(env, state, frozen=False)

    def can_checkpoint(self, in_episode: bool) -> bool:
        return self._task.compiled or (not in_episode and self._task.can_checkpoint(self.envs[0]))

    def capture(self) -> NamedArrays:
        """What a checkpoint needs beside the arrays of the structs in `envs`."""
        return self.get_wrapper_state()

    def restore(self, arrays: NamedArrays) -> list[int]:
        """Returns the indices of the copies whose episodes cannot be continued."""
        self.set_wrapper_state(arrays)
        return []


class ExpertEnvironment(Environment, Protocol):
    def select_expert_action(self) -> int: ...


class Task(ABC):
    """An environment as a spec names it: its properties, and a factory of instances."""

    spaces: Spaces
    metric: Literal["return", "path_length"] = "return"
    compiled = False  # It needs no GIL, and can be checkpointed at any step.
    deterministic = False
    max_episode_steps: int | None = None  # The longest episode in training.
    max_evaluation_steps = DEFAULT_MAX_EVALUATION_STEPS  # The longest episode outside training.
    requires_observation_scaling = False  # The agent must replace a bypassed NormalizeObservation.
    match_radius: FloatArray | None = None

    @abstractmethod
    def make(self, seed: int) -> Environment:
        """A copy for the run with this seed."""

    def make_batch(self, seed: int, options: BatchOptions) -> EnvBatch:
        return EnvBatch(self, [self.make(seed) for _ in range(options.env_count)])

    def with_spaces(self, spaces: Spaces) -> Self:
        """The same task, encoding by the compatible `spaces` of a saved agent.

        A compiled environment writes its rows itself, so it has only one encoding.
        """
        layouts = [each.observation.get_layout() for each in (self.spaces, spaces)]
        if layouts[0] != layouts[1] and min(map(len, layouts)) > 1:
            message = f"its observations have the layout {layouts[0]}, not the agent's {layouts[1]}"
            raise InvalidInput.at("env", message)
        return self

    def create_expert_env(self, seed: int) -> ExpertEnvironment | None:
        """A compiled copy that knows what an expert would do, if there is one."""
        return None

    def can_checkpoint(self, env: Environment) -> bool:
        """Whether a fresh copy could take over from this one between two episodes."""
        return True

    def get_wrapper_state(self, env: Environment) -> WrapperState:
        """The wrapper state that such a copy needs, beside the struct's own arrays."""
        return {}

    def set_wrapper_state(self, env: Environment, state: WrapperState, frozen: bool) -> None:  # noqa: B027
        """With `frozen`, running statistics are no longer updated."""

    def get_optimal_score(self, seed: int) -> float | None:
        return None

    def get_agent_defaults(self) -> dict[str, float]:
        """Settings that suit this task better than the general defaults."""
        return {}

    def is_at_least_as_good(self, score: float, target: float) -> bool:
        return score <= target if self.metric == "path_length" else score >= target

    @property
    def evaluation_episodes(self) -> int:
        return 1 if self.deterministic else 20
