"""The copy of a dense policy that an agent file holds, read and computed with NumPy alone.

The file is in the safetensors format: the header's length, a JSON header, and the arrays' bytes.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from watchlearn.errors import InvalidInput
from watchlearn.models.spaces import Spaces

PREFIX = "dense policy "  # Of the arrays' names. No field of a struct has a space in its name.
_DTYPES = {"U8": "u1", "BOOL": "?", "F32": "<f4", "F64": "<f8"}
_LENGTH_BYTES = 8
_ZERO = np.zeros((), np.float32)  # An array is a faster operand than a number.

Arrays = dict[str, NDArray[Any]]


def read_arrays(file: bytes, prefix: str) -> Arrays:
    """The arrays whose names have `prefix`, by their names without it."""
    try:
        start = _LENGTH_BYTES + int.from_bytes(file[:_LENGTH_BYTES], "little")
        arrays = {}
        for name, entry in json.loads(file[_LENGTH_BYTES:start]).items():
            if name.startswith(prefix):
                first, end = entry["data_offsets"]
                array = np.frombuffer(file[start + first : start + end], _DTYPES[entry["dtype"]])
                arrays[name.removeprefix(prefix)] = array.reshape(entry["shape"])
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidInput(f"not a watchlearn file, or a damaged one ({error})") from None
    return arrays


class DenseNetwork:
    """A ReLU multilayer perceptron over standardised inputs."""

    def __init__(self, arrays: Arrays, spaces: Spaces) -> None:
        try:
            self._shift, self._scale = arrays["shift"], arrays["scale"]
            self._high = np.full_like(self._shift, arrays["limit"].item())
            self._low = -self._high
            self._rms_epsilon = arrays["rms_epsilon"].item()  # Zero without RMS normalisation.
            self.is_squashed = bool(arrays["is_squashed"].item())
            layer_count = len({name.partition(".")[2] for name in arrays if "." in name})
            *self._hidden_layers, self._output_layer = (
                (arrays[f"weights.{index}"], arrays[f"biases.{index}"])
                for index in range(layer_count)
            )
            (output_size,) = self.compute_outputs(np.zeros(spaces.observation.size)).shape
            if output_size < (spaces.action.n or spaces.action.row_size):
                raise ValueError(f"it has too few outputs: {output_size}")
        except (KeyError, ValueError) as error:
            raise InvalidInput(f"the saved policy is damaged ({error})") from None

    def compute_outputs(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        x = rows - self._shift
        x *= self._scale
        np.minimum(x, self._high, out=x)
        x = np.maximum(x, self._low, out=x).astype(np.float32, copy=False)
        for weights, biases in self._hidden_layers:
            x = x.dot(weights)
            x += biases
            if self._rms_epsilon:
                x /= np.sqrt(np.square(x).mean(-1, keepdims=True) + self._rms_epsilon)
            np.maximum(x, _ZERO, out=x)
        weights, biases = self._output_layer
        outputs: NDArray[np.float32] = x.dot(weights) + biases
        return outputs
