"""Observation spaces of arrays and of text."""

from __future__ import annotations

import hashlib
import math
import re
import zlib
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from watchlearn.models.base import Integer
from watchlearn.models.spaces.base import (
    FiniteReal,
    ObservationSpace,
    Rows,
    Shape,
    ShapeField,
    check_shape,
    to_numeric_array,
)

MIN_IMAGE_SIDE = 16  # A dense network does better on anything smaller.
NO_INDEX = -1
DIGEST_BYTES = 8


class ImageShape(NamedTuple):
    """An array's shape as an image. The axes on either side of the plane are all channels."""

    before: int
    height: int
    width: int
    after: int


class Box(ObservationSpace):
    """An array of numbers. A value that is not finite is refused, unless it has a replacement."""

    kind: ClassVar[str] = "box"

    shape: ShapeField
    dtype: Literal["float32", "float64", "uint8"] = "float32"
    """`uint8` is for pixels, which are integers from 0 to 255."""
    nan: FiniteReal | None = None
    """The replacement for NaN."""
    posinf: FiniteReal | None = None
    """The replacement for infinity, such as a lidar's maximum range."""
    neginf: FiniteReal | None = None
    """The replacement for minus infinity."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def encoded_dtype(self) -> Any:
        return np.float64 if self.dtype == "float64" else np.float32

    @property
    def image_shape(self) -> ImageShape | None:
        shape = self.shape
        if len(shape) < (2 if self.dtype == "uint8" else 3):
            return None
        side, i = max((min(shape[i : i + 2]), -i) for i in range(len(shape) - 1))
        before, (height, width, *after) = shape[:-i], shape[-i:]
        image_shape = ImageShape(math.prod(before), height, width, math.prod(after))
        return image_shape if side >= MIN_IMAGE_SIDE else None

    def describe(self) -> str:
        if self.image_shape:
            return f"a {self.dtype} image of shape {tuple(self.shape)}"
        return f"Box{tuple(self.shape)}"

    def get_replacements(self) -> Rows:
        replacements = np.array([self.nan, self.posinf, self.neginf], self.encoded_dtype)
        return np.tile(replacements, (self.size, 1))

    def check_representable(self, array: NDArray[Any]) -> None:
        """Whether a value is finite is checked later, when replacements are applied."""
        if self.dtype == "uint8" and array.dtype != np.uint8:
            is_invalid = np.isfinite(array) & (array != np.rint(array).clip(0, 255))
            if is_invalid.any():
                value = array[is_invalid][0]
                raise ValueError(f"uint8 values should be whole numbers from 0 to 255, not {value}")
        elif self.dtype == "float64" and array.dtype.kind in "iu" and array.itemsize == 8:
            with np.errstate(invalid="ignore"):
                is_rounded = array.astype(np.float64).astype(array.dtype) != array
            if is_rounded.any():
                raise ValueError(f"{self.dtype} cannot hold the integer {array[is_rounded][0]}")

    def from_columns(self, table: NDArray[Any]) -> Rows:
        self.check_representable(table)
        with np.errstate(over="ignore"):  # The resulting infinity is refused or replaced later.
            return table.astype(self.encoded_dtype, copy=False)

    def encode(self, values: Any, leading: Shape = ()) -> Rows:
        array = check_shape(to_numeric_array(values), (*leading, *self.shape))
        return self.from_columns(array).reshape(*leading, self.size)

    def pack(self, values: Any, leading: Shape) -> bytes:
        if (
            type(values) is np.ndarray
            and values.dtype == _UNCONVERTED_DTYPES[self.dtype]
            and values.shape == (*leading, *self.shape)
            and self.dtype != "uint8"
        ):
            return values.tobytes()
        return super().pack(values, leading)

    def create_writer(self, row: Rows) -> Callable[[Any], None]:
        shape, dtype, ndarray = tuple(self.shape), _UNCONVERTED_DTYPES[self.dtype], np.ndarray
        view = row.reshape(shape)

        def write(observation: Any) -> None:
            is_array = type(observation) is ndarray
            if is_array and observation.dtype is dtype and observation.shape == shape:
                view[...] = observation
            else:
                row[:] = self.encode(observation)

        return write


# An array of its Box's own dtype and shape needs no further validation.
_UNCONVERTED_DTYPES = {name: np.dtype(name) for name in ("float32", "float64", "uint8")}


class Text(ObservationSpace):
    """A string, such as MiniGrid's mission: a bag of its words, followed by its bytes."""

    kind: ClassVar[str] = "text"
    omitted_defaults = ("length",)

    words: Annotated[Integer, Field(ge=1, le=10_000)] = 64
    """Each word is hashed to one of this many inputs."""
    length: Annotated[Integer, Field(ge=1, le=10_000)] | None = None
    """This many UTF-8 bytes follow as bits, and then a digest of any remainder.

    Without it there is only the bag of words, which loses their order.
    """

    @property
    def size(self) -> int:
        return self.words + (8 * (self.length + DIGEST_BYTES) if self.length else 0)

    def describe(self) -> str:
        return "Text"

    def encode(self, values: Any, leading: Shape = ()) -> Rows:
        rows = np.zeros((math.prod(leading), self.size), np.float32)
        texts = check_shape(np.asarray(values, object), leading)
        for row, text in zip(rows, texts.flat, strict=True):
            if not isinstance(text, str):
                raise ValueError(f"expected a string, not {text!r:.60}")
            for word in re.findall(r"\w+", text.casefold()):
                row[zlib.crc32(word.encode()) % self.words] = 1
            if self.length:
                row[self.words :] = _encode_bits(text, self.length)
        return rows.reshape(*leading, self.size)


def _encode_bits(text: str, length: int) -> NDArray[np.uint8]:
    encoded = text.encode(errors="surrogatepass")
    prefix, remainder = encoded[:length], encoded[length:]
    codes = np.zeros(length + DIGEST_BYTES, np.uint8)
    # UTF-8 never contains 255, so adding 1 keeps every byte distinct from the padding.
    codes[: len(prefix)] = np.frombuffer(prefix, np.uint8) + 1
    if remainder:
        codes[length:] = list(hashlib.sha256(remainder).digest()[:DIGEST_BYTES])
    return np.unpackbits(codes)
