"""`watchlearn serve` as real processes."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys

import psutil
import pytest

import watchlearn
from helpers import ENDLESS, SMALL, find_service_processes, get_runs, run_cli, wait_until
from service_process import run_service
from watchlearn import discovery

pytestmark = pytest.mark.system

LONG = {
    "env": "cartpole",
    "steps": 250_000,
    "seeds": 2,
    "eval": {"every": 50_000},
    "agents": ["dqn"],
}


def list_survivors(processes):
    _, running = psutil.wait_procs(processes, timeout=10)
    return [process for process in running if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def expected_runs(tmp_path_factory):
    return get_runs(watchlearn.run(LONG, out=tmp_path_factory.mktemp("run")))


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)]
)
def test_jobs_results_and_agents_survive_a_restart(tmp_path, expected_runs, stop_signal):
    with run_service(tmp_path, "--workers=1") as service:
        client = service.client()
        result = client.submit(SMALL).wait()
        job = client.submit(LONG)
        next(info for info in job.events() if info.progress > 0.3)
        children = psutil.Process(service.process.pid).children(recursive=True)
        service.process.send_signal(stop_signal)
        assert service.process.wait() == (0 if stop_signal == signal.SIGINT else -stop_signal)
        if stop_signal == signal.SIGINT:
            assert not list_survivors(children)
    with run_service(tmp_path, "--workers=2") as service:
        assert not list_survivors(children)
        client = service.client()
        assert client.jobs.get(result.job).result() == result
        assert client.agents.get(result.saved("sldrl", 2)).info.steps == 1500
        assert get_runs(client.jobs.get(job.id).wait()) == expected_runs


def test_serve_restarts_its_redis_and_its_gateway(tmp_path, expected_runs):
    with run_service(tmp_path, "--workers=1") as service:
        job = service.client().submit(LONG)
        for name, progress in ("gateway", 0.1), ("-server", 0.5):
            next(info for info in job.events() if info.progress > progress)
            (process,) = find_service_processes(service, name)
            process.kill()
        assert get_runs(job.wait()) == expected_runs


def test_local_clients_find_the_service_and_its_private_token(tmp_path):
    with run_service(tmp_path, "--workers=0", environment={"WATCHLEARN_TOKEN": ""}) as service:
        token = (tmp_path / "token").read_text().strip()
        assert len(token) > 30
        for secret in tmp_path / "token", *(discovery.get_home_directory() / "services").iterdir():
            assert stat.S_IMODE(secret.stat().st_mode) == 0o600
        assert watchlearn.Client().submit(SMALL).info.state == "queued"
        assert (
            discovery.find_endpoint(service.url.replace("127.0.0.1", "localhost"), None).token
            == token
        )
        assert discovery.find_endpoint("http://127.0.0.1:1", None).token is None
        assert "another service" in run_cli("serve", "--data-dir", tmp_path, code=1).stderr
    assert discovery.find_endpoint(None, None).token is None


def test_startup_errors_name_their_cause(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = run_cli(
            "serve", "--data-dir", tmp_path, "--port", listener.getsockname()[1], code=1
        )
    assert "choose another --port" in process.stderr
    process = run_cli("serve", "--data-dir", tmp_path, "--port=0", "--env-module=nowhere", code=2)
    assert "cannot import nowhere" in process.stderr
    assert "Traceback" not in process.stderr
    invalid_level = os.environ | {"WATCHLEARN_LOG_LEVEL": "loud"}
    process = run_cli("serve", "--data-dir", tmp_path, "--port=0", env=invalid_level, code=2)
    assert "must be info, warning or error" in process.stderr


@pytest.mark.parametrize("level", ["INFO", "warning"])
def test_the_log_level_decides_whether_jobs_are_logged(tmp_path, capfd, level):
    environment = {"WATCHLEARN_LOG_LEVEL": level}
    with run_service(tmp_path, "--workers=0", environment=environment) as service:
        job = service.client().submit(SMALL)
    assert (job.id in capfd.readouterr().err) == (level == "INFO")


NOISY_MODULE = """
import logging, warnings

warnings.warn("a Python warning")
library = logging.getLogger("library")
library.setLevel(logging.INFO)
library.info("a library's info")
library.warning("a library's warning")
library.error("a library's error")
"""


@pytest.mark.parametrize("level", ["warning", "error"])
def test_the_log_level_applies_to_every_process_and_library(tmp_path, capfd, level):
    (tmp_path / "noisy.py").write_text(NOISY_MODULE)
    options, environment = ("--workers=1", "--env-module=noisy"), {"WATCHLEARN_LOG_LEVEL": level}
    with run_service(tmp_path / "data", *options, environment=environment):
        pass
    records = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert {(record["part"], record["level"]) for record in records} == {
        (process_name, expected_level)
        for process_name in ("supervisor", "gateway", "control", "worker")
        for expected_level in {level, "error"}
    }


def test_another_applications_celery_variables_are_ignored(tmp_path, capfd):
    other_broker = f"redis+socket://{tmp_path}/other"
    environment = {
        **dict.fromkeys(["CELERY_BROKER_URL", "BROKER_URL"], other_broker),
        **dict.fromkeys(["CELERY_BROKER_READ_URL", "CELERY_BROKER_WRITE_URL"], other_broker),
        **dict.fromkeys(["CELERY_RESULT_BACKEND", "CELERY_LOADER", "APP"], "other_app"),
        **dict.fromkeys(["CELERY_CONFIG_MODULE", "DJANGO_SETTINGS_MODULE"], "other_app.settings"),
    }
    with run_service(tmp_path, "--workers=1", environment=environment) as service:
        job = service.client().submit({"env": "cartpole", "steps": 100, "agents": ["dqn"]})
        assert job.wait(timeout=240).agents["dqn"].runs[0].total_steps == 100
    assert capfd.readouterr().err == ""


def test_a_missing_redis_server_gets_the_command_that_installs_one(monkeypatch, tmp_path):
    from watchlearn_server.serve.private_redis import find_server

    (tmp_path / "brew").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(watchlearn.Unavailable, match="brew install valkey"):
        find_server()


@pytest.mark.parametrize("env", ["cartpole", pytest.param("CartPole-v1", marks=pytest.mark.long)])
def test_ctrl_c_on_a_run_leaves_no_process(tmp_path, env):
    (tmp_path / "spec.yaml").write_text(str(ENDLESS | {"env": env, "seeds": 4}))
    command = [sys.executable, "-m", "watchlearn", "run", "spec.yaml", "--workers=2"]
    run = psutil.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: sum(process.cpu_times().user for process in [run, *run.children()]) > 7, 120)
    children = run.children(recursive=True)
    os.killpg(run.pid, signal.SIGINT)
    assert "Traceback" not in run.communicate(timeout=30)[1]
    assert run.returncode == 130
    assert not list_survivors(children)
