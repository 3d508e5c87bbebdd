"""The job store against a real Redis, with no gateway or Celery."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import watchlearn
from helpers import SMALL, get_runs, wait_until
from watchlearn.models.results import RESULT
from watchlearn_server import jobs
from watchlearn_server.store.connection import key
from watchlearn_server.store.jobs import PlanSummary, Submission
from watchlearn_server.store.leases import MAX_ATTEMPTS
from watchlearn_server.worker.shard_worker import ShardWorker


def submit_job(store, job, shards=None, spec=SMALL):
    resolved, inputs = jobs.resolve(watchlearn.load_spec(spec), store)
    shards = shards or jobs.create_plan(resolved, inputs).shards
    store.jobs.create(job, Submission(None, resolved), resolved, PlanSummary(shards), inputs)


def test_jobs_are_scheduled_round_robin(store):
    submit_job(store, "large", 1000)
    store.leases.claim()
    submit_job(store, "small", 2)
    assert [store.leases.claim().job for _ in range(5)] == ["small", "large"] * 2 + ["large"]


def test_a_shard_that_keeps_killing_its_worker_fails_the_job(store):
    submit_job(store, "job", 1)
    assert [store.leases.claim(seconds=0).shard for _ in range(MAX_ATTEMPTS)] == [0] * MAX_ATTEMPTS
    assert store.leases.claim() is None
    with pytest.raises(watchlearn.JobFailed, match="the worker died on shard 0"):
        store.jobs.get_result("job")


def test_shards_resumed_by_other_workers_give_the_same_result(store, monkeypatch):
    monkeypatch.setattr("watchlearn_server.worker.shard_worker.CHECKPOINT_TIME_RATIO", 0)
    spec = SMALL | {"steps": 6000, "seeds": 1}
    submit_job(store, "job", spec=spec)
    workers, slice_count = [ShardWorker(store, slice_seconds=0.003) for _ in range(2)], 0
    while workers[slice_count // 3 % 2].run_time_slice():
        slice_count += 1
    assert slice_count > 6
    assert get_runs(RESULT.validate_json(store.jobs.get_result("job"))) == get_runs(
        watchlearn.run(spec)
    )
    store.jobs.delete("job")
    assert sorted(store.connection.call("keys")) == [key(k).encode() for k in ("events", "tick")]


def test_a_long_evaluation_takes_turns_with_other_jobs_and_gives_the_same_result(store):
    long_spec = {"env": "cartpole", "steps": 100, "agents": ["dqn"]}
    long_spec["eval"] = {"every": 100, "episodes": 50_000}
    submit_job(store, "small", spec=long_spec | {"eval": {"every": 100}})
    worker = ShardWorker(store, slice_seconds=0.01)
    while worker.run_time_slice():  # It compiles here.
        pass
    store.jobs.delete("small")
    for job in "first", "second":
        submit_job(store, job, spec=long_spec)

    def run_until_idle():
        while worker.run_time_slice():
            pass

    with ThreadPoolExecutor() as pool:
        finished = pool.submit(run_until_idle)
        wait_until(lambda: store.connection.call("zcard", key("leases")) == 2)
        submit_job(store, "small", spec=long_spec | {"eval": {"every": 100}})
        finished.result()
    small, first, second = map(store.jobs.get_info, ["small", "first", "second"])
    assert small.ended < min(first.ended, second.ended)
    results = [RESULT.validate_json(store.jobs.get_result(job)) for job in ("first", "second")]
    assert list(map(get_runs, results)) == [get_runs(watchlearn.run(long_spec))] * 2


def test_a_workers_death_counts_only_against_the_shard_that_was_running(store):
    submit_job(store, "suspended", 1)
    submit_job(store, "fatal", 1)
    for _ in range(MAX_ATTEMPTS):
        first = store.leases.claim(worker="worker")
        second = store.leases.claim(worker="worker", suspended=[first])
        leases = {lease.job: lease for lease in (first, second)}
        store.leases.set_held("worker", leases["fatal"], [leases["suspended"]])
        store.leases.report_worker_exit("worker", "exit code 3")
    assert store.jobs.get_info("fatal").state == "failed"
    assert store.leases.claim().job == "suspended"


def test_a_redis_that_evicts_keys_is_rejected(store):
    store.connection.call("config_set", "maxmemory-policy", "allkeys-lru")
    try:
        with pytest.raises(watchlearn.Conflict, match="noeviction"):
            store.connection.check()
    finally:
        store.connection.call("config_set", "maxmemory-policy", "noeviction")


@pytest.mark.parametrize(
    ("version", "message"), [(1, "format 1, from an unreleased"), (4, "upgrade")]
)
def test_an_unsupported_format_is_rejected_and_left_unchanged(store, version, message):
    store.connection.call("set", key("format"), version)
    with pytest.raises(watchlearn.Conflict, match=message):
        store.connection.check()
    assert int(store.connection.call("get", key("format"))) == version


def test_any_order_of_events_commits_each_shard_once(store):
    class LeaseStateMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            store.connection.call("flushall")
            submit_job(store, "job", 3)
            self.leases = []
            self.valid_leases = set()
            self.done = {}
            self.pages = {}
            self.state = "active"

        @rule()
        def claim(self):
            lease, leased_shards = store.leases.claim(), {each.shard for each in self.valid_leases}
            waiting = ({0, 1, 2} - set(self.done) or {3}) - leased_shards
            assert bool(lease) == (bool(waiting) and self.state == "active")
            if lease:
                assert lease.shard in waiting
                assert store.leases.load_checkpoint(lease) == self.pages.get(lease.shard, {})
                self.leases.append(lease)
                self.valid_leases.add(lease)

        @precondition(lambda self: self.leases)
        @rule(
            lease_index=st.integers(0, 3),
            operation=st.sampled_from(["commit", "commit", "pause", "renew", "expire"]),
        )
        def apply_operation(self, lease_index, operation):
            lease = self.leases[-1 - lease_index % len(self.leases)]
            valid = lease in self.valid_leases and self.state == "active"
            content = b"%d" % lease.token
            if operation == "renew":
                assert store.leases.renew(lease, 0.5) == valid
                return
            if operation == "pause":
                assert store.leases.pause(lease, 0.5, {"core": content}) == valid
                self.pages |= {lease.shard: {"core": content}} if valid else {}
            elif operation == "expire" and valid:
                store.connection.call("zadd", key("leases"), {f"job|{lease.shard}": 0})
                store.connection.call("delete", key("attempts", "job"))
                assert store.leases.requeue_expired()
            elif operation == "commit" and lease.shard == 3:
                assert store.leases.succeed(lease, "{}") == valid
                self.state = "succeeded" if valid else self.state
            elif operation == "commit":
                assert store.leases.commit(lease, content, []) == valid
                self.done |= {lease.shard: content} if valid else {}
            self.valid_leases.discard(lease)

        @precondition(lambda self: len(self.leases) > 5 and self.state == "active")
        @rule()
        def cancel(self):
            self.state = store.jobs.cancel("job").state
            assert self.state == "cancelled"

        @invariant()
        def check_store_matches_model(self):
            info = store.jobs.get_info("job")
            assert (info.shards_done, info.is_finished) == (len(self.done), self.state != "active")
            if not info.is_finished:
                assert store.leases.get_outputs("job") == [self.done[i] for i in sorted(self.done)]

    run_state_machine_as_test(
        LeaseStateMachine, settings=settings(max_examples=40, stateful_step_count=30)
    )
