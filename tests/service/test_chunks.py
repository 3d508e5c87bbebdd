"""Large values in a real Redis."""

import collections
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import watchlearn
from helpers import SMALL
from watchlearn.models.resources import AgentDescription, HistoryEntry
from watchlearn.models.spaces import as_spaces
from watchlearn_server.store import chunks
from watchlearn_server.store.agents import Snapshot
from watchlearn_server.store.bandits import UPLOAD_TTL_SECONDS
from watchlearn_server.store.connection import key

MIB = 2**20
DESCRIPTION = AgentDescription(settings={"algorithm": "dqn"}, spaces=as_spaces(1, 2), seed=0)
HISTORY_ENTRY = HistoryEntry(steps=0, episodes=0, mean_return=None, trust=[])
RANDOM_BYTES = random.Random(0).randbytes(12 * MIB)
CONTENTS = [
    b"small",
    b"wl-chunks " + b"0" * 56,  # It looks like a reference.
    RANDOM_BYTES[: chunks.MAX_INLINE_BYTES + 1],
    RANDOM_BYTES[: chunks.CHUNK_BYTES],
    RANDOM_BYTES[: chunks.CHUNK_BYTES + 1],
    bytes(3 * chunks.CHUNK_BYTES),  # It repeats a chunk.
]


def save_agent(store, name, file, pages=None, as_version=True):
    store.agents.acquire(name, "owner")
    snapshot = Snapshot(DESCRIPTION, file, pages or {}, pages or {}, HISTORY_ENTRY)
    assert store.agents.save(name, "owner", 0, snapshot, as_version)


def list_chunks(store):
    return store.connection.call("keys", key("chunk", "*"))


def check_reference_counts(store):
    call, expected = store.connection.call, collections.Counter()
    for prefix in chunks.CHUNKED_FIELDS:
        for name in call("keys", key(prefix, "*")):
            for stored in filter(chunks.is_reference, call("hvals", name)):
                expected.update(stored[i : i + 40] for i in range(26, len(stored), 40))
    assert {d: int(n) for d, n in call("hgetall", key("chunk-counts")).items()} == expected
    assert len(list_chunks(store)) == len(expected)


def test_any_order_of_writes_keeps_every_value_and_no_unused_chunk(store):
    operations = st.sampled_from(["save", "version", "version", "restore", "delete"])

    @settings(max_examples=8)
    @given(
        st.lists(
            st.tuples(st.sampled_from("ab"), operations, st.integers(0, 5)), min_size=8, max_size=14
        )
    )
    def check_operations(steps):
        store.connection.call("flushall")
        files, pages, versions = {}, {}, {}
        for name, operation, index in steps:
            content = CONTENTS[index]
            if name not in files:
                assert store.agents.add(name, DESCRIPTION, content)
                files[name], pages[name], versions[name] = content, {}, [content]
            elif operation == "delete":
                store.agents.delete(name)
                del files[name]
            elif operation == "restore":
                number = index % len(versions[name]) + 1
                store.agents.restore(name, number)
                versions[name] += [files[name]] * (files[name] != versions[name][-1])
                files[name], pages[name] = versions[name][number - 1], {}
                versions[name].append(files[name])
            else:
                changed = {str(index % 2): CONTENTS[-index]}
                save_agent(store, name, content, changed, operation == "version")
                files[name], pages[name] = content, pages[name] | changed
                versions[name] += [content] * (operation == "version")
            for each, file in files.items():
                assert store.agents.load(each) == (file, pages[each], pages[each])
            check_reference_counts(store)

    check_operations()


def count_received_bytes(store):
    return store.connection.call("info", "stats")["total_net_input_bytes"]


def test_only_changed_chunks_are_written_even_if_a_header_grows(store):
    def encode_file(header_size, last_byte):
        return header_size.to_bytes(8, "little") + bytes(header_size) + RANDOM_BYTES + last_byte

    store.agents.add("agent", DESCRIPTION, encode_file(80, b"a"))
    before = count_received_bytes(store)
    save_agent(store, "agent", encode_file(88, b"b"))
    assert count_received_bytes(store) - before < 0.1 * MIB
    assert store.agents.get_file("agent") == encode_file(88, b"b")
    assert max(store.connection.call("strlen", name) for name in list_chunks(store)) < MIB


