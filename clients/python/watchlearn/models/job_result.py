"""The fields common to the results of all job kinds."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, field_validator

from watchlearn.errors import Conflict, Error
from watchlearn.models.plots import Plot

if TYPE_CHECKING:
    import pandas

MAX_DISPLAYED_ROWS = 20  # Of each table, in a notebook and in `repr`.
MAX_DISPLAYED_CELL_LENGTH = 80


class Table(NamedTuple):
    """A formatted table, shown in both the terminal and the report."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def abbreviate(self) -> Table:
        rows = self.rows[:MAX_DISPLAYED_ROWS]
        if omitted_count := len(self.rows) - len(rows):
            rows.append([f"{omitted_count:,} more", *[""] * (len(self.header) - 1)])
        return self._replace(rows=rows)

    def format_text(self) -> str:
        limit = MAX_DISPLAYED_CELL_LENGTH
        rows = [
            [cell if len(cell) <= limit else f"{cell[: limit - 3]}..." for cell in row]
            for row in (self.header, *self.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([self.title, *lines])

    def format_html(self) -> str:
        def format_row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        rows = format_row("th", self.header) + "".join(format_row("td", row) for row in self.rows)
        return f"<p><b>{html.escape(self.title)}</b></p><table>{rows}</table>"


class BriefModel(BaseModel):
    """Its `repr` gives the length of each long list, and not the items."""

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return [(name, _abbreviate(value)) for name, value in super().__repr_args__()]


class _ListSummary(NamedTuple):
    length: int

    def __repr__(self) -> str:
        return f"<{self.length:,} items>"


def _abbreviate(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _abbreviate(each) for key, each in value.items()}
    is_long = isinstance(value, list) and (
        len(value) > 5 or any(isinstance(item, BaseModel | list) for item in value)
    )
    return _ListSummary(len(value)) if is_long else value


class JobResult(BaseModel):
    kind: str
    format_version: int = 1
    job: str = ""
    directory: str | None = None
    """The output directory of an in-process run."""
    versions: dict[str, str] = {}
    submitted_spec: dict[str, Any] | None = None
    """Only the fields that were given, so that an edit of one takes effect."""

    @field_validator("format_version")
    @classmethod
    def _check_format_version(cls, version: int) -> int:
        if version > 1:
            raise Conflict(f"the result has format {version}; upgrade watchlearn")
        return version

    def __repr__(self) -> str:
        tables = [table.abbreviate().format_text() for table in self.tables()[:1]]
        return "\n".join([f"<{type(self).__name__} of job {self.job}>", *tables])

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        """For notebooks: the first table, and the plot."""
        parts = [table.abbreviate().format_html() for table in self.tables()[:1]]
        if plot := self._get_plot():
            svg = plot.format_svg().encode()
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
            parts.append(f'<img src="{source}" alt="A plot of the result">')
        return "".join(parts)

    def _get_plot(self) -> Plot | None:
        return None

    def rows(self) -> list[dict[str, Any]]:
        """The scores as tidy data."""
        raise NotImplementedError

    def tables(self) -> list[Table]:
        raise NotImplementedError

    def to_frame(self) -> pandas.DataFrame:
        try:
            import pandas
        except ImportError:
            raise Error("to_frame needs pandas: pip install pandas") from None
        return pandas.DataFrame(self.rows())
