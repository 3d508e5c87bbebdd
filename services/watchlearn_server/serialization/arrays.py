"""Named arrays as a safetensors file with a format version. Nothing is ever pickled."""

import numpy as np
from numpy.typing import NDArray

from watchlearn.errors import InvalidInput
from watchlearn_server.serialization import safetensors_format
from watchlearn_server.state_tree import NamedArrays

FORMAT_VERSION = 3
OLDEST_FORMAT_VERSION = 2


def encode_arrays(arrays: NamedArrays) -> bytes:
    return safetensors_format.encode_file(arrays | {"format_version": np.array([FORMAT_VERSION])})


def decode_with_version(file: bytes) -> tuple[NamedArrays, int]:
    try:
        arrays = safetensors_format.decode_file(file)
        version = int(arrays.pop("format_version")[0])
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise InvalidInput(f"not a watchlearn file, or a damaged one ({error})") from None
    if not OLDEST_FORMAT_VERSION <= version <= FORMAT_VERSION:
        raise InvalidInput(
            f"the file has format {version}, and this watchlearn reads {OLDEST_FORMAT_VERSION} to "
            f"{FORMAT_VERSION}" + ("; upgrade watchlearn" if version > FORMAT_VERSION else "")
        )
    return arrays, version


def decode_arrays(file: bytes) -> NamedArrays:
    """For datasets and trial tables, whose arrays are the same in every format."""
    return decode_with_version(file)[0]


def encode_text(text: str) -> NDArray[np.uint8]:
    return np.frombuffer(text.encode(), np.uint8)


def add_prefix(prefix: str, arrays: NamedArrays) -> NamedArrays:
    return {prefix + name: array for name, array in arrays.items()}


def pop_prefixed(prefix: str, arrays: NamedArrays) -> NamedArrays:
    """Removes the arrays whose names have this prefix, and returns them without it."""
    names = [name for name in arrays if name.startswith(prefix)]
    return {name.removeprefix(prefix): arrays.pop(name) for name in names}
