"""Splits a table's rows into episodes, by ids, flags, step counters and times."""

from collections.abc import Callable

import numpy as np

from watchlearn_server.datasets.columns import (
    ENV_ID_PATTERN,
    EPISODE_ID_PATTERN,
    ColumnMapping,
    create_role_error,
)
from watchlearn_server.datasets.table import Array, ColumnError, Table, create_file_error

DEFAULT_GAP_FACTOR = 5  # Times the median interval.
# Other names, such as `last`, `terminal` and `timeout`, have meanings outside of RL as well.
_UNAMBIGUOUS_FLAG_PATTERN = r"(is_|next_)?(dones?|(termin|trunc)at(ed|ion)s?)"


class EpisodeSplitter:
    """A break is a flag for each pair of consecutive rows: true where an episode ends between."""

    def __init__(self, table: Table, mapping: ColumnMapping, has_no_action: Array) -> None:
        self._table, self._mapping, self._row_count = table, mapping, len(has_no_action)
        labels = {i: self._read_column(table.read_labels, i) for i in mapping.roles["episode"]}
        structural = [ids for ids in (table.episode_ids, table.env_ids) if ids is not None]
        all_labels = [*structural, *labels.values()]
        self._order = self._get_row_order(all_labels)
        self._has_no_action = has_no_action[self._order]
        self._label_breaks = np.zeros(self._row_count - 1, np.bool_)
        for values in all_labels:
            self._label_breaks |= values[self._order[1:]] != values[self._order[:-1]]
        self._has_episode_labels = table.episode_ids is not None or any(
            not mapping.matches_pattern(index, ENV_ID_PATTERN) for index in labels
        )
        # Another label, such as a robot's id or a constant, can span several episodes.
        self._has_episode_ids = table.episode_ids is not None or any(
            mapping.matches_pattern(index, EPISODE_ID_PATTERN) and (values != values[0]).any()
            for index, values in labels.items()
        )

    def split(self, gap: float | None) -> tuple[Array, Array]:
        """The rows that have an action, each episode's together, and their episode numbers."""
        counters = self._read_counters()
        breaks = self._label_breaks | self._find_done_breaks(counters)
        for flags in self._read_flags("start").values():
            breaks |= flags[1:]
        for counter in counters:
            breaks |= np.diff(counter) < 0
        has_markers = self._table.episode_ids is not None or any(
            self._mapping.roles[role] for role in ("episode", "done", "start")
        )
        if not has_markers:
            breaks |= self._has_no_action[:-1]
        breaks |= self._find_time_breaks(gap, has_markers)
        self._check_missing_actions(breaks)
        has_action = ~self._has_no_action
        episodes = np.cumsum(np.append(0, breaks))[has_action]
        return self._order[has_action], np.cumsum(np.diff(episodes, prepend=episodes[:1]) != 0)

    def _read_column(self, read: Callable[[int], Array], index: int) -> Array:
        values = read(index)
        if values.size != self._row_count:
            name = self._table.columns[index].name
            raise create_file_error(
                f"{name} has {values.size:,} values for {self._row_count:,} actions"
            )
        return values.ravel()

    def _get_row_order(self, labels: list[Array]) -> Array:
        """A label that comes back is a new episode, unless most rows switch: a vector's log."""
        if labels and self._row_count > 1:
            keys = np.zeros(self._row_count, np.int64)
            for values in labels:
                codes = np.unique(values, return_inverse=True)[1]
                _, first_rows, keys = np.unique(
                    keys * self._row_count + codes, return_index=True, return_inverse=True
                )
            if self._table.has_unique_ids or np.mean(keys[1:] != keys[:-1]) > 0.5:
                return np.asarray(first_rows[keys].argsort(kind="stable"))
        return np.arange(self._row_count)

    def _read_numeric_columns(self, role: str) -> dict[int, Array]:
        """In row order. Beside episode labels, an inferred column of text is left out."""
        columns = {}
        for index in list(self._mapping.roles[role]):
            try:
                values = self._read_column(self._table.read_numbers, index)
            except ColumnError:
                if self._mapping.is_explicit(role) or not self._has_episode_labels:
                    raise
                self._mapping.exclude(role, index, "its values are not numbers")
            else:
                columns[index] = values[self._order].astype(np.float64)
        return columns

    def _read_counters(self) -> list[Array]:
        counters = []
        for index, values in self._read_numeric_columns("step").items():
            with np.errstate(invalid="ignore"):
                changes = np.diff(values)
            restarts = values[1:][changes <= 0]
            counts_from_start = (changes[changes > 0] == 1).all() and np.isin(
                restarts, [0, 1]
            ).all()
            if counts_from_start or np.mean(changes < 0) < 0.2:
                counters.append(values)
            else:
                self._mapping.exclude("step", index, "its values do not count steps")
        return counters

    def _read_flags(self, role: str) -> dict[int, Array]:
        columns = {}
        for index, values in self._read_numeric_columns(role).items():
            flags = np.nan_to_num(values) != 0
            if self._mapping.is_explicit(role) or (values[flags] == 1).all():
                columns[index] = flags
            elif self._has_episode_ids or flags.mean() > 0.5 or role == "start":
                self._mapping.exclude(role, index, "its values are not true or false")
            else:
                name, value = self._table.columns[index].name, values[flags & (values != 1)][0]
                raise create_role_error(
                    role,
                    f"{name} holds {value:g}, which is not true or false; name the columns "
                    "whose non-zero values end an episode, or rename this one",
                )
        return columns

    def _find_done_breaks(self, counters: list[Array]) -> Array:
        columns = self._read_flags("done")
        is_done = np.zeros(self._row_count, np.bool_)
        for index, flags in columns.items():
            if reason := self._find_reason_to_ignore(index, flags, len(columns) > 1):
                self._mapping.exclude("done", index, reason)
            else:
                is_done |= flags
        is_repeat = is_done[:-1] & is_done[1:] & ~self._label_breaks
        for counter in counters:
            is_repeat &= np.diff(counter) > 0
        if not is_repeat.any():
            return is_done[:-1]
        if self._has_episode_ids or _are_flags_repeated(is_done):
            self._table.notes.append("Consecutive done flags end one episode, at the last of them.")
            return np.asarray(is_done[:-1] & ~is_repeat)
        self._table.notes.append("Consecutive done flags mark episodes of one step.")
        return is_done[:-1]

    def _find_reason_to_ignore(self, index: int, flags: Array, has_other_flags: bool) -> str:
        mapping = self._mapping
        if mapping.is_explicit("done"):
            return ""
        is_unambiguous = mapping.matches_pattern(index, _UNAMBIGUOUS_FLAG_PATTERN)
        if not is_unambiguous and flags.all():
            return "it is true in every row"
        if has_other_flags and mapping.matches_pattern(index, "last"):
            return "another column holds the done flags"
        ends_inside = flags[:-1] & ~flags[1:] & ~self._label_breaks & ~self._has_no_action[1:]
        if not (self._has_episode_ids and ends_inside.any()):
            return ""
        if (
            is_unambiguous
            and self._table.episode_ids is None
            and not mapping.is_explicit("episode")
        ):
            name, ids = self._table.columns[index].name, ", ".join(mapping.get_names("episode"))
            row = self._table.describe_row(self._order[ends_inside.argmax()])
            raise create_role_error(
                "episode",
                f"{name} is true at {row}, but {ids} does not change there; give columns.episode "
                f"to split by {ids} alone, or columns.done to split at {name} too",
            )
        return "it disagrees with the episode ids"

    def _find_time_breaks(self, gap: float | None, has_markers: bool) -> Array:
        mapping, no_breaks = self._mapping, np.zeros_like(self._label_breaks)
        if not mapping.roles["time"]:
            if gap:
                raise create_role_error("time", "gap needs a column of times; name it")
            return no_breaks
        index, is_inferred = mapping.roles["time"][0], not (mapping.is_explicit("time") or gap)
        if is_inferred and self._has_episode_labels:
            mapping.exclude("time", index, "the episode ids define the episodes")
            return no_breaks
        with np.errstate(invalid="ignore"):
            intervals = np.diff(self._read_column(self._table.read_times, index)[self._order])
        decrease_count = np.count_nonzero((intervals < 0) & ~self._label_breaks)
        if is_inferred and decrease_count > max(len(intervals) / 3, 3):
            if has_markers:
                mapping.exclude("time", index, "its values are not timestamps")
                return no_breaks
            raise create_role_error(
                "time",
                f"{self._table.columns[index].name} decreases {decrease_count:,} times in "
                f"{self._row_count:,} rows; name it if each decrease starts an episode, "
                "or rename it",
            )
        positive = intervals[intervals > 0]
        max_interval = gap or (
            DEFAULT_GAP_FACTOR * np.median(positive) if positive.size else np.inf
        )
        return np.asarray((intervals < 0) | (intervals > max_interval))

    def _check_missing_actions(self, breaks: Array) -> None:
        """Only an episode's final observation has no action."""
        has_no_action = self._has_no_action
        if has_no_action[0]:
            raise create_file_error(
                f"{self._table.describe_row(self._order[0])} has no action, but starts an episode; "
                "if each row holds the observation after its action, move the actions up a row"
            )
        # A final observation may follow the row that has the done flag, and so come after a break.
        is_inside = ~np.append(False, breaks) & ~np.append(breaks, True)
        for position in np.flatnonzero(has_no_action & is_inside):
            row = self._table.describe_row(self._order[position])
            raise create_file_error(f"{row} has no action, and is not its episode's last")
        if has_no_action.any():
            self._table.notes.append(
                f"Rows with no action ({has_no_action.sum():,}, from "
                f"{self._table.describe_row(self._order[has_no_action.argmax()])}) "
                "are final observations, and are not steps."
            )


def _are_flags_repeated(is_done: Array) -> bool:
    """Whether runs of true flags repeat one ending, as a success flag does.

    The alternative is episodes of one step. A task that has those has short episodes of other
    lengths too, and single flags.
    """
    run_starts = np.flatnonzero(np.append(True, is_done[1:] != is_done[:-1]))
    run_lengths = np.diff(run_starts, append=len(is_done))
    is_true_run = is_done[run_starts]
    gaps = run_lengths[:-1][~is_true_run[:-1]]
    return bool(gaps.size and (run_lengths[is_true_run].min() > 1 or gaps.min() >= 3))
