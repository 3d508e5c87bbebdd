"""The ids and groups that a file gives its episodes."""

import numpy as np

from watchlearn.models.datasets import MAX_NAMED_GROUPS, EpisodeLabels
from watchlearn_server.datasets.columns import ColumnMapping, create_role_error
from watchlearn_server.datasets.table import Array, Table


def split_at_group_changes(
    table: Table, mapping: ColumnMapping, rows: Array, episodes: Array, row_count: int
) -> Array:
    """Where one operator takes over from another, the rest is an episode of its own."""
    is_start = np.diff(episodes) != 0
    for index in mapping.roles["group"]:
        labels = table.read_labels(index).ravel()
        if len(labels) != row_count:
            name = mapping.columns[index].name
            message = f"{name} has {len(labels):,} values, and should have one for each step"
            raise create_role_error("group", message)
        is_start |= labels[rows[1:]] != labels[rows[:-1]]
    return np.cumsum(np.append(0, is_start))


def read_episode_labels(
    table: Table, mapping: ColumnMapping, rows: Array, episodes: Array
) -> EpisodeLabels:
    first_rows = rows[np.flatnonzero(np.diff(episodes, prepend=-1))]

    def read_role(role: str) -> list[str]:
        columns = [table.read_label_texts(index, first_rows) for index in mapping.roles[role]]
        return list(map(" ".join, zip(*columns, strict=True)))

    ids, groups = read_role("episode"), read_role("group")
    if (group_count := len(set(groups))) > MAX_NAMED_GROUPS:
        raise create_role_error(
            "group",
            f"{', '.join(mapping.get_names('group'))} has {group_count:,} different values, and "
            f"the limit is {MAX_NAMED_GROUPS}; name another column, or use `group_by: auto`",
        )
    identifies_episodes = len(set(ids)) == len(ids) or len(groups) > 0
    return EpisodeLabels(ids=ids if identifies_episodes else [], groups=groups)
