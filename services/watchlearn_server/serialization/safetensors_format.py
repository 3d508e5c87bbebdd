"""The safetensors format: the header's length, a JSON header, and the arrays' bytes.

The library holds the GIL while it copies a whole file, which stops every other stream of a control
server, and a worker's lease renewals. These functions let other threads run.
"""

import io
import json
from typing import Any

import numpy as np

from watchlearn_server.state_tree import NamedArrays

MAX_HEADER_BYTES = 100_000_000  # The library's limit.
_LENGTH_BYTES = _ALIGNMENT = 8
_BLOCK_BYTES = 256 * 1024
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def encode_file(arrays: NamedArrays) -> bytes:
    header, contents, position = {}, [], 0
    # Wider elements come first, so that every array is aligned.
    for name in sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)):
        array = np.asarray(arrays[name], arrays[name].dtype.newbyteorder("<"), order="C")
        if array.dtype not in _DTYPE_NAMES:
            raise TypeError(f"array {name!r} has dtype {array.dtype}, which cannot be saved")
        header[name] = {
            "dtype": _DTYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": (position, position + array.nbytes),
        }
        contents.append(array.reshape(-1).view(np.uint8).data)
        position += array.nbytes
    header_json = json.dumps(header, separators=(",", ":")).encode()
    header_json += b" " * (-len(header_json) % _ALIGNMENT)
    _check_header_size(len(header_json))
    file = io.BytesIO()
    file.write(len(header_json).to_bytes(_LENGTH_BYTES, "little") + header_json)
    for content in contents:
        for start in range(0, len(content), _BLOCK_BYTES):
            file.write(content[start : start + _BLOCK_BYTES])
    return file.getvalue()


def decode_file(file: bytes) -> NamedArrays:
    """Raise ValueError unless the arrays cover the file exactly, with no gap or overlap."""
    header_size = int.from_bytes(file[:_LENGTH_BYTES], "little")
    _check_header_size(header_size)
    arrays, data_start, position = {}, _LENGTH_BYTES + header_size, 0
    try:
        header = json.loads(file[_LENGTH_BYTES:data_start])
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            view = np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], file, data_start + position)
            if entry["data_offsets"] != [position, position + view.nbytes]:
                raise ValueError(f"array {name!r} has invalid data_offsets")
            arrays[name] = view.copy()
            position += view.nbytes
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"its header is invalid: {error}") from None
    if data_start + position != len(file):
        raise ValueError(f"it has {len(file):,} bytes, not {data_start + position:,}")
    return arrays


def _check_header_size(byte_count: int) -> None:
    if byte_count > MAX_HEADER_BYTES:
        raise ValueError(f"its header has over {MAX_HEADER_BYTES:,} bytes")
