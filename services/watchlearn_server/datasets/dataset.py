"""A dataset: demonstrations with their spaces, as one safetensors file."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn.errors import InvalidInput
from watchlearn.models.datasets import EpisodeLabels, ImportReport
from watchlearn.models.spaces import Bins, Box, BoxActions, Spaces
from watchlearn.models.spaces.simple import NO_INDEX
from watchlearn_server.buffers.demonstrations import Demonstrations
from watchlearn_server.datasets import dict_keys
from watchlearn_server.datasets.limits import MAX_DATASET_BYTES
from watchlearn_server.serialization.arrays import decode_arrays, encode_arrays, encode_text
from watchlearn_server.sheets import normalize_key

MAX_CONVERTED_BYTES = 4 * MAX_DATASET_BYTES
_BLOCK_BYTES = 16 * 2**20
_BOUND_TOLERANCE = 1e-3  # Of half an action's range, for a bound that a file has rounded.


class Dataset(NamedTuple):
    spaces: Spaces
    steps: Demonstrations
    rewards: NDArray[np.float64] | None = None  # For summaries and downloads. No agent sees them.
    exact_commands: NDArray[np.float64] | None = None  # Continuous ones, as in the file.
    has_inferred_spaces: bool = False  # The spaces come from the file's numbers alone.
    import_report: ImportReport | None = None  # None if demonstrated, or stored by release 0.1.0.
    labels: EpisodeLabels = EpisodeLabels()

    def encode(self) -> bytes:
        optional = {"rewards": self.rewards, "exact": self.exact_commands}
        arrays = self.steps._asdict() | {n: a for n, a in optional.items() if a is not None}
        arrays["spaces"] = encode_text(self.spaces.model_dump_json())
        arrays["guessed"] = np.array([self.has_inferred_spaces])
        if self.import_report is not None:
            arrays["import_report"] = encode_text(self.import_report.model_dump_json())
        if self.labels.ids or self.labels.groups:
            arrays["labels"] = encode_text(self.labels.model_dump_json())
        return encode_arrays(arrays)

    @staticmethod
    def decode(file: bytes) -> Dataset:
        arrays = decode_arrays(file)
        report, actions = arrays.get("import_report"), arrays["actions"]
        actions = actions[:, None] if actions.ndim == 1 else actions  # An index is a row of one.
        return Dataset(
            Spaces.model_validate_json(arrays["spaces"].tobytes()),
            Demonstrations(arrays["observations"], actions, arrays["episodes"]),
            arrays.get("rewards"),
            arrays.get("exact"),
            bool(arrays.get("guessed", [False])[0]),
            None if report is None else ImportReport.model_validate_json(report.tobytes()),
            EpisodeLabels.model_validate_json(bytes(arrays.get("labels", b"{}"))),
        )

    def get_commands(self) -> NDArray[Any]:
        """[step, axis]"""
        if self.exact_commands is not None:
            return self.exact_commands
        space = self.spaces.action
        return space.decode_actions(self.steps.actions).reshape(-1, space.command_size)

    def convert_to(self, spaces: Spaces, field: str) -> Demonstrations:
        """Its steps as an agent with these spaces has them, or `InvalidInput`."""
        with _report_space_mismatch(field):
            rows = self._convert_observations(self.steps.observations, spaces)
            return Demonstrations(rows, self._convert_actions(spaces), self.steps.episodes)

    def check_group_column(self, name: str | None, field: str) -> None:
        """A stored dataset has only the columns that were read when it was uploaded."""
        stored = self.import_report.columns.get("group", []) if self.import_report else []
        if name is not None and normalize_key(name) not in map(normalize_key, stored):
            raise InvalidInput.at(
                f"{field}.group_by",
                f"the dataset was stored without the column {name!r}; give its file as `path`, "
                f"or upload it again with columns={{'group': {name!r}}}",
            )

    def check_fits(self, spaces: Spaces, field: str) -> None:
        """Raises what `convert_to` would, while it holds only one block of converted rows."""
        rows, block_rows = self.steps.observations, max(_BLOCK_BYTES // spaces.row_bytes, 1)
        with _report_space_mismatch(field):
            if self.has_inferred_spaces:
                _check_converted_size(len(rows), spaces)
            for start in range(0, max(len(rows), 1), block_rows):
                self._convert_observations(rows[start : start + block_rows], spaces)
            self._convert_actions(spaces)

    def _convert_observations(self, rows: NDArray[Any], spaces: Spaces) -> NDArray[Any]:
        target = spaces.observation
        source_images, target_images = (
            sorted(shape for _, shape, _ in each.list_images()) for each in (self.spaces, spaces)
        )
        if source_images and source_images != target_images:
            raise ValueError("its images have another shape")
        if self.has_inferred_spaces:
            return encode_observations(rows, spaces, self.import_report)
        if rows.shape[1] != target.size:
            raise ValueError(f"it has {rows.shape[1]} inputs, but here there are {target.size}")
        return spaces.convert_rows(rows, self.spaces)

    def _convert_actions(self, spaces: Spaces) -> NDArray[Any]:
        """By their values, where the dataset's own action indices do not apply to `spaces`."""
        source, target = self.spaces.action, spaces.action
        if isinstance(source, Bins | BoxActions):
            commands = self.get_commands()
            if isinstance(target, Bins | BoxActions) or (commands == np.rint(commands)).all():
                return encode_actions(commands, spaces)
        elif self.has_inferred_spaces or isinstance(target, BoxActions):
            return encode_actions(self.get_commands(), spaces)
        if isinstance(source, BoxActions) or isinstance(target, BoxActions):
            raise ValueError(f"its actions are continuous, but here they are {target.describe()}")
        if source.counts != target.counts and not (source.n == target.n == target.counts[0]):
            actual, expected = (" by ".join(map(str, each.counts)) for each in (source, target))
            raise ValueError(f"it has {actual} actions, but here there are {expected}")
        return self.steps.actions


