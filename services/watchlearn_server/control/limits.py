"""The size limits of the step protocol."""

import numpy as np

from watchlearn.models.spaces import Spaces

MAX_ENVIRONMENTS = 1024
MAX_MESSAGE_BYTES = 16 * 2**20


def get_max_env_count(spaces: Spaces) -> int:
    """How many environments fit in one Step message."""
    observation_bytes = np.dtype(spaces.observation_dtype).itemsize * spaces.observation.size
    bytes_per_env = observation_bytes + spaces.action.n + 8 * spaces.action.row_size + 8
    return int(min(MAX_ENVIRONMENTS, (MAX_MESSAGE_BYTES - 1024) // bytes_per_env))
