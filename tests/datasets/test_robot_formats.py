"""Parquet, HDF5, LeRobot, RLlib, Stable-Baselines3, gzip and xlsx, in their own layouts."""

import base64
import gzip
import io
import json
import os
import pickle
import re
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from dataset_encoders import (
    encode_csv,
    encode_hdf5,
    encode_json_lines,
    encode_npz,
    encode_parquet,
    get_episode_lengths,
    read_dataset,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import watchlearn
from watchlearn.dataset_files import read_dataset_file

RNG = np.random.default_rng(0)
OBS = RNG.integers(1, 999, (240, 4)) / 8
ACTIONS = RNG.integers(0, 3, 240)
EPISODES, STEP = np.divmod(np.arange(240), 20)
COLUMNS = {"obs": OBS, "action": ACTIONS, "episode": EPISODES}


def assert_expected_steps(dataset):
    assert dataset.spaces.observation.shape == [4]
    assert dataset.steps.observations.tolist() == OBS.tolist()
    assert dataset.steps.actions.tolist() == ACTIONS[:, None].tolist()
    assert dataset.steps.episodes.tolist() == EPISODES.tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"obs": pyarrow.FixedSizeListArray.from_arrays(OBS.astype(np.float32).ravel(), 4)},
        {"obs": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(OBS)},
        {"obs": [{"position": row[:3], "speed": row[3]} for row in OBS.tolist()]},
        {"obs": [str(row) for row in OBS.tolist()]},
        {"obs": OBS[:, None], "action": ACTIONS[:, None], "episode": EPISODES[:, None]},
        {"episode": pyarrow.array([f"run {each}" for each in EPISODES]).dictionary_encode()},
        {"obs_camera": [{"bytes": b"\x89PNG", "path": "0.png"}] * 240},
    ],
    ids=["list", "fixed list", "tensor", "struct", "text", "singletons", "labels", "images"],
)
def test_parquet_column_types(columns):
    assert_expected_steps(read_dataset(encode_parquet(**COLUMNS | columns)))


def test_parquet_timestamps_split_episodes():
    seconds = STEP + 100 * EPISODES
    frame = pandas.DataFrame({"obs": list(OBS), "action": ACTIONS})
    frame.index = pandas.to_datetime(seconds, unit="s", utc=True).rename("timestamp")
    assert_expected_steps(read_dataset(frame.to_parquet()))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"obs": [[1, 2], [3]], "action": [0, 1]}, "row 2, column obs: .* another length"),
        ({"obs": [[1, 2], None], "action": [0, 1]}, r"row 2, column obs\[0\] is empty"),
        ({"obs": [[1, 2], [3, None]], "action": [0, 1]}, r"row 2, column obs\[1\] is empty"),
        ({"obs": [["a"]], "action": [0]}, "not a number"),
        ({"obs": np.ones((3, 5, 2)), "action": np.ones((3, 5)), "episode": [0, 1, 2]}, "join the"),
    ],
)
def test_invalid_parquet_cells_are_located(columns, message):
    with pytest.raises(watchlearn.InvalidInput, match=message):
        read_dataset(encode_parquet(**columns))


