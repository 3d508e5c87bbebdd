"""Recorded demonstrations: how a file is to be read, and what the service says of one."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from watchlearn.models.base import Input, Integer, Real
from watchlearn.models.spaces import Spaces


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_wrap_in_list)]
MAX_NAMED_GROUPS = 32
BinCount = Annotated[Integer, Field(ge=2, le=10_000)]


class Columns(Input):
    """A table's columns, or the keys of JSON, NPZ or HDF5. Unless given, they are inferred."""

    observation: Names = []
    """In the order of the observation's numbers."""
    action: Names = []
    episode: Names = []
    reward: Names = []
    time: Names = []
    """Numbers or dates. A gap in them, or a step back, starts an episode."""
    done: Names = []
    """True on an episode's last step."""
    group: Names = []
    """Who acted, for a teacher's `group_by`. It is never inferred."""


class Layout(Input):
    """How to read a file of demonstrations."""

    columns: Columns = Columns()
    gap: Annotated[Real, Field(gt=0)] | None = None
    """The longest pause within an episode. Unless given: five times the median one."""
    bins: BinCount | list[BinCount] | None = None
    """Cut continuous commands to this many values on each axis."""
    spaces: Spaces | None = None
    """Unless given: the file's own, or else what its numbers suggest."""


def abbreviate_names(names: Sequence[str], max_count: int = 12) -> str:
    if len(names) <= max_count:
        return ", ".join(names)
    return f"{', '.join(names[: max_count - 1])} ... {names[-1]} ({len(names):,} columns)"


class ImportReport(BaseModel):
    """How a file was read: the role of each column, and why the others were left out."""

    format: str
    columns: dict[str, list[str]]
    """For each role, the names of its columns, in order."""
    explicit_roles: list[str] = []
    """The roles that the `columns` option gave. The others were inferred."""
    observation_widths: list[int]
    """How many numbers each observation column holds."""
    unused_columns: dict[str, str] = {}
    """The reason for each column that was left out."""
    notes: list[str] = []
    """Other decisions that the reader made."""

    def format_lines(self) -> list[str]:
        """For a terminal. Control characters in the file's names are escaped."""
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in self.unused_columns.items():
            names_by_reason.setdefault(reason, []).append(name)
        lines = [
            f"format: {self.format}",
            *(f"{role}: {abbreviate_names(names)}" for role, names in self.columns.items()),
            *(f"left out ({r}): {abbreviate_names(names)}" for r, names in names_by_reason.items()),
            *self.notes,
        ]
        return ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines]


class EpisodeLabels(BaseModel):
    """What a file says of each of its episodes. A list is empty if it has no such column."""

    ids: list[str] = []
    groups: list[str] = []


class DatasetInfo(BaseModel):
    id: str
    spaces: Spaces
    steps: int
    created: datetime
    uploaded: bool = False
    """From a file, and so complete. Otherwise it was demonstrated, and can grow."""


class DatasetDetails(DatasetInfo):
    import_report: ImportReport | None = None
    """How its file was read. A demonstrated dataset has none."""


class ActionRange(BaseModel):
    minimum: float
    mean: float
    maximum: float


class DatasetSummary(DatasetDetails):
    episodes: int
    shortest: int
    longest: int
    mean_return: float | None
    """If it has rewards. No agent sees them."""
    action_counts: dict[str, int]
    """The 50 most frequent actions, if they are discrete."""
    action_ranges: list[ActionRange] = []
    """One for each of the first 50 components, if the actions are continuous."""
