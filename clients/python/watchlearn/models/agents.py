"""The settings of each algorithm. The values here are the defaults without a preset."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, JsonValue, TypeAdapter, model_validator

from watchlearn.models.base import (
    EXTENSION,
    Count,
    Input,
    Integer,
    Name,
    Probability,
    Real,
    create_tagged_union,
)
from watchlearn.models.teachers import TeacherList

Width = Annotated[Integer, Field(ge=1, le=16384)]
LayerWidths = Annotated[list[Width], Field(max_length=64)]
BatchSize = Annotated[Integer, Field(ge=1, le=16384)]
StepCount = Annotated[Integer, Field(ge=1, le=100)]
PositiveReal = Annotated[Real, Field(gt=0)]
Sweep = dict[str, Annotated[list[Any], Field(min_length=1, max_length=100)]]


class AgentSettings(Input):
    """The settings that every algorithm has."""

    algorithm: str
    preset: Literal["paper"] | None = None
    """`paper` fills in every setting not given as the SLDRL paper has it."""
    teachers: TeacherList | None = None
    """This agent's own teachers, in place of the job's."""
    start_from: str | None = None
    """Continue from a saved agent: an id or file, or `job/name` for each seed's own."""
    sweep: Sweep = {}
    """Settings to vary: one agent for each combination of the listed values."""
    population: Annotated[Integer, Field(ge=1, le=32)] = 1
    """So many learn at once, each in its own environment, and watch each other. All are scored."""
    env_count: Annotated[Integer, Field(ge=1, le=1024)] = 1
    """Jobs only: copies of the environment that one run steps as a batch."""

    hidden: LayerWidths = [64, 64]
    """The width of each hidden layer."""
    conv: Annotated[list[tuple[Width, Width, Width]], Field(max_length=16)] | None = None
    """Filters, kernel size and stride of each convolution over an image. [] makes it dense."""
    feature_extractor: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The name of a registered torch module, which feeds the hidden layers in place of `conv`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the networks run. `auto` uses a GPU, if there is one, for convolutional networks."""
    learning_rate: PositiveReal = 0.001
    """Adam's step size."""
    gamma: Probability = 0.995
    """The discount factor."""
    batch_size: BatchSize = 64
    """Transitions in one update."""
    scale_observations: bool = True
    """Standardise inputs by their running mean and standard deviation."""


class OffPolicySettings(AgentSettings):
    """The settings of an algorithm that learns from a replay buffer."""

    n_step: StepCount = 5
    """How many rewards a TD target sums before it bootstraps."""
    train_every: Count = 2
    """Steps between updates."""
    learning_starts: Count = 64
    """Transitions in the replay buffer before the first update."""
    replay_size: Count | None = None
    """The replay buffer's capacity. Unless given: 100,000, or as many as fit in 1 GiB."""
    background: bool = False
    """Step control only: learn in a thread, so that acting never waits for an update."""


class QLearningSettings(OffPolicySettings):
    """The settings of DQN, and of the algorithms that are built on it."""

    target_sync: Count = 250
    """Updates between copies to the target network."""
    epsilon_start: Probability = 1.0
    """The initial probability of a random action."""
    epsilon_end: Probability = 0.02
    """The final probability of a random action."""
    epsilon_decay: Count = 10_000
    """The duration of epsilon's linear decay."""
    epsilon_unit: Literal["steps", "episodes"] = "steps"
    """What `epsilon_decay` counts."""
    max_hold: Count = 100
    """A random action is repeated for a Zipf(2) number of steps, at most this many."""


class DqnSettings(QLearningSettings):
    """Deep Q-learning, with no teacher."""

    algorithm: Literal["dqn"] = "dqn"


class SacSettings(OffPolicySettings):
    """Soft actor-critic, for continuous actions."""

    algorithm: Literal["sac"] = "sac"
    hidden: LayerWidths = [128, 128]
    """The width of each hidden layer, of the actor and of both critics."""
    gamma: Probability = 0.99
    """The discount factor."""
    batch_size: BatchSize = 128
    """Transitions in one update."""
    n_step: StepCount = 1
    """How many rewards a TD target sums before it bootstraps."""
    train_every: Count = 1
    """Steps between updates."""
    learning_starts: Count = 256
    """Transitions before the first update. In a job, 5% of `steps`, from 256 to 5,000."""
    tau: Annotated[Real, Field(gt=0, le=1)] = 0.005
    """The rate of the target critics' Polyak update."""
    initial_temperature: PositiveReal = 0.2
    """The weight of the entropy at first. It is then learned."""
    target_entropy: Annotated[Real, Field(le=0.69)] = -1.0
    """The entropy that the temperature aims for, for each component of the action."""
    critic_norm: bool = True
    """Normalise the critics' hidden layers by their root mean square."""


