"""The codec for observations, actions and masks that every part of the product shares."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from pydantic import Tag, TypeAdapter, model_validator

from watchlearn.errors import InvalidInput
from watchlearn.models.base import Input, parse
from watchlearn.models.spaces import compatibility, conversion
from watchlearn.models.spaces.base import Rows
from watchlearn.models.spaces.continuous import BoxActions
from watchlearn.models.spaces.discrete import Bins, Discrete, DiscreteActions, MultiDiscrete
from watchlearn.models.spaces.nested import Dict, Observation, Tuple, create_discriminator
from watchlearn.models.spaces.simple import Box, ImageShape, Text

__all__ = [
    "Bins",
    "Box",
    "BoxActions",
    "Dict",
    "Discrete",
    "DiscreteActions",
    "MultiDiscrete",
    "Spaces",
    "Text",
    "Tuple",
]

MAX_OBSERVATION_SIZE = 1_000_000
MAX_ACTIONS = 10_000
MASK_KEYS = ("action_mask", "action_masks")

Action = Annotated[
    Annotated[MultiDiscrete, Tag("<<nvec")]
    | Annotated[Bins, Tag("<<bins")]
    | Annotated[BoxActions, Tag("<<low")]
    | Annotated[Discrete, Tag("<<n")],
    create_discriminator("nvec", "bins", "low", "n"),
]


class Spaces(Input):
    observation: Observation
    action: Action

    @model_validator(mode="after")
    def _check_limits(self) -> Spaces:
        inputs, actions = self.sizes
        if inputs > MAX_OBSERVATION_SIZE:
            raise ValueError(f"{inputs:,} inputs is past the limit, {MAX_OBSERVATION_SIZE:,}")
        if actions > MAX_ACTIONS:
            raise ValueError(f"there are more actions than the limit, {MAX_ACTIONS:,}")
        return self

    @property
    def sizes(self) -> tuple[int, int]:
        """The input count and the action count, which is 0 for continuous actions."""
        return self.observation.size, self.action.n

    @property
    def wire_actions(self) -> Discrete:
        """Discrete actions as the step protocol numbers them."""
        return Discrete(n=self.action.n, start=self.action.start)

    @property
    def mask_key(self) -> str | None:
        """The key of the action mask, if the observation is a Dict that contains one."""
        if self.action.is_continuous or not isinstance(self.observation, Dict):
            return None
        return next((key for key in MASK_KEYS if key in self.observation.keys), None)

    def list_images(self) -> list[tuple[int, ImageShape, bool]]:
        """For each image in a row: its start index, its shape, and whether it is uint8."""
        return [
            (span.start, leaf.image_shape, leaf.dtype == "uint8")
            for leaf, span in self.observation.locate_leaves().values()
            if isinstance(leaf, Box) and leaf.image_shape
        ]

    @property
    def observation_dtype(self) -> Any:
        """The dtype of encoded rows: float32, or float64 where float32 would lose information."""
        return self.observation.encoded_dtype

    @property
    def storage(self) -> Any:
        """The dtype of stored rows: uint8 if there are images and every Box is uint8."""
        boxes = [leaf for leaf in self.observation.leaves() if isinstance(leaf, Box)]
        is_uint8 = self.list_images() and all(box.dtype == "uint8" for box in boxes)
        return np.uint8 if is_uint8 else self.observation_dtype

    @property
    def row_bytes(self) -> int:
        return int(np.dtype(self.storage).itemsize) * self.observation.size

    def to_storage(self, rows: Rows) -> Rows:
        """Encoded rows as `storage`. Raises ValueError for a value that its Box cannot hold."""
        for leaf, span in self.observation.locate_leaves().values():
            if isinstance(leaf, Box):
                leaf.check_representable(rows[..., span])
        with np.errstate(invalid="ignore", over="ignore"):
            stored = rows.astype(self.storage, copy=False)
        if stored is not rows and stored.dtype == np.uint8 and not np.array_equal(stored, rows):
            raise ValueError("pixels should be whole numbers from 0 to 255")
        return stored

    def convert_rows(self, rows: Rows, source_spaces: Spaces) -> Rows:
        """Rows that `source_spaces` encoded, in our layout and `storage`. Raises ValueError."""
        source = source_spaces.observation
        return self.to_storage(compatibility.rearrange_rows(rows, source, self.observation))

    def check_teacher_spaces(self, other: Spaces, field: str, owner: str) -> None:
        """For steps that arrive later, and so cannot be refused one by one."""
        self.check_compatible(other, field, owner)
        if self.storage == np.uint8 and other.storage != np.uint8:
            raise InvalidInput.at(field, f"uint8 inputs cannot hold the float values of {owner}")

    def has_same_encoding(self, other: Spaces) -> bool:
        """Whether the rows of a compatible space need no conversion."""
        ours, theirs = self.observation, other.observation
        return self.observation_dtype == other.observation_dtype and (
            ours.get_layout() == theirs.get_layout()
            or compatibility.is_flattening_of(ours, theirs)
            or compatibility.is_flattening_of(theirs, ours)
        )

    def widen_actions_to(self, other: Spaces) -> Spaces:
        """These spaces with the action bounds of `other`, if those contain ours.

        A policy can act in such an environment: a clone's bounds may be the range of its log.
        """
        ours, theirs = self.action, other.action
        if not (isinstance(ours, Bins | BoxActions) and isinstance(theirs, Bins | BoxActions)):
            return self
        if ours.command_size != theirs.command_size or not theirs.bounds.contains(ours.bounds):
            return self
        fields = ours.model_dump() | {"low": theirs.low, "high": theirs.high, "dtype": theirs.dtype}
        return Spaces.model_validate({"observation": self.observation, "action": fields})

    def check_compatible(self, other: Spaces, field: str, whose: str) -> None:
        """Refuse `other`, which belongs to `whose`, unless it has our structure and bounds.

        Compatible spaces can still encode differently: see `convert_rows`.
        """
        differences = [
            compatibility.find_observation_difference(self.observation, other.observation),
            compatibility.find_action_difference(self.action, other.action),
        ]
        if not any(differences):
            return
        summary = f"{whose} has other spaces"
        if self.sizes != other.sizes and self.action.n and other.action.n:
            summary = (
                f"{whose} has {other.observation.size} inputs and {other.action.n} actions, "
                f"but here there are {self.observation.size} and {self.action.n}"
            )
        raise InvalidInput.at(field, f"{summary}: {'; '.join(filter(None, differences))}")


def as_spaces(observation: Any, action: Any, field: str = "", bins: Any = None) -> Spaces:
    """Accepts Gymnasium's spaces, ours, or integers: a vector's length and an action count."""
    fields = {
        "observation": conversion.describe_observation_space(
            observation, field or "observation_space"
        ),
        "action": conversion.describe_action_space(action, bins, field or "action_space"),
    }
    return parse(TypeAdapter(Spaces), fields, field or "spaces")
