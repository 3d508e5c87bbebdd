"""The Redis data and the backup of release 0.1.0."""

import asyncio
import contextlib
import itertools
from unittest import mock

import gymnasium
import numpy as np
import pytest
import scenarios
from release import DIRECTORY, EXPECTED
from release import load_redis_data as load_released_data

import watchlearn
from helpers import get_store
from service_process import run_service
from watchlearn.control.connection import StreamConnection
from watchlearn.models.results import RESULT
from watchlearn.models.service import ServiceInstance
from watchlearn.v1 import control_pb2 as wire
from watchlearn_server import jobs
from watchlearn_server.control.loaded_agent import LoadedAgent
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.store import chunks, migration
from watchlearn_server.store.connection import key
from watchlearn_server.training import session
from watchlearn_server.worker.shard_worker import ShardWorker

pytestmark = pytest.mark.system

# Their environments' observations are now encoded differently.
RESTARTED_JOBS = {"dict": "DictCue-v0", "normalized": "ScaledCartPole-v0"}
TRUST_JOBS = ["trust", "peers"]
CUT_AFTER_STEPS = 333
BACKUP_CLIENT = pytest.param("backup_client", marks=pytest.mark.long)


def load_redis_data(store):
    load_released_data(store)
    # The live processes are of this version: the data was loaded under a running service.
    with mock.patch.object(migration.InstanceStore, "list_alive", return_value=[]):
        migration.migrate(store.connection)


@contextlib.contextmanager
def run_populated_service(tmp_path_factory, populate):
    with run_service(tmp_path_factory.mktemp("release"), "--workers=0") as service:
        populate(get_store(service))
        with service.client() as client:
            yield client


@pytest.fixture(scope="module")
def redis_client(isolated, tmp_path_factory):
    with run_populated_service(tmp_path_factory, load_redis_data) as client:
        yield client


def restore_backup(store):
    summary = store.restore(DIRECTORY / "backup.zip")
    assert (min(summary.copied.values()) > 0, summary.skipped) == (True, [])


@pytest.fixture(scope="module")
def backup_client(isolated, tmp_path_factory):
    with run_populated_service(tmp_path_factory, restore_backup) as client:
        yield client


def load_and_save_agents(store):
    load_redis_data(store)
    for name in scenarios.ALGORITHMS:
        released_file = store.agents.get_file(name)
        asyncio.run(LoadedAgent(store, name, "").run_maintenance(idle_seconds=0))
        assert store.agents.get_file(name) != released_file


@pytest.fixture(scope="module")
def resaved_client(isolated, tmp_path_factory):
    with run_populated_service(tmp_path_factory, load_and_save_agents) as client:
        yield client


class Killed(BaseException):
    pass


def read_values(store):
    names = [
        n.decode()
        for p in chunks.CHUNKED_FIELDS
        for n in store.connection.call("keys", key(p, "*"))
    ]
    values = {name: store.chunks.read_hash(name) for name in names}
    return {name: fields | {"bytes": None} for name, fields in values.items()}


def test_a_migration_that_is_killed_at_any_command_completes_at_the_next_start(store, monkeypatch):
    load_released_data(store)
    expected, connection = read_values(store), store.connection
    with connection.client() as redis:
        execute = redis.execute_command
    for limit in itertools.count(1, 7):

        def execute_until_killed(*arguments, counter=itertools.count(), limit=limit, **options):  # noqa: B008
            if next(counter) >= limit:
                raise Killed
            return execute(*arguments, **options)

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(redis, "execute_command", execute_until_killed)
            migration.migrate(connection)
            break
    assert limit > 20
    assert read_values(store) == expected
    assert (connection.call("get", key("format")), connection.call("exists", key("migration"))) == (
        b"3",
        0,
    )
    sizes = [len(value) for name in expected for value in connection.call("hvals", name)]
    assert max(sizes) <= chunks.MAX_INLINE_BYTES
    for pin in connection.call("zrange", key("pins"), 0, -1):
        connection.call("zadd", key("pins"), {pin: 0})
    store.chunks.release_expired_pins()
    for job in store.jobs.list_page(None, 50).items:
        store.jobs.cancel(job.id)
        store.jobs.delete(job.id)
    for resources, page in (
        (store.agents, store.agents.list_page(None, 50, None, None)),
        (store.datasets, store.datasets.list_page(None, 50)),
    ):
        for resource in page.items:
            resources.delete(resource.id)
    assert connection.call("keys", key("chunk", "*")) == []


