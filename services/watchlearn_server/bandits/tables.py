"""Reading a trial table into columns of text: header detection, and checks of whole rows."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from watchlearn.errors import InvalidInput, LimitExceeded
from watchlearn.models.bandits import BanditFitSpec, Role
from watchlearn_server.bandits.roles import match_columns, resolve_columns
from watchlearn_server.sheets import MAX_HEADER_ROW, Rows, normalize_key, read_candidate_tables

MAX_ROWS = 2_000_000
MAX_UNUSED_VALUES = 1000  # An unused column with more distinct values cannot have a role.
THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_TOTAL_PATTERN = re.compile(r"((grand|sub) ?)?totals?:?", re.IGNORECASE)
_SUMMARY_PATTERN = re.compile(
    r"((grand|sub) ?)?(totals?|sums?|summe|means?|averages?)\b.*", re.IGNORECASE
)


class TrialTable(NamedTuple):
    header: list[str]
    roles: dict[Role, list[int]]  # The indices of each role's columns.
    row_numbers: list[int]  # Each row's number in the file, for error messages.
    cells: dict[int, list[str]]  # By column index, for the columns that have or may get a role.
    fixed_roles: frozenset[Role]  # The roles that the spec names, which are never inferred.

    def get_names(self, role: Role) -> list[str]:
        return [self.header[index] for index in self.roles.get(role, ())]

    def get_values(self, role: Role, default: str = "") -> list[str]:
        """Return each row's text for `role`, with several columns joined."""
        columns = [self.cells[index] for index in self.roles.get(role, ())]
        if not columns:
            return [default] * len(self.row_numbers)
        return list(map(" + ".join, zip(*columns, strict=True)))

    def list_candidate_columns(self) -> list[int]:
        assigned = {index for indices in self.roles.values() for index in indices}
        return [index for index in self.cells if index not in assigned]

    def list_unused_names(self) -> list[str]:
        assigned = {index for indices in self.roles.values() for index in indices}
        return [name for index, name in enumerate(self.header) if name and index not in assigned]

    def make_cell_error(self, column: Role | int, row: int, message: str) -> InvalidInput:
        """`column` is a role, or a column's index."""
        name = (
            self.header[column] if isinstance(column, int) else " + ".join(self.get_names(column))
        )
        return InvalidInput.at("trials", f"row {self.row_numbers[row]}, column {name}: {message}")


def normalise_cell(cell: str) -> str:
    """Normalise whitespace, the Unicode minus sign, and integers written as 3.0, 3,00 or 3e+00."""
    text = " ".join(unicodedata.normalize("NFKC", cell).split()).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", text) and float(text).is_integer():
        return str(int(float(text)))
    integer_match = re.fullmatch(r"\+?(-?\d+)(?:[.,]0{1,2}|\.0+)?", text)
    return integer_match[1] if integer_match else text


def _normalise_amount(cell: str) -> str:
    """Keep an amount such as 2.000, whose point may separate thousands."""
    return cell.strip() if THOUSANDS_PATTERN.fullmatch(cell.strip()) else normalise_cell(cell)


def _find_header(content: bytes, spec: BanditFitSpec) -> tuple[list[str], Rows]:
    """Return the row whose cells match the most roles, and the rows after it."""
    candidates = []
    for name, rows in read_candidate_tables(content, spec.sheet, "trials").items():
        leading_rows = list(itertools.islice(rows, MAX_HEADER_ROW))
        for i, (_, row) in enumerate(leading_rows):
            matches = match_columns(row, spec.columns, spec.ignore)
            score = (sum(map(bool, matches.values())), sum(map(bool, row)) > 2, -i)
            candidates.append((score, name, row, itertools.chain(leading_rows[i + 1 :], rows)))
    if not candidates:
        raise InvalidInput.at("trials", "the file is empty")
    best_score, _, header, rows = max(candidates, key=lambda candidate: candidate[0])
    matching_sheets = {name for score, name, _, _ in candidates if score[0] == best_score[0]}
    if len(matching_sheets) > 1 and best_score[0] > 1:
        raise InvalidInput.at(
            "sheet",
            f"several sheets contain trials; choose from {', '.join(sorted(matching_sheets))}",
        )
    return header, rows


def _check_row(row_number: int, row: Sequence[str], column_count: int) -> None:
    if any(map(str.strip, row[column_count:])):
        raise InvalidInput.at(
            "trials", f"row {row_number} has more cells than the header's {column_count}"
        )
    label = next(filter(None, map(str.strip, row)))
    # A word such as "average" may also be a label, but then its row is complete.
    if _TOTAL_PATTERN.fullmatch(label) or (
        _SUMMARY_PATTERN.fullmatch(label) and not all(map(str.strip, row[:column_count]))
    ):
        raise InvalidInput.at(
            "trials", f"row {row_number} is a totals row ({label!r}), not a trial; delete it"
        )


def read_trial_table(content: bytes, spec: BanditFitSpec) -> TrialTable:
    raw_header, rows = _find_header(content, spec)
    header, ignored = [name.strip() for name in raw_header], set(map(normalize_key, spec.ignore))
    roles = resolve_columns(header, spec.columns, spec.ignore)
    assigned = {index for indices in roles.values() for index in indices}
    cells: dict[int, list[str]] = {
        index: []
        for index, name in enumerate(header)
        if index in assigned or (name and normalize_key(name) not in ignored)
    }
    table = TrialTable(header, roles, [], cells, frozenset(spec.columns))
    amounts = {*roles["reward"], *roles.get("loss", ()), *roles.get("partner_reward", ())}
    normalisers = {
        index: functools.cache(_normalise_amount if index in amounts else normalise_cell)
        for index in cells
    }
    for row_number, row in rows:
        if row == raw_header or not any(map(str.strip, row)):
            continue
        row += [""] * (len(header) - len(row))
        _check_row(row_number, row, len(header))
        if len(table.row_numbers) == MAX_ROWS:
            raise LimitExceeded(f"a trial table may have {MAX_ROWS:,} rows at most")
        table.row_numbers.append(row_number)
        for index, column in cells.items():
            column.append(normalisers[index](row[index]))
        if len(table.row_numbers) % MAX_UNUSED_VALUES == 0:
            for index in cells.keys() - assigned:
                if normalisers[index].cache_info().currsize > MAX_UNUSED_VALUES:
                    del cells[index], normalisers[index]
    if not table.row_numbers:
        raise InvalidInput.at("trials", "there are no rows under the header")
    return table
