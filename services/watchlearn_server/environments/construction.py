"""Constructing every copy of an environment identically."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

_SEED = 0
_lock = threading.RLock()


@contextlib.contextmanager
def use_fixed_entropy() -> Iterator[None]:
    """Makes unseeded random draws repeatable, such as the map of FrozenLake without `map_name`.

    Otherwise training, evaluation and a resumed run would each get another task. This covers the
    global generators of `random` and NumPy, and NumPy generators created without a seed.
    """
    bit_generator: Any = np.random.bit_generator
    with _lock:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        get_entropy = bit_generator.randbits
        random.seed(_SEED)
        np.random.seed(_SEED)
        bit_generator.randbits = random.Random(_SEED).getrandbits
        try:
            yield
        finally:
            bit_generator.randbits = get_entropy
            np.random.set_state(numpy_state)
            random.setstate(python_state)