@pytest.mark.parametrize(("mebibytes", "expected"), [(60, [6, 5, 4, 3]), (140, [3, 2])])
def test_versions_have_a_size_budget_and_the_oldest_can_be_restored(store, mebibytes, expected):
    padding = bytes(mebibytes * MIB)
    store.agents.add("agent", DESCRIPTION, padding + b"1")
    for number in range(2, expected[0] + 1):
        save_agent(store, "agent", padding + b"%d" % number)
    assert [version.version for version in store.agents.list_versions("agent")] == expected
    save_agent(store, "agent", padding + b"9", as_version=False)
    store.agents.restore("agent", expected[-1])
    assert store.agents.get_file("agent")[-1:] == b"%d" % expected[-1]
    store.agents.restore("agent", expected[0] + 1)
    assert store.agents.get_file("agent")[-1:] == b"9"
    check_reference_counts(store)


def test_a_download_is_whole_although_the_agent_is_deleted_during_it(store):
    store.agents.add("agent", DESCRIPTION, RANDOM_BYTES)
    parts = store.agents.stream_file("agent")
    store.agents.delete("agent")
    assert b"".join(parts) == RANDOM_BYTES
    assert list_chunks(store) == []


def test_an_expired_writer_frees_its_chunks_and_cannot_publish(store):
    store.agents.add("agent", DESCRIPTION, b"old")
    with store.chunks.stage([RANDOM_BYTES]) as (stored,):
        (pin,) = store.connection.call("zrange", key("pins"), 0, -1)
        store.connection.call("zadd", key("pins"), {pin: 0})
        store.chunks.release_expired_pins()
        assert list_chunks(store) == []
        publish = store.connection.register_script(
            chunks.CHUNK_FUNCTIONS,
            chunks.build_staged_check(2),
            "set_value(ARGV[1], 'file', ARGV[2])",
        )
        with pytest.raises(watchlearn.Unavailable, match="discarded"):
            publish(key("agent", "agent"), stored)
    assert store.agents.get_file("agent") == b"old"


@pytest.mark.parametrize("content", [*CONTENTS, RANDOM_BYTES], ids=len)
@pytest.mark.parametrize("is_deleted", [True, False])
def test_a_trial_upload_is_chunked_until_it_is_deleted_or_expires(store, content, is_deleted):
    call = store.connection.call
    (upload,) = {store.bandits.upload(content) for _ in range(2)}
    store.chunks.release_expired_pins()
    assert store.bandits.get_trial_file(upload) == content
    assert call("strlen", key("trials", upload)) < 1000
    assert call("ttl", key("trials", upload)) == pytest.approx(UPLOAD_TTL_SECONDS, abs=60)
    if is_deleted:
        store.bandits.delete_upload(upload)
    else:
        call("zincrby", key("pins"), -1000 * UPLOAD_TTL_SECONDS, key("trials", upload))
        call("expire", key("trials", upload), 0)
        store.chunks.release_expired_pins()
    assert call("keys") == []


def test_a_corrupt_chunk_is_an_error(store):
    store.agents.add("agent", DESCRIPTION, RANDOM_BYTES)
    store.connection.call("setrange", list_chunks(store)[0], 5, b"rot")
    with pytest.raises(watchlearn.Conflict, match="is corrupt"):
        store.agents.get_file("agent")


def test_stored_bytes_counts_the_report_once_and_falls_with_a_deleted_agent(client, tmp_path):
    job = client.submit(SMALL | {"seeds": 1, "agents": ["bc"]})
    agent = client.agents.get(job.wait().saved("bc", 0))
    file_bytes, initial_bytes = agent.download("agent").stat().st_size, job.refresh().stored_bytes
    for _ in range(2):
        job.save_report(tmp_path / "report")
    report_bytes = sum(path.stat().st_size for path in (tmp_path / "report").rglob("*.*"))
    assert job.refresh().stored_bytes - initial_bytes == pytest.approx(report_bytes, rel=0.05)
    before = job.refresh().stored_bytes
    agent.delete()
    assert before - job.refresh().stored_bytes == pytest.approx(file_bytes, abs=5000)
