"""Decoding a trial table's rewards."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn.models.bandits import Codes, Role
from watchlearn_server.bandits.labels import (
    MISSING_VALUES,
    casefold_all,
    find_rarest_row,
)
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.tables import THOUSANDS_PATTERN, TrialTable, normalise_cell

REWARD_CODINGS = [
    ("true", "false"),
    ("yes", "no"),
    ("win", "loss"),
    ("win", "lose"),
    ("hit", "miss"),
    ("correct", "incorrect"),
]
MAX_REWARD = 1e15
RARE_REWARD_FRACTION = 0.005  # A third reward value this rare is taken for an error or a code.
_ORDINARY_REWARDS = {"0", "1", "-1"}
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")
_SENTINEL_PATTERN = re.compile(r"-?9{2,}")


class StackedColumn:
    """One role's cells, followed by those of each partner's column."""

    def __init__(
        self, table: TrialTable, role: Role, partner_role: Role, missing_codes: set[str]
    ) -> None:
        self._table = table
        self._columns: list[Role | int] = [role, *table.roles.get(partner_role, ())]
        missing = MISSING_VALUES | missing_codes
        values = table.get_values(role)
        for index in table.roles.get(partner_role, ()):
            values += table.cells[index]
        values += [""] * (len(table.row_numbers) * count_sources(table) - len(values))
        values = casefold_all(values)
        self.used_codes = missing_codes.intersection(values)
        self.values = ["" if value in missing else value for value in values]

    def list_distinct(self) -> set[str]:
        return set(self.values) - {""}

    def make_error(self, candidates: set[str], template: str) -> InvalidInput:
        """Name the first row of the rarest candidate, which replaces `{}` in `template`."""
        position = find_rarest_row(self.values, candidates)
        column, row = divmod(position, len(self._table.row_numbers))
        message = template.replace("{}", repr(self.values[position]), 1)
        return self._table.make_cell_error(self._columns[column], row, message)


def count_sources(table: TrialTable) -> int:
    """The number of choices that a row can hold: its own, and each partner's."""
    return 1 + len(table.roles.get("partner_arm", ()))


def normalise_codes(codes: Sequence[str]) -> list[str]:
    return casefold_all(map(normalise_cell, codes))


def _parse_numbers(column: StackedColumn, codes: Codes) -> dict[str, float]:
    observed = column.list_distinct()
    if invalid := {value for value in observed if not _NUMBER_PATTERN.fullmatch(value)}:
        raise column.make_error(
            invalid, "{} is not a number; if it marks a missing reward, pass it to --missing"
        )
    with_commas = {value for value in observed if "," in value}
    if with_commas and (
        any("." in value for value in observed)
        or all(map(THOUSANDS_PATTERN.fullmatch, with_commas))
    ):
        raise column.make_error(
            with_commas,
            "the comma in {} could separate thousands or decimals; write rewards with a decimal "
            "point and no thousands separator",
        )
    numbers = {value: float(value.replace(",", ".")) for value in observed}
    if too_large := {value for value, number in numbers.items() if abs(number) > MAX_REWARD}:
        raise column.make_error(too_large, f"{{}} is beyond the limit of {MAX_REWARD:g}")
    with_points = {value for value in observed if "." in value}
    if with_points and all(map(THOUSANDS_PATTERN.fullmatch, with_points)):
        largest = max(numbers, key=lambda value: abs(numbers[value]))
        if largest not in with_points and not codes.points:
            raise column.make_error(
                with_points,
                "does the point in {} separate thousands? Remove it if so, or pass --points",
            )
    return numbers


def _check_reward_codes(column: StackedColumn, numbers: dict[str, float]) -> None:
    """Ask about numbers that are more likely to be codes than amounts."""
    advice = (
        "pass it to --missing if it marks a missing reward, or pass --points if it is an amount"
    )
    if set(numbers.values()) == {1, 2}:
        raise column.make_error(
            set(numbers),
            "which of 1 and 2 is a success? Specify it with --rewarded, or pass --points",
        )
    frequencies = Counter(value for value in column.values if value)
    if len(numbers) == 3:
        (_, _), (_, second_count), (rarest, count) = frequencies.most_common()
        is_rare = count <= max(1, RARE_REWARD_FRACTION * frequencies.total())
        if is_rare and count <= second_count:
            raise column.make_error({rarest}, f"{{}} is a third value, and a rare one; {advice}")
    for value in sorted(filter(_SENTINEL_PATTERN.fullmatch, numbers)):
        others = [number for number in numbers.values() if number != numbers[value]]
        if len(others) > 1:
            gap = max(min(others) - numbers[value], numbers[value] - max(others))
            if gap > (max(others) - min(others)) / 2:
                raise column.make_error({value}, f"{{}} is far from the other rewards; {advice}")


def _decode_rewards(column: StackedColumn, codes: Codes) -> dict[str, float]:
    observed, rewarded = column.list_distinct(), set(normalise_codes(codes.rewarded))
    if rewarded and observed and not rewarded & observed:
        raise InvalidInput.at("codes.rewarded", f"the rewards are {', '.join(sorted(observed))}")
    if not rewarded:
        if not observed or any(map(_NUMBER_PATTERN.fullmatch, observed)):
            numbers = _parse_numbers(column, codes)
            if not codes.points:
                _check_reward_codes(column, numbers)
            return numbers
        rewarded = next(({pair[0]} for pair in REWARD_CODINGS if observed <= set(pair)), set())
    if len(observed - rewarded) > (1 if rewarded else 2):
        raise column.make_error(
            observed - rewarded,
            "rewards should be numbers, or success and failure, and {} is a third value; "
            "if it marks a missing reward, pass it to --missing",
        )
    if not rewarded:
        options = " and ".join(sorted(observed))
        raise column.make_error(
            observed, f"which of {options} is a success? Specify it with --rewarded"
        )
    return {value: float(value in rewarded) for value in observed}


def parse_rewards(table: TrialTable, codes: Codes, arms: StackedColumn) -> Float64Array:
    """Return each stacked row's reward, or NaN if it is missing or no arm was chosen."""
    # A timeout's code among the arms, such as 0, is also an ordinary reward.
    missing_codes = set(normalise_codes(codes.missing)) - (arms.used_codes & _ORDINARY_REWARDS)
    column = StackedColumn(table, "reward", "partner_reward", missing_codes)
    column.values = [
        value if arm else "" for value, arm in zip(column.values, arms.values, strict=True)
    ]
    has_losses = "loss" in table.roles
    numbers = _parse_numbers(column, codes) if has_losses else _decode_rewards(column, codes)
    rewards = np.array([numbers.get(value, math.nan) for value in column.values])
    if has_losses:  # Tables write a loss with either sign, and may leave a zero empty.
        loss_column = StackedColumn(table, "loss", "loss", missing_codes)
        numbers, row_count = _parse_numbers(loss_column, codes), len(table.row_numbers)
        losses = np.array([numbers.get(v, math.nan) for v in loss_column.values[:row_count]])
        gains = rewards[:row_count]
        is_missing = np.isnan(gains) & np.isnan(losses)
        gains[:] = np.where(is_missing, np.nan, np.nan_to_num(gains) - abs(np.nan_to_num(losses)))
    return rewards
