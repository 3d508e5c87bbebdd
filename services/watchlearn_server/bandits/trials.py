"""A trial table's text columns as validated, chronologically sorted arrays."""

import re
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from watchlearn.errors import InvalidInput
from watchlearn.models.bandits import Codes
from watchlearn_server.bandits import labels, outcomes, structure
from watchlearn_server.bandits.ambiguities import ParsedChoices
from watchlearn_server.bandits.arms import parse_arms
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.structure import combine_keys, count_combinations
from watchlearn_server.bandits.tables import TrialTable
from watchlearn_server.jit import BoolArray, IntArray

OWN_TRIAL = -1


class Trials(NamedTuple):
    """One entry per trial, sorted by participant, bandit and time.

    The field names are the array names in a stored job's inputs.
    """

    participants: IntArray
    bandits: IntArray  # Distinct across participants and sittings.
    choosers: IntArray  # OWN_TRIAL, or the demonstrator's index.
    arms: IntArray  # UNOBSERVED for a missed trial.
    rewards: Float64Array  # NaN if not seen.
    conditions: IntArray
    forced: BoolArray
    row_numbers: IntArray

    def select_rows(self, rows: BoolArray | IntArray | slice) -> Trials:
        return Trials._make(column[rows] for column in self)

    def select_participant(self, index: int) -> Trials:
        return self.select_rows(slice(*np.searchsorted(self.participants, [index, index + 1])))

    @property
    def is_own(self) -> BoolArray:
        return np.asarray(self.choosers == OWN_TRIAL)


class Labels(BaseModel):
    participants: list[str]
    conditions: list[str]
    arms: list[str]
    bandits: list[str] = []
    unused_columns: list[str] = []
    has_shared_arms: bool = True  # False if bandits have their own labels for the arms.


def _parse_trial_order(table: TrialTable) -> IntArray:
    if "trial" not in table.roles:
        return np.arange(len(table.row_numbers))
    values = table.get_values("trial")
    for value in dict.fromkeys(values):
        if not re.fullmatch(r"-?\d{1,18}( \+ \d{1,18})*", value):
            raise table.make_cell_error(
                "trial", values.index(value), f"{value!r} is not an integer"
            )
    sort_keys = [" ".join(str(int(part)) for part in value.split("+")) for value in values]
    return labels.factorize(sort_keys)[0]


def _parse_bandits(table: TrialTable, participants: IntArray) -> IntArray:
    sittings, bandits = (labels.parse_identifiers(table, r)[0] for r in ("sitting", "bandit"))
    return combine_keys(participants, sittings, bandits)


def _parse_choosers(table: TrialTable, is_own: BoolArray) -> IntArray:
    names = table.get_values("demonstrator" if "demonstrator" in table.roles else "who")
    return np.where(is_own, OWN_TRIAL, labels.factorize(np.where(is_own, "", names).tolist())[0])


def _check_duplicates(table: TrialTable, codes: Codes, keys: IntArray, choosers: IntArray) -> None:
    """`keys` identifies each row's bandit and trial number."""
    order, ids = np.lexsort([choosers, keys]), table.get_values("participant")
    for i in np.flatnonzero(np.diff(keys[order]) == 0):
        earlier_row, row = sorted(order[i : i + 2].tolist())
        conflict = f"row {table.row_numbers[earlier_row]} has the same bandit and trial number"
        if ids[earlier_row] != ids[row] and codes.case_sensitive is None:
            raise labels.make_case_error(table, earlier_row, row)
        if choosers[earlier_row] == choosers[row]:
            separating_columns = [
                table.header[index]
                for index in table.list_candidate_columns()
                if count_combinations(keys, choosers + 1, labels.factorize(table.cells[index])[0])
                == len(keys)
            ]
            hint = f" (perhaps {' or '.join(separating_columns)})" * bool(separating_columns)
            raise table.make_cell_error(
                "trial",
                row,
                f"{conflict}; if these are two bandits, sittings or participants, name the column "
                f"that separates them with --bandit, --sitting or a second --participant{hint}",
            )
        if OWN_TRIAL in choosers[[earlier_row, row]] and codes.first is None:
            raise table.make_cell_error(
                "trial",
                row,
                f"{conflict}; specify who chose first with --first own or --first other",
            )