def test_data_is_not_migrated_under_a_running_release(store, monkeypatch):
    monkeypatch.setattr(migration, "HEARTBEAT_TIMEOUT_SECONDS", -1)
    store.connection.call("set", key("format"), 2)
    worker = ServiceInstance(id="old", kind="worker", group="", host="node1", started=0)
    store.instances.send_heartbeat(worker)
    with pytest.raises(watchlearn.Conflict, match=r"worker of an older watchlearn .* node1"):
        migration.migrate(store.connection)
    assert store.connection.call("get", key("format")) == b"2"


def claim_job(store, job_id):
    for job in store.jobs.list_page(None, 50).items:
        if job.id != job_id and not job.is_finished:
            store.jobs.cancel(job.id)
    return store.leases.claim(seconds=300)


def open_shard(store, lease):
    plan = jobs.create_plan(store.jobs.get_spec(lease.job), store.jobs.get_inputs(lease.job))
    return plan.open(lease.shard, store.leases.load_checkpoint(lease))


def finish_job(store, job_id):
    worker = ShardWorker(store)
    while worker.run_time_slice():
        pass
    return RESULT.validate_json(store.jobs.get_result(job_id))


@pytest.mark.parametrize("checkpoint_count", [0, 1])
@pytest.mark.parametrize("name", [n for n in EXPECTED["resumed_jobs"] if n not in TRUST_JOBS])
def test_an_unfinished_job_resumes_from_its_checkpoint(store, monkeypatch, name, checkpoint_count):
    load_redis_data(store)
    job_id, expected_runs = (EXPECTED["resumed_jobs"][name][field] for field in ("id", "runs"))
    progress = 0 if name in RESTARTED_JOBS else store.jobs.get_info(job_id).progress
    assert progress > 0.4 or name in RESTARTED_JOBS
    with monkeypatch.context() as patch:
        patch.setattr(session, "YIELD_SECONDS", 1e-5)
        for index in range(checkpoint_count + 1):
            lease = claim_job(store, job_id)
            shard, pages = open_shard(store, lease), {}
            assert any(shard.run_in_chunks())
            assert progress <= shard.progress < progress + 0.3
            if index < checkpoint_count:
                progress, pages = shard.progress, shard.create_checkpoint()
            assert store.leases.pause(lease, progress, pages)
    result = finish_job(store, job_id)
    if name in RESTARTED_JOBS:
        spec = {
            "env": RESTARTED_JOBS[name],
            "steps": 800,
            "eval": {"every": 400, "episodes": 3},
            "agents": scenarios.get_agents(["dqn"]),
        }
        expected_runs = scenarios.get_runs(watchlearn.run(spec, workers=1))
    assert scenarios.get_runs(result) == expected_runs


@pytest.mark.parametrize("name", TRUST_JOBS)
def test_an_unfinished_trust_job_restarts_and_gives_the_runs_of_a_new_job(store, name):
    load_redis_data(store)
    job_id = EXPECTED["resumed_jobs"][name]["id"]
    assert store.leases.pause(claim_job(store, job_id), 0, {})
    result = finish_job(store, job_id)
    assert scenarios.get_runs(result) == scenarios.get_runs(watchlearn.run(result.spec, workers=1))


def test_a_named_trust_agent_keeps_its_policy_and_its_cut_stream(store):
    load_redis_data(store)
    released = SavedAgent.parse(store.agents.get_file("trust"))
    agent = LoadedAgent(store, "trust", "")
    assert [stream.sequence for stream in agent.streams.values()] == [CUT_AFTER_STEPS + 1]
    asyncio.run(agent.run_maintenance(idle_seconds=0))
    upgraded = SavedAgent.parse(store.agents.get_file("trust"))
    assert upgraded.format_version > released.format_version
    assert upgraded.description.steps == released.description.steps
    np.testing.assert_equal(*(s.load_policy().network.get_weights() for s in (upgraded, released)))


def test_an_unfinished_job_in_a_backup_restarts_and_gives_the_recorded_runs(store):
    restore_backup(store)
    expected = EXPECTED["resumed_jobs"]["sldrl"]
    assert store.leases.pause(claim_job(store, expected["id"]), 0, {})
    assert scenarios.get_runs(finish_job(store, expected["id"])) == expected["runs"]


