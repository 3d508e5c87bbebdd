"""The conversion of observations, actions and masks."""

import itertools
import json

import numpy as np
import pytest
from gymnasium import spaces as gym
from hypothesis import given, settings
from hypothesis import strategies as st
from space_strategies import INTEGER_SPACES, OBSERVATION_SPACES, boxes

from watchlearn import InvalidInput
from watchlearn.models.spaces import Spaces, as_spaces

PROPERTY = settings(max_examples=150, deadline=None, derandomize=True)


def reload(spaces):
    return Spaces.model_validate_json(spaces.model_dump_json())


@PROPERTY
@given(OBSERVATION_SPACES)
def test_observations_are_encoded_like_gymnasium_flatten(space):
    spaces = reload(as_spaces(space, 2))
    space.seed(0)
    samples = [space.sample() for _ in range(3)]
    rows = spaces.observation.encode(samples, (3,))
    assert rows.dtype == spaces.observation_dtype
    assert rows.tolist() == [gym.flatten(space, sample).tolist() for sample in samples]
    row = np.zeros_like(rows[0])
    spaces.observation.create_writer(row)(samples[0])
    assert row.tobytes() == spaces.observation.pack(samples[0], ()) == rows[0].tobytes()


@PROPERTY
@given(boxes() | INTEGER_SPACES, st.booleans())
def test_every_decoded_action_is_in_the_space(space, use_bins):
    bins = 2 if use_bins and isinstance(space, gym.Box) else None
    spaces = as_spaces(1, space, bins=bins)
    action = spaces.action
    if action.is_continuous:
        rows = np.float32([[x] * action.row_size for x in (-1, 1, 0.3, 7, -np.inf, np.nan)])
    else:
        rows = np.arange(action.n)[:, None]
    decoded = action.decode_actions(rows)
    assert (decoded.dtype, decoded.shape) == (space.dtype, (len(rows), *space.shape))
    assert all(space.contains(decoded[i, ...]) for i in range(len(rows)))
    encoded = action.encode_actions(decoded, (len(rows),))
    assert (encoded.dtype, encoded.shape) == (action.row_dtype, rows.shape)
    tolerance = 1e-6 * np.abs(decoded.astype(float)).max() if action.is_continuous else 0
    np.testing.assert_allclose(action.decode_actions(encoded), decoded, rtol=0, atol=tolerance)
    assert reload(spaces) == spaces


def test_continuous_rows_are_scaled_to_the_unit_range():
    action = as_spaces(1, gym.Box(np.float32([0, -4, 3]), np.float32([10, 0, 3]))).action
    assert action.encode_actions([7.5, -4, 3]).tolist() == [0.5, -1, 0]
    assert action.decode_actions([0.5, 1, -1]).tolist() == [7.5, 0, 3]


def test_the_full_range_of_int64_actions_stays_in_the_space():
    space = gym.Box(-(2**63), 2**63 - 1, (2,), np.int64)
    assert space.contains(as_spaces(1, space).action.decode_actions([-1.0, 1.0]))


@pytest.mark.parametrize("bins", [None, 5])
def test_only_rounding_error_is_accepted_outside_the_bounds(bins):
    action = as_spaces(1, gym.Box(-0.1, 0.1, (1,), np.float64), bins=bins).action
    assert action.to_commands(np.float32([0.1])).tolist() == [0.1]
    for value in 45, 0.1001, np.nan, -np.inf, "0", [0, 0]:
        with pytest.raises(ValueError, match=r"from -0\.1 to 0\.1|real numbers|shape"):
            action.encode_actions([value])


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
def test_unbounded_actions_are_refused(bound):
    with pytest.raises(InvalidInput, match="finite bounds"):
        as_spaces(1, gym.Box(-bound, bound, (2,)))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (gym.Box(0, 1, (4,)), np.float32(1), "shape"),
        (gym.Box(0, 1, (4,)), np.ones(1, np.float32), "shape"),
        (gym.Box(0, 1, (1,)), ["1"], "real numbers"),
        (gym.Box(0, 255, (16, 16), np.uint8), np.full((16, 16), 0.99), "whole numbers"),
        (gym.Box(0, 255, (1,), np.uint8), np.array([256]), "whole numbers"),
        (gym.Box(0, 2**62, (1,), np.int64), np.array([2**60 + 1]), "cannot hold"),
        (gym.Discrete(3), 3, "not one of 0 to 2"),
        (gym.Discrete(3), 0.5, "not one of 0 to 2"),
        (gym.Dict(a=gym.Text(3)), {"a": 5}, "in 'a', expected a string"),
    ],
)
def test_unrepresentable_observations_are_refused(space, value, message):
    spaces = as_spaces(space, 2)
    write = spaces.observation.create_writer(np.zeros(spaces.observation.size))
    for convert in write, lambda value: spaces.observation.pack(value, ()):
        with pytest.raises(ValueError, match=message):
            convert(value)


def test_float_observations_outside_the_bounds_are_accepted():
    assert as_spaces(gym.Box(0, 1), 2).observation.encode([5]).tolist() == [5]


def test_text_encodings_are_distinct():
    minigrid = pytest.importorskip("minigrid.envs")
    space = minigrid.PutNearEnv().observation_space["mission"]
    missions = {space.mission_func(*x) for x in itertools.product(*space.ordered_placeholders)}
    others = ["", "\0", "a", "A", "é", "a" * 300, "a" * 301]
    texts = [*missions, *others]
    rows = as_spaces(space, 2).observation.encode(texts, (len(texts),))
    assert len({row.tobytes() for row in rows}) == len(texts)


