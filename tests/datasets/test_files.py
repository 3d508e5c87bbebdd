"""Every format, as users write it, gives the same steps."""

import io
import json
import pickle
import zipfile

import gymnasium
import numpy as np
import pytest
from dataset_encoders import encode_json_lines, encode_npz, read_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import watchlearn
from watchlearn.dataset_files import read_dataset_file
from watchlearn.models.spaces import BoxActions, as_spaces
from watchlearn_server.datasets import writing

OBSERVATIONS = [[0.5, -1.0], [1.5, 2.0], [2.5, 3.0], [3.5, 4.0], [4.5, 5.0]]
ACTIONS, EPISODES = [1, 0, 2, 1, 1], [0, 0, 0, 1, 1]
WITH_FINAL_OBSERVATIONS = [*OBSERVATIONS[:3], [9, 9], *OBSERVATIONS[3:], [8, 8]]
PLAIN_CSV = "episode,obs_0,obs_1,action\n7,0.5,-1,1\n7,1.5,2,0\n7,2.5,3,2\n8,3.5,4,1\n8,4.5,5,1\n"


def create_timed_csv(*timestamps):
    rows = (
        f"{t};{a};{b};{action}"
        for t, (a, b), action in zip(timestamps, OBSERVATIONS, ACTIONS, strict=True)
    )
    return "\n".join(["Timestamp;obs_0;obs_1;action", *rows])


STEPS = list(zip(OBSERVATIONS, ACTIONS, EPISODES, strict=True))
FILES = {
    "clean": PLAIN_CSV,
    "european": "\ufeffMy robot\r\n\r\n"
    + PLAIN_CSV.upper().replace(",", ";").replace(".", ",").replace("\n", ";\r\n\r\n"),
    "shuffled columns": "obs_1\tnext_obs_0\taction\tobs_0\tepisode\n"
    + "\n".join(f"{b}\t0\t{c}.0\t{a}\trun {e}" for (a, b), c, e in STEPS),
    "final rows": PLAIN_CSV.replace("8,3.5", "7,9,9,\n8,3.5") + "8,8,8,\n",
    "final rows alone": "obs_0,obs_1,action\n0.5,-1,1\n1.5,2,0\n2.5,3,2\n9,9,\n3.5,4,1\n4.5,5,1\n",
    "joined files": PLAIN_CSV.replace("8,3.5", "episode,obs_0,obs_1,action\n8,3.5"),
    "interleaved": "\n".join(PLAIN_CSV.splitlines()[row] for row in (0, 1, 4, 2, 5, 3)),
    "done flags": "obs0,obs1,act,done\n"
    + "\n".join(f"{a},{b},{c},{i == 2}" for i, ((a, b), c, _) in enumerate(STEPS)),
    "step counter": "step,obs_0,obs_1,action\n"
    + "\n".join(f"{i % 3},{a},{b},{c}" for i, ((a, b), c, _) in enumerate(STEPS)),
    "named inputs": PLAIN_CSV.replace("obs_0,obs_1", "obs_z2,obs_a1"),
    "json flags": encode_json_lines(
        {"obs": s, "action": c} | ({"done": "True"} if i == 2 else {})
        for i, (s, c, _) in enumerate(STEPS)
    ),
    "npz lengths": encode_npz(obs=OBSERVATIONS, actions=ACTIONS, episode_lengths=[3, 2]),
    "seconds": create_timed_csv(0, 0.1, 0.2, 5, 5.1),
    "dates": create_timed_csv(*(f"2027-01-02T12:00:{s:02}Z" for s in (0, 1, 2, 30, 31))),
    "day first": create_timed_csv(*(f"31.01.2027 12:00:{s:02}" for s in (0, 1, 2, 30, 31))),
    "json steps": encode_json_lines(
        {"obs": {"y": b, "x": a}, "action": c, "episode": e} for (a, b), c, e in STEPS
    ),
    "json episodes": encode_json_lines(
        [
            {"observations": WITH_FINAL_OBSERVATIONS[:4], "actions": ACTIONS[:3]},
            {"observations": OBSERVATIONS[3:], "actions": ACTIONS[3:]},
        ]
    ),
    "npz": encode_npz(observations=OBSERVATIONS, actions=ACTIONS, episode=EPISODES),
    "npz with finals": encode_npz(
        obs=WITH_FINAL_OBSERVATIONS, actions=ACTIONS, terminals=[0, 0, 1, 0, 0]
    ),
    "imitation": encode_npz(
        obs=WITH_FINAL_OBSERVATIONS,
        acts=ACTIONS,
        indices=[3],
        terminal=[True, True],
        infos=np.array([{}]),
    ),
}