MEMORY_PROBE = """
import pathlib, re, sys
import pandas, pyarrow.compute, pyarrow.parquet
from watchlearn.models.datasets import Layout
from watchlearn_server import datasets

def get_peak_bytes():
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])

content = pathlib.Path(sys.argv[1]).read_bytes()
baseline = get_peak_bytes()
print(len(datasets.read(content, Layout()).steps.actions), get_peak_bytes() - baseline)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_million_row_parquet_file_loads_in_proportional_memory(tmp_path):
    values, rows = np.random.default_rng(0).random(16_000_000, np.float32), np.arange(1_000_000)
    observations = pyarrow.FixedSizeListArray.from_arrays(values, 16)
    table = pyarrow.table({"obs": observations, "action": rows % 3, "episode": rows // 500})
    file = tmp_path / "log.parquet"
    pyarrow.parquet.write_table(table, file)
    output = subprocess.check_output([sys.executable, "-c", MEMORY_PROBE, file])
    step_count, added_bytes = map(int, output.split())
    assert step_count == 1_000_000
    assert added_bytes < 4 * file.stat().st_size


def test_compressed_files_that_expand_past_the_limit_are_refused():
    text = pyarrow.DictionaryArray.from_arrays([0] * 2000, ["1" * 2**20])
    for content in (
        gzip.compress(bytes(2**24)) * 65,
        encode_parquet(obs=text, action=[0] * 2000),
    ):
        with pytest.raises(watchlearn.LimitExceeded, match="unpacks"):
            read_dataset(content)


def test_gzipped_csv():
    content = gzip.compress(encode_csv(**COLUMNS).encode())
    assert_expected_steps(read_dataset(content))
    with pytest.raises(watchlearn.InvalidInput, match="gzip file is damaged"):
        read_dataset(content[:-20])


@pytest.mark.parametrize(
    "format_cell",
    [
        lambda row: np.array2string(row, max_line_width=20),
        repr,
        lambda row: repr(row.astype(np.float32)),
        lambda row: str(list(row)),
        lambda row: str(tuple(row.tolist())),
        lambda row: json.dumps(row.tolist(), separators=",:"),
    ],
)
def test_csv_cells_that_hold_lists(format_cell):
    assert_expected_steps(
        read_dataset(encode_csv(**COLUMNS | {"obs": list(map(format_cell, OBS))}))
    )


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[1 ... 2]", "abbreviated"),
        ("[0,5 1,5]", "ambiguous"),
        ("[1]", r"shape \[2\]"),
        ("[1, a]", "not a list of numbers"),
    ],
)
def test_invalid_csv_list_cells_are_located(cell, message):
    with pytest.raises(watchlearn.InvalidInput, match=f"row 3, column obs: .*{message}"):
        read_dataset(encode_csv(obs=["[1, 2]", cell], action=[0, 1]))


def create_workbook(reward):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for row in ["obs", "action", "reward"], [0.5, 1, 2], [1.5, 0, reward]:
        workbook.active.append(row)
    workbook.save(file)
    return file.getvalue()


def test_xlsx_formula_needs_a_cached_value():
    content = create_workbook("=C2*2")
    with pytest.raises(watchlearn.InvalidInput, match=r"cell C3 .* no cached value"):
        read_dataset(content)
    source, calculated = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
    with zipfile.ZipFile(calculated, "w") as archive:
        for name in source.namelist():
            member = re.sub(rb"</f><v\s*(/>|></v>)", b"</f><v>4</v>", source.read(name))
            archive.writestr(name, member)
    assert read_dataset(calculated.getvalue()).rewards.tolist() == [2, 4]


def write_lerobot_dataset(directory, version):
    camera, info_file = "observation.images.top", directory / "meta" / "info.json"
    features = {"observation.state": {"dtype": "float32"}, camera: {"dtype": "video"}}
    info = {"codebase_version": version, "total_frames": 240, "features": features}
    files = {info_file: json.dumps(info).encode(), directory / "videos" / "0.mp4": b"video"}
    columns = {
        "observation.state": OBS,
        "action": ACTIONS[:, None] - 0.5,
        "timestamp": STEP / 30,
        "frame_index": STEP,
        "episode_index": EPISODES,
        "next.reward": np.ones(240),
        "next.done": STEP % 9 == 1,
        "index": np.arange(240),
    }
    for number, rows in enumerate(np.split(np.arange(240), 2 if version == "v3.0" else 12)):
        name = f"file-{number:03}" if version == "v3.0" else f"episode_{number:06}"
        content = encode_parquet(**{key: values[rows] for key, values in columns.items()})
        files[directory / "data" / "chunk-000" / f"{name}.parquet"] = content
    for file, content in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return directory


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_directory_is_read_without_its_video(tmp_path, version):
    directory = write_lerobot_dataset(tmp_path / "robot", version)
    content = read_dataset_file(directory)
    assert not any("videos" in name for name in zipfile.ZipFile(io.BytesIO(content)).namelist())
    os.utime(directory / "meta" / "info.json", (1e9, 1e9))
    assert read_dataset_file(directory) == content
    dataset = read_dataset(content, bins=3)
    assert_expected_steps(dataset)
    assert dataset.get_commands().ravel().tolist() == (ACTIONS - 0.5).tolist()
    assert dataset.rewards.sum() == 240
    assert dataset.import_report.unused_columns["observation.images.top"] == "video is not read"
    with pytest.raises(watchlearn.InvalidInput, match="video is not read"):
        read_dataset(content, bins=3, columns={"observation": "observation.images.top"})
    max(directory.rglob("*.parquet")).unlink()
    (note,) = read_dataset(read_dataset_file(directory), bins=3).import_report.notes
    assert "lists 240 frames" in note


def test_d4rl_file():
    arrays = {
        "observations": OBS,
        "next_observations": np.roll(OBS, -1, axis=0),
        "actions": ACTIONS,
        "terminals": (STEP == 19) & (EPISODES % 2 == 0),
        "timeouts": (STEP == 19) & (EPISODES % 2 == 1),
        "infos/qpos": OBS,
        "metadata/algorithm": "SAC",
    }
    dataset = read_dataset(encode_hdf5(**arrays))
    assert_expected_steps(dataset)
    unused = {"next_observations", "infos/qpos", "metadata/algorithm"}
    assert dataset.import_report.unused_columns.keys() == unused


def create_robomimic_arrays():
    arrays = {"mask/train": np.array([b"demo_0"])}
    for episode in range(12):
        rows = episode == EPISODES
        members = {
            "obs/object": OBS[rows, :1],
            "obs/robot0_eef_pos": OBS[rows, 1:],
            "obs/agentview_image": np.zeros((20, 16, 16, 3), np.uint8),
            "next_obs/object": OBS[rows, :1],
            "states": OBS[rows],
            "actions": ACTIONS[rows, None],
            "dones": (STEP[rows] > 14).astype(int),
        }
        arrays |= {f"data/demo_{episode}/{name}": array for name, array in members.items()}
    return arrays


def test_robomimic_file():
    arrays = create_robomimic_arrays()
    content = encode_hdf5(**arrays)
    dataset = read_dataset(content)
    assert_expected_steps(dataset)
    assert dataset.import_report.unused_columns["obs/agentview_image"] == "camera images"
    images = read_dataset(content, columns={"observation": "obs/agentview_image"})
    assert images.spaces.observation.shape == [16, 16, 3]
    arrays["data/demo_3/obs/object"] = OBS[:7, :1]
    with pytest.raises(watchlearn.InvalidInput, match="demo_3 has 7 values of obs/object for 20"):
        read_dataset(encode_hdf5(**arrays))


@pytest.mark.parametrize("kind", ["link", "external storage", "virtual dataset"])
def test_hdf5_that_refers_to_another_file_is_refused(tmp_path, kind):
    h5py = pytest.importorskip("h5py")
    (other := tmp_path / "other.hdf5").write_bytes(encode_hdf5(obs=OBS))
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file["actions"] = ACTIONS
        if kind == "link":
            file["obs"] = h5py.ExternalLink(str(other), "obs")
        elif kind == "external storage":
            file.create_dataset("obs", (240,), "u1", external=[(other, 0, 240)])
        else:
            layout = h5py.VirtualLayout(OBS.shape, OBS.dtype)
            layout[:] = h5py.VirtualSource(other, "obs", OBS.shape)
            file.create_virtual_dataset("obs", layout)
    with pytest.raises(watchlearn.InvalidInput, match="other files"):
        read_dataset((tmp_path / "log.hdf5").read_bytes())


def test_damaged_hdf5_is_refused():
    content = encode_hdf5(**{"data/demo_0/obs": OBS, "data/demo_0/actions": ACTIONS})
    for damaged in content[:2000], content.replace(b"demo_0", b"demo\xff0"):
        with pytest.raises(watchlearn.InvalidInput, match="HDF5 file"):
            read_dataset(damaged)


def test_hdf5_without_h5py_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    minari_zip = io.BytesIO()
    with zipfile.ZipFile(minari_zip, "w") as archive:
        archive.writestr("metadata.json", '{"observation_space": "", "action_space": ""}')
        archive.writestr("main_data.hdf5", b"")
    for content in b"\x89HDF\r\n\x1a\n", minari_zip.getvalue():
        with pytest.raises(watchlearn.InvalidInput, match=r"pip install 'watchlearn\[hdf5\]'"):
            read_dataset(content)


def create_batches(row_groups, *omitted):
    columns = {
        "obs": OBS,
        "new_obs": np.roll(OBS, -1, axis=0),
        "actions": ACTIONS,
        "prev_actions": np.roll(ACTIONS, 1),
        "rewards": np.ones(240),
        "dones": STEP == 19,
        "infos": np.array([{}] * 240),
        "eps_id": 2**62 - EPISODES,
        "agent_index": np.zeros(240, int),
    }
    return [{k: v[rows] for k, v in columns.items() if k not in omitted} for rows in row_groups]


@pytest.mark.parametrize("omitted", [(), ("eps_id",), ("dones", "rewards")])
@pytest.mark.parametrize("batch_count", [1, 5, 24])
def test_json_batches_are_split_into_episodes(batch_count, omitted):
    batches = create_batches(np.split(np.arange(240), batch_count), *omitted)
    assert_expected_steps(read_dataset(encode_json_lines(batches)))


def test_rllib_episode_continues_in_a_later_batch():
    fragments = np.arange(240).reshape(6, 2, 2, 10).swapaxes(1, 2).reshape(12, 20)
    for wrap in (
        lambda batch: {"type": "SampleBatch"} | batch,
        lambda batch: {"type": "MultiAgentBatch", "policy_batches": {"default_policy": batch}},
    ):
        dataset = read_dataset(encode_json_lines(map(wrap, create_batches(fragments))))
        assert_expected_steps(dataset)
        assert dataset.import_report.format == "RLlib JSON"


def test_rllib_compressed_column_is_refused_unless_unused():
    (batch,) = create_batches([np.arange(240)])
    packed = base64.b64encode(b"\x04\x22\x4d\x18" + pickle.dumps(OBS)).decode()
    batch = {"type": "SampleBatch"} | batch | {"new_obs": packed}
    assert_expected_steps(read_dataset(encode_json_lines([batch])))
    with pytest.raises(
        watchlearn.InvalidInput, match=r"obs is compressed.*output_compress_columns"
    ):
        read_dataset(encode_json_lines([batch | {"obs": packed}]))


def test_json_episodes_with_a_list_of_observation_objects():
    episodes = [
        {
            "observations": [{"b": row[1:], "a": row[0]} for row in OBS[episode == EPISODES]],
            "actions": ACTIONS[episode == EPISODES],
            "terminated": True,
        }
        for episode in range(12)
    ]
    assert_expected_steps(read_dataset(encode_json_lines(episodes)))


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize("unfilled_count", [0, 50])
def test_stable_baselines3_buffer(env_count, unfilled_count):
    def arrange(array):
        filled = array.reshape(env_count, -1, *array.shape[1:]).swapaxes(0, 1)
        return np.concatenate([filled, np.zeros_like(filled[:unfilled_count])])

    arrays = {"observations": OBS, "actions": ACTIONS[:, None], "rewards": np.ones(240)}
    arrays |= {"dones": np.float32(STEP == 19), "timeouts": np.zeros(240)}
    assert_expected_steps(read_dataset(encode_npz(**{n: arrange(a) for n, a in arrays.items()})))


def test_vector_buffer_in_which_most_steps_end_some_episode():
    dones = np.random.default_rng(0).random((200, 16)) < 0.1
    observations = np.arange(1, 3201).reshape(16, 200, 1).swapaxes(0, 1)
    dataset = read_dataset(encode_npz(obs=observations, actions=np.ones((200, 16)), dones=dones))
    assert dataset.steps.observations.ravel().tolist() == list(range(1, 3201))
    assert dataset.steps.episodes[199] != dataset.steps.episodes[200]


def test_singleton_axes():
    stacked = encode_npz(obs=OBS.reshape(240, 2, 2), actions=ACTIONS[:, None])
    assert read_dataset(stacked).spaces.observation.shape == [2, 2]
    images = encode_npz(obs=np.ones((5, 1, 16, 16)), actions=ACTIONS[:5, None])
    assert read_dataset(images).spaces.observation.shape == [1, 16, 16]
    assert_expected_steps(read_dataset(encode_npz(**{n: a[None] for n, a in COLUMNS.items()})))
    two_axes = encode_npz(
        obs=OBS.reshape(240, 2, 2), actions=np.c_[ACTIONS, ACTIONS], done=STEP == 19
    )
    assert get_episode_lengths(read_dataset(two_axes)) == [20] * 12


def test_arrays_by_episode_are_not_read_as_a_vector_buffer():
    arrays = {"obs": OBS, "actions": ACTIONS[:, None], "dones": STEP % 4 == 3}
    content = encode_npz(**{n: a.reshape(60, 4, *a.shape[1:]) for n, a in arrays.items()})
    with pytest.raises(watchlearn.InvalidInput, match="join the episodes"):
        read_dataset(content)


def test_damaged_parquet_metadata_raises_and_does_not_abort_the_process():
    content = encode_parquet(obs=OBS[:5], action=ACTIONS[:5])
    footer_length = int.from_bytes(content[-8:-4], "little")
    error_count = 0
    for position in range(len(content) - 8 - footer_length, len(content) - 8):
        try:
            read_dataset(content[:position] + b"\0" + content[position + 1 :])
        except watchlearn.Error:
            error_count += 1
    assert 0 < error_count < footer_length


SAMPLE_COLUMNS = {name: values[15:25] for name, values in COLUMNS.items()}
SAMPLE_FILES = [
    encode_parquet(**SAMPLE_COLUMNS),
    gzip.compress(encode_csv(**SAMPLE_COLUMNS).encode(), mtime=0),
    encode_csv(**SAMPLE_COLUMNS).encode(),
    encode_json_lines(create_batches([np.arange(15, 22), np.arange(22, 25)])).encode(),
]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(SAMPLE_FILES), st.integers(0, 9999), st.sampled_from(b'\0\xff[]",1-'))
def test_corrupted_byte_gives_finite_steps_or_a_watchlearn_error(content, position, byte):
    assert len(read_dataset(content).steps.actions) == 10
    corrupted = bytearray(content)
    corrupted[position % len(content)] = byte
    try:
        dataset = read_dataset(bytes(corrupted))
    except watchlearn.Error:
        return
    assert np.isfinite(dataset.steps.observations).all()
