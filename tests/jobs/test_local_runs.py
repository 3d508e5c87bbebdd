"""In-process runs: output directories, signals and resuming."""

import contextlib
import csv
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import watchlearn
from custom_envs import Counter, Match
from helpers import ENDLESS, run_cli, wait_until
from watchlearn.output_directory import STATE_DIRECTORY, claim_directory, write_new_files
from watchlearn.paths import find_agent_path, get_agent_path
from watchlearn_server.jobs import local_checkpoints
from watchlearn_server.jobs.local_checkpoints import CheckpointFile
from watchlearn_server.jobs.local_state import RunDirectory

pytestmark = pytest.mark.system

TINY = {"env": "cartpole", "steps": 200, "eval": {"every": 100}, "agents": ["dqn"]}
STATE = Path("out", STATE_DIRECTORY)
CLI_WITH_FREQUENT_CHECKPOINTS = """
import sys
from watchlearn.cli import main
from watchlearn_server.jobs import local_workers
local_workers.CHECKPOINT_INTERVAL_SECONDS = 0.05
sys.exit(main())
"""


@contextlib.contextmanager
def start_run(*arguments, program=("-m", "watchlearn")):
    command = [sys.executable, *program, "run", "--workers=2", *arguments]
    with psutil.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as run:
        try:
            yield run
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def write_spec(spec):
    Path("spec.json").write_text(json.dumps(spec))
    return "spec.json"


def read_agent_files(directory):
    paths = Path(directory).glob("agents/*/*")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def get_modification_times(pattern):
    times = {}
    for path in STATE.glob(pattern):
        with contextlib.suppress(FileNotFoundError):
            times[path] = path.stat().st_mtime_ns
    return times


def wait_for_write(pattern):
    before = get_modification_times(pattern).items()
    wait_until(lambda: get_modification_times(pattern).items() - before, 300)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def interrupt_run(spec, monkeypatch, **options):
    """Run `spec` in "out", with SIGINT after its first shard. Return the exception's notes."""
    save_shard = RunDirectory.save_shard

    def save_and_interrupt(*arguments):
        save_shard(*arguments)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "save_shard", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt) as interrupt:
            watchlearn.run(spec, out="out", workers=1, **options)
    return interrupt.value.__notes__


