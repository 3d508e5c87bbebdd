"""The agent interfaces."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from watchlearn.models.datasets import EpisodeLabels
from watchlearn.models.findings import Findings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.env_states import Decision, EnvOptions
from watchlearn_server.agents.policy import Policy
from watchlearn_server.buffers.demonstrations import DemonstrationBuffer
from watchlearn_server.buffers.replay import ReplayBuffer
from watchlearn_server.jit import (
    Array,
    BoolArray,
    FloatArray,
    Record,
    inline,
    overridable,
    stored_as,
)
from watchlearn_server.networks.base import Network


class TeacherInfo(NamedTuple):
    """What is known of a teacher, beside its steps."""

    label: str
    is_agent: bool = False  # Its buffer holds the latest steps of an agent that keeps changing.
    is_dataset: bool = False
    group_by: str = "none"  # Or "auto", or the name of the column that has the labels' groups.
    labels: EpisodeLabels = EpisodeLabels()

    def get_episode_label(self, episode: int) -> str:
        return self.labels.ids[episode] if self.labels.ids else str(episode)


class AgentContext(NamedTuple):
    """What an agent is built from, beside its settings."""

    spaces: Spaces
    demonstrations: DemonstrationBuffer
    seed: int
    match_radius: FloatArray | None = None  # On a grid: each input's distance to the next cell.
    watch_log_capacity: int = 0  # For SLDRL's log of the steps that it watches.
    teachers: Sequence[TeacherInfo] = ()
    is_step_control: bool = False


class Counters(NamedTuple):
    step_count: int  # Steps that it has learned from.
    activity: dict[str, int]  # Running totals, which results report as `activity`.


class Actor(Protocol):
    """What the interaction loop and step control drive. These methods run compiled.

    An observation and an action are rows of arrays. A discrete action's row holds its index. A
    continuous action's row is scaled to [-1, 1], and its mask is empty.
    """

    def observe_first(self, env_index: int, observation: Array, mask: BoolArray) -> None:
        """An episode starts."""

    def select_action(self, env_index: int, action: Array) -> Decision:
        """Writes an allowed action. If the decision is a hold, no `observe` follows."""

    def observe(
        self,
        env_index: int,
        action: Array,
        reward: float,
        observation: Array,
        mask: BoolArray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        """The outcome of `action`, which is the one that was executed."""

    def update(self) -> None:
        """Takes the gradient steps that are due. It is called after an action has been sent."""

    def truncate_episode(self, env_index: int, is_gap: bool) -> None:
        """Cuts the trajectory at its last observation. After a gap, the same episode continues."""


@overridable
def prepare_actions(actor: Actor) -> None:
    """An optional method: one batched forward pass, before `select_action` in every environment."""


@overridable
def observe_correction(actor: Actor, env_index: int, rejected_action: Array) -> None:
    """An optional method: an operator chose the action of the next `observe`, in place of this."""


class Agent(Actor, Protocol):
    """An actor that learns. The methods that it adds run as Python."""

    def get_policy(self) -> Policy:
        """The deterministic policy that is evaluated, saved and exported."""

    def get_counters(self) -> Counters: ...

    def with_envs(self, options: EnvOptions) -> Self:
        """The same learner, shared, with new state for each of `options.env_count` environments."""

    def is_finite(self) -> bool:
        """False once learning has diverged."""


@runtime_checkable
class Imitator(Protocol):
    """An agent that learns from demonstrations."""

    def discard_demonstrations(self, teacher: int, position: int) -> None:
        """A teacher has withdrawn its steps from this position on."""


@runtime_checkable
class TeacherEvaluator(Protocol):
    """An agent that rates its teachers."""

    def get_trust(self) -> list[float]:
        """In each teacher, from 0 to 1."""

    def get_findings(self, with_episodes: bool) -> Findings | None: ...


def get_trust(agent: Agent) -> list[float]:
    return agent.get_trust() if isinstance(agent, TeacherEvaluator) else []


def get_findings(agent: Agent, with_episodes: bool) -> Findings | None:
    return agent.get_findings(with_episodes) if isinstance(agent, TeacherEvaluator) else None


class StepCounters(Record):
    step_count: int = stored_as("steps")
    episode_count: int = stored_as("episodes")
    pending_updates: int = stored_as("pending_updates")


@inline
def count_step(counters: StepCounters, is_episode_end: bool, train_every: int) -> None:
    counters.step_count += 1
    counters.episode_count += is_episode_end
    counters.pending_updates += counters.step_count % train_every == 0


class LearnerSplit(NamedTuple):
    """An off-policy agent divided in two, so that another thread can take its gradient steps."""

    actor: Any  # A view of the agent that acts with `acting_network`, and fills `transition_queue`.
    acting_network: Network
    transition_queue: ReplayBuffer
    trained_network: Network
    replay: ReplayBuffer
    counters: StepCounters
    update: Callable[[], object]  # One gradient step.


@runtime_checkable
class OffPolicyAgent(Protocol):
    """An agent that supports `background: true`."""

    def split_learner(self, spaces: Spaces, queue_capacity: int) -> LearnerSplit: ...
