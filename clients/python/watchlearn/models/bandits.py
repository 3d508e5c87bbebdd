"""Social bandits: designs, models, and the two kinds of job."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, model_validator

from watchlearn.models.base import Input, Integer, JobSpec, Name, Probability, Real, Seed

Solver = Literal["thompson", "ucb", "ucb1"]
Estimator = Literal["no-watching", "naive", "choice-only", "choice-reward", "true-counts"]
Game = Literal["play", "watch"]
MAX_ARMS = 100
Role = Literal[
    "participant",
    "bandit",
    "who",
    "arm",
    "reward",
    "loss",
    "trial",
    "sitting",
    "demonstrator",
    "condition",
    "forced",
    "partner_arm",
    "partner_reward",
    "arm_count",
]
ROLES: tuple[Role, ...] = get_args(Role)
NO_WATCHING = "no-watching"
RANDOM_MODEL = "random"
ModelNames = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=200)]], Field(min_length=1, max_length=60)
]


class Payoffs(Input):
    """A group of Bernoulli arms, with reward probabilities uniform between `low` and `high`."""

    arms: Annotated[Integer, Field(ge=1, le=MAX_ARMS)]
    low: Probability = 0.0
    high: Probability = 1.0

    @model_validator(mode="after")
    def _validate_bounds(self) -> "Payoffs":
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high})")
        return self


def _parse_block(block: Any) -> Any:
    return block.split("-") if isinstance(block, str) else block


def _expand_arm_count(payoffs: Any) -> Any:
    return [{"arms": payoffs}] if isinstance(payoffs, int) else payoffs


Block = Annotated[list[Game], Field(min_length=1, max_length=20), BeforeValidator(_parse_block)]


class Design(Input):
    """An experiment. The defaults are those of Martinez, Frank and Haber (2024)."""

    arms: Annotated[list[Payoffs], Field(min_length=1), BeforeValidator(_expand_arm_count)] = [
        Payoffs(arms=3, low=0, high=0.2),
        Payoffs(arms=8, low=0.45, high=0.55),
        Payoffs(arms=1, low=0.75, high=1),
    ]
    """Groups of arms, shuffled for each bandit; or an arm count, with uniform probabilities."""
    pulls: Annotated[Integer, Field(ge=1, le=1000)] = 24
    """The number of pulls in a game."""
    blocks: Annotated[list[Block], Field(min_length=1, max_length=20)] = [
        ["play", "play", "play"],
        ["play", "watch", "play"],
        ["watch", "play", "play"],
    ]
    """Sequences of games. Each sequence uses a new bandit."""
    teachers: Annotated[
        dict[Name, Annotated[Integer, Field(ge=0, le=2000)]], Field(min_length=1, max_length=20)
    ] = {"novice": 0, "expert": 48}
    """Thompson samplers, each with its number of pulls before the demonstration."""
    rewards_seen: bool = True

    @model_validator(mode="after")
    def _validate_design(self) -> "Design":
        if not 2 <= self.arm_count <= MAX_ARMS:
            raise ValueError(f"there should be 2 to {MAX_ARMS} arms, not {self.arm_count}")
        if any("play" not in block for block in self.blocks):
            raise ValueError("every block needs a play game")
        return self

    @property
    def arm_count(self) -> int:
        return sum(group.arms for group in self.arms)

    def list_conditions(self) -> list[tuple[list[Game], str]]:
        """Each block with each teacher, or with "none" if it has no watch game."""
        return [
            (block, teacher)
            for block in self.blocks
            for teacher in (self.teachers if "watch" in block else ["none"])
        ]

    @property
    def is_paper_design(self) -> bool:
        return self.model_dump() == Design().model_dump()


def _expand_range(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


class SimulatedParticipants(Input):
    """Participants who each follow one choice model through the whole design."""

    count: Annotated[Integer, Field(ge=1, le=10_000)] = 30
    """The number of participants for each model."""
    models: ModelNames | None = None
    """Default: the models that a fit of this design's table would compare."""
    parameters: dict[str, Annotated[tuple[Real, Real], BeforeValidator(_expand_range)]] = {}
    """A parameter's value, or a range to sample uniformly. Default: its typical range."""
    repeats: Annotated[Integer, Field(ge=1, le=1000)] = 1
    """The number of bandits for each block and teacher."""
    interleave: bool = False
    """Alternate the pulls of each watch game with those of the play game that follows it."""
    drift: Probability = 0.0
    """The standard deviation of each arm's step in a random walk between 0 and 1, per pull."""
    reward_sd: Annotated[Real, Field(gt=0, le=1000)] | None = None
    """If set, a reward is 100 times the arm's payoff, plus normal noise of this deviation."""
    recover: bool = False
    """Fit every model to every participant, and report recovery and power."""


