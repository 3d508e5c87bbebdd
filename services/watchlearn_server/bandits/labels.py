"""Columns of labels: participants, bandits and conditions, and the typing errors in them."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn.models.bandits import Role
from watchlearn_server.bandits.tables import TrialTable
from watchlearn_server.jit import IntArray
from watchlearn_server.sheets import normalize_key

MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "."}
RARE_FRACTION = 0.02  # Of a similar label's rows: a label with fewer is taken for a typing error.
MAX_COMPARED_LABELS = 200  # The comparison of spellings is quadratic.


def casefold_all(values: Iterable[str]) -> list[str]:
    return [value.strip().casefold() for value in values]


def get_natural_sort_key(label: str) -> list[tuple[int, str]]:
    return [
        (int(part), part) if re.fullmatch(r"-?\d{1,30}", part) else (0, part)
        for part in re.split(r"(^-\d+|\d+)", label)
    ]


def factorize(values: Sequence[str], case_sensitive: bool = False) -> tuple[IntArray, list[str]]:
    """Return each value's index and the distinct labels, independent of the row order."""
    keys = {value: value if case_sensitive else value.casefold() for value in set(values)}
    spellings = {keys[value]: value for value in sorted(keys, reverse=True)}
    indices = {key: i for i, key in enumerate(sorted(spellings, key=get_natural_sort_key))}
    labels = [spellings[key] for key in indices]
    return np.array([indices[keys[value]] for value in values], np.int64), labels


def find_rarest_row(values: list[str], candidates: Iterable[str]) -> int:
    frequencies = Counter(values)
    return values.index(min(sorted(candidates), key=frequencies.__getitem__))


def _is_misspelling(rare: str, common: str) -> bool:
    if re.findall(r"\d+", rare) != re.findall(r"\d+", common):
        return False
    return (
        normalize_key(rare) == normalize_key(common)
        or difflib.SequenceMatcher(a=rare, b=common).ratio() >= 0.8
    )


def find_misspelling(values: Iterable[str]) -> tuple[str, str] | None:
    """Return a rare label, and the common label that it nearly equals."""
    frequencies = Counter(values).most_common()
    by_plain_name = {normalize_key(label): (label, count) for label, count in reversed(frequencies)}
    for rare, rare_count in reversed(frequencies):
        is_small = len(frequencies) <= MAX_COMPARED_LABELS
        for common, count in frequencies if is_small else [by_plain_name[normalize_key(rare)]]:
            is_rare = rare_count < count and rare_count <= max(1, RARE_FRACTION * count)
            if is_rare and _is_misspelling(rare, common):
                return rare, common
    return None


def check_spelling(table: TrialTable, role: Role, values: Sequence[str]) -> None:
    folded = casefold_all(values)
    if misspelling := find_misspelling(filter(None, folded)):
        rare, common = (folded.index(label) for label in misspelling)
        raise table.make_cell_error(
            role,
            rare,
            f"is {values[rare]!r} the {role} {values[common]!r}? "
            "Correct it, or give it a clearly different name",
        )


def parse_identifiers(
    table: TrialTable, role: Role, case_sensitive: bool = False
) -> tuple[IntArray, list[str]]:
    for index in table.roles.get(role, ()):
        cells = table.cells[index]
        if blanks := {cell for cell in set(cells) if cell.casefold() in MISSING_VALUES - {"none"}}:
            row = min(map(cells.index, blanks))
            raise table.make_cell_error(index, row, f"the {role} is missing")
    values = table.get_values(role)
    non_numeric = [value for value in values if not value.lstrip("-").replace(".", "", 1).isdigit()]
    if len(non_numeric) == 1 < len(values):
        raise table.make_cell_error(
            role, values.index(non_numeric[0]), f"{non_numeric[0]!r} is the only non-numeric value"
        )
    check_spelling(table, role, values)
    return factorize(values, case_sensitive)


def make_case_error(table: TrialTable, first_row: int, row: int) -> InvalidInput:
    ids = table.get_values("participant")
    return table.make_cell_error(
        "participant",
        row,
        f"is {ids[row]!r} the participant {ids[first_row]!r} of row "
        f"{table.row_numbers[first_row]}? Pass --case-sensitive if they are two participants, "
        "or --no-case-sensitive if they are one",
    )


def check_id_case(table: TrialTable) -> None:
    """Refuse ids that differ only in case, unless one is the other retyped in a uniform case.

    If such a pair is two participants, their trial numbers collide, which is refused later.
    """
    ids, spellings = table.get_values("participant"), defaultdict(list)
    for participant in dict.fromkeys(ids):
        spellings[participant.casefold()].append(participant)
    for variants in (each for each in spellings.values() if len(each) > 1):
        mixed = [v for v in variants if v not in (v.lower(), v.upper(), v.capitalize())]
        if len(mixed) > 1 or "trial" not in table.roles:
            first, second = (mixed if len(mixed) > 1 else variants)[:2]
            raise make_case_error(table, ids.index(first), ids.index(second))
