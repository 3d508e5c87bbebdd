"""A trained policy as a Python object, with no service."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from watchlearn.dense_policy import PREFIX, DenseNetwork, read_arrays
from watchlearn.errors import InvalidInput
from watchlearn.models.resources import AgentDescription
from watchlearn.models.spaces import DiscreteActions
from watchlearn.models.spaces.base import Mask, ObservationSpace, Rows, Shape
from watchlearn.models.spaces.nested import NestedSpace
from watchlearn.output_directory import translate_write_errors
from watchlearn.paths import read_file

_NON_FINITE_TESTS = np.isnan, np.isposinf, np.isneginf


class PolicyNetwork(Protocol):
    @property
    def is_squashed(self) -> bool:
        """Whether tanh, and not clipping, bounds continuous actions."""

    def compute_outputs(self, rows: Rows) -> NDArray[np.float32]:
        """From encoded observations [..., input] to [..., output]."""


def load_policy(
    path: str | os.PathLike[str], *, feature_extractor: Callable[..., Any] | None = None
) -> Policy:
    """Load the policy of an agent file. Pass `feature_extractor` again if its run had one."""
    file = read_file(path)
    network: PolicyNetwork
    if arrays := read_arrays(file, PREFIX):
        description = _read_description(file)
        network = DenseNetwork(arrays, description.spaces)
    else:
        from watchlearn.engine import load_policy_network

        description, network = load_policy_network(file, feature_extractor)
    return Policy(description, network, file, feature_extractor)


def _read_description(file: bytes) -> AgentDescription:
    try:
        return AgentDescription.model_validate_json(read_arrays(file, "description")[""].tobytes())
    except (KeyError, ValidationError):
        raise InvalidInput("the file does not describe a watchlearn agent") from None


class Policy:
    """The deterministic policy that evaluation uses, with its observation scaling."""

    def __init__(
        self,
        description: AgentDescription,
        network: PolicyNetwork,
        file: bytes,
        feature_extractor: Callable[..., Any] | None,
    ) -> None:
        self.description = description
        """The agent's `settings`, `spaces`, `seed`, `steps` and `env`."""
        self._network, self._file, self._feature_extractor = network, file, feature_extractor
        spaces = description.spaces
        self._observation_space, self._action_space = spaces.observation, spaces.action
        self._mask_key, self._action_count = spaces.mask_key, spaces.action.n
        if isinstance(spaces.action, DiscreteActions):
            self._actions = spaces.action.list_actions()

    def __repr__(self) -> str:
        description = self.description
        return (
            f"<Policy {description.settings.algorithm}, {description.steps:,} steps: "
            f"{self._observation_space.describe()} to {self._action_space.describe()}>"
        )

    def predict(self, observation: Any, mask: Any = None) -> Any:
        """Return the action for one observation, or an array of actions for a batch.

        `mask` has the allowed actions, in any form that an environment may give them. For a batch
        it has one mask for each observation. A mask inside the observation applies too.
        """
        rows = self._encode_observations(observation)
        outputs = self._network.compute_outputs(rows)
        if not self._action_count:
            if mask is not None:
                raise InvalidInput.at("mask", "the actions are continuous, so they take no mask")
            scaled = outputs[..., : self._action_space.row_size]
            return self._action_space.decode_actions(
                np.tanh(scaled) if self._network.is_squashed else scaled
            )
        values = outputs[..., : self._action_count]
        if mask is not None or self._mask_key:
            is_allowed = self._combine_masks(observation, mask, rows.shape[:-1])
            values = np.where(is_allowed, values, -np.inf)
        actions = self._actions[values.argmax(-1)]
        return actions.copy() if actions.ndim else actions

    def export(self, file: str | os.PathLike[str]) -> Path:
        """Write the policy as ONNX, with the observation scaling inside."""
        from watchlearn.engine import export_policy

        content = export_policy(self._file, self._feature_extractor)
        with translate_write_errors(file):
            Path(file).write_bytes(content)
        return Path(file)

    def _encode_observations(self, observation: Any) -> Rows:
        space = self._observation_space
        try:
            rows = space.encode(observation)
        except (TypeError, ValueError) as error:
            try:
                rows = space.encode(observation, (_get_batch_size(space, observation),))
            except (LookupError, TypeError, ValueError) as batch_error:
                raise InvalidInput.at(
                    "observation",
                    f"expected {space.describe()}, or a batch of them. As one observation: "
                    f"{error}. As a batch: {batch_error}",
                ) from None
        return rows if np.isfinite(rows).all() else self._replace_non_finite(rows)

    def _replace_non_finite(self, rows: Rows) -> Rows:
        replacements = self._observation_space.get_replacements().T
        replaced: Rows = np.select(
            [test(rows) for test in _NON_FINITE_TESTS], list(replacements), rows
        )
        for index in np.argwhere(~np.isfinite(replaced)):
            message = f"input {index[-1]} is {rows[tuple(index)]}, and should be finite"
            raise InvalidInput.at("observation", message)
        return replaced

    def _combine_masks(self, observation: Any, mask: Any, leading: Shape) -> Mask:
        is_allowed = np.ones((*leading, self._action_count), np.bool_)
        if key := self._mask_key:
            is_list = isinstance(observation, list)
            own_mask = [each[key] for each in observation] if is_list else observation[key]
            is_allowed = self._encode_masks(own_mask, leading, f"observation.{key}")
            is_allowed |= ~is_allowed.any(-1, keepdims=True)  # A terminal state may allow nothing.
        if mask is not None:
            is_allowed &= self._encode_masks(mask, leading, "mask")
        if not is_allowed.any(-1).all():
            raise InvalidInput.at("mask", "it allows no action")
        return is_allowed

    def _encode_masks(self, masks: Any, leading: Shape, field: str) -> Mask:
        try:
            if leading and len(masks) != leading[0]:
                raise ValueError(f"a batch of {leading[0]} needs as many masks, not {len(masks)}")
            flags = [
                self._action_space.encode_mask(each) for each in (masks if leading else [masks])
            ]
        except (TypeError, ValueError) as error:
            raise InvalidInput.at(field, str(error)) from None
        return np.array(flags, np.bool_).reshape(*leading, self._action_count)


def _get_batch_size(space: ObservationSpace, batch: Any) -> int:
    """A batch is a list of observations or, as in Gymnasium, one batch for each member."""
    if isinstance(space, NestedSpace) and isinstance(batch, Mapping | tuple):
        key, member = next(iter(space.get_members().items()))
        return _get_batch_size(member, batch[key])
    return len(batch)
