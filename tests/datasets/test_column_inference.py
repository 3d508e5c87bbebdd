"""What the reader infers from names and values, in every format, and when it asks."""

import gymnasium
import numpy as np
import pytest
from dataset_encoders import ENCODERS, encode_csv, encode_npz, get_episode_lengths, read_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import watchlearn
from watchlearn.models.spaces import as_spaces
from watchlearn_server.datasets import writing
from watchlearn_server.datasets.dataset import Dataset

RNG = np.random.default_rng(0)
STATES = RNG.normal(size=(5, 21, 2)).astype(np.float32).astype(np.float64)
OBS, NEXT_OBS = STATES[:, :-1].reshape(100, 2), STATES[:, 1:].reshape(100, 2)
UNRELATED = RNG.normal(size=(100, 2))
ACTIONS = RNG.integers(0, 2, 100)
EPISODES, STEP = np.divmod(np.arange(100), 20)


def read_arrays(arrays, encode=encode_npz, **layout):
    return read_dataset(encode(**{"obs": OBS, "action": ACTIONS} | arrays), **layout)


@pytest.mark.parametrize("encode", ENCODERS)
@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, UNRELATED) for name in ["obs2", "new_obs", "obs_next", "obs_tp1", "obs_", "obs'"]),
        *((name, NEXT_OBS) for name in ["obs1", "obs_result", "observation"]),
    ],
)
def test_next_observation_is_left_out_and_reported(encode, name, values):
    dataset = read_arrays({name: values, "episode": EPISODES}, encode)
    assert dataset.steps.observations.tolist() == OBS.tolist()
    assert dataset.import_report.unused_columns == {name: "next observation"}
    assert dataset.import_report.columns == {
        "observation": ["obs"],
        "action": ["action"],
        "episode": ["episode"],
    }


def test_next_observation_is_found_without_episode_markers_or_names():
    dataset = read_dataset(encode_npz(obs_b=NEXT_OBS, obs_a=OBS, act=ACTIONS))
    assert dataset.steps.observations.tolist() == OBS.tolist()


def test_scalar_columns_that_extend_a_name_and_lead_by_a_step_are_left_out():
    columns = {"obs_x": OBS[:, 0], "obs_y": OBS[:, 1], "obs_x2": NEXT_OBS[:, 0]}
    dataset = read_dataset(encode_csv(**columns, action=ACTIONS, episode=EPISODES))
    assert dataset.steps.observations.tolist() == OBS.tolist()


@pytest.mark.parametrize("encode", [encode_npz, encode_csv])
@pytest.mark.parametrize(
    "columns",
    [
        {"obs": OBS, "obs_other": UNRELATED},
        {"obs0": OBS, "obs1": UNRELATED},
        {"prev_obs": OBS, "obs": NEXT_OBS},
        {"obs_in": OBS, "obs": NEXT_OBS},
        {"state": OBS, "observation": NEXT_OBS},
        {"obs_x": OBS[:, 0], "obs_next_waypoint": UNRELATED[:, 0]},
        {"obs_x": OBS[:, 0], "obs_y": OBS[:, 1], "obs_z": NEXT_OBS[:, 0]},
        {f"obs_{i}": values for i, values in enumerate([*OBS.T, *NEXT_OBS.T])},
    ],
    ids=",".join,
)
def test_possible_next_observation_is_a_question_that_columns_answers(encode, columns):
    content = encode(**columns, action=ACTIONS, episode=EPISODES)
    with pytest.raises(watchlearn.InvalidInput, match=r"columns\.observation: .* next observation"):
        read_dataset(content)
    dataset = read_dataset(content, columns={"observation": list(columns)})
    expected = np.column_stack(list(columns.values())).astype(np.float32)
    assert dataset.steps.observations.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {"obs_position": OBS, "obs_velocity": UNRELATED},
        {"obs_x": NEXT_OBS[:, 0], "obs_y": OBS[:, 1], "obs_prev_x": OBS[:, 0]},
        {f"obs_{i}": np.roll(OBS[:, 0], 2 - i) for i in range(3)},
        {f"obs_{name}": np.arange(100) % 4 == i for i, name in enumerate("abcd")},
    ],
    ids=["unrelated", "history", "frame stack", "one-hot cycle"],
)
def test_ordinary_inputs_are_all_kept(columns):
    dataset = read_dataset(encode_npz(**columns, action=ACTIONS, episode=EPISODES))
    assert dataset.import_report.columns["observation"] == list(columns)