class PpoSettings(AgentSettings):
    """Proximal policy optimisation, for discrete and continuous actions."""

    algorithm: Literal["ppo"] = "ppo"
    learning_rate: PositiveReal = 0.0003
    """Adam's step size."""
    gamma: Probability = 0.99
    """The discount factor."""
    rollout_steps: Annotated[Integer, Field(ge=2, le=10**7)] = 2048
    """Steps between updates, over all environments."""
    epochs: StepCount = 10
    """Passes over each rollout."""
    gae_lambda: Probability = 0.95
    """The lambda of generalised advantage estimation."""
    clip_range: PositiveReal = 0.2
    """How far a probability ratio may move from 1 before its gradient is cut off."""
    entropy_weight: Annotated[Real, Field(ge=0)] = 0.0
    """The weight of the entropy bonus."""
    max_gradient_norm: PositiveReal = 0.5
    """Each network's gradient is clipped to this norm."""
    initial_std: Annotated[Real, Field(ge=0.001, le=5)] = 0.5
    """The initial standard deviation of continuous actions, whose range counts as -1 to 1."""


class CloningSettings(QLearningSettings):
    clone_learning_rate: PositiveReal | None = None
    """Unless given: `learning_rate` for `bc`, and 0.003 for `trust`."""


class BcSettings(CloningSettings):
    """Clones its teachers, then learns by DQN, or by SAC if the actions are continuous."""

    algorithm: Literal["bc"] = "bc"
    clone_pace: StepCount = 4
    """A clone's updates for each step watched."""
    demo_steps: Count | None = None
    """Steps to watch. Unless given: 1,000 or whole datasets, up to a quarter of the job."""
    demos_from: Name | None = None
    """Clone exactly what this `sldrl` agent of the job watched with the same seed."""
    free_demos: bool = False
    """Watching costs no steps."""
    clone_updates: Annotated[Integer, Field(ge=1, le=100_000)] = 1000
    """Updates that the clone gets after the last step it watched."""
    handover: Literal["earned", "weights"] = "earned"
    """`earned`: the clone is the policy until DQN earns more. `weights`: DQN starts as its copy."""


class SldrlSettings(QLearningSettings):
    """DQN with two more actions: watch a behaviour (imitate), and try a stored one (enact)."""

    algorithm: Literal["sldrl"] = "sldrl"
    sequence_length: Annotated[Integer, Field(ge=1, le=1000)] = 5
    """Actions in one behaviour."""
    memory_size: Annotated[Integer, Field(ge=1, le=10_000)] = 10
    """Behaviours kept."""
    watch_steps: Count | None = None
    """What one imitation costs. Unless given: one step for each action seen."""
    matching: Literal["auto", "neighbours", "cosine", "none"] = "auto"
    """Where a behaviour matches. `auto`: neighbouring cells on a grid, cosine elsewhere."""
    similarity_threshold: Annotated[Real, Field(ge=-1, le=1)] = 0.9
    """The minimum cosine similarity at which a behaviour matches."""
    reinforce: bool = True
    """Favour behaviours whose enactment lowered the policy's entropy."""
    learn_imitate: bool = False
    """Learn Q(imitate) from zero-reward steps. Otherwise the agent watches only to explore."""
    learn_enact: bool = True
    """Learn Q(enact) from what enacting earned."""
    preload: bool = False
    """Fill the memory from the teachers before the first step, at no cost."""


# Release 0.1.0 stored all of these with every `trust` agent, job and result.
_RELEASED_TRUST_SETTINGS = {"audition", "appetite", "clone_pace", "clone_decay", "clone_doubt"}


class TrustSettings(CloningSettings):
    """Clones each operator, deploys the best policy, and improves on it by DQN or SAC."""

    algorithm: Literal["trust"] = "trust"
    max_return_drop: Probability | Literal["auto"] | None = "auto"
    """How far executed episodes may fall below the deployed policy on average, as a share of the
    range from random play to it. `auto` is 0.1 under step control, and no limit (null) in a job."""
    trial_share: Annotated[Real, Field(gt=0, le=0.5)] = 0.25
    """The share of steps for trials of the learner's snapshots, and for repeated trials."""
    jump_start: Probability = 0.5
    """The probability that the deployed policy starts an episode of a learner far behind it."""
    clone_updates: Annotated[Integer, Field(ge=1, le=100_000)] = 3000
    """The most updates that one clone gets."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_stored_settings(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.keys() >= _RELEASED_TRUST_SETTINGS:
            return {name: data[name] for name in data.keys() - _RELEASED_TRUST_SETTINGS}
        return data

    def model_post_init(self, context: Any, /) -> None:
        if self.start_from is None:  # Otherwise, unless it is given, the saved agent decides.
            super().model_post_init(context)


class ExtensionSettings(QLearningSettings):
    """An agent that the operator's module adds. It may pass these on to a `Dqn`."""

    algorithm: str = EXTENSION
    options: dict[str, JsonValue] = {}


_Agent = (
    DqnSettings
    | SacSettings
    | PpoSettings
    | BcSettings
    | SldrlSettings
    | TrustSettings
    | ExtensionSettings
)
if TYPE_CHECKING:
    AgentSpec = _Agent
else:
    AgentSpec = create_tagged_union(_Agent, "algorithm", default="trust")

AGENT_SPEC: TypeAdapter[AgentSpec] = TypeAdapter(AgentSpec)
ALGORITHMS: dict[str, type[AgentSettings]] = {
    "dqn": DqnSettings,
    "sac": SacSettings,
    "ppo": PpoSettings,
    "bc": BcSettings,
    "sldrl": SldrlSettings,
    "trust": TrustSettings,
}
