import json
import random
import zipfile
from pathlib import Path

import pytest

import watchlearn
from helpers import SMALL, get_runs, run_cli
from service_process import run_service
from watchlearn.models.resources import AgentDescription, HistoryEntry
from watchlearn.models.spaces import as_spaces
from watchlearn_server.store.agents import Snapshot
from watchlearn_server.store.connection import key
from watchlearn_server.store.jobs import PlanSummary, Submission

DESCRIPTION = AgentDescription(settings={"algorithm": "dqn"}, spaces=as_spaces(1, 2), seed=0)


def test_a_backup_of_a_running_service_restores_to_a_stopped_one(tmp_path):
    with run_service(tmp_path / "old", "--workers=0") as service:
        client = service.client()
        queued_job, token = client.submit(SMALL), client.tokens.create("kept").token
        with client.datasets.demonstrate("shown", 1, 2) as demo:
            demo.show([0.5], 1)
        run_cli("backup", "all.zip", "--data-dir", tmp_path / "old")
    assert (
        "never overwrites"
        in run_cli("backup", "all.zip", "--data-dir", tmp_path / "old", code=1).stderr
    )
    assert "1 jobs" in run_cli("restore", "all.zip", "--data-dir", tmp_path / "new").stderr
    with run_service(tmp_path / "new", "--workers=1") as service:
        client = watchlearn.Client(service.url, token)
        assert client.datasets.get("shown").steps == 1
        assert get_runs(client.jobs.get(queued_job.id).wait()) == get_runs(watchlearn.run(SMALL))


def test_a_failed_restore_leaves_nothing_half_written_and_can_be_run_again(store, tmp_path):
    files = {"small": b"file", "large": random.Random(0).randbytes(30 * 2**20)}
    for name, file in files.items():
        store.agents.add(name, DESCRIPTION, file)
    store.back_up(tmp_path / "a.zip")
    connection = store.connection
    connection.call("flushall")
    limit = connection.get_memory_usage().limit
    connection.call("config_set", "maxmemory", connection.get_memory_usage().used + 25 * 2**20)
    try:
        with pytest.raises(watchlearn.LimitExceeded, match="Redis is full"):
            store.restore(tmp_path / "a.zip")
    finally:
        connection.call("config_set", "maxmemory", limit)
    expected_keys = {"agent|small", "versions|small", "agents", "named-agents", "tick"}
    assert {name.decode()[3:] for name in connection.call("keys")} == expected_keys
    summary = store.restore(tmp_path / "a.zip")
    assert (summary.copied["agents"], summary.skipped) == (1, ["agents/small"])
    store.agents.restore("large", 1)
    assert {name: store.agents.get_file(name) for name in files} == files
    store.agents.delete("large")
    assert {name.decode()[3:] for name in connection.call("keys")} == expected_keys


@pytest.mark.parametrize("template", ["wl-chunks test", "wl-chunks " + "0" * 56, "{reference}"])
def test_a_name_that_looks_like_a_chunk_reference_stays_text(store, template):
    file = random.Random(0).randbytes(100_000)
    store.agents.add("agent", DESCRIPTION, file)
    reference = store.connection.call("hget", key("agent", "agent"), "file").decode()
    name = template.format(reference=reference)
    store.agents.add(name, DESCRIPTION, b"file")
    spec = watchlearn.load_spec(SMALL | {"name": name})
    store.jobs.create("job", Submission(None, spec), spec, PlanSummary(1), {})
    store.back_up(Path("a.zip"))
    for _ in range(3):
        assert store.jobs.cancel("job").name == name
        store.jobs.delete("job")
        assert store.restore(Path("a.zip")).copied["jobs"] == 1
    assert store.agents.get_file("agent") == file
    store.agents.delete("agent")
    assert store.connection.call("keys", key("chunk*")) == []


def test_a_stream_with_the_name_of_a_lease_field_is_backed_up(store):
    store.agents.add("agent", DESCRIPTION, b"file")
    store.agents.acquire("agent", "server")
    entry = HistoryEntry(steps=0, episodes=0, mean_return=None, trust=[])
    snapshot = Snapshot(DESCRIPTION, b"file", {}, {"owner": b"state"}, entry)
    store.agents.save("agent", "server", 1, snapshot, False)
    store.back_up(Path("a.zip"))
    store.connection.call("flushall")
    store.restore(Path("a.zip"))
    assert store.agents.load("agent") == (b"file", {}, {"owner": b"state"})
    assert store.agents.get_owner("agent") is None


def test_a_restore_raises_the_sequence_counter_only_to_that_of_the_backup(store):
    store.connection.call("set", key("tick"), 1000)
    store.back_up(Path("a.zip"))
    for current, expected in (10, b"1000"), (2000, b"2000"):
        store.connection.call("set", key("tick"), current)
        store.restore(Path("a.zip"))
        assert store.connection.call("get", key("tick")) == expected


def test_a_backup_names_a_corrupt_resource_and_changes_no_file(store):
    store.agents.add("damaged", DESCRIPTION, bytes(100_000))
    (chunk,) = store.connection.call("keys", key("chunk", "*"))
    store.connection.call("setrange", chunk, 5, b"x")
    (other_file := Path("a.zip.partial")).write_text("kept")
    with pytest.raises(watchlearn.Conflict, match=r"agents/damaged: .* is corrupt"):
        store.back_up(Path("a.zip"))
    assert (list(Path().iterdir()), other_file.read_text()) == ([other_file], "kept")


def test_a_jobs_trial_file_is_chunked_counted_and_restored(store):
    spec, content = watchlearn.load_spec(SMALL), random.Random(0).randbytes(100_000)
    store.jobs.create("job", Submission(None, spec), spec, PlanSummary(1), {})
    store.submissions.save("job", b"kind: bandit-fit", ("upload/id", content))
    stored_bytes = store.jobs.cancel("job").stored_bytes
    store.back_up(Path("a.zip"))
    store.jobs.delete("job")
    assert store.connection.call("keys", key("chunk*")) == []
    store.restore(Path("a.zip"))
    assert store.load_trial_file("upload/id") == content
    assert store.jobs.get_info("job").stored_bytes == stored_bytes > len(content)
    assert store.connection.call("hstrlen", key("job", "job"), "trial_file") < 100


def test_a_directory_without_data_is_not_backed_up(tmp_path):
    assert "holds no service's data" in run_cli("backup", "a.zip", "--data-dir=typo", code=2).stderr


def test_an_unsupported_or_corrupt_backup_is_rejected_before_any_write(store, tmp_path):
    store.tokens.create("kept", "read")
    store.back_up(file := tmp_path / "a.zip")
    assert store.restore(file).skipped == ["tokens/kept"]
    store.tokens.revoke("kept")
    assert (store.restore(file).copied["tokens"], store.tokens.list_named()) == (0, [])
    store.connection.call("flushall")
    for version, message in (4, "newer watchlearn"), (1, "format 1, from an unreleased"):
        with zipfile.ZipFile(file) as source, zipfile.ZipFile(tmp_path / "b.zip", "w") as copy:
            copy.writestr("0", source.read("0"))
            manifest = json.loads(source.read("manifest.json")) | {"format_version": version}
            copy.writestr("manifest.json", json.dumps(manifest))
        with pytest.raises(watchlearn.Conflict, match=message):
            store.restore(tmp_path / "b.zip")
    file.write_bytes(file.read_bytes()[:60] + bytes(8) + file.read_bytes()[68:])
    with pytest.raises(watchlearn.InvalidInput, match="not a whole"):
        store.restore(file)
    assert store.connection.call("keys") == []