@pytest.mark.parametrize("encode", ENCODERS)
@pytest.mark.parametrize("marker", [{"episode": EPISODES}, {"done": STEP == 19}], ids=",".join)
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("last", 100 + UNRELATED[:, 0]),
        ("last", ACTIONS),
        ("timeout", np.full(100, 30)),
        ("timeout", np.full(100, 1)),
        ("step", UNRELATED[:, 0]),
        ("time", UNRELATED[:, 0]),
    ],
)
def test_column_that_only_has_a_markers_name_splits_nothing(encode, marker, name, values):
    dataset = read_arrays(marker | {name: values}, encode)
    assert get_episode_lengths(dataset) == [20] * 5
    assert list(dataset.import_report.unused_columns) == [name]


@pytest.mark.parametrize("encode", ENCODERS)
@pytest.mark.parametrize("ids", [{}, {"episode": EPISODES}], ids=len)
def test_repeated_done_flags_end_one_episode(encode, ids):
    dataset = read_arrays(ids | {"done": STEP >= 15}, encode)
    assert get_episode_lengths(dataset) == [20] * 5
    assert "Consecutive done flags end one episode" in dataset.import_report.notes[0]


@pytest.mark.parametrize("lengths", [[1] * 100, [1, 2, 1, 1, 3, 2] * 10])
def test_episodes_of_one_step_stay_apart(lengths):
    done = np.isin(np.arange(100), np.cumsum(lengths) - 1)
    assert get_episode_lengths(read_arrays({"done": done})) == lengths


@settings(max_examples=40, derandomize=True)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=8))
def test_flags_with_a_step_counter_give_any_episode_lengths(lengths):
    step = np.concatenate([np.arange(length) for length in lengths])
    done = np.append(step[1:] == 0, True)
    content = encode_npz(obs=step, action=step, done=done, step=step)
    assert get_episode_lengths(read_dataset(content)) == lengths


def test_done_flags_inside_an_episode_are_a_question_that_columns_answers():
    arrays = {"episode": EPISODES, "done": STEP % 10 == 9}
    with pytest.raises(watchlearn.InvalidInput, match=r"step 10.*columns\.episode.*columns\.done"):
        read_arrays(arrays)
    assert get_episode_lengths(read_arrays(arrays, columns={"episode": "episode"})) == [20] * 5
    assert get_episode_lengths(read_arrays(arrays, columns={"done": "done"})) == [10] * 10


@pytest.mark.parametrize(
    "arrays",
    [
        {"episode_lengths": [20] * 5},
        {"episode_ends": [20, 40, 60, 80, 100]},
        {"episode_ends": STEP == 19},
        {"indices": [20, 40, 60, 80], "terminal": [True] * 5},
        {"indices": np.arange(100), "episode": EPISODES},
    ],
)
def test_episode_boundary_arrays(arrays):
    assert get_episode_lengths(read_arrays(arrays)) == [20] * 5


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"episode_lengths": [40, 30]}, "episode_lengths covers 70 steps of 100"),
        ({"episode_lengths": [40, 70]}, "episode_lengths covers 110 steps of 100"),
        ({"episode_lengths": [49.5, 50.5]}, "episode_lengths should hold whole numbers"),
        ({"episode_ends": [49, 99]}, "episode_ends covers 99 steps of 100"),
        ({"indices": [50, 120]}, "indices should"),
        ({"indices": [50], "episode_lengths": [40, 60]}, "define different episodes"),
        ({"episode": EPISODES, "dones": STEP[:90] == 19}, "dones has 90 values for 100"),
        ({"rewards": np.ones(90)}, "90 rewards for 100 actions"),
        ({"obs_goal": np.ones(90)}, "obs_goal has 90 rows, but obs has 100"),
        ({"done": 2 * (STEP == 19)}, "columns.done: done holds 2"),
        ({"action2": ACTIONS}, "columns.action: it could be action and action2"),
        ({"time": UNRELATED[:, 0]}, "columns.time: time decreases"),
        ({"action": np.where(STEP == 0, np.nan, ACTIONS)}, "observation after its action"),
    ],
)
def test_inconsistent_arrays_are_refused(arrays, message):
    with pytest.raises(watchlearn.InvalidInput, match=message):
        read_arrays(arrays)


