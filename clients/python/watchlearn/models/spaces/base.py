"""The interfaces of observation and action spaces, and the array checks that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from watchlearn.models.base import Count, Input, Real

MAX_MAGNITUDE = 1e38

Rows = NDArray[Any]
Float64Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Shape = tuple[int, ...]
LeafPath = tuple[str | int, ...]
ShapeField = Annotated[list[Count], Field(max_length=8)]
FiniteReal = Annotated[Real, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
IntegerDtype = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NumericDtype = Literal["float16", "float32", "float64", "bool", IntegerDtype]


class LayoutEntry(TypedDict):
    """The position of one leaf space in an encoded observation."""

    path: list[str | int]
    kind: str
    start: int
    size: int


def to_numeric_array(values: Any) -> NDArray[Any]:
    """Raises ValueError for text, None, complex numbers and ragged lists."""
    array = np.asarray(values)
    if array.dtype.kind == "O" and all(hasattr(item, "__float__") for item in array.flat):
        return array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"expected real numbers, not {values!r:.60}")
    return array


def check_shape(array: NDArray[Any], shape: Shape) -> NDArray[Any]:
    if array.shape != shape:
        raise ValueError(f"the shape should be {shape}, not {array.shape}")
    return array


class Space(Input):
    omitted_defaults: ClassVar[tuple[str, ...]] = ()
    """Fields that are serialized only if they are not at their default: 0.1.0 rejects them."""

    # A return annotation would replace the model's JSON schema.
    @model_serializer(mode="wrap")
    def _omit_defaults(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        fields = serialize(self)
        for name in self.omitted_defaults:
            if name in fields and fields[name] == type(self).model_fields[name].default:
                del fields[name]
        return fields

    def describe(self) -> str:
        """The structure and bounds, for error messages."""
        raise NotImplementedError


class ObservationSpace(Space):
    """Encodes each observation as a row of floats."""

    kind: ClassVar[str]

    @property
    def size(self) -> int:
        """The length of an observation's row."""
        raise NotImplementedError

    @property
    def encoded_dtype(self) -> Any:
        """float32, or float64 where float32 would lose information."""
        return np.float32

    def encode(self, values: Any, leading: Shape = ()) -> Rows:
        """The rows of a batch of shape `leading`. Raises ValueError or TypeError."""
        raise NotImplementedError

    def pack(self, values: Any, leading: Shape) -> bytes:
        """The rows as the step protocol transmits them."""
        return self.encode(values, leading).tobytes()

    def create_writer(self, row: Rows) -> Callable[[Any], None]:
        """A function that encodes one observation into `row`."""

        def write(observation: Any) -> None:
            row[:] = self.encode(observation)

        return write

    def iter_leaves(self, path: LeafPath = ()) -> Iterator[tuple[LeafPath, ObservationSpace]]:
        """The spaces that contain no others, in row order, each with its keys and indices."""
        yield path, self

    def leaves(self) -> Iterator[ObservationSpace]:
        return (leaf for _, leaf in self.iter_leaves())

    def locate_leaves(self) -> dict[LeafPath, tuple[ObservationSpace, slice]]:
        """Each leaf with the slice of a row that it occupies."""
        located, start = {}, 0
        for path, leaf in self.iter_leaves():
            located[path] = leaf, slice(start, start + leaf.size)
            start += leaf.size
        return located

    def get_layout(self) -> list[LayoutEntry]:
        return [
            LayoutEntry(path=list(path), kind=leaf.kind, start=span.start, size=leaf.size)
            for path, (leaf, span) in self.locate_leaves().items()
        ]

    @property
    def columns(self) -> int:
        """The column count of one observation in a log, where a discrete value takes one."""
        return self.size

    def from_columns(self, table: NDArray[Any]) -> Rows:
        return np.asarray(table, self.encoded_dtype)

    def get_replacements(self) -> Rows:
        """[input, 3]: the values for NaN, infinity and minus infinity. NaN where there is none."""
        return np.full((self.size, 3), np.nan, np.float32)


class ActionSpace(Space):
    """Converts between an environment's actions and the rows that agents work with.

    A command is an action flattened to a vector, in the environment's units.
    """

    is_continuous: ClassVar[bool]
    row_dtype: ClassVar[Any]

    @property
    def action_shape(self) -> Shape:
        raise NotImplementedError

    @property
    def row_size(self) -> int:
        raise NotImplementedError

    @property
    def command_size(self) -> int:
        raise NotImplementedError

    def to_commands(self, values: Any, leading: Shape = ()) -> Float64Array:
        """[*leading, command_size]. Raises ValueError for an action outside the space."""
        raise NotImplementedError

    def encode_actions(self, values: Any, leading: Shape = ()) -> Rows:
        """[*leading, row_size]. Raises ValueError for an action outside the space."""
        raise NotImplementedError

    def decode_actions(self, rows: Any) -> NDArray[Any]:
        """From [..., row_size] to members of the space, with its dtype and shape."""
        raise NotImplementedError

    def encode_mask(self, mask: Any) -> Mask:
        """One flag for each action index. Raises ValueError for a malformed or ambiguous mask."""
        raise NotImplementedError

    def _flatten_actions(self, values: Any, leading: Shape) -> NDArray[Any]:
        """An action has the space's shape, or is flat; one of a single number may be a scalar."""
        array, flat_shape = to_numeric_array(values), (*leading, self.command_size)
        if array.shape != flat_shape and (self.command_size, array.shape) != (1, leading):
            check_shape(array, (*leading, *self.action_shape))
        return array.reshape(flat_shape)
