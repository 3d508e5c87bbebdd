"""One teacher's steps in the demonstration buffer, by episode and by group."""

import functools

import numpy as np
from numpy.typing import NDArray

from watchlearn_server.agents.base import TeacherInfo
from watchlearn_server.agents.clone import CloningDataset
from watchlearn_server.agents.trust.grouping import Grouping, group_episodes
from watchlearn_server.buffers.demonstrations import DemonstrationBuffer

# A selection of episodes has a bit for each group. One more bit may limit it to a tercile: the
# shortest, middle or longest of those episodes, which hold a third of their steps.
ALL_GROUPS = -1
TERCILE_BITS = {1 << 40: "shortest", 1 << 41: "middle", 1 << 42: "longest"}
_GROUP_MASK = (1 << 40) - 1
_MIN_TERCILE_EPISODES, _MIN_LENGTH_RATIO = 3, 1.25
_CHUNK_VALUES = 2**22


def get_tercile_bit(groups: int) -> int:
    """Zero for a selection of whole groups."""
    return 0 if groups == ALL_GROUPS else groups & ~_GROUP_MASK


class TeacherLog:
    """The steps before `end_position`. The grouping follows from them, so it is not saved."""

    def __init__(
        self, buffer: DemonstrationBuffer, teacher: int, info: TeacherInfo, end_position: int
    ) -> None:
        self._buffer, self._info = buffer, info
        ring, oldest = buffer.teacher_buffers[teacher], buffer.get_oldest_position(teacher)
        positions = np.arange(oldest, min(end_position, ring.steps_written))
        rows = ring.first_row + positions % ring.capacity
        episodes = np.asarray(buffer.links)["episode"][rows]
        self._rows = rows[np.argsort(episodes, kind="stable")]
        self.episode_ids, self.lengths = np.unique(episodes, return_counts=True)
        self._terciles: dict[int, list[int]] = {}

    @functools.cached_property
    def _grouping(self) -> tuple[Grouping, list[str]]:
        """With each group's name."""
        info, buffer = self._info, self._buffer
        if info.group_by == "auto":
            rows = self._rows
            is_contiguous = len(rows) > 0 and (np.diff(rows) == 1).all()
            selection = slice(rows[0], rows[-1] + 1) if is_contiguous else rows  # Avoids a copy.
            observations, actions = buffer.observations[selection], buffer.actions[selection]
            grouping = group_episodes(observations, actions, self.lengths)
            return grouping, [f"group {index + 1}" for index in range(len(grouping.distances))]
        is_named = info.group_by != "none"
        labels = [info.labels.groups[i] if is_named else "" for i in self.episode_ids]
        names, groups = np.unique(labels, return_inverse=True)
        return Grouping(groups, np.full((len(names), len(names)), np.inf)), names.tolist()

    @property
    def group_names(self) -> list[str]:
        return self._grouping[1]

    def describe_selection(self, groups: int) -> str:
        if groups == ALL_GROUPS:
            return "whole log"
        names = " and ".join(name for i, name in enumerate(self.group_names) if groups >> i & 1)
        bit = get_tercile_bit(groups)
        return f"{names}, {TERCILE_BITS[bit]} episodes" if bit else names

    def find_episodes(self, groups: int) -> NDArray[np.bool_]:
        """Whether each episode is in the selection."""
        is_member = np.asarray(groups >> self._grouping[0].groups & 1 == 1)
        if bit := get_tercile_bit(groups):
            lengths = self.lengths[is_member]
            order = np.argsort(lengths, kind="stable")
            midpoints = (np.cumsum(lengths[order]) - lengths[order] / 2)[np.argsort(order)]
            terciles = len(TERCILE_BITS) * midpoints // max(int(lengths.sum()), 1)
            is_member[is_member] = terciles == list(TERCILE_BITS).index(bit)
        return is_member

    def count_steps(self, groups: int) -> int:
        return int(self.lengths[self.find_episodes(groups)].sum())

    def list_terciles(self, groups: int) -> list[int]:
        """Of one inferred group, unless its episodes are too few or of much the same length."""
        if groups not in self._terciles:
            self._terciles[groups] = self._find_terciles(groups)
        return self._terciles[groups]

    def _find_terciles(self, groups: int) -> list[int]:
        groups = 1 if groups == ALL_GROUPS and len(self.group_names) == 1 else groups
        if self._info.group_by != "auto" or groups == ALL_GROUPS or groups.bit_count() > 1:
            return []
        terciles = [groups | bit for bit in TERCILE_BITS]
        shortest, _, longest = (self.lengths[self.find_episodes(each)] for each in terciles)
        if min(len(shortest), len(longest)) < _MIN_TERCILE_EPISODES:
            return []
        return terciles if longest.mean() >= _MIN_LENGTH_RATIO * shortest.mean() else []

    def add_nearest_group(self, groups: int) -> int:
        """Returns `groups` and the most similar other one, which may be of the same operator."""
        distances = self._grouping[0].distances
        is_member = groups >> np.arange(len(distances)) & 1 == 1
        nearest = np.where(is_member, np.inf, distances[is_member].min(axis=0, initial=np.inf))
        # The whole log has a clone already.
        if get_tercile_bit(groups) or np.isfinite(nearest).sum() < 2:
            return groups
        return groups | 1 << int(nearest.argmin())

    def get_examples(self, groups: int) -> CloningDataset:
        """Of consecutive steps with one observation, only the last is kept.

        The others had no effect, like a step into a wall, and a clone would repeat them for ever.
        """
        observations = self._buffer.observations
        is_selected = self.find_episodes(groups)
        rows, lengths = self._rows[is_selected.repeat(self.lengths)], self.lengths[is_selected]
        has_effect = np.ones(len(rows), np.bool_)
        chunk_size = max(_CHUNK_VALUES // observations.shape[1], 1)
        for start in range(0, len(rows) - 1, chunk_size):
            chunk = observations[rows[start : start + chunk_size + 1]]
            has_effect[start : start + len(chunk) - 1] = (chunk[1:] != chunk[:-1]).any(axis=1)
        has_effect[np.cumsum(lengths) - 1] = True
        return CloningDataset(observations, self._buffer.actions, rows[has_effect])