def has_expected_steps(steps):
    action_rows = [[action] for action in ACTIONS]
    return [each.tolist() for each in steps] == [OBSERVATIONS, action_rows, EPISODES]


@pytest.mark.parametrize("variant", FILES)
def test_every_variant_gives_the_same_steps(variant):
    assert has_expected_steps(read_dataset(FILES[variant]).steps)


@pytest.mark.parametrize("cells", ['"1,200.5"\t0.5', "1.200,5\t0,5", "1\xa0200,5\t0,5"])
def test_thousands_are_read_where_a_decimal_mark_shows_what_they_are(cells):
    assert read_dataset(f"obs_0\tobs_1\taction\n{cells}\t0").steps.observations.tolist() == [
        [1200.5, 0.5]
    ]


def test_named_columns_and_continuous_commands():
    table = "t,range,speed,steer\n0,1,2,-0.9\n1,3,4,0.1\n9,5,6,0.6\n"
    columns = {"observation": ["speed", "range"], "action": "steer", "time": "t"}
    dataset = read_dataset(table, columns=columns, bins=2, gap=2)
    assert [each.tolist() for each in dataset.steps] == [
        [[2, 1], [4, 3], [6, 5]],
        [[0], [1], [1]],
        [0, 0, 1],
    ]
    target = as_spaces(2, gymnasium.spaces.Box(-1, 1, (1,)), bins=5)
    assert dataset.convert_to(target, "").actions.tolist() == [[0], [2], [3]]


def test_continuous_commands_without_bins_are_box_actions():
    dataset = read_dataset("obs,action\n1,-0.5\n2,0.25\n3,1.5\n")
    assert isinstance(dataset.spaces.action, BoxActions)
    assert dataset.get_commands().tolist() == [[-0.5], [0.25], [1.5]]
    target = as_spaces(1, gymnasium.spaces.Box(-2, 2, (1,)))
    assert dataset.convert_to(target, "").actions.tolist() == [[-0.25], [0.125], [0.75]]


@pytest.mark.parametrize("bins", [None, 3])
def test_logged_action_outside_the_bounds_is_refused(bins):
    dataset = read_dataset("obs,action\n1,-0.5\n2,0.25\n3,1.5\n")
    target = as_spaces(1, gymnasium.spaces.Box(-1, 1, (1,)), bins=bins)
    with pytest.raises(watchlearn.InvalidInput, match=r"at step 3, action \[1\.5\] is not in"):
        dataset.convert_to(target, "path")


