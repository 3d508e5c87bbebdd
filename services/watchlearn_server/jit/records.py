"""Mutable records of scalars, and the arrays that compiled code works on."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self, cast, dataclass_transform, get_type_hints

import numpy as np
from numpy.typing import NDArray

from watchlearn_server.jit.binding import inline
from watchlearn_server.state_tree import STORED_NAMES

type Array = NDArray[Any]  # Observations and actions, whose dtypes depend on the spaces.
type FloatArray = NDArray[np.float32]
type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]

_CACHE_LINE_BYTES = 64


class RecordArray[Row](Protocol):
    def __getitem__(self, index: int | tuple[int, int]) -> Row: ...
    def __iter__(self) -> Iterator[Row]: ...
    def __len__(self) -> int: ...


class _Field(NamedTuple):
    stored_name: str
    default: float


def stored_as(stored_name: str, default: float = 0) -> Any:
    """Gives a field of a `Record` a name in checkpoints that does not change when it is renamed."""
    return _Field(stored_name, default)


@dataclass_transform(kw_only_default=True)
class Record:
    """Declared like a dataclass, and built as a NumPy record, which compiled code can modify."""

    def __new__(cls, **values: Any) -> Self:
        return cls.create_array(1, **values)[0]

    @classmethod
    def create_array(cls, shape: int | tuple[int, int], **values: Any) -> RecordArray[Self]:
        dtype, defaults = _inspect_record(cast(Any, cls))
        rows = np.zeros(shape, dtype)
        for name, value in (defaults | values).items():
            if value:  # Untouched zeros take no memory.
                rows[name] = value
        return cast(RecordArray[Self], rows.view(np.recarray))


@functools.cache
def _inspect_record(cls: Any) -> tuple[np.dtype[np.void], dict[str, float]]:
    """Returns the dtype, with the stored names as its metadata, and the default values."""
    field_types = get_type_hints(cls)
    if reserved := field_types.keys() & dir(np.record):
        raise TypeError(f"{cls.__name__}: NumPy's attributes would hide the fields {reserved}")
    declared = {name: getattr(cls, name, 0) for name in field_types}
    fields = {
        name: value if isinstance(value, _Field) else _Field(name, value)
        for name, value in declared.items()
    }
    metadata = {STORED_NAMES: {name: field.stored_name for name, field in fields.items()}}
    dtype = np.dtype(list(field_types.items()), align=True, metadata=metadata)
    return dtype, {name: field.default for name, field in fields.items()}


def allocate_aligned(*shape: int) -> FloatArray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape)
    buffer = np.zeros(size + _CACHE_LINE_BYTES // 4, np.float32)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // 4
    return buffer[start : start + size].reshape(shape)


@inline
def copy_into(source: Array, destination: Array) -> None:
    """destination[: len(source)] = source, for which Numba would allocate a temporary array."""
    for i in range(len(source)):
        destination[i] = source[i]
