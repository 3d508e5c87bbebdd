"""Roles that are inferred from a column's values: who chose, forced trials, and blocks.

These roles are optional, so a column that holds one under an unknown name must not go unnoticed.
"""

import re

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn.models.bandits import Codes, Role
from watchlearn_server.bandits.labels import (
    MISSING_VALUES,
    casefold_all,
    factorize,
    find_rarest_row,
)
from watchlearn_server.bandits.roles import BLOCK_PATTERN, WEAK_BLOCK_PATTERN
from watchlearn_server.bandits.tables import TrialTable
from watchlearn_server.jit import BoolArray, IntArray
from watchlearn_server.sheets import normalize_key

OWN_VALUES = {"self", "own", "me", "participant", "subject", "player", "play"}
DEMONSTRATOR_VALUES = {
    "dem",
    "demo",
    "demonstrator",
    "demonstration",
    "teacher",
    "watch",
    "observe",
}
OTHER_VALUES = DEMONSTRATOR_VALUES | {"other", "partner", "confederate"}
FORCED_WORDS = {"forced", "force", "instructed", "forcedchoice"}
FREE_WORDS = {"free", "freechoice", "choice"}
TRUE_VALUES, FALSE_VALUES = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}
MIN_OWN_FRACTION = 0.2  # Of each participant's rows, in a column that says who chose.
_FREE_PATTERN = re.compile("(is)?free(choice|trial)?")


def _find_other_choosers(table: TrialTable, index: int, values: set[str]) -> set[str]:
    """If a column names each participant on many rows, return those of its `values` that do not."""
    ids, cells = casefold_all(table.get_values("participant")), casefold_all(table.cells[index])
    names_own = np.array(
        [cell == own_id or cell in OWN_VALUES for cell, own_id in zip(cells, ids, strict=True)]
    )
    participants = factorize(ids)[0]
    fractions = np.bincount(participants, names_own) / np.bincount(participants)
    others = values - MISSING_VALUES - set(ids) - OWN_VALUES
    if len(fractions) * MIN_OWN_FRACTION <= 1:  # Any column of small numbers could match few ids.
        others = {value for value in others if any(map(str.isalpha, value))}
    return others if fractions.min() >= MIN_OWN_FRACTION else set()


def infer_roles_from_values(table: TrialTable, codes: Codes) -> None:
    """Add `who` and `forced` to `table.roles`, if a column's values show them."""

    def is_unassigned(role: Role) -> bool:
        return role not in table.roles and role not in table.fixed_roles

    demonstrator_values = DEMONSTRATOR_VALUES | set(casefold_all(codes.other))
    own_values = OWN_VALUES | set(casefold_all({*codes.own, *table.get_values("participant")}))
    for index in table.list_candidate_columns():
        values, name = set(casefold_all(set(table.cells[index]))), table.header[index]
        others = values & OTHER_VALUES
        if is_unassigned("who") and not others and values & own_values:
            others = _find_other_choosers(table, index, values)
        if is_unassigned("who") and values & demonstrator_values and values & own_values:
            table.roles["who"] = [index]
        elif is_unassigned("who") and others and len(values) > 1:
            # "other" may also say who received the reward, or name a condition.
            row = find_rarest_row(casefold_all(table.cells[index]), others)
            raise table.make_cell_error(
                index,
                row,
                f"does {table.cells[index][row]!r} mark a demonstrator's choice? "
                f"Pass --who {name} if it does, or --ignore {name} if not",
            )
        elif is_unassigned("forced") and (
            set(map(normalize_key, values)) & FORCED_WORDS
            or _FREE_PATTERN.fullmatch(normalize_key(name))
        ):
            table.roles["forced"] = [index]
    if (codes.own or codes.other) and "who" not in table.roles:
        raise InvalidInput.at("columns.who", "--own and --other need a column; name it with --who")


