"""Job specs: what a user asks for."""

import itertools
import re
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from watchlearn.models.agents import ALGORITHMS, AgentSpec, Sweep, TrustSettings
from watchlearn.models.bandits import BanditFitSpec, BanditSpec
from watchlearn.models.base import (
    Count,
    Input,
    Integer,
    JobSpec,
    Name,
    Real,
    Seed,
    create_tagged_union,
)
from watchlearn.models.datasets import Layout
from watchlearn.models.spaces import Spaces
from watchlearn.models.teachers import DatasetTeacher, TeacherList, TeacherSpec

MAX_SEEDS = 100_000
MAX_AGENTS = 100
MAX_TRIALS = 1000
FACTORY = "factory:"  # How the id starts of an environment that `run` was handed.
_UNIMPLEMENTED_ALGORITHMS = [
    "a2c",
    "a3c",
    "acer",
    "airl",
    "appo",
    "ars",
    "awac",
    "bcq",
    "c51",
    "cql",
    "crossq",
    "d4pg",
    "dagger",
    "ddpg",
    "ddqn",
    "dreamer",
    "dreamerv3",
    "droq",
    "gail",
    "impala",
    "iql",
    "iqn",
    "marwil",
    "maskableppo",
    "mpo",
    "ppo2",
    "qrdqn",
    "r2d2",
    "rainbow",
    "recurrentppo",
    "redq",
    "reinforce",
    "sarsa",
    "sqil",
    "td3",
    "tqc",
    "trpo",
]


class EnvSpec(Input):
    id: Annotated[str, Field(max_length=200)]
    """`foraging`, `cartpole` or a registered Gymnasium id."""
    options: dict[str, JsonValue] = {}
    """The environment's own options, and `bins` for continuous actions."""


