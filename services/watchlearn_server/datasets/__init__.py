"""Users' files of demonstrations. Nothing in one is ever unpickled, imported or run.

A module in `formats` presents a file as a `Table`. `steps` maps its columns to roles and splits
it into episodes. `read` encodes the result in the declared or inferred spaces.
"""

import numpy as np

from watchlearn.models.datasets import Layout
from watchlearn.models.spaces import (
    MAX_ACTIONS,
    Bins,
    Box,
    BoxActions,
    Discrete,
    MultiDiscrete,
    Spaces,
    as_spaces,
)
from watchlearn_server.buffers.demonstrations import Demonstrations
from watchlearn_server.datasets.dataset import Dataset, encode_actions, encode_observations
from watchlearn_server.datasets.formats import open_table
from watchlearn_server.datasets.limits import check_dataset_size, check_expansion
from watchlearn_server.datasets.steps import Steps, read_steps
from watchlearn_server.datasets.table import (
    FILE_FIELD,
    Array,
    ColumnError,
    create_file_error,
    flatten_rows,
)

_BYTES_PER_STEP = 24  # An action index, an episode number and a reward.
_MAX_ROUNDING = 1e-3  # Of a column's standard deviation.
_MAX_SAMPLED_VALUES = 1_000_000


def read(content: bytes, layout: Layout) -> Dataset:
    """The format is detected from the content."""
    steps, file_spaces = _read_file(content, layout)
    declared_spaces = layout.spaces or file_spaces
    spaces = declared_spaces or as_spaces(
        _infer_observation_space(steps.observations),
        _infer_action_space(steps.commands, layout),
        FILE_FIELD,
    )
    step_count = len(steps.commands)
    check_expansion(step_count, steps.observations[0].size, spaces.row_bytes)
    check_dataset_size(step_count * (spaces.row_bytes + _BYTES_PER_STEP) + steps.commands.nbytes)
    try:
        rows = encode_observations(flatten_rows(steps.observations), spaces, steps.report)
        actions = encode_actions(steps.commands, spaces)
    except ValueError as error:
        raise create_file_error(str(error)) from None
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        rows = _replace_non_finite(rows, spaces, steps)
    return Dataset(
        spaces,
        Demonstrations(rows, actions, steps.episodes),
        steps.rewards,
        exact_commands=steps.commands if isinstance(spaces.action, Bins | BoxActions) else None,
        has_inferred_spaces=declared_spaces is None,
        import_report=steps.report,
        labels=steps.labels,
    )


def _read_file(content: bytes, layout: Layout) -> tuple[Steps, Spaces | None]:
    try:
        table = open_table(content, layout)
        return read_steps(table, layout), table.spaces
    except ColumnError as error:
        raise create_file_error(str(error)) from None


def _infer_observation_space(observations: Array) -> Box:
    """Its dtype is float64 only where float32 would round away part of a column's variation."""
    shape = list(observations.shape[1:]) or [1]
    if observations.dtype == np.uint8:
        return Box.model_construct(shape=shape, dtype="uint8")
    if np.can_cast(observations.dtype, np.float32):
        return Box.model_construct(shape=shape, dtype="float32")
    sample = observations[:: max(observations.size // _MAX_SAMPLED_VALUES, 1)].astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        sample = sample[np.isfinite(flatten_rows(sample)).all(axis=1)]
        errors = np.abs(sample - sample.astype(np.float32)).max(axis=0, initial=0)
        deviations = sample.std(axis=0) if len(sample) else 0
        is_lossy = (
            np.isfinite(errors)
            & (errors > _MAX_ROUNDING * deviations)
            & (deviations > errors * 1e-6)
        )
    return Box.model_construct(shape=shape, dtype="float64" if is_lossy.any() else "float32")


def _infer_action_space(
    commands: Array, layout: Layout
) -> Bins | BoxActions | Discrete | MultiDiscrete:
    """`as_spaces` validates the result."""
    for step in np.flatnonzero(~np.isfinite(commands).all(axis=1)):
        raise create_file_error(f"the action at step {step + 1:,} is not a finite number")
    low, high = commands.min(axis=0), commands.max(axis=0)
    if layout.bins is not None:
        bins = layout.bins if isinstance(layout.bins, list) else [layout.bins] * len(low)
        return Bins.model_construct(low=low.tolist(), high=high.tolist(), bins=bins)
    if (commands != np.rint(commands)).any() or (high - low).max() >= MAX_ACTIONS:
        return BoxActions.model_construct(low=low.tolist(), high=high.tolist())
    starts = [min(int(value), 0) for value in low]
    counts = [int(value) - start + 1 for value, start in zip(high, starts, strict=True)]
    if len(counts) == 1:
        return Discrete.model_construct(n=counts[0], start=starts[0])
    return MultiDiscrete.model_construct(nvec=counts, starts=starts)


def _replace_non_finite(rows: Array, spaces: Spaces, steps: Steps) -> Array:
    replacements = spaces.observation.get_replacements().T
    conditions = [np.isnan(rows), rows == np.inf, rows == -np.inf]
    replaced = np.select(conditions, list(replacements), rows)
    for step in np.flatnonzero(np.isnan(replaced).any(axis=1)):
        # Encoding may have moved the columns, so the file's own values locate the cell.
        values = steps.observations[step].ravel().astype(np.float64)
        position = int(np.argmax(~(np.abs(values) <= np.finfo(rows.dtype).max)))
        raise create_file_error(
            f"{steps.describe_observation(int(step), position)} is empty, or not a finite number; "
            "correct it, or give spaces with a replacement value for it"
        )
    return np.asarray(replaced)