def test_released_descriptions_keep_their_layout():
    space = gym.Dict(v=gym.Box(0, 9, (1,), np.float64), text=gym.Text(9), p=gym.Box(0, 9))
    keys = {"v": {"shape": [1]}, "text": {"words": 64}, "p": {"shape": [1]}}
    released, current = Spaces(observation={"keys": keys}, action={"n": 2}), as_spaces(space, 2)
    current.check_compatible(released, "agent", "it")
    value = {"v": [1], "text": "go on", "p": [2]}
    row = released.observation.encode(value)
    assert (row.dtype, row[0], row[1:65].sum(), row[65]) == (np.float32, 2, 2, 1)
    assert released.observation.get_layout() == [
        {"path": ["p"], "kind": "box", "start": 0, "size": 1},
        {"path": ["text"], "kind": "text", "start": 1, "size": 64},
        {"path": ["v"], "kind": "box", "start": 65, "size": 1},
    ]
    assert released.convert_rows(current.observation.encode(value), current).tolist() == list(row)
    with pytest.raises(ValueError, match="record it again"):
        current.convert_rows(row, released)


def test_descriptions_omit_fields_that_released_clients_reject():
    description = as_spaces(gym.Dict(a=gym.Discrete(2)), gym.Discrete(3)).model_dump_json()
    assert json.loads(description) == {
        "observation": {"keys": {"a": {"n": 2, "start": 0}}},
        "action": {"n": 3, "start": 0},
    }


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ((1, gym.Box(-2, 2)), (1, gym.Box(-0.5, 0.5)), "-0.5 to 0.5, not .* -2 to 2"),
        ((1, gym.Box(-2, 2), "", 3), (1, gym.Box(-1, 2), "", 3), "-1 to 2 with bins"),
        ((1, gym.Box(-2, 2), "", 3), (1, gym.Box(-2, 2)), "not .* with bins"),
        ((1, gym.MultiDiscrete([2, 3])), (1, gym.MultiDiscrete([3, 2])), r"\[3, 2\].*\[2, 3\]"),
        ((1, gym.MultiDiscrete([3])), (1, gym.Box(0, 2), "", 3), "bins.*not MultiDiscrete"),
        ((1, gym.Discrete(2, start=1)), (1, 2), "start=1"),
        ((gym.Discrete(4), 2), (4, 2), r"Box\(4,\), not Discrete\(4\)"),
        ((gym.Box(0, 1, (2, 3)), 2), (gym.Box(0, 1, (3, 2)), 2), r"Box\(3, 2\)"),
        ((gym.Dict(a=gym.Box(0, 1)), 2), (gym.Dict(b=gym.Box(0, 1)), 2), r"keys \['b'\]"),
        ((gym.Dict(a=gym.Box(0, 1)), 2), (gym.Dict(a=gym.Discrete(1)), 2), r"observation\['a'\]"),
    ],
)
def test_incompatible_spaces_are_refused_naming_the_difference(first, second, message):
    with pytest.raises(InvalidInput, match=message):
        as_spaces(*first).check_compatible(as_spaces(*second), "agent", "it")


def test_a_vector_is_compatible_with_the_space_that_it_flattens():
    nested = as_spaces(gym.Dict(b=gym.Box(0, 1), a=gym.Discrete(2)), 2)
    assert nested.convert_rows(np.float32([[0.5, 0, 1]]), as_spaces(3, 2)).tolist() == [[0.5, 0, 1]]


def get_allowed_actions(space, mask):
    action = as_spaces(1, space).action
    return action.list_actions()[action.encode_mask(mask)].tolist()


@pytest.mark.parametrize(
    "mask",
    [
        (np.array([0, 1]), np.array([1, 0, 1])),
        [0, 1, 1, 0, 1],
        [[0, 1], [1, 0, 1]],
        [0, 0, 0, 1, 0, 1],
        np.array([[0, 0, 0], [1, 0, 1]]),
    ],
)
def test_masks_of_each_axis_allow_their_combinations(mask):
    assert get_allowed_actions(gym.MultiDiscrete([2, 3]), mask) == [[1, 0], [1, 2]]


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (gym.Discrete(3, start=2), np.int8([1, 0, 1])),
        (gym.MultiBinary(1), np.int8([0])),
        (gym.MultiBinary(2), np.int8([2, 1])),
        (gym.MultiBinary([2, 2]), np.int8([[0, 2], [1, 2]])),
        (gym.MultiDiscrete([3]), (np.int8([0, 1, 1]),)),
        (gym.MultiDiscrete([2, 2]), (np.int8([1, 0]), np.int8([0, 1]))),
        (gym.MultiDiscrete([[2, 2], [2, 2]]), ((np.int8([1, 0]), np.int8([1, 1])),) * 2),
    ],
)
def test_masks_allow_what_gymnasium_samples(space, mask):
    space.seed(0)
    expected = {str(space.sample(mask).tolist()) for _ in range(100)}
    assert set(map(str, get_allowed_actions(space, mask))) == expected


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (gym.MultiDiscrete([2, 2]), [1, 0, 0, 1], r"allows \[\[0, 1\]\].*\[\[0, 0\], \[1, 1\]\]"),
        (gym.MultiDiscrete([2, 2]), np.eye(2), "ambiguous"),
        (gym.MultiDiscrete([2, 2]), [1, 0], "4 entries"),
        (gym.Discrete(3), [1, 0], "3 entries"),
        (gym.Discrete(2), [0, -np.inf], "forbidden"),
        (gym.Box(0, 1), [1], "continuous"),
    ],
)
def test_invalid_masks_are_refused(space, mask, message):
    with pytest.raises(ValueError, match=message):
        as_spaces(1, space).action.encode_mask(mask)
