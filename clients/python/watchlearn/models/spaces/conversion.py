"""Descriptions of Gymnasium's spaces, made without importing Gymnasium."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from watchlearn.errors import InvalidInput
from watchlearn.models.spaces.base import MAX_MAGNITUDE, Space
from watchlearn.models.spaces.continuous import BoxActions
from watchlearn.models.spaces.simple import Box, Text

MAX_FLOAT32_INTEGER = 2**24
MAX_TEXT_LENGTH = 256  # In bytes. Anything beyond it is represented by a digest.


def get_class_names(value: Any) -> set[str]:
    """The names of its class and of all its base classes."""
    return {cls.__name__ for cls in type(value).__mro__}


def describe_observation_space(space: Any, field: str) -> dict[str, Any]:
    class_names = get_class_names(space)
    if isinstance(space, Space):
        return space.model_dump()
    if isinstance(space, int):
        return {"shape": [space]}
    if class_names & {"Discrete", "MultiDiscrete"}:
        return _describe_integers(space)
    if class_names & {"Box", "MultiBinary"}:
        return Box.model_construct(shape=list(space.shape), dtype=_select_dtype(space)).model_dump()
    if class_names & {"Text", "MissionSpace"}:
        return Text(length=min(max(_get_text_length(space), 1), MAX_TEXT_LENGTH)).model_dump()
    if "Dict" in class_names:
        keys = {key: describe_observation_space(each, field) for key, each in space.spaces.items()}
        is_sorted = list(keys) == sorted(keys, key=str)
        return {"keys": keys} if is_sorted else {"keys": keys, "order": list(keys)}
    if "Tuple" in class_names:
        return {"items": [describe_observation_space(each, field) for each in space.spaces]}
    message = f"an observation needs a fixed size, and {space} has none; pad it in a wrapper"
    raise InvalidInput.at(field, message)


def _describe_integers(space: Any) -> dict[str, Any]:
    if "Discrete" in get_class_names(space):
        return {"n": int(space.n), "start": int(space.start)}
    nvec, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
    return {"nvec": nvec, "starts": starts, "shape": list(space.shape)}


def _select_dtype(space: Any) -> Any:
    if space.dtype == np.uint8 or "MultiBinary" in get_class_names(space):
        is_image = Box.model_construct(shape=list(space.shape), dtype="uint8").image_shape
        # Small integers on a grid are categories, which must not be scaled like pixels.
        return "float32" if is_image and np.max(getattr(space, "high", 1)) < 255 else "uint8"
    if space.dtype.kind == "f":
        return "float64" if space.dtype.itemsize > 4 else "float32"
    magnitude = max(-int(space.low.min(initial=0)), int(space.high.max(initial=0)))
    return "float64" if magnitude > MAX_FLOAT32_INTEGER else "float32"


def _get_text_length(space: Any) -> int:
    """The length in bytes of the longest string that the space declares."""
    class_names = get_class_names(space)
    if "Text" in class_names:
        widths = (len(char.encode(errors="surrogatepass")) for char in space.character_set)
        return int(space.max_length) * max(widths, default=1)
    if "BabyAIMissionSpace" in class_names:  # It declares one mission, and accepts any.
        return MAX_TEXT_LENGTH
    longest = [
        max(options, key=lambda x: len(str(x))) for options in space.ordered_placeholders or ()
    ]
    return len(space.mission_func(*longest).encode())


def describe_action_space(space: Any, bins: Any, field: str) -> dict[str, Any]:
    class_names = set() if isinstance(space, Space) else get_class_names(space)
    if "Box" in class_names or isinstance(space, BoxActions):
        fields = space.model_dump() if isinstance(space, Space) else _describe_box(space, field)
        if bins is not None:
            fields["bins"] = bins if isinstance(bins, list) else [bins] * len(fields["low"])
        return fields
    if bins is not None:
        raise InvalidInput.at(field, f"bins is for Box actions, and these are {space}")
    if isinstance(space, Space):
        return space.model_dump()
    if isinstance(space, int):
        return {"n": space}
    if "MultiBinary" in class_names:
        return {"nvec": [2] * math.prod(space.shape), "shape": list(space.shape), "dtype": "int8"}
    if class_names & {"Discrete", "MultiDiscrete"}:
        return _describe_integers(space) | {"dtype": space.dtype.name}
    message = f"actions must be Discrete, MultiDiscrete, MultiBinary or Box, not {space}"
    raise InvalidInput.at(field, message)


def _describe_box(space: Any, field: str) -> dict[str, Any]:
    magnitudes = np.abs(np.array([space.low, space.high], np.float64))
    if not (space.is_bounded() and (magnitudes <= MAX_MAGNITUDE).all()):
        raise InvalidInput.at(
            field,
            f"continuous actions need finite bounds, and {space} has none; "
            "give the action space the limits of its actuators",
        )
    return {
        "low": _round_bound(space.low, math.inf),
        "high": _round_bound(space.high, -math.inf),
        "shape": list(space.shape),
        "dtype": space.dtype.name if space.dtype.itemsize <= 8 else "float64",
    }


def _round_bound(bound: NDArray[Any], inward: float) -> list[float]:
    """As floats. A 64-bit integer that no float equals is rounded towards `inward`."""
    rounded = []
    for value in bound.ravel().tolist():
        is_outside = float(value) < value if inward > 0 else float(value) > value
        rounded.append(math.nextafter(float(value), inward) if is_outside else float(value))
    return rounded
