"""Observation standardisation by a running mean and standard deviation."""

import math
from typing import Any, NamedTuple

import numpy as np

from watchlearn.models.spaces import Spaces
from watchlearn_server.jit import (
    Array,
    FloatArray,
    Record,
    RecordArray,
    copy_into,
    jit_struct,
    stored_as,
)
from watchlearn_server.state_tree import State

EPSILON = 1e-8
CLIP_DEVIATIONS = 5.0


@jit_struct
class Normalizer(NamedTuple):
    """z = clip((x - shift) * scale, -limit, limit)"""

    shift: Array  # In the observations' dtype, so that float64 keeps small differences.
    scale: FloatArray
    limit: float

    @staticmethod
    def create(spaces: Spaces, is_clipped: bool) -> Normalizer:
        size = spaces.observation.size
        limit = CLIP_DEVIATIONS if is_clipped else np.inf
        return Normalizer(
            np.zeros(size, spaces.observation_dtype), np.ones(size, np.float32), limit
        )

    def get_state(self) -> State:
        return {"shift": self.shift, "scale": self.scale}

    def create_copy(self) -> Normalizer:
        return Normalizer(self.shift.copy(), self.scale.copy(), self.limit)

    def copy_from(self, source: Any) -> None:
        copy_into(source.shift, self.shift)
        copy_into(source.scale, self.scale)


class Moment(Record):
    sample_count: int = stored_as("samples")
    average: float = stored_as("average")
    squared_deviations: float = stored_as("squares")  # Their sum.


@jit_struct
class RunningMoments(NamedTuple):
    """The mean and variance of each feature, by Welford's algorithm."""

    features: RecordArray[Moment]

    @staticmethod
    def create(size: int) -> RunningMoments:
        return RunningMoments(Moment.create_array(size))

    def get_state(self) -> State:
        return {"features": self.features}

    def add(self, observation: Array) -> None:
        for i in range(len(observation)):
            feature = self.features[i]
            feature.sample_count += 1
            deviation = observation[i] - feature.average
            feature.average += deviation / feature.sample_count
            feature.squared_deviations += deviation * (observation[i] - feature.average)

    def write_to(self, normalizer: Normalizer) -> None:
        for i in range(len(normalizer.shift)):
            feature = self.features[i]
            deviation = math.sqrt(feature.squared_deviations / max(feature.sample_count, 1))
            normalizer.shift[i] = feature.average
            normalizer.scale[i] = np.float32(1 / (deviation + EPSILON))
