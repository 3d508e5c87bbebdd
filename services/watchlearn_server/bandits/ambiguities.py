"""Checks for tables that parse, but whose columns may not have the roles that they were given.

Each check raises a question that names a row and the options that settle it. A role that the spec
names is never questioned, and neither is an ignored column.
"""

import itertools
import re

import numpy as np

from watchlearn_server.bandits.labels import casefold_all, factorize
from watchlearn_server.bandits.roles import (
    GROUP_PATTERN,
    LOSS_PATTERN,
    STAGE_PATTERN,
    STIMULUS_PATTERN,
)
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.structure import (
    FALSE_VALUES,
    TRUE_VALUES,
    count_combinations,
    find_change,
)
from watchlearn_server.bandits.tables import TrialTable
from watchlearn_server.jit import IntArray
from watchlearn_server.sheets import normalize_key

MIN_EVIDENCE_ROWS = 20  # With fewer choices, a pattern in the values may be chance.
MIN_STATE_RUN = 5  # In choices. Shorter runs of one label are interleaved bandits.
MIN_RUNS_PER_BANDIT = 1.5
# Of a running total. With fewer, the rewards may rise only because the participants learn.
MIN_INCREASE_COUNT, MIN_TOTAL_VALUES = 10, 6
MAX_OFFER_CANDIDATES = 20  # Every pair of them is tested.
_PRACTICE_PATTERN = re.compile("(is)?practi[cs]e(trial|block)?")


