"""From any format's table to steps in episodes, with a report of how its columns were used."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.models.datasets import EpisodeLabels, ImportReport, Layout
from watchlearn_server.datasets.columns import ColumnMapping, map_columns
from watchlearn_server.datasets.episodes import EpisodeSplitter
from watchlearn_server.datasets.labels import read_episode_labels, split_at_group_changes
from watchlearn_server.datasets.next_observations import (
    check_alternative_observations,
    exclude_next_observations,
)
from watchlearn_server.datasets.table import Array, Table, create_file_error, flatten_rows


class Steps(NamedTuple):
    """Each episode's steps are together, and episodes are numbered from 0."""

    observations: Array  # [step, ...], in the file's own precision.
    commands: NDArray[np.float64]  # [step, axis]
    episodes: NDArray[np.int64]
    rewards: NDArray[np.float64] | None
    report: ImportReport
    describe_observation: Callable[[int, int], str]  # From a step and a number's index in it.
    labels: EpisodeLabels


def read_steps(table: Table, layout: Layout) -> Steps:
    mapping = map_columns(table.columns, layout)
    actions = _join_columns(mapping, _read_role(table, mapping, "action"))
    commands = flatten_rows(actions).astype(np.float64)
    arrays = _read_role(table, mapping, "observation")
    if len(commands) and (commands.size == 0 or any(each.size == 0 for each in arrays.values())):
        raise create_file_error("its observations or its actions are empty")
    has_no_action = np.asarray(np.isnan(commands).all(axis=1))
    if has_no_action.all():
        raise create_file_error(
            f"it has no steps: no row has a value for {', '.join(mapping.get_names('action'))}"
        )
    rewards = _read_rewards(table, mapping, len(commands))
    if table.spaces is None and table.episode_ids is None:
        _check_step_axis(table, mapping, list(arrays.values()), actions, rewards)
    rows, episodes = EpisodeSplitter(table, mapping, has_no_action).split(layout.gap)
    observation_rows = _get_observation_rows(mapping, arrays, len(commands), rows, episodes)
    check_alternative_observations(table, mapping, arrays, observation_rows, episodes)
    exclude_next_observations(mapping, arrays, observation_rows, episodes)
    indices = mapping.roles["observation"]
    widths = [arrays[index][0].size for index in indices]
    observations = _join_columns(mapping, {index: arrays.pop(index) for index in indices})
    if not np.array_equal(observation_rows, np.arange(len(observations))):
        observations = observations[observation_rows]
    if _has_singleton_env_axis(observations, actions):
        observations = observations[:, 0]

    def describe_observation(step: int, position: int) -> str:
        column = int(np.searchsorted(np.cumsum(widths), position, side="right"))
        cell = table.describe_cell(rows[step], indices[column])
        return cell if widths[column] == 1 else f"{cell}[{position - sum(widths[:column])}]"

    total_rewards = _sum_rewards(mapping, rewards, rows)
    report = _create_report(table, mapping, widths)
    episodes = split_at_group_changes(table, mapping, rows, episodes, len(commands))
    labels = read_episode_labels(table, mapping, rows, episodes)
    return Steps(
        observations, commands[rows], episodes, total_rewards, report, describe_observation, labels
    )


def _read_role(table: Table, mapping: ColumnMapping, role: str) -> dict[int, Array]:
    return {index: table.read_numbers(index) for index in mapping.roles[role]}


def _get_row_count(mapping: ColumnMapping, arrays: dict[int, Array]) -> int:
    (first_index, first), *others = arrays.items()
    for index, array in others:
        if len(array) != len(first):
            raise create_file_error(
                f"{mapping.columns[index].name} has {len(array):,} rows, "
                f"but {mapping.columns[first_index].name} has {len(first):,}"
            )
    return len(first)


def _join_columns(mapping: ColumnMapping, arrays: dict[int, Array]) -> Array:
    """One column keeps its shape. Several are flattened and concatenated."""
    _get_row_count(mapping, arrays)
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    return np.hstack([flatten_rows(array) for array in arrays.values()])


def _read_rewards(table: Table, mapping: ColumnMapping, row_count: int) -> Array | None:
    if not mapping.roles["reward"]:
        return None
    rewards = _join_columns(mapping, _read_role(table, mapping, "reward"))
    if len(rewards) != row_count:
        raise create_file_error(f"it has {len(rewards):,} rewards for {row_count:,} actions")
    return rewards


def _sum_rewards(mapping: ColumnMapping, rewards: Array | None, rows: Array) -> Array | None:
    if rewards is None:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        totals = flatten_rows(rewards)[rows].sum(axis=1, dtype=np.float64)
    if missing_count := np.count_nonzero(~np.isfinite(totals)):
        reason = f"{missing_count:,} of {len(totals):,} rewards are empty or not finite"
        for index in list(mapping.roles["reward"]):
            mapping.exclude("reward", index, reason)
        return None
    return np.asarray(totals)


def _check_step_axis(
    table: Table,
    mapping: ColumnMapping,
    observations: list[Array],
    actions: Array,
    rewards: Array | None,
) -> None:
    """Refuses arrays whose second axis could count the steps of an episode."""
    length = actions.shape[1] if actions.ndim > 1 and len(mapping.roles["action"]) == 1 else 1
    if length == 1 or not all(
        each.ndim > 2 and each.shape[1] - length in (0, 1) for each in observations
    ):
        return
    if rewards is not None and rewards.shape[1:2] == (length,):
        has_step_column = False
    else:
        markers = [table.read_labels(i) for i in mapping.roles["episode"] + mapping.roles["done"]]
        has_step_column = any(
            each.size == len(actions) and len(np.unique(each)) < each.size for each in markers
        )
    if not has_step_column:
        raise create_file_error(
            f"its actions have shape {list(actions.shape)}, which could be [episode, step, ...]; "
            "join the episodes end to end, and add a column `episode` with each step's"
        )


def _get_observation_rows(
    mapping: ColumnMapping, arrays: dict[int, Array], row_count: int, rows: Array, episodes: Array
) -> Array:
    """Skips each episode's final observation, if the observations have them and actions do not."""
    observation_count, episode_count = _get_row_count(mapping, arrays), int(episodes[-1]) + 1
    if observation_count == row_count:
        return rows
    if observation_count != row_count + episode_count or (np.diff(rows) < 0).any():
        raise create_file_error(
            f"it has {observation_count:,} observations for {row_count:,} actions in "
            f"{episode_count:,} episodes; it should have as many, or one more in each episode"
        )
    return np.asarray(rows + episodes)


def _has_singleton_env_axis(observations: Array, actions: Array) -> bool:
    """[step, 1, ...], as from a vector of one environment. An image keeps a single channel."""
    has_axis = observations.ndim > 2 and observations.shape[1:2] == actions.shape[1:2] == (1,)
    return has_axis and (actions.ndim > 2 or observations.ndim == 3)


def _create_report(table: Table, mapping: ColumnMapping, widths: list[int]) -> ImportReport:
    columns = {role: mapping.get_names(role) for role in mapping.roles if mapping.roles[role]}
    if len(table.observation_names) == sum(widths):
        columns["observation"], widths = table.observation_names, [1] * sum(widths)
    unused_columns = mapping.get_unused_columns()
    for name in table.boundary_columns:
        columns.setdefault("episode", []).append(name)
        unused_columns.pop(name, None)
    return ImportReport(
        format=table.format_name,
        columns=columns,
        explicit_roles=list(mapping.explicit_names),
        observation_widths=widths,
        unused_columns=unused_columns,
        notes=table.notes,
    )
