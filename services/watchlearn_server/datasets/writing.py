"""A dataset's summary, and its export to files that `read` accepts."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from watchlearn.models.datasets import ActionRange, DatasetInfo, DatasetSummary
from watchlearn.models.spaces import BoxActions
from watchlearn_server.datasets import dict_keys
from watchlearn_server.datasets.dataset import Dataset

CELLS_PER_CHUNK = 50_000
MAX_COUNTED_ACTIONS = 50


def summarize_dataset(info: DatasetInfo, dataset: Dataset) -> DatasetSummary:
    steps, rewards = dataset.steps, dataset.rewards
    lengths = np.bincount(steps.episodes)
    return DatasetSummary(
        **dict(info),
        import_report=dataset.import_report,
        episodes=len(lengths),
        shortest=min(lengths, default=0),
        longest=max(lengths, default=0),
        mean_return=None if rewards is None else rewards.sum() / len(lengths),
        action_counts=_count_actions(dataset),
        action_ranges=_compute_action_ranges(dataset),
    )


def _compute_action_ranges(dataset: Dataset) -> list[ActionRange]:
    if not (dataset.spaces.action.is_continuous and len(dataset.steps.actions)):
        return []
    components = dataset.get_commands().T[:MAX_COUNTED_ACTIONS]
    return [
        ActionRange(minimum=values.min(), mean=values.mean(dtype=float), maximum=values.max())
        for values in components
    ]


def _count_actions(dataset: Dataset) -> dict[str, int]:
    space = dataset.spaces.action
    if isinstance(space, BoxActions):
        return {}
    counts, commands = np.bincount(dataset.steps.actions[:, 0]), space.commands()
    most_frequent = sorted(np.argsort(-counts, kind="stable")[:MAX_COUNTED_ACTIONS])
    return {", ".join(f"{value:g}" for value in commands[i]): int(counts[i]) for i in most_frequent}


def _get_observation_names(dataset: Dataset) -> list[str]:
    """A name for each number, if the names are what matches the columns to a Dict's keys."""
    report = dataset.import_report
    if not (report and dataset.has_inferred_spaces):
        return []
    columns = report.columns["observation"]
    if not dict_keys.are_named(columns):
        return []
    names = []
    for column, width in zip(columns, report.observation_widths, strict=True):
        stem = "_".join(["obs", *(dict_keys.get_unprefixed_words(column) or ["observation"])])
        names += [stem] if width == 1 else [f"{stem}_{index}" for index in range(width)]
    return names if len(set(names)) == len(names) else []


def generate_csv(dataset: Dataset) -> Iterator[str]:
    """With the columns `episode, obs_0 ... obs_n, action`, and `reward` if there are any."""
    steps, commands = dataset.steps, dataset.get_commands()
    input_count, axis_count = steps.observations.shape[1], commands.shape[1]
    names = _get_observation_names(dataset) or [f"obs_{i}" for i in range(input_count)]
    names += [f"action_{i}" for i in range(axis_count)] if axis_count > 1 else ["action"]
    rewards = [] if dataset.rewards is None else [dataset.rewards]
    yield ",".join(["episode", *names, *["reward"] * len(rewards)]) + "\n"
    observation_format = "%.17g" if steps.observations.dtype == np.float64 else "%.9g"
    formats = ["%d", *[observation_format] * input_count, *["%.15g"] * (axis_count + len(rewards))]
    columns: list[Any] = [steps.episodes, steps.observations, commands, *rewards]
    chunk_rows = max(CELLS_PER_CHUNK // input_count, 1)
    for start in range(0, len(commands), chunk_rows):
        text = io.StringIO()
        chunk = np.column_stack([column[start : start + chunk_rows] for column in columns])
        np.savetxt(text, chunk, formats, ",")
        yield text.getvalue()


def encode_npz(dataset: Dataset) -> bytes:
    steps = dataset.steps
    arrays: dict[str, Any] = {"observations": steps.observations}
    if dataset.rewards is not None:
        arrays["rewards"] = dataset.rewards
    if dataset.has_inferred_spaces:
        shape = getattr(dataset.spaces.observation, "shape", [-1])
        arrays["observations"] = steps.observations.reshape(len(steps.actions), *shape)
    else:
        arrays["spaces"] = dataset.spaces.model_dump_json()
    if names := _get_observation_names(dataset):
        arrays["input_names"] = names
    file = io.BytesIO()
    np.savez_compressed(file, actions=dataset.get_commands(), episode=steps.episodes, **arrays)
    return file.getvalue()
