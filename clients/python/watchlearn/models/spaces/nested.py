"""Observation spaces that contain others. The rows of their members are concatenated."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Discriminator, Field, Tag, model_validator

from watchlearn.models.spaces.base import LeafPath, ObservationSpace, Rows, Shape
from watchlearn.models.spaces.discrete import Discrete, MultiDiscrete
from watchlearn.models.spaces.simple import Box, Text


class NestedSpace(ObservationSpace):
    def get_members(self) -> dict[Any, ObservationSpace]:
        """By key or index, in row order."""
        raise NotImplementedError

    def iter_leaves(self, path: LeafPath = ()) -> Iterator[tuple[LeafPath, ObservationSpace]]:
        for key, member in self.get_members().items():
            yield from member.iter_leaves((*path, key))

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves())

    @property
    def encoded_dtype(self) -> Any:
        is_double = any(leaf.encoded_dtype is np.float64 for leaf in self.leaves())
        return np.float64 if is_double else np.float32

    @property
    def columns(self) -> int:
        return sum(leaf.columns for leaf in self.leaves())

    def from_columns(self, table: NDArray[Any]) -> Rows:
        leaves = list(self.leaves())
        parts = np.hsplit(table, np.cumsum([leaf.columns for leaf in leaves])[:-1])
        return np.hstack([leaf.from_columns(p) for leaf, p in zip(leaves, parts, strict=True)])

    def get_replacements(self) -> Rows:
        return np.vstack([leaf.get_replacements() for leaf in self.leaves()])

    def encode(self, values: Any, leading: Shape = ()) -> Rows:
        """A batch is a list of observations or, as in Gymnasium, one batch for each member."""
        if leading and isinstance(values, list):
            if len(values) != leading[0]:
                raise ValueError(f"there should be {leading[0]} observations, not {len(values)}")
            rows = [self.encode(value, leading[1:]) for value in values]
            return np.array(rows, self.encoded_dtype).reshape(*leading, self.size)
        members = self.get_members()
        keys = values.keys() if isinstance(values, Mapping) else range(len(values))
        if set(keys) != members.keys():
            raise ValueError(f"the parts should be {list(members)}, not {list(keys)}")
        rows = []
        for key, member in members.items():
            try:
                rows.append(member.encode(values[key], leading))
            except ValueError as error:
                raise ValueError(f"in {key!r}, {error}") from None
        return np.concatenate(rows, axis=-1)


class Dict(NestedSpace):
    """Members by name."""

    omitted_defaults = ("order",)

    keys: Annotated[dict[str, Observation], Field(min_length=1, max_length=1000)]
    order: list[str] | None = None
    """The keys in the order that their rows are concatenated. The default is sorted order."""

    @model_validator(mode="after")
    def _check_order(self) -> Dict:
        if self.order is not None and sorted(self.order) != sorted(self.keys):
            raise ValueError(f"order should list each of {sorted(self.keys)} once")
        return self

    def get_members(self) -> dict[Any, ObservationSpace]:
        return {key: self.keys[key] for key in self.order or sorted(self.keys)}

    def describe(self) -> str:
        return f"a Dict with keys {sorted(self.keys)}"


class Tuple(NestedSpace):
    items: Annotated[list[Observation], Field(min_length=1, max_length=1000)]

    def get_members(self) -> dict[Any, ObservationSpace]:
        return dict(enumerate(self.items))

    def describe(self) -> str:
        return f"a Tuple of {len(self.items)}"


def create_discriminator(*fields: str) -> Discriminator:
    """Selects by the first of `fields` that a space has. The last is the default."""

    def get_tag(space: Any) -> str:
        names = space if isinstance(space, dict) else getattr(type(space), "model_fields", ())
        return "<<" + next((field for field in fields if field in names), fields[-1])

    return Discriminator(get_tag)


Observation = Annotated[
    Annotated[Discrete, Tag("<<n")]
    | Annotated[MultiDiscrete, Tag("<<nvec")]
    | Annotated[Text, Tag("<<words")]
    | Annotated[Dict, Tag("<<keys")]
    | Annotated[Tuple, Tag("<<items")]
    | Annotated[Box, Tag("<<shape")],
    create_discriminator("n", "nvec", "words", "keys", "items", "shape"),
]