def test_logged_values_become_an_environments_rows_and_actions():
    gym = gymnasium.spaces
    spaces = as_spaces(gym.Tuple([gym.Discrete(3), gym.Box(0, 1, (1,))]), gym.Discrete(4, start=1))
    steps = read_dataset("obs_0,obs_1,action\n2,0.5,1\n0,0.25,3\n").convert_to(spaces, "")
    assert (steps.observations.tolist(), steps.actions.tolist()) == (
        [[0, 0, 1, 0.5], [1, 0, 0, 0.25]],
        [[0], [2]],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN_CSV.replace("1.5", "oops"), "row 3, column obs_0: 'oops' is not a number"),
        (PLAIN_CSV.replace("1.5", ""), "row 3, column obs_0 is empty"),
        (PLAIN_CSV.replace("2,0\n", "2,\n"), "row 3 has no action"),
        (PLAIN_CSV.replace("1.5,2", '1.5,"2,000"'), "ambiguous"),
        (PLAIN_CSV.replace("2,0\n", "2,0,4\n"), "row 3 has more cells"),
        (PLAIN_CSV.replace("action", "move"), "columns.action: say which"),
        (PLAIN_CSV.encode("utf-16"), "not UTF-8"),
        ("", "empty"),
        (PLAIN_CSV.replace("-1,1", "-1,"), "row 2 has no action"),
        ('{"obs": {"x": 1, "y": null}, "action": 0}', "line 1, column obs.y is empty"),
        ("x,y,obstacle,action\n1,2,3,0", "columns.observation: say which"),
        (encode_json_lines([{"obs": [1, 2, 3], "actions": [0, 1]}]), "one step or one episode"),
        (encode_npz(obs=np.zeros((3, 5, 4)), actions=np.zeros((3, 5))), "join the episodes"),
        ('{"obs": [1], "action": 0}\n{"obs": [1, 2], "action": 0}', "line 2"),
        (encode_npz(obs=OBSERVATIONS, actions=ACTIONS[:2]), "5 observations for 2 actions"),
        (encode_npz(obs=np.array([{}] * 5), actions=ACTIONS), "pickled"),
        (pickle.dumps(OBSERVATIONS), "pickle"),
        (encode_npz(obs=OBSERVATIONS, actions=ACTIONS)[:-40], "damaged"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_cause(content, message):
    with pytest.raises(watchlearn.InvalidInput, match=message):
        read_dataset(content)


@settings(max_examples=400)
@given(
    st.sampled_from(sorted(FILES)),
    st.lists(
        st.tuples(
            st.floats(0, 1),
            st.integers(0, 4),
            st.sampled_from([b"", b",", b"\n", b'"', b"-", b"[", b"\xff", b"1e99", b"null"]),
        ),
        max_size=3,
    ),
)
def test_a_damaged_file_is_read_or_refused(variant, edits):
    content = FILES[variant] if isinstance(FILES[variant], bytes) else FILES[variant].encode()
    for position, cut, insert in edits:
        offset = int(position * len(content))
        content = content[:offset] + insert + content[offset + cut :]
    try:
        dataset = read_dataset(content)
    except watchlearn.Error:
        return
    assert np.isfinite(dataset.steps.observations).all()
    for exported in "".join(writing.generate_csv(dataset)), writing.encode_npz(dataset):
        assert (
            read_dataset(exported).steps.observations.tolist()
            == dataset.steps.observations.tolist()
        )


def write_minari_dataset(directory, data_format="hdf5"):
    from minari.data_collector.episode_buffer import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    gym = gymnasium.spaces
    spaces = gym.Dict(y=gym.Box(-9, 9, (1,)), x=gym.Box(-9, 9, (1,))), gym.Discrete(3)
    directory.mkdir()
    storage = MinariStorage.new(directory / "data", *spaces, data_format=data_format)
    for observations, actions in (
        (WITH_FINAL_OBSERVATIONS[:4], ACTIONS[:3]),
        (WITH_FINAL_OBSERVATIONS[4:], ACTIONS[3:]),
    ):
        x, y = np.float32(observations).T[..., None]
        flags = [False] * len(actions)
        storage.update_episodes(
            [
                EpisodeBuffer(
                    observations={"x": x, "y": y},
                    actions=np.array(actions),
                    rewards=[1.0] * len(actions),
                    terminations=flags,
                    truncations=flags,
                )
            ]
        )
    return directory


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari(tmp_path, data_format):
    dataset = read_dataset(read_dataset_file(write_minari_dataset(tmp_path / "d", data_format)))
    member = gymnasium.spaces.Box(-9, 9, (1,))
    spaces = as_spaces(gymnasium.spaces.Dict(x=member, y=member), 3)
    assert has_expected_steps(dataset.convert_to(spaces, ""))
    assert dataset.rewards.sum() == 5


def test_minari_builds_no_environment_and_follows_no_link(tmp_path, monkeypatch):
    import h5py

    directory = write_minari_dataset(tmp_path / "d")
    (tmp_path / "imported_module.py").write_text("open('was_imported', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    file = directory / "data" / "metadata.json"
    metadata = json.loads(file.read_text())
    spec = gymnasium.envs.registration.EnvSpec("Imported-v0", "imported_module:Env").to_json()
    file.write_text(
        json.dumps({k: v for k, v in metadata.items() if "space" not in k} | {"env_spec": spec})
    )
    with pytest.raises(watchlearn.InvalidInput, match="no spaces"):
        read_dataset(read_dataset_file(directory))
    assert not (tmp_path / "was_imported").exists()
    file.write_text(json.dumps(metadata))
    with h5py.File(directory / "data" / "main_data.hdf5", "a") as data:
        data["episode_0/more"] = h5py.ExternalLink(str(tmp_path / "other.hdf5"), "/")
    with pytest.raises(watchlearn.InvalidInput, match="links"):
        read_dataset(read_dataset_file(directory))


def test_archive_with_declared_size_past_the_limit_is_not_unpacked():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("obs.npy", b"")
        archive.filelist[0].file_size = 2**31
    with pytest.raises(watchlearn.LimitExceeded, match="unpacks"):
        read_dataset(file.getvalue())
