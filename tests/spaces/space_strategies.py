"""Hypothesis strategies for Gymnasium spaces."""

import numpy as np
from gymnasium import spaces as gym
from hypothesis import strategies as st

SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)
INTEGER_DTYPES = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64]


@st.composite
def boxes(draw):
    dtype, shape = draw(st.sampled_from([*INTEGER_DTYPES, "f2", "f4", "f8"])), draw(SHAPES)
    if dtype in INTEGER_DTYPES:
        limits = np.iinfo(dtype)
        values = st.integers(max(limits.min, -(2**50)), min(limits.max, 2**50))
    else:
        values = st.floats(-6e4, 6e4).map(lambda value: np.dtype(dtype).type(value + 0.0))
    bounds = [sorted([draw(values), draw(values)]) for _ in range(int(np.prod(shape)))]
    low, high = (np.array(each, dtype).reshape(shape) for each in zip(*bounds, strict=True))
    return gym.Box(low, high, shape, dtype, seed=0)


INTEGER_SPACES = st.one_of(
    st.builds(
        gym.Discrete,
        st.integers(1, 5),
        start=st.integers(-3, 3),
        dtype=st.sampled_from([np.int32, np.int64]),
    ),
    st.builds(
        gym.MultiDiscrete,
        st.sampled_from([[3], [2, 3], [[2, 3], [1, 2]]]),
        dtype=st.sampled_from(INTEGER_DTYPES),
    ),
    st.builds(gym.MultiBinary, st.sampled_from([1, 3, [2, 2]])),
)
OBSERVATION_SPACES = st.recursive(
    boxes() | INTEGER_SPACES,
    lambda members: (
        st.lists(members, min_size=1, max_size=3).map(gym.Tuple)
        | st.dictionaries(st.sampled_from("zamb"), members, min_size=1).map(
            lambda keys: gym.Dict(**keys)
        )
    ),
    max_leaves=5,
)
