"""The service's resources: jobs, agents and datasets. Newer services may add fields."""

from datetime import datetime
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel

from watchlearn.models.agents import AgentSpec
from watchlearn.models.base import Input, Name, Seed
from watchlearn.models.findings import Findings
from watchlearn.models.spaces import Spaces
from watchlearn.models.specs import EnvSpec

T = TypeVar("T")
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: int | None = None
    """The `cursor` for the next page, if there is one."""


class JobInfo(BaseModel):
    id: str
    state: JobState
    kind: str
    name: str | None = None
    about: str = ""
    """Its environment and agents, in a few words."""
    progress: float
    """From 0 to 1."""
    seconds_left: float | None = None
    shards: int
    shards_done: int
    created: datetime
    started: datetime | None = None
    ended: datetime | None = None
    error: str | None = None
    waiting: str | None = None
    """The reason that no worker is running the job."""
    compiling: bool = False
    """Whether a worker is compiling kernels for it, as for the first job of its kind."""
    stored_bytes: int = 0
    """The size of its result and agents, which deleting the job frees."""

    @property
    def is_finished(self) -> bool:
        return self.state not in ("queued", "running")


class AgentDescription(BaseModel):
    """The metadata needed to rebuild an agent from its arrays."""

    settings: AgentSpec
    spaces: Spaces
    seed: int
    steps: int = 0
    """The number of steps that it has trained on."""
    env: EnvSpec | None = None
    """The environment in which a job last trained it."""
    findings: Findings | None = None
    """Of a named `trust` agent, at its last checkpoint."""


class AgentInfo(AgentDescription):
    id: str
    """`job/name/seed` for a job's agent, which never changes; else the name it was given."""
    created: datetime
    streams: int = 0
    """Step-control streams connected now."""
    job_name: str | None = None
    """The name of the job that trained it."""
    score: float | None = None
    """Its score in that job, once the job has succeeded."""
    metric: str | None = None
    """The unit of `score`, as in the job's result."""


class NewAgent(Input):
    name: Name
    spaces: Spaces | None = None
    """Defaults to the spaces of the agent in `settings.start_from`."""
    settings: AgentSpec
    seed: Seed = 0


class AgentVersion(BaseModel):
    version: int
    steps: int
    created: datetime


class HistoryEntry(BaseModel):
    """The statistics of a named agent at one of its checkpoints."""

    steps: int
    episodes: int
    """The number of episodes that ended since the last history entry."""
    mean_return: float | None
    trust: list[float]
    """The trust in each of its teachers, if it is a `trust` agent."""
    intervention_rate: float | None = None
    """The share of the steps since the last entry at which an operator overrode the agent."""
    missed_deadlines: int = 0
    """The number of steps since the last entry that took the client's fallback."""
    deployed: str | None = None
    """The policy that a `trust` agent had deployed."""


class EpisodeInfo(BaseModel):
    """An episode of a demonstrated dataset."""

    id: int
    """Unlike its number in a download, this does not change when another episode is deleted."""
    steps: int
