import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from probes import (
    ONE_STEP,
    drive_counter,
    load_parameters,
    load_transitions,
)

import neighbours
import watchlearn
from helpers import SMALL, find_service_processes, get_store, wait_until
from service_process import run_service
from watchlearn.models.resources import HistoryEntry
from watchlearn.v1 import control_pb2 as wire
from watchlearn_server.control import agent_cache, write_budget
from watchlearn_server.control.background import BackgroundLearner
from watchlearn_server.store.agents import Snapshot


def test_through_random_disconnects_every_transition_is_learned_once(client, service, name, proxy):
    with client.agents.create(f"{name}-reference", 1, 2, **ONE_STEP).connect() as control:
        reference = drive_counter(control, 1500)
    proxy.disconnect_probability = 0.01
    with client.agents.create(name, 1, 2, **ONE_STEP).connect() as control:
        expected = drive_counter(control, 1500)
    assert proxy.disconnect_count > 20
    assert load_transitions(service, name) == expected == reference
    parameters, reference_parameters = (
        load_parameters(service, n) for n in (name, f"{name}-reference")
    )
    assert (parameters == reference_parameters).all()


def test_through_random_disconnects_every_demonstration_is_kept_once(client, name, proxy):
    proxy.disconnect_probability = 0.02
    with client.datasets.demonstrate(name, 1, 2) as demo:
        for i in range(300):
            demo.show([i], i % 2)
    assert proxy.disconnect_count > 5
    rows = client.datasets.download(name, "demos.csv").read_text().split()[1:]
    assert rows == [f"0,{i},{i % 2}" for i in range(300)]


@pytest.mark.alone
def test_a_50_hz_loop_keeps_its_deadline_through_a_network_stall(client, service, name, proxy):
    """Only action i % 5 is allowed at step i, so a late reply would show. The fallback is 5."""
    agent = client.agents.create(name, 1, 6, **ONE_STEP)
    latencies, actions, backlog = [], [], 0
    with agent.connect(deadline=0.01, fallback=5, max_backlog=200) as control:
        start_time = time.monotonic()
        for i in range(750):
            time.sleep(max(start_time + i / 50 - time.monotonic(), 0))
            if i == 50:
                proxy.stalled_until = time.monotonic() + 10
            mask, request_time = [a == i % 5 for a in range(6)], time.monotonic()
            actions.append(control.step([i], 0, mask=mask) if i else control.reset([i], mask))
            latencies.append(time.monotonic() - request_time)
            assert (actions[i], control.decision.reason == "fallback") in [
                (i % 5, False),
                (5, True),
            ]
            connection = control._vector._connection
            backlog = max(backlog, connection.sent_sequence - connection.acked_sequence)
    assert (
        sum(latency > 0.02 for latency in latencies) <= 7
    )  # The scheduler may be late now and then.
    assert max(latencies) < 0.5
    assert (set(actions[50:500]), backlog) == ({5}, 200)
    assert actions[-50:].count(5) < 25
    transitions = load_transitions(service, name)
    assert all(
        (action, next_index) == (actions[int(index)], index + 1)
        for index, action, _, _, next_index in transitions
    )
    assert (
        len({transition[0] for transition in transitions})
        == len(transitions)
        == 749 - control.dropped - 1
    )


@pytest.mark.alone
def test_after_kill_9_the_loop_continues_and_nothing_is_lost(tmp_path):
    with run_service(tmp_path, "--workers=0") as service:
        client, expected = service.client(), []
        agent = client.agents.create("arm", 1, 2, **ONE_STEP)
        with agent.connect() as control, client.datasets.demonstrate("demos", 1, 2) as demo:
            for round_index, process_name in enumerate(["control", "control", "-server", None]):
                start_time = time.monotonic()
                expected += drive_counter(control, 275, start=1000 * round_index)
                demo.show([round_index], 1)
                assert time.monotonic() - start_time < 15
                if round_index == 1:  # The first kill comes before any checkpoint, this one after.
                    wait_until(lambda: agent.refresh().steps > 0)
                    expected += drive_counter(control, 20, start=1500)
                for process in (
                    find_service_processes(service, process_name) if process_name else ()
                ):
                    process.kill()
        assert load_transitions(service, "arm") == expected
        assert client.datasets.get("demos").steps == 4


@pytest.mark.alone
def test_a_50_hz_loop_keeps_its_deadline_beside_a_large_agent(service):
    """`make faults` measures this more precisely, and also beside a compilation."""
    with neighbours.drive_large_agent(service) as get_message_count:
        before = get_message_count()
        (missed,) = neighbours.count_missed_deadlines([service], 150)
        assert get_message_count() > before
    assert missed < 30


