"""Teacher settings. An agent observes only a teacher's states and actions."""

import os
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from watchlearn.models.base import EXTENSION, Input, Integer, Name, Probability, create_tagged_union
from watchlearn.models.datasets import Layout


def _convert_path(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


class TeacherSettings(Input):
    kind: str
    noise: Probability = 0.0
    """The probability that a demonstrated action is replaced by a random one."""

    @property
    def label(self) -> str:
        return self.kind


class RecordedTeacher(TeacherSettings):
    steps: Annotated[Integer, Field(ge=1, le=10**6)] = 5000
    """The number of demonstration steps to record."""


class ExpertTeacher(RecordedTeacher):
    """Solves the task: the shortest path, or a balancing controller."""

    kind: Literal["expert"] = "expert"


class RandomTeacher(RecordedTeacher):
    """Acts at random."""

    kind: Literal["random"] = "random"


class CompassTeacher(RecordedTeacher):
    """Foraging only: straight walks in the eight directions, which fit anywhere."""

    kind: Literal["compass"] = "compass"
    length: Annotated[Integer, Field(ge=1, le=100)] = 5
    """The steps in one walk."""


class ExperiencedTeacher(RecordedTeacher):
    """A DQN with the watcher's settings, trained beforehand, that still learns and explores."""

    kind: Literal["experienced"] = "experienced"
    trained_steps: Annotated[Integer, Field(ge=1, le=10**6)] = 9000
    """The number of training steps before the recording starts."""


class AgentTeacher(RecordedTeacher):
    """A saved agent, acting greedily."""

    kind: Literal["agent"] = "agent"
    id: str
    """A saved agent's id or file."""


class DatasetTeacher(Layout, TeacherSettings):
    """A stored dataset as it is now, or a file."""

    kind: Literal["dataset"] = "dataset"
    id: Name | None = None
    path: Annotated[str, BeforeValidator(_convert_path)] | None = None
    """A file or a Minari directory. The client reads it, and uploads it if there is a service."""
    group_by: Annotated[str, Field(min_length=1, max_length=200)] = "auto"
    """How `trust` tells operators apart: `auto` by behaviour, `none`, or by a column's values."""

    @model_validator(mode="after")
    def _check_single_source(self) -> "DatasetTeacher":
        if (self.id is None) == (self.path is None):
            raise ValueError("give either path or id")
        layout = self.model_dump(include=set(Layout.model_fields))
        if self.id is not None and layout != Layout().model_dump():
            raise ValueError("columns, gap, bins and spaces go with a path, or with the upload")
        return self

    @property
    def layout(self) -> Layout:
        fields = {name: getattr(self, name) for name in Layout.model_fields}
        if self.group_column is not None:
            fields["columns"] = self.columns.model_copy(update={"group": [self.group_column]})
        return Layout(**fields)

    @property
    def group_column(self) -> str | None:
        return None if self.group_by in ("auto", "none") else self.group_by

    @property
    def key(self) -> str:
        """The key of this dataset in a job's inputs."""
        return f"dataset:{self.id or (self.path, self.layout.model_dump_json())}"

    @property
    def label(self) -> str:
        return self.id or PurePath(self.path or "").name


class PeerTeacher(TeacherSettings):
    """Agents with the watcher's settings that learn beside it. All watch each other."""

    kind: Literal["peer"] = "peer"
    count: Annotated[Integer, Field(ge=1, le=31)] = 1


class LiveTeacher(TeacherSettings):
    """Step control only: what is demonstrated into a dataset, or what another agent does."""

    kind: Literal["live"] = "live"
    dataset: Name | None = None
    agent: Name | None = None

    @model_validator(mode="after")
    def _check_single_source(self) -> "LiveTeacher":
        if (self.dataset is None) == (self.agent is None):
            raise ValueError("give either dataset or agent")
        return self

    @property
    def label(self) -> str:
        return self.dataset or self.agent or ""


class ExtensionTeacher(RecordedTeacher):
    """A teacher that the operator's module adds."""

    kind: str = EXTENSION
    options: dict[str, JsonValue] = {}


def _expand_shorthand(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return {"kind": "dataset", "path": value}
    return {"kind": value} if isinstance(value, str) else value


_Teacher = (
    ExpertTeacher
    | CompassTeacher
    | ExperiencedTeacher
    | PeerTeacher
    | RandomTeacher
    | AgentTeacher
    | DatasetTeacher
    | LiveTeacher
    | ExtensionTeacher
)
if TYPE_CHECKING:
    TeacherSpec = _Teacher
else:
    TeacherSpec = Annotated[
        create_tagged_union(_Teacher, "kind"), BeforeValidator(_expand_shorthand)
    ]

TeacherList = Annotated[list[TeacherSpec], Field(max_length=32)]