def parse_own_mask(table: TrialTable, codes: Codes) -> BoolArray:
    who = casefold_all(table.get_values("who", default="self"))
    participants = casefold_all(table.get_values("participant"))
    own, other = set(casefold_all(codes.own)), set(casefold_all(codes.other))
    own, other = own | OWN_VALUES - other, other | OTHER_VALUES - own
    unknown = set(who) - own - other
    if all(
        value == participant
        for value, participant in zip(who, participants, strict=True)
        if value in unknown
    ):
        own |= unknown  # `who` contains the participant's id.
    elif len(unknown) == 1 and not unknown & MISSING_VALUES and (codes.own or codes.other):
        if not other & set(who):  # `who` has two values, and `codes` names one.
            other |= unknown
        elif not own & set(who):
            own |= unknown
    if unknown := unknown - own - other:
        unrecognised = {
            value
            for value, participant in zip(who, participants, strict=True)
            if value in unknown and value != participant
        }
        row = find_rarest_row(who, unrecognised)
        raise table.make_cell_error(
            "who",
            row,
            f"is {who[row]!r} the participant or a demonstrator? Specify it with --own or --other",
        )
    return np.array([value in own for value in who])


def parse_forced_mask(table: TrialTable, is_own: BoolArray) -> BoolArray:
    cells = table.get_values("forced", default="free")
    words = {cell: normalize_key(cell) for cell in set(cells)}
    values = [words[cell] if own else "free" for cell, own in zip(cells, is_own, strict=True)]
    is_inverted = _FREE_PATTERN.fullmatch(normalize_key("".join(table.get_names("forced"))))
    forced = FORCED_WORDS | (FALSE_VALUES if is_inverted else TRUE_VALUES)
    free = FREE_WORDS | (TRUE_VALUES if is_inverted else FALSE_VALUES | {""})
    if unknown := set(values) - forced - free:
        row = find_rarest_row(values, unknown)
        raise table.make_cell_error(
            "forced", row, f"{cells[row]!r} should be forced or free, 1 or 0, or true or false"
        )
    return np.array([value in forced for value in values])


def combine_keys(*keys: IntArray) -> IntArray:
    """Return an index for each distinct combination of `keys`, in their sorted order."""
    combined = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        combined = np.unique(combined * (key.max(initial=0) + 1) + key, return_inverse=True)[1]
    return combined


def count_combinations(*keys: IntArray) -> int:
    return int(combine_keys(*keys).max(initial=-1)) + 1


def find_change(groups: IntArray, values: IntArray) -> int | None:
    """Return the first index at which `values` differs from its first value in the same group."""
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    changes = np.flatnonzero(values != values[first_indices][inverse])
    return int(changes[0]) if len(changes) else None


def infer_blocks(table: TrialTable, bandits: IntArray, times: IntArray, is_own: BoolArray) -> None:
    """Add the columns that number blocks to the `sitting` role, where they separate bandits.

    Trial numbers that restart show that a block is a new bandit. If they run on, the blocks may be
    only breaks, so the user must decide.
    """
    if "sitting" in table.fixed_roles:
        return
    bandits, times = bandits[is_own], times[is_own]
    for index in table.list_candidate_columns():
        name = normalize_key(table.header[index])
        is_block = BLOCK_PATTERN.fullmatch(name)
        if not (is_block or WEAK_BLOCK_PATTERN.fullmatch(name)):
            continue
        blocks = factorize(table.cells[index])[0][is_own]
        split_count = count_combinations(bandits, blocks)
        if split_count in (count_combinations(bandits), len(bandits)):
            continue  # It separates nothing, or it numbers the trials.
        is_restarted = count_combinations(bandits, times) < count_combinations(
            bandits, times, blocks
        )
        if not is_restarted and not is_block and "bandit" in table.roles:
            continue  # Several games on one bandit, as in a study.
        if not is_restarted and "trial" in table.roles:
            row = np.flatnonzero(is_own)[find_change(bandits, blocks)]
            column = table.header[index]
            raise table.make_cell_error(
                index,
                int(row),
                f"does a new {column} start new bandits? Pass --sitting {column} if it does, "
                f"or --ignore {column} if learning carries over",
            )
        table.roles.setdefault("sitting", []).append(index)
        bandits = combine_keys(bandits, blocks)