def test_an_agent_in_its_own_thread_learns_each_transition_once_and_repeatably(
    client, service, name, proxy
):
    """Its updates are too large for the event loop, and checkpoints fall between them."""
    settings = ONE_STEP | {"algorithm": "dqn", "hidden": [384, 384]}

    def drive(agent_name):
        with client.agents.create(agent_name, 1, 2, **settings).connect() as control:
            return drive_counter(control, 400)

    reference = drive(f"{name}-reference")
    proxy.disconnect_probability = 0.02
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(drive, [name, f"{name}-2"])) == [reference] * 2
    assert proxy.disconnect_count > 10
    assert load_transitions(service, name) == reference
    parameters = [load_parameters(service, n) for n in (name, f"{name}-2", f"{name}-reference")]
    assert (parameters[0] == parameters[2]).all()
    assert (parameters[1] == parameters[2]).all()


@pytest.mark.parametrize(
    ("checkpoint_bytes", "steps_per_second", "expected"),
    [(4_300_000, 1, 10), (4_300_000, 1000, 300), (300_000, 1, 24), (300_000, 50, 300)],
)
def test_checkpoints_follow_the_work_done(
    monkeypatch, checkpoint_bytes, steps_per_second, expected
):
    """The number of checkpoints in five minutes."""
    second, count = 0, 0
    monkeypatch.setattr(write_budget, "time", SimpleNamespace(monotonic=lambda: second))
    budget = write_budget.WriteBudget(0)
    for second in range(1, 301):
        if budget.is_due(second * steps_per_second):
            budget.record_write(checkpoint_bytes, second * steps_per_second)
            count += 1
    assert count == pytest.approx(expected, abs=1)


def test_a_slow_loop_does_not_write_a_large_agent_every_second(client, service, name):
    agent = client.agents.create(name, 1, 2, algorithm="dqn", hidden=[512, 512])
    with agent.connect() as control:
        control.reset([0])
        control.step([1], 0)
        wait_until(lambda: agent.refresh().steps == 1)
        for index in range(3):
            control.step([index], 0)
            time.sleep(1)
        assert (agent.refresh().steps, agent.refresh().streams) == (1, 1)
    assert agent.refresh().steps == 4


def test_no_new_stream_is_served_after_its_agents_job_is_deleted(client):
    job = client.submit(SMALL | {"seeds": 1, "agents": ["bc"]})
    agent = client.agents.get(job.wait().saved("bc", 0))
    with agent.connect(learn=False):
        job.delete()
        with pytest.raises(watchlearn.NotFound):
            agent.connect(learn=False)


CRASHING_CLIENT = """
import os, sys, watchlearn
control = watchlearn.Client().agents.get(sys.argv[1]).connect()
control.reset([0])
control.step([1], 1, action=0)
control.step([2], 4, action=1)
os._exit(0)
"""


def test_a_restarted_clients_abandoned_episode_counts_as_truncated(client, service, name):
    agent = client.agents.create(name, 1, 2, algorithm="dqn", n_step=5, gamma=0.5)
    subprocess.run(
        [sys.executable, "-c", CRASHING_CLIENT, name], env=service.environment, check=True
    )
    wait_until(lambda: agent.refresh().streams == 0)
    with client.agents.create(name, 1, 2, algorithm="dqn", exist_ok=True).connect() as control:
        control.reset([50])
    assert load_transitions(service, name) == [(0, 0, 3, 0.25, 2), (1, 1, 4, 0.5, 2)]


def test_one_server_owns_an_agent_until_it_is_idle(client, service, name, monkeypatch):
    monkeypatch.setattr(agent_cache, "CHECKPOINT_SECONDS", 0.05)
    agent = client.agents.create(name, 1, 2)

    async def run_other_server():
        cache = agent_cache.AgentCache(get_store(service), idle_seconds=0.3)
        stream = await cache.open("id", wire.Open(drive=wire.Drive(agent=name)))
        with pytest.raises(watchlearn.Unavailable, match="another control server"):
            await asyncio.to_thread(agent.connect, patience=0.5)
        await stream.detach()
        await asyncio.to_thread(wait_until, lambda: not cache.loaded)

    asyncio.run(run_other_server())
    with agent.connect(patience=3) as control:  # Less than the lease's duration.
        assert control.reset([0]) in (0, 1)


def test_a_failed_background_update_ends_the_agents_streams(client, service, name, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr(BackgroundLearner, "_start_batch", raise_memory_error)
    client.agents.create(name, 1, 2, algorithm="dqn", background=True)

    async def open_stream():
        cache = agent_cache.AgentCache(get_store(service))
        with pytest.raises(watchlearn.Conflict, match="failed with MemoryError"):
            await cache.open("id", wire.Open(drive=wire.Drive(agent=name)))

    asyncio.run(open_stream())


def test_a_server_that_lost_its_lease_cannot_write(client, service, name):
    client.agents.create(name, 1, 2)
    agents = get_store(service).agents
    agents.acquire(name, "old")
    agents.renew(name, "old", streams=1, seconds=0)
    agents.acquire(name, "new")
    snapshot = Snapshot(
        agents.get_info(name),
        b"stale",
        {},
        {},
        HistoryEntry(steps=0, episodes=0, mean_return=None, trust=[]),
    )
    assert not agents.save(name, "old", 0, snapshot, True)
    assert agents.get_file(name) != b"stale"