def create_dict_spaces(*keys):
    widths = {"velocity": 1, "position": 2, "position_error": 1}
    members = [(key, gymnasium.spaces.Box(-9, 9, (widths[key],))) for key in keys]
    return as_spaces(gymnasium.spaces.Dict(members), 2)


@pytest.mark.parametrize(
    "columns",
    [
        {"obs_velocity": [3], "obs_position": [[1, 2]], "obs_position_error": [4]},
        {
            "obs.position_error": [4],
            "obs.position.1": [2],
            "obs.velocity": [3],
            "obs.position.0": [1],
        },
        {
            "Obs positionError": [4],
            "obs_position_x": [1],
            "obs_position_y": [2],
            "obs_VELOCITY": [3],
        },
        {
            "observation.position_error": [4],
            "observation.velocity": [3],
            "observation.position": [[1, 2]],
        },
    ],
)
def test_named_columns_match_dict_keys_in_any_order(columns):
    spaces = create_dict_spaces("velocity", "position_error", "position")
    expected = spaces.observation.encode(
        {"position": [1, 2], "velocity": [3], "position_error": [4]}
    )
    content = encode_csv(**columns, action=[1])
    dataset = Dataset.decode(read_dataset(content).encode())
    for each in (
        dataset,
        read_dataset(content, spaces=spaces),
        read_dataset(content, spaces=create_dict_spaces("position", "velocity", "position_error")),
        read_dataset("".join(writing.generate_csv(dataset))),
        read_dataset(writing.encode_npz(dataset)),
    ):
        assert each.convert_to(spaces, "").observations.tolist() == [expected.tolist()]


def test_columns_that_are_not_dict_keys_need_an_explicit_order():
    spaces, content = (
        create_dict_spaces("position", "velocity"),
        "obs_v,obs_x,obs_y,action\n3,1,2,0",
    )
    with pytest.raises(watchlearn.InvalidInput, match=r"keys position, velocity.*columns\.obs"):
        read_dataset(content).convert_to(spaces, "")
    dataset = read_dataset(content, columns={"observation": ["obs_x", "obs_y", "obs_v"]})
    assert dataset.convert_to(spaces, "").observations.tolist() == [[1, 2, 3]]
    swapped = encode_csv(obs_position=[1], obs_velocity=[[2, 3]], action=[0])
    with pytest.raises(watchlearn.InvalidInput, match="key position have 1 numbers"):
        read_dataset(swapped).convert_to(spaces, "")


def test_dataset_stored_without_a_report_keeps_its_sorted_key_order():
    dataset = read_dataset("obs_0,obs_1,obs_2,action\n1,2,3,0")._replace(import_report=None)
    spaces = create_dict_spaces("velocity", "position")
    expected = spaces.observation.encode({"position": [1, 2], "velocity": [3]})
    steps = Dataset.decode(dataset.encode()).convert_to(spaces, "")
    assert steps.observations.tolist() == [expected.tolist()]


def test_report_with_a_lone_surrogate_in_a_key_can_be_stored():
    dataset = read_dataset('{"obs": [1], "action": 0, "a\\ud800": 1}')
    assert Dataset.decode(dataset.encode()).import_report.unused_columns == {"a?": "no role"}


def test_report_lines_list_roles_and_reasons_and_escape_control_characters():
    content = "episode,obs,obs_next,action,reward,\x1b[2Jnote\n0,1,2,0,,a\n0,2,3,1,1,b"
    assert read_dataset(content).import_report.format_lines() == [
        "format: CSV",
        "observation: obs",
        "action: action",
        "episode: episode",
        "left out (next observation): obs_next",
        "left out (1 of 2 rewards are empty or not finite): reward",
        "left out (no role): \\x1b[2Jnote",
    ]