class BanditSpec(JobSpec):
    """Simulate models in a design."""

    kind: Literal["bandit"] = "bandit"
    design: Design = Design()
    solvers: Annotated[list[Solver], Field(min_length=1, max_length=3)] = ["thompson", "ucb"]
    estimators: Annotated[list[Estimator], Field(min_length=1, max_length=5)] | None = None
    """Default: all that the design allows."""
    network: Literal["paper", "equivariant"] | None = None
    """The trained estimators' architecture. Default: paper for its design, else equivariant."""
    runs: Annotated[Integer, Field(ge=2, le=1_000_000)] = 5000
    """Simulated blocks for each cell."""
    participants: SimulatedParticipants | None = None
    """Simulate a trial table, instead of the cell means of `solvers` and `estimators`."""
    seed: Seed = 0


def _to_string_list(values: Any) -> Any:
    return [str(value) for value in (values if isinstance(values, list) else [values])]


StringList = Annotated[list[str], BeforeValidator(_to_string_list)]


class Codes(Input):
    """The coding of a trial table's values, where it cannot be inferred."""

    own: StringList = []
    """Values of `who` for the participant's own trials."""
    other: StringList = []
    """Values of `who` for a demonstrator's trials."""
    rewarded: StringList = []
    """The value of `reward` for a success."""
    arms: StringList = []
    """Every arm, chosen or not. Default: the arms that occur in the table."""
    missing: StringList = []
    """Values of `arm` and `reward` that mean missing, in addition to an empty cell, NA, etc."""
    first: Literal["own", "other"] | None = None
    """Who chose first when a demonstration and a choice have the same trial number."""
    points: bool = False
    """Read every number in `reward` as an amount, even one that looks like a code."""
    case_sensitive: bool | None = None
    """Whether participant ids that differ only in letter case are different participants."""


class BanditFitSpec(JobSpec):
    """Fit the models to participants' choices."""

    kind: Literal["bandit-fit"] = "bandit-fit"
    trials: str
    """A CSV or xlsx file, which the SDK uploads; or an upload's id."""
    sheet: str | None = None
    columns: dict[Role, StringList] = {}
    """The column or columns for each role. Omitted roles are inferred from the header."""
    ignore: StringList = []
    """Columns to which no role is assigned."""
    codes: Codes = Codes()
    models: ModelNames | None = None
    """Default: a set that suits the table. `random` and each model's baseline are always added."""
    solvers: Annotated[list[Solver], Field(min_length=1, max_length=3)] | None = None
    """Fit each of these with every estimator that the table allows."""
    restarts: Annotated[Integer, Field(ge=1, le=100)] = 5
    """The number of starting points of each search for the maximum likelihood."""
    hierarchical: bool = True
    trialwise: Annotated[list[str], Field(max_length=60)] | None = None
    """The models whose trial-wise values are exported. Default: the group's best."""
    seed: Seed = 0


class BanditAgentSettings(Input):
    """A bandit model under step control. Its estimator is trained for the design."""

    design: Design = Design()
    solver: Solver = "thompson"
    estimator: Literal["no-watching", "naive", "choice-only", "choice-reward"] = "choice-only"
    social_weight: Annotated[Real, Field(ge=0, le=100)] = 1.0
    seed: Seed = 0