def _check_not_mislabelled(name: str, has_teachers: bool) -> None:
    """An agent with no `algorithm` runs `trust`, which with no teachers is DQN or SAC."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    implied = words & {*ALGORITHMS, *_UNIMPLEMENTED_ALGORITHMS} - (
        set() if has_teachers else {"dqn"}
    )
    if implied and "trust" not in words:
        raise ValueError(
            f"the name {name!r} suggests {min(implied)}, but an agent with no `algorithm` runs "
            f"trust; give one of {', '.join(ALGORITHMS)}"
        )


def _expand_env_id(value: Any) -> Any:
    return {"id": value} if isinstance(value, str) else value


def _check_distinct(seeds: list[int]) -> list[int]:
    seed, times = Counter(seeds).most_common(1)[0]
    if times > 1:
        raise ValueError(f"seed {seed} is listed twice; a repeat is not a new sample")
    return seeds


Env = Annotated[EnvSpec, BeforeValidator(_expand_env_id)]
Seeds = Annotated[
    Annotated[Integer, Field(ge=1, le=MAX_SEEDS), Tag("<<count")]
    | Annotated[
        list[Seed],
        Field(min_length=1, max_length=MAX_SEEDS),
        AfterValidator(_check_distinct),
        Tag("<<list"),
    ],
    Discriminator(lambda v: "<<list" if isinstance(v, list | tuple | range) else "<<count"),
]
Target = Annotated[
    Annotated[Real, Tag("<<score")] | Annotated[Literal["optimal"], Tag("<<word")],
    Discriminator(lambda v: "<<word" if v == "optimal" else "<<score"),
]
EpisodeCount = Annotated[Integer, Field(ge=1, le=100_000)]


class Evaluation(Input):
    every: Count | None = None
    """Steps between checkpoints, or episodes if the budget is in episodes."""
    episodes: EpisodeCount | None = None
    """Greedy episodes at each checkpoint. Unless given: 20, or 1 on a deterministic task."""
    source: Literal["greedy", "training"] = "greedy"
    """`training` scores the training episodes since the last checkpoint instead."""


class Seeded(JobSpec):
    seeds: Seeds = 1
    """A count (seeds 0 and up) or a list."""

    @property
    def seed_list(self) -> list[int]:
        return list(range(self.seeds)) if isinstance(self.seeds, int) else self.seeds


class TrainSpec(Seeded):
    """Train agents with the same seeds, and compare them."""

    kind: Literal["train"] = "train"
    env: Env | None = None
    """Without one, `bc` clones datasets, and a step is an update."""
    spaces: Spaces | None = None
    """Only without an environment. Unless given: those of the first dataset."""
    steps: Count | None = None
    """The budget in steps. Steps spent watching count."""
    episodes: Count | None = None
    """The budget in episodes."""
    eval: Evaluation = Evaluation()
    target: Target | None = None
    """A score, or `optimal` where the environment knows it."""
    stop_at_target: bool = False
    teachers: TeacherList = []
    agents: Annotated[dict[Name, AgentSpec], Field(min_length=1, max_length=MAX_AGENTS)] = {
        "trust": TrustSettings()
    }
    sweep: Sweep = {}
    """Settings to vary in every agent that has them."""
    compare: Annotated[list[tuple[str, str]], Field(max_length=200)] | None = None
    """Pairs of agents to test. Unless given: all pairs of up to 6, else each with the first."""
    keep: Literal["weights", "full", "none"] = "weights"
    """What is kept of each trained agent. `full` adds its replay."""
    keep_at: Literal["best", "end"] | None = None
    """When it is kept. Unless given: at its best checkpoint, or with `keep: full` at the end."""
    video: bool = False
    """Record one episode of each saved agent of the first seed."""

    @field_validator("agents", mode="before")
    @classmethod
    def _infer_algorithms(cls, agents: Any, info: ValidationInfo) -> Any:
        if isinstance(agents, list) and all(isinstance(name, str) for name in agents):
            agents = {name: {"algorithm": name} for name in agents}
        if not isinstance(agents, dict):
            return agents
        named = {}
        for name, settings in agents.items():
            settings = {} if settings is None else settings
            if name in ALGORITHMS and isinstance(settings, dict):
                settings = {"algorithm": name, **settings}
            elif isinstance(settings, dict) and not settings.keys() & {"algorithm", "start_from"}:
                has_teachers = bool(settings.get("teachers", info.data.get("teachers")))
                _check_not_mislabelled(str(name), has_teachers)
            named[name] = settings
        return named

    @model_validator(mode="after")
    def _check_budget(self) -> "TrainSpec":
        cloning = self.env is None and self.steps is None
        if (self.steps is None) == (self.episodes is None) and not cloning:
            raise ValueError("give either steps or episodes, such as `steps: 10000`")
        if self.video and self.keep == "none":
            raise ValueError("`video` shows the saved agent, so it does not go with `keep: none`")
        return self

    @model_validator(mode="after")
    def _apply_bins_to_files(self) -> "TrainSpec":
        bins = self.env and self.env.options.get("bins")
        for teacher in self.files():
            if bins and teacher.bins is None:
                teacher.bins = Layout.model_validate({"bins": bins}).bins
        return self

    def teacher_lists(self) -> list[list[TeacherSpec]]:
        return [self.teachers, *(agent.teachers or [] for agent in self.agents.values())]

    def files(self) -> list[DatasetTeacher]:
        """The teachers that name a path."""
        return [
            t
            for each in self.teacher_lists()
            for t in each
            if isinstance(t, DatasetTeacher) and t.path
        ]

    @property
    def title(self) -> str:
        return self.name or (self.env.id if self.env else "Cloning, with no environment")

    @property
    def summary(self) -> str:
        seeds = len(self.seed_list)
        where = self.env.id if self.env else "no environment"
        return f"{where}, {seeds:,} seed{'s' * (seeds > 1)}: {', '.join(self.agents)}"[:200]

    @property
    def unit(self) -> Literal["steps", "episodes"]:
        return "episodes" if self.steps is None else "steps"

    @property
    def evaluation_points(self) -> list[int]:
        every = self.eval.every or self.budget
        return [*range(every, self.budget, every), self.budget]

    @property
    def budget(self) -> int:
        return self.steps or self.episodes or 0


class Range(Input):
    """An interval, with both bounds. It has whole numbers if its setting does."""

    low: Real
    high: Real
    log: bool = False
    """Sample the logarithm."""

    @model_validator(mode="after")
    def _check_bounds(self) -> "Range":
        if self.low >= self.high:
            raise ValueError(
                f"low should be below high, but they are {self.low:g} and {self.high:g}"
            )
        if self.log and self.low <= 0:
            raise ValueError(f"with `log`, low should be above 0, not {self.low:g}")
        return self


SearchValues = Annotated[
    Annotated[Range, Tag("<<range")]
    | Annotated[list[JsonValue], Field(min_length=1, max_length=20), Tag("<<list")],
    Discriminator(lambda v: "<<list" if isinstance(v, list | tuple) else "<<range"),
]


class SearchSpec(TrainSpec):
    """Search the settings of one agent, and score the best on new seeds."""

    kind: Literal["search"] = "search"  # type: ignore[assignment]
    ranges: Annotated[dict[str, SearchValues], Field(min_length=1, max_length=20)]
    """For each setting to search: an interval, or a list of values to choose from."""
    trials: Annotated[Integer, Field(ge=1, le=MAX_TRIALS)] = 20
    """Each trains on all of `seeds`, unless it is pruned."""
    studies: Annotated[Integer, Field(ge=1, le=MAX_TRIALS)] | None = None
    """Independent Optuna studies, which run in parallel. Unless given: one for 10 trials, to 16."""
    objective: Literal["overall", "final"] = "overall"
    """The mean score over the whole curve, or the last one."""
    prune: bool = True
    """End a trial whose scores are worse than the median of earlier ones."""
    final_seeds: Annotated[Integer, Field(ge=1, le=100)] = 5
    """How many new seeds the winner is trained and scored on."""

    @model_validator(mode="after")
    def _check_search(self) -> "SearchSpec":
        if len(self.agents) > 1:
            raise ValueError(f"a search takes one of `agents`, not {len(self.agents)}")
        if self.sweep or self.compare or any(agent.sweep for agent in self.agents.values()):
            raise ValueError("a search takes `ranges`, and no `sweep` or `compare`")
        if (self.studies or 1) > self.trials:
            raise ValueError(f"`studies` should be at most `trials`, which is {self.trials}")
        return self

    @property
    def final_seed_list(self) -> list[int]:
        """The lowest seeds that no trial uses."""
        used = set(self.seed_list)
        unused = (seed for seed in itertools.count() if seed not in used)
        return list(itertools.islice(unused, self.final_seeds))

    @property
    def summary(self) -> str:
        return f"{self.title}, {self.trials:,} trials: {', '.join(self.ranges)}"[:200]


class EvaluateSpec(Seeded):
    """Simulate a saved agent, acting greedily."""

    kind: Literal["evaluate"] = "evaluate"
    agent: str
    """A saved agent's id or file."""
    env: Env | None = None
    """Unless given: the environment it was trained in."""
    seeds: Seeds | None = None  # type: ignore[assignment]
    """Unless given: the seed it was trained with, which on a map selects its own target."""
    episodes: EpisodeCount | None = None
    """Episodes for each seed. Unless given: 20, or 1 on a deterministic task."""
    record: bool = False
    """Put each episode's observations, actions and rewards in the result."""
    video: bool = False
    """Record the first episode."""

    @property
    def summary(self) -> str:
        return self.agent[:200]


AnySpec = TrainSpec | SearchSpec | EvaluateSpec | BanditSpec | BanditFitSpec
if TYPE_CHECKING:
    Spec = AnySpec
else:
    Spec = create_tagged_union(AnySpec, "kind", default="train")

SPEC: TypeAdapter[Spec] = TypeAdapter(Spec)