@contextlib.contextmanager
def _report_space_mismatch(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidInput.at(field, f"the dataset does not fit: {error}") from None


def _check_converted_size(step_count: int, spaces: Spaces) -> None:
    if step_count * spaces.row_bytes > MAX_CONVERTED_BYTES:
        raise ValueError(f"its observations would take over {MAX_CONVERTED_BYTES // 2**20:,} MiB")


def check_column_order(datasets: Mapping[str, Dataset], spaces: Spaces, field: str) -> None:
    """A vector's inputs are in the order of a file's columns, so all files need the same order."""
    if not isinstance(spaces.observation, Box):
        return
    first_by_names: dict[frozenset[str], tuple[str, list[str]]] = {}
    for label, dataset in datasets.items():
        columns = dataset.import_report.columns if dataset.import_report else {}
        for role in "observation", "action":
            names = columns.get(role, [])
            first_label, expected = first_by_names.setdefault(frozenset(names), (label, names))
            if names != expected:
                raise InvalidInput.at(
                    field,
                    f"{first_label} has the {role} columns {expected}, and {label} has them as "
                    f"{names}; give both the same order with `columns`",
                )


def encode_observations(
    table: NDArray[Any], spaces: Spaces, report: ImportReport | None
) -> NDArray[Any]:
    """From a file's columns, in which a Discrete value may be one number, or one-hot."""
    space, width = spaces.observation, table.shape[1]
    if report is not None:
        names, widths = report.columns["observation"], report.observation_widths
        columns = list(map(dict_keys.NamedColumn, names, widths, strict=True))
        is_explicit = "observation" in report.explicit_roles
        table = dict_keys.reorder_columns(table, columns, space, is_explicit)
    if width not in (space.size, space.columns):
        raise ValueError(f"an observation has {width} numbers, but here it has {space.columns}")
    if report is None:  # Release 0.1.0 read the members of a Dict in the order of their keys.
        members = sorted(dict_keys.get_members(space).items())
        sorted_widths = {path: m.size if width == space.size else m.columns for path, m in members}
        table = dict_keys.reorder_members(table, sorted_widths, space)
    _check_converted_size(len(table), spaces)
    return spaces.to_storage(table if width == space.size else space.from_columns(table))


def encode_actions(commands: NDArray[Any], spaces: Spaces) -> NDArray[Any]:
    space = spaces.action
    if commands.shape[1] != space.command_size:
        raise ValueError(
            f"an action has {commands.shape[1]} numbers, but here it has {space.command_size}"
        )
    if isinstance(space, Bins | BoxActions):
        clipped = space.bounds.clip(commands)
        tolerance = _BOUND_TOLERANCE * np.maximum(space.bounds.radius, np.abs(clipped) * 1e-3)
        for step in np.flatnonzero(~(np.abs(commands - clipped) <= tolerance).all(axis=1)):
            raise ValueError(
                f"at step {step + 1:,}, action {commands[step].tolist()} is not in "
                f"{space.describe()}; check its units, or clip it as the environment did"
            )
        return space.encode_actions(clipped, (len(clipped),))
    indices = space.index(commands)
    for step in np.flatnonzero(indices == NO_INDEX):
        command = ", ".join(f"{value:g}" for value in commands[step])
        raise ValueError(f"at step {step + 1:,}, action {space.describe_non_member(command)}")
    return indices[:, None]