def _parse_conditions(
    table: TrialTable, bandits: IntArray, is_own: BoolArray
) -> tuple[IntArray, list[str]]:
    """Only the participant's own rows need a condition."""
    values = np.where(is_own, table.get_values("condition"), "").tolist()
    labels.check_spelling(table, "condition", values)
    conditions, names = labels.factorize(values)
    if "bandit" not in table.roles.keys() | table.fixed_roles:
        position = structure.find_change(bandits[is_own], conditions[is_own])
        if position is not None:
            raise table.make_cell_error(
                "condition",
                np.flatnonzero(is_own)[position],
                "does each condition have its own bandit? Pass "
                f"--bandit {table.get_names('condition')[0]} --condition "
                f"{table.get_names('condition')[0]} if so, or --bandit '' if there is one bandit",
            )
    return conditions, names


def _name_bandits(table: TrialTable, bandits: IntArray) -> list[str]:
    columns = [table.get_values(role) for role in ("sitting", "bandit") if role in table.roles]
    first_rows = np.unique(bandits, return_index=True)[1]
    return [" + ".join(column[row] for column in columns) for row in first_rows]


def _check_participants(table: TrialTable, trials: Trials, names: list[str]) -> None:
    is_choice = trials.is_own & (trials.arms >= 0) & ~trials.forced
    for participant in np.setdiff1d(trials.participants, trials.participants[is_choice])[:1]:
        row = table.row_numbers.index(int(trials.select_participant(participant).row_numbers.min()))
        raise table.make_cell_error("participant", row, f"{names[participant]!r} made no choice")


def read_trials(table: TrialTable, codes: Codes) -> tuple[Trials, Labels]:
    """Decode `table`, and add the roles that its values show to `table.roles`."""
    if "partner_arm" in table.roles and codes.first is None:
        raise InvalidInput.at(
            "codes.first",
            f"did the participant see {table.get_names('partner_arm')[0]!r} before choosing on "
            "the same row? Pass --first other if so, or --first own if afterwards",
        )
    participants, participant_names = labels.parse_identifiers(
        table, "participant", bool(codes.case_sensitive)
    )
    if codes.case_sensitive is None:
        labels.check_id_case(table)
    structure.infer_roles_from_values(table, codes)
    is_own, times = structure.parse_own_mask(table, codes), _parse_trial_order(table)
    structure.infer_blocks(table, _parse_bandits(table, participants), times, is_own)
    bandits, choosers = _parse_bandits(table, participants), _parse_choosers(table, is_own)
    _check_duplicates(table, codes, combine_keys(bandits, times), choosers)
    conditions, condition_names = _parse_conditions(table, bandits, is_own)

    # Each partner's column repeats the rows, as those of one more demonstrator.
    source_count = outcomes.count_sources(table)
    partners = np.arange(1, source_count).repeat(len(choosers)) + choosers.max()
    choosers = np.concatenate([choosers, partners])
    bandit_names = _name_bandits(table, bandits)
    bandit_labels = labels.factorize(bandit_names)[0]
    missing_codes = set(outcomes.normalise_codes(codes.missing))
    arm_column = outcomes.StackedColumn(table, "arm", "partner_arm", missing_codes)
    rewards = outcomes.parse_rewards(table, codes, arm_column)
    stacked_bandits = np.tile(bandits, source_count)
    arms = parse_arms(table, codes, arm_column, rewards, stacked_bandits, bandit_labels)
    unsorted = Trials(
        participants=np.tile(participants, source_count),
        bandits=stacked_bandits,
        choosers=choosers,
        arms=arms.indices,
        rewards=rewards,
        conditions=np.tile(conditions, source_count),
        forced=np.tile(structure.parse_forced_mask(table, is_own), source_count),
        row_numbers=np.tile(table.row_numbers, source_count),
    )
    is_second = unsorted.is_own != (codes.first == "own")
    order = np.lexsort([choosers, is_second, np.tile(times, source_count), unsorted.bandits])
    trials = unsorted.select_rows(order)
    _check_participants(table, trials, participant_names)
    rows = order[trials.is_own & (trials.arms >= 0)]
    choices = ParsedChoices(table, rows, participants[rows], bandits[rows], times[rows])
    choices.check_roles(rewards[rows], codes.points)
    return trials, Labels(
        participants=participant_names,
        conditions=condition_names,
        arms=arms.labels,
        bandits=bandit_names,
        unused_columns=table.list_unused_names(),
        has_shared_arms=arms.is_shared,
    )