class ParsedChoices:
    """The participants' own choices, in order of participant, bandit and time."""

    def __init__(
        self,
        table: TrialTable,
        rows: IntArray,
        participants: IntArray,
        bandits: IntArray,
        times: IntArray,
    ) -> None:
        """`rows` are the choices' indices in `table`. The other arrays have an entry for each."""
        self._table, self._rows = table, rows
        self._participants, self._bandits, self._times = participants, bandits, times
        self._arms = factorize(table.get_values("arm"))[0][rows]

    def check_roles(self, rewards: Float64Array, is_points: bool) -> None:
        self._check_participant_column()
        self._check_bandit_column()
        self._check_offered_arms()
        for index in self._table.list_candidate_columns():
            self._check_unused_column(index)
        self._check_unused_losses(rewards)
        if not is_points:
            self._check_running_total(rewards)

    def _check_participant_column(self) -> None:
        is_row_id = len(self._rows) == count_combinations(self._participants) >= MIN_EVIDENCE_ROWS
        is_vague = list(map(normalize_key, self._table.get_names("participant"))) == ["id"]
        if is_row_id and is_vague and "participant" not in self._table.fixed_roles:
            raise self._table.make_cell_error(
                "participant",
                self._rows[0],
                "every id has one choice; name the participants' column with --participant",
            )

    def _check_bandit_column(self) -> None:
        table = self._table
        if "bandit" not in table.roles.keys() - table.fixed_roles:
            return
        (name,), bandit_count = table.get_names("bandit"), count_combinations(self._bandits)
        labels = factorize(table.get_values("bandit"))[0][self._rows]
        advice = f"Pass --ignore {name} if so, or --bandit {name} if each value is a bandit"
        if len(labels) < MIN_EVIDENCE_ROWS:
            return
        sittings = factorize(table.get_values("sitting"))[0][self._rows]
        order = np.lexsort([self._times, sittings, self._participants])
        run_starts = order[np.diff(self._bandits[order], prepend=-1) != 0]
        if len(run_starts) < MIN_RUNS_PER_BANDIT * bandit_count:
            return  # The bandits are played one after another.
        label_count = count_combinations(labels)
        if count_combinations(labels, self._arms) == count_combinations(self._arms) == label_count:
            raise table.make_cell_error(
                "bandit", self._rows[0], f"does it name the chosen arm? {advice}"
            )
        if normalize_key(name) == "state" and len(order) >= MIN_STATE_RUN * len(run_starts):
            raise table.make_cell_error(
                "bandit",
                self._rows[run_starts[1]],
                f"is it a hidden state of one bandit, as in reversal learning? {advice}",
            )

    def _check_offered_arms(self) -> None:
        """Find two columns that list the arms on offer, as in a task with pairs of stimuli."""
        table = self._table
        if "bandit" in table.roles.keys() | table.fixed_roles:
            return
        if len(self._rows) < MIN_EVIDENCE_ROWS:
            return
        if count_combinations(self._bandits, self._arms) <= 2 * count_combinations(self._bandits):
            return
        chosen = np.array(casefold_all(table.get_values("arm")))[self._rows]
        arms = set(chosen.tolist())
        matches = {
            index: np.array(casefold_all(table.cells[index]))[self._rows] == chosen
            for index in table.list_candidate_columns()
            if arms & set(casefold_all(set(table.cells[index])))
        }
        partial = [index for index, match in matches.items() if 0 < match.mean() < 1]
        for first, second in itertools.combinations(partial[:MAX_OFFER_CANDIDATES], 2):
            if (matches[first] != matches[second]).all():
                raise table.make_cell_error(
                    first,
                    self._rows[0],
                    f"are only {table.header[first]} and {table.header[second]} on offer? If so, "
                    "pass a column that names each pair to --bandit. If every arm was on offer, "
                    "pass --bandit ''",
                )

    def _check_unused_column(self, index: int) -> None:
        """Ask about a column that varies within a bandit, if its name suggests a boundary."""
        table, name = self._table, self._table.header[index]
        key, words = normalize_key(name), set(map(normalize_key, set(table.cells[index])))
        open_roles = {"bandit", "trial"} - table.roles.keys() - table.fixed_roles
        is_practice_flag = _PRACTICE_PATTERN.fullmatch(key) and words <= TRUE_VALUES | FALSE_VALUES
        is_practice = is_practice_flag or any(map(_PRACTICE_PATTERN.fullmatch, words))
        if is_practice and "sitting" not in table.fixed_roles:
            question = (
                "are the practice trials on the same bandit? If not, delete their rows or pass "
                f"--sitting {name}"
            )
        elif "bandit" in open_roles and STIMULUS_PATTERN.fullmatch(key):
            question = f"does each {name} have its own payoffs? If so, pass --bandit {name}"
        elif open_roles == {"bandit", "trial"} and STAGE_PATTERN.fullmatch(key):
            question = f"does a new {name} start a new bandit? If so, pass --bandit {name}"
        elif "participant" not in table.fixed_roles and GROUP_PATTERN.fullmatch(key):
            if "trial" in table.roles:
                return  # Two participants with one id would have had duplicate trial numbers.
            question = (
                f"does each {name} reuse the ids? If so, pass --participant {name} "
                f"--participant {table.get_names('participant')[0]}"
            )
        else:
            return
        values = factorize(table.cells[index])[0][self._rows]
        position = find_change(self._bandits, values)
        # A column that describes the chosen arm changes only when the arm does.
        if position is not None and count_combinations(
            self._bandits, self._arms, values
        ) > count_combinations(self._bandits, self._arms):
            raise table.make_cell_error(
                index, self._rows[position], f"{question}. Otherwise pass --ignore {name}"
            )

    def _check_unused_losses(self, rewards: Float64Array) -> None:
        """Rewards that are never negative cannot be net of a column of losses."""
        table = self._table
        if "loss" in table.roles.keys() | table.fixed_roles or (rewards < 0).any():
            return
        for index in table.list_candidate_columns():
            name = table.header[index]
            if LOSS_PATTERN.fullmatch(normalize_key(name)):
                reward_keys = np.unique(rewards, return_inverse=True)[1]
                losses = factorize(table.cells[index])[0][self._rows]
                if (position := find_change(reward_keys, losses)) is not None:
                    raise table.make_cell_error(
                        index,
                        self._rows[position],
                        f"is it subtracted from {table.get_names('reward')[0]}? "
                        f"Pass --loss {name} if so, or --ignore {name} if not",
                    )

    def _check_running_total(self, rewards: Float64Array) -> None:
        is_seen = ~np.isnan(rewards)
        changes = np.diff(rewards[is_seen])[np.diff(self._bandits[is_seen]) == 0]
        is_rising = (changes >= 0).all() and (changes > 0).sum() >= MIN_INCREASE_COUNT
        if is_rising and len(np.unique(rewards[is_seen])) >= MIN_TOTAL_VALUES:
            raise self._table.make_cell_error(
                "reward",
                self._rows[is_seen][-1],
                "it never decreases within a bandit; if it is a running total, name the column of "
                "each trial's reward with --reward, and otherwise pass --points",
            )
