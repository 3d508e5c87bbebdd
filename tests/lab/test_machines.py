"""Processes that share only Redis, over TLS with a password."""

import importlib.util
import json
import os
import subprocess
import time
from pathlib import Path

import httpx
import pytest

import watchlearn
from helpers import ENDLESS, SMALL, get_runs, run_cli, wait_until
from lab import Lab

pytestmark = pytest.mark.system

MATCH = {"env": "Match-v0", "steps": 50, "agents": ["dqn"], "eval": {"every": 50}}


@pytest.fixture(scope="module")
def lab(isolated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    pem = directory / "redis.pem"
    subject_options = ["-subj", "/CN=lab", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        pem,
        "-out",
        pem,
    ]
    subprocess.run([*command, *subject_options], check=True, capture_output=True)
    with Lab(directory, certificate=pem) as lab:
        lab.start_gateway().wait_until_ready()
        yield lab


@pytest.fixture(scope="module")
def workers(lab):
    job = lab.client.submit(SMALL | {"seeds": 1})
    assert "no worker is running" in job.info.waiting
    assert httpx.get(f"{lab.url}/readyz").json() == {
        "status": "degraded",
        "workers": 0,
        "control_servers": 0,
    }
    modules = "--env-module=custom_envs", "--env-module=missing_package_env"
    search_path = os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]])
    commands = lab.start_worker(), lab.start_worker(*modules, variables={"PYTHONPATH": search_path})
    assert get_runs(job.wait()) == get_runs(watchlearn.run(SMALL | {"seeds": 1}, out=lab.directory))
    return [worker.wait_until_ready() for worker in commands]


def test_only_a_worker_that_has_the_environment_takes_its_job(lab, workers):
    assert {"Match-v0", "foraging"} <= set(lab.client.environments())
    # MissingPackage-v0 is registered on a worker, but its entry point cannot be imported.
    assert "MissingPackage-v0" not in lab.client.environments()
    has_mujoco = importlib.util.find_spec("mujoco") is not None
    assert ("Ant-v5" in lab.client.environments()) == has_mujoco
    with pytest.raises(watchlearn.InvalidInput, match="did you mean Match-v0"):
        lab.client.submit(MATCH | {"env": "match-v1"})
    with pytest.raises(watchlearn.InvalidInput, match=r"env\.options: Match-v0 cannot be made"):
        lab.client.submit(MATCH | {"env": {"id": "Match-v0", "options": {"x": 1}}})
    assert len(lab.client.submit(MATCH | {"seeds": 30}).wait().agents["dqn"].runs) == 30


def test_sigterm_checkpoints_and_a_job_says_what_it_waits_for(lab, workers):
    job = lab.client.submit(MATCH | {"steps": 10**8, "eval": {"every": 10**8}})
    wait_until(lambda: job.refresh().state == "running")
    time.sleep(1)
    workers[1].stop()
    assert lab.store.connection.call("exists", f"wl:checkpoint|{job.id}|0")
    assert not lab.store.connection.call("exists", "wl:leases")
    assert "no worker has the environment Match-v0" in job.refresh().waiting
    job.cancel()
    workers[1].start()
    workers[1].wait_until_ready()


def test_a_shard_that_kills_its_worker_fails_its_job_and_other_jobs_continue(lab, workers):
    crashing_job = lab.client.submit(
        MATCH | {"env": {"id": "Match-v0", "options": {"fault": "crash"}}}
    )
    assert lab.client.submit(SMALL).wait(60).agents
    with pytest.raises(watchlearn.JobFailed, match=r"5 times in a row \(exit code 3\)"):
        crashing_job.wait(120)


def test_an_environment_that_hangs_is_cancelled_and_frees_its_worker(lab, workers):
    wait_until(lambda: "Match-v0" in lab.client.environments())
    hanging = lab.client.submit(MATCH | {"env": {"id": "Match-v0", "options": {"fault": "hang"}}})
    wait_until(lambda: hanging.refresh().state == "running")
    queued_job = lab.client.submit(MATCH)
    assert hanging.cancel().state == "cancelled"
    assert queued_job.wait(60).agents


def test_a_client_reaches_the_control_server_that_owns_its_agent(lab):
    for control in lab.start_control(), lab.start_control():
        control.wait_until_ready()
    ports = set()
    for i in range(12):
        with lab.client.agents.create(f"a{i}", 1, 2, algorithm="dqn").connect() as control:
            assert control.reset([0.0]) in (0, 1)
            owner = lab.store.agents.get_owner(f"a{i}")
        lab.client.agents.create(f"b{i}", 1, 2, teachers=[{"kind": "live", "agent": f"a{i}"}])
        (port,) = (instance.port for instance in lab.client.status().parts if instance.id == owner)
        for agent in f"a{i}", f"b{i}":
            response = httpx.get(
                f"{lab.url}/v1/control?agent={agent}",
                headers={"Authorization": f"Bearer {lab.token}"},
            )
            assert response.json()["port"] == port
        ports.add(port)
    assert len(ports) == 2
    run_cli("health", "control", "--redis-url", lab.redis_url)


def test_a_full_redis_refuses_new_work_and_keeps_the_old(lab, workers):
    old, running = lab.client.submit(SMALL), lab.client.submit(ENDLESS | {"agents": ["dqn"]})
    result, connection = old.wait(), lab.store.connection
    connection.call("config_set", "maxmemory", connection.get_memory_usage().used // 2)
    try:
        with pytest.raises(watchlearn.LimitExceeded, match="Redis is full"):
            lab.client.submit(SMALL)
        assert httpx.get(f"{lab.url}/readyz").status_code == 503
        time.sleep(2)
        assert (running.refresh().state, old.result()) == ("running", result)
        assert "full" in running.info.waiting
        assert running.cancel().state == "cancelled"
        before, job_bytes = lab.client.status().storage.used_bytes, old.refresh().stored_bytes
        old.delete()
        wait_until(lambda: lab.client.status().storage.used_bytes < before - job_bytes / 2)
    finally:
        connection.call("config_set", "maxmemory", 0)
    assert lab.client.submit(SMALL).wait(30).agents == result.agents


def test_metrics_and_logs(lab, workers):
    job = lab.client.submit(SMALL).wait().job
    metrics = httpx.get(f"{lab.url}/metrics", headers={"Authorization": f"Bearer {lab.token}"}).text
    assert "watchlearn_workers 2.0" in metrics
    assert 'watchlearn_http_seconds_count{method="POST",route="submit",status="202"}' in metrics

    def list_job_logs():
        events = [json.loads(line) for line in lab.log if line.startswith("{")]
        return [(event["part"], event["message"]) for event in events if event.get("job") == job]

    wait_until(
        lambda: (
            list_job_logs()
            == [("gateway", "the job was accepted"), ("worker", "the job succeeded")]
        )
    )
    assert not any(lab.token in line or lab.password in line for line in lab.log)


def test_a_wrong_password_or_certificate_is_refused_and_never_shown(lab):
    for url in lab.redis_url.replace(lab.password, "hunter2"), lab.redis_url.split("?")[0]:
        error = run_cli("worker", "--redis-url", url, code=1).stderr
        assert "Redis" in error
        assert "hunter2" not in error
        assert lab.password not in error
