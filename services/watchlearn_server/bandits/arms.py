"""Decoding a trial table's arms."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn.models.bandits import MAX_ARMS, Codes
from watchlearn_server.bandits.labels import find_misspelling, get_natural_sort_key
from watchlearn_server.bandits.outcomes import StackedColumn, normalise_codes
from watchlearn_server.bandits.simulation import UNOBSERVED
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.tables import TrialTable
from watchlearn_server.jit import IntArray

RARE_ARM_FRACTION = 0.25  # Of the next rarest arm's choices.
# Evidence that bandits have few arms each, and not many that nobody tried.
MIN_CHOICES_PER_ARM, MIN_COMPLETE_FRACTION = 4, 0.75


class Arms(NamedTuple):
    indices: IntArray  # For each stacked row. UNOBSERVED for a missed trial.
    labels: list[str]
    is_shared: bool  # False if bandits have their own labels, as stimulus pairs AB and CD do.


def _find_non_arms(column: StackedColumn, rewards: Float64Array) -> set[str]:
    """Return the values that look like typing errors, or like codes for a missed trial."""
    observed = column.list_distinct()
    integers = {int(arm) for arm in observed if re.fullmatch(r"-?\d{1,9}", arm)}
    if integers and (others := observed - set(map(str, integers))):
        return others
    if len(integers) > 2 and max(integers) - min(integers) >= len(integers):
        return {str(min(integers)), str(max(integers))}
    if len(observed) < 3:
        return set()
    if misspelling := find_misspelling(filter(None, column.values)):
        return {misspelling[0]}
    frequencies = Counter(filter(None, column.values))
    outcomes: dict[str, set[float]] = {arm: set() for arm in observed}
    for arm, reward in zip(column.values, rewards.tolist(), strict=True):
        if arm and not math.isnan(reward) and len(outcomes[arm]) < 2:
            outcomes[arm].add(reward)
    never_rewarded = {
        arm for arm, seen in outcomes.items() if len(seen) < 2 and max(seen, default=0) <= 0
    }
    if len(never_rewarded) == 1 and any(len(seen) > 1 for seen in outcomes.values()):
        (arm,) = never_rewarded
        if not integers or int(arm) <= 0 or int(arm) == max(integers):
            return never_rewarded
    (_, next_count), (rarest, count) = frequencies.most_common()[-2:]
    is_rare_code = bool(integers) and int(rarest) <= 0 and count < RARE_ARM_FRACTION * next_count
    return {rarest} if is_rare_code else set()


def _list_design_arms(table: TrialTable) -> list[str]:
    values = table.get_values("arm_count")
    for row, value in enumerate(values):
        if value != values[0] or not re.fullmatch(r"\d{1,4}", value):
            raise table.make_cell_error(
                "arm_count", row, f"{value!r} should be the same whole number on every row"
            )
    return [str(arm) for arm in range(int(values[0]))]


def _sort_labels(labels: Iterable[str]) -> list[str]:
    return sorted(labels, key=get_natural_sort_key)


def _list_chosen_arms(column: StackedColumn, bandits: IntArray) -> dict[int, frozenset[str]]:
    chosen = defaultdict(set)
    for bandit, arm in set(zip(bandits.tolist(), column.values, strict=True)):
        if arm:
            chosen[bandit].add(arm)
    return {bandit: frozenset(arms) for bandit, arms in chosen.items()}


def _partition_arms(chosen: Iterable[frozenset[str]]) -> list[list[str]]:
    """Partition the arms into sets that never share a bandit."""
    arm_sets: list[set[str]] = []
    for arms in set(chosen):
        overlapping = [each for each in arm_sets if each & arms]
        arm_sets = [each for each in arm_sets if not each & arms] + [set(arms).union(*overlapping)]
    return sorted(map(_sort_labels, arm_sets))


def _index_arm_sets(column: StackedColumn, arm_sets: Sequence[list[str]]) -> Arms:
    indices = {arm: i for each in arm_sets for i, arm in enumerate(each)}
    return Arms(
        np.array([indices.get(value, UNOBSERVED) for value in column.values], np.int64),
        labels=["/".join(names) for names in zip(*arm_sets, strict=True)],
        is_shared=len(arm_sets) == 1,
    )


def _check_arms(column: StackedColumn, invalid: set[str]) -> None:
    if invalid:
        raise column.make_error(
            invalid,
            "is {} an arm? List all arms with --arms, or mark a missed trial with --missing",
        )


def _index_within_bandits(column: StackedColumn, bandits: IntArray) -> Arms | None:
    """Number each bandit's arms separately, if all have a few of many labels.

    That is so when stimuli are assigned to pairs at random for each participant.
    """
    chosen = _list_chosen_arms(column, bandits)
    sizes = list(map(len, chosen.values()))
    arm_count, choice_count = max(sizes, default=0), sum(map(bool, column.values))
    if not (
        1 < arm_count <= len(column.list_distinct()) / 2
        and sizes.count(arm_count) >= MIN_COMPLETE_FRACTION * len(sizes)
        and choice_count >= MIN_CHOICES_PER_ARM * arm_count * len(sizes)
    ):
        return None
    complete_sets = {arms for arms in chosen.values() if len(arms) == arm_count}
    common = frozenset.intersection(*complete_sets)
    _check_arms(column, set(common))  # Such as a code for a timeout.
    indices = {
        (bandit, arm): i
        for bandit, arms in chosen.items()
        for i, arm in enumerate(_sort_labels(arms))
    }
    keys = zip(bandits.tolist(), column.values, strict=True)
    return Arms(
        np.array([indices.get(key, UNOBSERVED) for key in keys], np.int64),
        labels=[f"option {i + 1}" for i in range(arm_count)],
        is_shared=False,
    )


def _infer_arms(
    column: StackedColumn, rewards: Float64Array, bandits: IntArray, bandit_labels: IntArray
) -> Arms:
    observed = column.list_distinct()
    if len(observed) <= 10 * MAX_ARMS:  # The partition is quadratic.
        arm_sets = _partition_arms(_list_chosen_arms(column, bandit_labels[bandits]).values())
        if len(arm_sets) > 1 and len({len(each) for each in arm_sets}) == 1 < len(arm_sets[0]):
            return _index_arm_sets(column, arm_sets)
    if arms := _index_within_bandits(column, bandits):
        return arms
    if len(observed) <= MAX_ARMS:
        _check_arms(column, _find_non_arms(column, rewards))
    return _index_arm_sets(column, [_sort_labels(observed)])


def parse_arms(
    table: TrialTable,
    codes: Codes,
    column: StackedColumn,
    rewards: Float64Array,
    bandits: IntArray,
    bandit_labels: IntArray,
) -> Arms:
    """`bandits` has each stacked row's bandit, and `bandit_labels` each bandit's label index."""
    names, observed = list(dict.fromkeys(normalise_codes(codes.arms))), column.list_distinct()
    if not names and "arm_count" in table.roles:
        names = _list_design_arms(table)
        if "0" not in observed and str(len(names)) in observed:  # The arms are numbered from 1.
            names = [*names[1:], str(len(names))]
    if names:
        _check_arms(column, observed - set(names))
        arms = _index_arm_sets(column, [names])
    else:
        arms = _infer_arms(column, rewards, bandits, bandit_labels)
    if not 2 <= len(arms.labels) <= MAX_ARMS:
        raise InvalidInput.at(
            "columns.arm", f"there should be 2 to {MAX_ARMS} arms, and there are {len(arms.labels)}"
        )
    return arms
