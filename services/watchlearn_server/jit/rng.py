"""Random numbers whose whole state is one saved integer (SplitMix64)."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from watchlearn_server.jit.binding import inline, jit_struct
from watchlearn_server.state_tree import State

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive_seed(*labels: object) -> int:
    """An independent 63-bit seed for each list of labels. Changing a label changes results."""
    digest = hashlib.blake2b("/".join(map(str, labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


@inline
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@jit_struct
class Generator(NamedTuple):
    state: NDArray[np.uint64]

    @staticmethod
    def from_labels(*labels: object) -> Generator:
        return Generator(np.array([derive_seed(*labels)], np.uint64))

    def get_state(self) -> State:
        return {"bits": self.state}

    def reseed(self, seed: int, episode: int) -> None:
        self.state[0] = _mix(np.uint64(seed) + _GOLDEN * np.uint64(episode))

    def uniform(self) -> float:
        """A sample from [0, 1)."""
        self.state[0] += _GOLDEN
        return float(np.int64(_mix(self.state[0]) >> np.uint64(11))) * 2.0**-53

    def integer(self, bound: int) -> int:
        return int(self.uniform() * bound)

    def normal(self) -> float:
        """A standard normal sample, by Marsaglia's polar method."""
        while True:
            x, y = 2 * self.uniform() - 1, 2 * self.uniform() - 1
            squared_radius = x * x + y * y
            if 0 < squared_radius < 1:
                return x * math.sqrt(-2 * math.log(squared_radius) / squared_radius)

    def zipf(self) -> int:
        """n >= 1 with probability proportional to 1 / n**2, by rejection from 1 / (n (n + 1))."""
        while True:
            n = int(1 / (1 - self.uniform()))
            if self.uniform() * 2 * n <= n + 1:
                return n
