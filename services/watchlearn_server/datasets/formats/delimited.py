"""CSV, with any common separator: a row for each step."""

import io
import itertools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from watchlearn.models.datasets import Layout
from watchlearn_server import sheets
from watchlearn_server.datasets import cells
from watchlearn_server.datasets.columns import ColumnMapping, map_columns
from watchlearn_server.datasets.formats.source import SourceFile
from watchlearn_server.datasets.table import (
    FILE_FIELD,
    CellTable,
    Column,
    Table,
    create_file_error,
)

HEADER_SEARCH_BYTES = 2**20


class Header(NamedTuple):
    source: str  # The separator, or the worksheet's title.
    row_index: int
    names: list[str]


def matches_file(file: SourceFile) -> bool:
    return not file.is_archive


def open_table(file: SourceFile, layout: Layout) -> Table:
    prefix = file.content[: file.content.find(b"\n", HEADER_SEARCH_BYTES) + 1 or None]
    header = find_header(sheets.read_candidate_tables(prefix, None, FILE_FIELD), layout)
    return DelimitedTable("CSV", file.content, header.source, header, layout)


def _create_columns(names: list[str]) -> list[Column]:
    return [Column(name.strip()) for name in names]


def find_header(sources: Mapping[str, sheets.Rows], layout: Layout) -> Header:
    """The row whose cells name the most roles."""
    candidates = []
    for source, rows in sources.items():
        for index, (_, row) in enumerate(itertools.islice(rows, sheets.MAX_HEADER_ROW)):
            roles = ColumnMapping(_create_columns(row), layout).roles
            cell_count = sum(map(bool, row))
            score = sum(map(bool, roles.values())), cell_count > 1, cell_count, -index
            candidates.append((score, Header(source, index, row)))
    if not any(any(header.names) for _, header in candidates):
        raise create_file_error("it is empty")
    best_score, best = max(candidates, key=lambda candidate: candidate[0])
    tied = {header.source for score, header in candidates if score[0] == best_score[0] > 1}
    if len(tied) > 1:
        raise create_file_error(f"several sheets hold steps: {', '.join(sorted(tied))}; keep one")
    return best


class DelimitedTable(CellTable):
    def __init__(
        self, format_name: str, content: bytes, separator: str, header: Header, layout: Layout
    ) -> None:
        super().__init__(format_name, _create_columns(header.names))
        self.has_decimal_comma = separator == ";"
        mapping = map_columns(self.columns, layout)
        used = sorted({index for indices in mapping.roles.values() for index in indices})
        frame = _read_frame(content, separator, header).dropna(how="all", subset=used)
        frame = frame[sorted({*used, *mapping.alternative_observations})]
        first_column = frame[used[0]]
        if first_column.dtype.kind not in "biuf":  # Concatenated files repeat their header.
            frame = frame[first_column != header.names[used[0]]]
        self._frame, self._row_numbers = frame, frame.index

    def get_cells(self, index: int) -> cells.Series:
        return self._frame[index]

    def describe_row(self, row: int) -> str:
        return f"row {self._row_numbers[row]:,}"


def _read_frame(content: bytes, separator: str, header: Header) -> Any:
    """The rows below the header, indexed by their numbers in the file."""
    import pandas

    column_count = len(header.names)
    try:
        with warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning):
            warnings.simplefilter("ignore", pandas.errors.DtypeWarning)
            frame = pandas.read_csv(
                io.BytesIO(content),
                sep=separator,
                skiprows=header.row_index + 1,
                header=None,
                names=range(column_count + 1),  # One more, for a trailing separator.
                index_col=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                encoding="utf-8-sig",
            )
    except UnicodeDecodeError:
        sheets.decode_text(content, FILE_FIELD)
        raise
    except (pandas.errors.ParserError, pandas.errors.ParserWarning) as error:
        message = f"a row has more cells than the header, or an open quote: {error}"
        raise create_file_error(message) from None
    frame.index += header.row_index + 2
    for row in frame.index[frame[column_count].notna()]:
        raise create_file_error(f"row {row:,} has more cells than the header's {column_count}")
    return frame
