import itertools
import os
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import custom_envs  # noqa: F401
from service_process import run_service
from watchlearn_server.serve.private_redis import private_redis, wait_for_redis
from watchlearn_server.store import Store

# A background job ignores SIGINT, and under nohup SIGHUP. So would the commands that tests signal.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test sees the user's own service, and every child process finds custom_envs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WATCHLEARN_URL", raising=False)
        patch.delenv("WATCHLEARN_TOKEN", raising=False)
        patch.setenv("WATCHLEARN_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def service_home(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="session")
def service(isolated, service_home):
    own_home = {"WATCHLEARN_HOME": str(service_home)}
    options = "--workers=2", "--env-module=custom_envs"
    with run_service(service_home, *options, environment=own_home) as running:
        yield running


@pytest.fixture
def client(service):
    with service.client() as client:
        yield client
        # A job that is left running would slow the other tests.
        for job in itertools.islice(client.jobs.list(), 10):
            if not job.is_finished:
                client.jobs.get(job.id).cancel()


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """A Redis with no service in front of it."""
    with private_redis(tmp_path_factory.mktemp("redis")) as (url, child):
        with subprocess.Popen(child.command) as process:
            child.process = process
            wait_for_redis(url, child)
            yield url
            process.terminate()


@pytest.fixture
def store(redis_url):
    store = Store(redis_url)
    store.connection.call("flushall")
    return store