@pytest.mark.parametrize(("env", "steps"), [("cartpole", 40_000), ("CartPole-v1", 15_000)])
def test_a_run_killed_at_random_points_equals_the_undisturbed_run(env, steps):
    spec = TINY | {"env": env, "steps": steps, "seeds": 5, "keep": "full"}
    spec["eval"] = {"every": steps // 5, "episodes": 3}
    expected = watchlearn.run(spec, out="expected", workers=2)
    rng, program = random.Random(0), ("-c", CLI_WITH_FREQUENT_CHECKPOINTS)
    for arguments, pattern in [
        ((write_spec(spec), "--out=out"), "shard-*.sqlite"),
        (("--resume", "out"), "shard-*.json"),
    ]:
        with start_run(*arguments, program=program) as run:
            wait_for_write(pattern)
            time.sleep(rng.uniform(0, 0.3))
            children = run.children(recursive=True)
            run.kill()
            wait_until(lambda children=children: all(map(has_exited, children)))
        assert not Path("out/result.json").exists()
    actual = watchlearn.resume("out", workers=2)
    assert (actual.agents, actual.spec) == (expected.agents, expected.spec)
    assert read_agent_files("out") == read_agent_files("expected")
    assert {path.name for path in Path("out").iterdir()} == {"agents", "result.json"}


@pytest.mark.parametrize(
    ("env", "signal_number", "send_signal"),
    [
        ("cartpole", signal.SIGHUP, os.kill),
        ("CartPole-v1", signal.SIGTERM, os.killpg),
        pytest.param("CartPole-v1", signal.SIGINT, os.killpg, marks=pytest.mark.long),
    ],
)
def test_a_signal_checkpoints_the_shards_and_stops_the_workers(env, signal_number, send_signal):
    with start_run(write_spec(ENDLESS | {"env": env, "seeds": 4}), "--out=out") as run:
        wait_until(lambda: len(get_modification_times("shard-*.sqlite")) == 2, 300)
        with pytest.raises(watchlearn.Conflict, match="in progress"):
            watchlearn.resume("out")
        time.sleep(0.5)
        children, before = run.children(recursive=True), get_modification_times("shard-*.sqlite")
        send_signal(run.pid, signal_number)
        stderr = run.communicate(timeout=30)[1]
        wait_until(lambda: all(map(has_exited, children)))
    assert run.returncode == 128 + signal_number
    assert stderr == f"Interrupted. To continue: watchlearn run --resume {Path('out').absolute()}\n"
    after = get_modification_times("shard-*.sqlite")
    assert [after[path] > before[path] for path in after] == [True, True]


def test_finished_seeds_are_kept_and_inputs_are_copied(monkeypatch):
    observations = np.random.default_rng(0).normal(size=(200, 2))
    np.savez("log.npz", observations=observations, actions=(observations[:, 0] > 0).astype(int))
    teachers = [{"kind": "dataset", "path": "log.npz"}]
    spec = {"steps": 100, "seeds": 3, "teachers": teachers, "agents": ["bc"]}
    expected = watchlearn.run(spec)
    notes = interrupt_run(spec, monkeypatch)
    scores_path = Path(notes[1].rpartition(" are in ")[2])
    scores = [float(row["score"]) for row in csv.DictReader(scores_path.read_text().splitlines())]
    assert scores == expected.agents["bc"].runs[0].scores
    first_inode = Path("out/agents/bc/0.safetensors").stat().st_ino
    Path("log.npz").unlink()
    Path("out").rename("moved")
    actual = watchlearn.resume("moved")
    assert actual.agents == expected.agents
    assert Path(actual.saved("bc", 0)).stat().st_ino == first_inode
    assert watchlearn.resume("moved") == actual


def test_resume_needs_an_equivalent_factory(monkeypatch):
    spec = {"steps": 200, "seeds": 2, "agents": ["dqn"]}
    assert "watchlearn.resume(" in interrupt_run(spec, monkeypatch, env=Match)[0]
    with pytest.raises(watchlearn.InvalidInput, match="pass it again"):
        watchlearn.resume("out")
    with pytest.raises(watchlearn.InvalidInput, match="spaces differ"):
        watchlearn.resume("out", env=Counter)
    expected = watchlearn.run(spec, env=Match, workers=1)
    assert watchlearn.resume("out", env=Match).agents == expected.agents


@pytest.mark.parametrize(
    "name",
    ["agents/dqn/0.safetensors", f"{STATE.name}/shard-0.output", f"{STATE.name}/shard-0.json"],
)
def test_a_shard_with_a_truncated_file_is_repeated(name, monkeypatch):
    spec = TINY | {"seeds": 2}
    expected = watchlearn.run(spec, out="expected")
    interrupt_run(spec, monkeypatch)
    os.truncate(Path("out", name), 10)
    assert watchlearn.resume("out").agents == expected.agents
    assert read_agent_files("out") == read_agent_files("expected")


def test_resume_never_overwrites_another_result(monkeypatch):
    interrupt_run(TINY | {"seeds": 2}, monkeypatch)
    other = watchlearn.run(TINY, out="out")
    assert Path(other.directory).parent == Path("out").absolute()
    shutil.copy(Path(other.directory, "result.json"), "out")
    with pytest.raises(watchlearn.Conflict, match="not this run's result"):
        watchlearn.resume("out")


def test_a_run_that_fails_at_once_releases_its_directory():
    spec = TINY | {"env": {"id": "Match-v0", "options": {"fault": "raise"}}}
    with pytest.raises(watchlearn.JobFailed):
        watchlearn.run(spec, out="out")
    assert list(Path("out").iterdir()) == []
    with pytest.raises(watchlearn.InvalidInput, match="not a run's output directory"):
        watchlearn.resume("out")


def test_the_cli_resumes_with_the_runs_modules_and_saves_a_report(monkeypatch):
    spec = TINY | {"env": "Match-v0", "seeds": 2}
    interrupt_run(spec, monkeypatch, env_modules=["custom_envs"])
    result = json.loads(run_cli("run", "--resume", "out", "--json").stdout)
    assert [run["seed"] for run in result["agents"]["dqn"]["runs"]] == [0, 1]
    assert Path("out/report.html").exists()


@pytest.mark.parametrize("name", ["spec.yaml", "scores.csv", "curves.png", "agents", STATE.name])
def test_a_directory_with_a_conflicting_file_gets_a_subdirectory(name):
    Path(name).write_text("mine")
    directory = Path(watchlearn.run(TINY, out=".").directory)
    assert set(Path.cwd().iterdir()) == {Path(name).absolute(), directory}
    assert Path(name).read_text() == "mine"


def test_concurrent_claims_get_distinct_directories():
    with ThreadPoolExecutor(8) as pool:
        directories = list(pool.map(claim_directory, [Path("out")] * 32))
    assert len(set(directories)) == 32
    assert Path("out").absolute() in directories


def test_concurrent_reports_are_never_mixed():
    reports = [dict.fromkeys(("a.csv", "b.csv"), bytes([index])) for index in range(32)]
    with ThreadPoolExecutor(8) as pool:
        directories = list(pool.map(write_new_files, reports, [Path("out")] * 32))
    for files, directory in zip(reports, directories, strict=True):
        assert {name: (directory / name).read_bytes() for name in files} == files


def test_a_checkpoint_is_atomic_and_reuses_its_disk_space(monkeypatch):
    monkeypatch.setattr(local_checkpoints, "CHUNK_BYTES", 30_000)
    checkpoint, expected, rng = CheckpointFile(Path("shard.sqlite")), {}, random.Random(0)
    for _ in range(40):
        pages = {name: rng.randbytes(rng.randrange(100_000)) for name in rng.sample("abcd", 2)}
        checkpoint.save_pages(pages)
        expected |= pages
    with pytest.raises(TypeError):
        checkpoint.save_pages({"a": b"new", "b": None})
    assert checkpoint.load_pages() == expected
    assert Path("shard.sqlite").stat().st_size < 600_000


def test_long_and_case_variant_agent_names_are_saved_separately():
    names = ["агент" * 20, "агент" * 19 + "!", "DQN", "dqn", "lr=0.1, é"]
    agents = {name: {"algorithm": "dqn", "hidden": [8 + i]} for i, name in enumerate(names)}
    watchlearn.run(TINY | {"agents": agents}, out="out")
    paths = [find_agent_path(Path("out"), name, 0) for name in names]
    assert len({path.read_bytes() for path in paths}) == len(names)
    assert len({str(path).lower() for path in paths}) == len(names)
    assert paths[-1] == Path("out/agents/lr=0.1,%20%C3%A9/0.safetensors")


@given(st.sets(st.text("aA+%é😀", min_size=1, max_size=3) | st.text(min_size=60, max_size=100)))
def test_agent_directory_names_are_bounded_and_distinct(names):
    directories = {get_agent_path(Path(), name, 0, names).parent.name.lower() for name in names}
    assert len(directories) == len(names)
    assert all(len(directory.encode()) <= 255 for directory in directories)