@pytest.mark.parametrize("source", ["redis_client", "resaved_client", BACKUP_CLIENT])
@pytest.mark.parametrize("name", scenarios.REPEATABLE)
def test_a_named_agent_acts_as_recorded(request, source, name):
    with request.getfixturevalue(source).agents.get(name).connect(can_hold=True) as control:
        assert scenarios.drive_cartpole(control, 400, seed=2) == EXPECTED["resumed_agents"][name]


def get_decisions(reply):
    return list(reply.actions), list(reply.reasons), list(reply.teachers)


@pytest.mark.parametrize("name", scenarios.REPEATABLE)
def test_a_cut_stream_continues_like_one_that_was_never_cut(redis_client, store, monkeypatch, name):
    requests, replies, send = [], [], StreamConnection.send

    def record_exchange(connection, request):
        send(connection, request)
        requests.append(request)
        replies.append(connection.wait())

    monkeypatch.setattr(StreamConnection, "send", record_exchange)
    reference = scenarios.create_agent(redis_client, f"uncut {name}", name, "live")
    with reference.connect(can_hold=True) as control:
        scenarios.drive_cartpole(control, CUT_AFTER_STEPS + 300, seed=1)
    load_redis_data(store)

    async def resume_stream():
        agent = LoadedAgent(store, name, "")
        ((stream_id, stream),) = agent.streams.items()
        assert stream.sequence == CUT_AFTER_STEPS + 1
        await agent.open_stream(stream_id, wire.Open(drive=stream.options))
        # The first request is a retry, which gets the stored reply.
        for request, expected in list(zip(requests, replies, strict=True))[CUT_AFTER_STEPS:]:
            reply = await stream.receive(request, request.WhichOneof("message"))
            assert get_decisions(reply) == get_decisions(expected), request.sequence

    asyncio.run(resume_stream())
    files = store.agents.get_file(name), reference.download("uncut").read_bytes()
    actual, expected = (SavedAgent.parse(file).load_policy().network for file in files)
    np.testing.assert_equal(actual.get_weights(), expected.get_weights())


@pytest.mark.parametrize("source", ["redis_client", BACKUP_CLIENT])
def test_every_other_resource_opens_whole(request, source):
    client, finished_job = request.getfixturevalue(source), EXPECTED["finished_job"]
    result = client.jobs.get(finished_job["id"]).result()
    assert scenarios.get_runs(result) == finished_job["runs"]
    assert client.agents.get(result.saved("dqn", 0)).info.steps == 300
    job_ids = {job["id"] for job in [finished_job, *EXPECTED["resumed_jobs"].values()]}
    assert {job.id for job in client.jobs.list()} == job_ids
    lines = client.studies.download(EXPECTED["study"], "a.csv").read_text().splitlines()
    released_lines = [line.rpartition(",")[0] for line in lines]  # Without the new `arm_count`.
    assert released_lines == EXPECTED["study_csv"].splitlines()
    with client.bandits.connect("player") as bandit_agent:
        assert bandit_agent.beliefs().alpha == EXPECTED["bandit_alpha"]
    assert [(token.name, token.scope) for token in client.tokens.list()] == [("reader", "read")]


def download_rows(client, dataset):
    path = client.datasets.download(dataset, f"{dataset}.csv")
    return np.loadtxt(path, np.float32, delimiter=",", skiprows=1)


@pytest.mark.parametrize("source", ["redis_client", BACKUP_CLIENT])
def test_datasets_open_whole(request, source):
    client = request.getfixturevalue(source)
    scenarios.record_demonstrations("log.npz")
    client.datasets.upload("log.npz", "new")
    assert download_rows(client, "uploaded").tolist() == download_rows(client, "new").tolist()
    env, expected_rows = gymnasium.make("CartPole-v1"), []
    for episode, seed in enumerate([0, 2]):  # The episode with seed 1 was discarded.
        observation, _ = env.reset(seed=seed)
        for _ in range(40):
            action = scenarios.balance_pole(observation)
            expected_rows.append([episode, *observation.tolist(), action])
            observation = env.step(action)[0]
    assert download_rows(client, "live").tolist() == expected_rows
