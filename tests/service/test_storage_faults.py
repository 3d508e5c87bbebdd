"""Damaged files, a full disk and unsafe settings, with real servers."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import watchlearn
from helpers import ENDLESS, find_service_processes, run_cli, wait_until
from service_process import run_service
from watchlearn_server.serve import repair
from watchlearn_server.serve.private_redis import find_server, private_redis, run_temporary_redis
from watchlearn_server.serve.redis_files import MANIFEST_NAME, RedisFiles
from watchlearn_server.store.connection import Connection, key

BASE, INCREMENT = "appendonly.aof.1.base.rdb", "appendonly.aof.1.incr.aof"


@pytest.fixture(scope="module")
def intact_directory(tmp_path_factory):
    with run_temporary_redis(directory := tmp_path_factory.mktemp("intact")) as url:
        for index in range(10):
            Connection(url).call("set", f"value {index}", bytes([65 + index]) * 1000)
    return directory


@pytest.fixture
def files(intact_directory, tmp_path):
    ignore = shutil.ignore_patterns("reserve")
    return RedisFiles(shutil.copytree(intact_directory, tmp_path / "data", ignore=ignore))


def count_values(files):
    with run_temporary_redis(files.data_dir) as url:
        return len(Connection(url).call("keys", "value *"))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("appendonly.*")}


@pytest.mark.parametrize(
    ("name", "damage", "message", "readable_count"),
    [
        (INCREMENT, lambda data: data[:4700], "has 4,700 bytes, but", 4),
        (INCREMENT, lambda data: data[: data.index(b"E\r\n*") + 3], "were acknowledged", 5),
        (INCREMENT, lambda data: data[:-1500] + bytes(1500), "overwritten", 8),
        (INCREMENT, lambda data: data + bytes(4096), "files are damaged", 10),
        (INCREMENT, None, f"{INCREMENT} is missing", 0),
        (MANIFEST_NAME, None, f"{MANIFEST_NAME} is missing", 10),
        (MANIFEST_NAME, lambda data: data.splitlines(True)[0], "is not in", 10),
        (BASE, lambda data: b"", "has 0 bytes", 0),
    ],
)
def test_damage_is_stated_and_the_repair_keeps_the_files(
    files, name, damage, message, readable_count
):
    path = files.aof_directory / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    damaged = read_files(files.aof_directory)
    for _ in range(2):
        with pytest.raises(watchlearn.Error, match=f"(?s){message}.*serve.repair"):
            count_values(files)
    assert read_files(files.aof_directory) == damaged
    repair.repair(files.data_dir)
    assert count_values(files) == readable_count
    (preserved,) = files.data_dir.glob("redis-damaged-*/redis/appendonlydir")
    assert read_files(preserved) == damaged


def test_a_torn_write_that_was_never_acknowledged_is_not_damage(files):
    with (files.aof_directory / INCREMENT).open("ab") as file:
        file.write(b"*3\r\n$3\r\nset\r\n$5\r\nva")
    assert [count_values(files), count_values(files)] == [10, 10]


def test_truncated_files_of_a_release_that_kept_no_record_are_detected(files):
    files.record_path.unlink()
    assert files.find_damage() is None
    os.truncate(files.aof_directory / INCREMENT, 4700)
    assert "middle of a command" in files.find_damage()


def test_files_that_are_damaged_under_a_running_redis_are_rewritten(files):
    with run_temporary_redis(files.data_dir):
        os.truncate(files.aof_directory / INCREMENT, 4700)
        wait_until(lambda: files.read_record().base_sequence > 1)
    assert count_values(files) == 10


@pytest.mark.long
def test_serve_stops_when_its_redis_comes_back_with_less_and_prints_a_working_repair(tmp_path):
    files = RedisFiles(tmp_path / "data")
    with (
        (tmp_path / "log").open("w") as log,
        run_service(files.data_dir, "--workers=0", stderr=log) as service,
    ):
        service.client().agents.create("kept", 1, 2)
        size = (files.aof_directory / INCREMENT).stat().st_size
        service.client().agents.create("lost", 1, 2, seed=1)
        wait_until(lambda: files.read_record().files[INCREMENT].size > size + 20_000)
        (redis,) = find_service_processes(service, "-server")
        redis.send_signal(signal.SIGSTOP)
        os.truncate(files.aof_directory / INCREMENT, size + 5000)
        redis.kill()
        assert service.process.wait(60) == 1
    assert "stored data is lost" in (tmp_path / "log").read_text()
    advice = run_cli("serve", "--data-dir", files.data_dir, "--port=0", code=1).stderr
    (command,) = (line for line in advice.splitlines() if "serve.repair" in line)
    assert "0 jobs, 1 agents" in subprocess.check_output(shlex.split(command), text=True)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (b"REDIS0011", "valkey-server"),
        (b"REDIS0012", "redis-server"),
        (b"VALKEY080", "valkey-server"),
    ],
)
def test_the_server_that_can_load_the_data_is_chosen(
    files, tmp_path, monkeypatch, header, expected
):
    for name in "valkey-server", "redis-server":
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    files.record_path.unlink()
    (files.aof_directory / BASE).write_bytes(header)
    with private_redis(files.data_dir) as (_, child):
        assert Path(child.command[0]).name == expected
    if header != b"REDIS0011":
        (tmp_path / expected).unlink()
        with pytest.raises(watchlearn.Unavailable, match=f"only {expected} can load"):
            find_server(files.list_compatible_servers())


@contextlib.contextmanager
def run_redis(directory, *options):
    socket_path = directory / "socket"
    command = [find_server(), "--port", "0", "--unixsocket", socket_path, "--dir", directory]
    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(socket_path.exists)
            yield Connection(f"unix://{socket_path}")
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--appendonly no", "no append-only file"),
        ("--appendonly yes --appendfsync no", "has appendfsync no."),
        ("--appendonly yes --appendfsync everysec", "has appendfsync everysec."),
        ("--appendonly yes --user default on nopass ~* +@all -config", "not allow CONFIG GET"),
        ("--appendonly yes --appendfsync always", None),
    ],
)
def test_a_redis_that_could_lose_acknowledged_writes_is_named(tmp_path_factory, options, expected):
    with run_redis(tmp_path_factory.mktemp("r"), *options.split()) as connection:
        connection.check()
        connection.check_capacity()
        warning = connection.get_durability_warning()
    assert expected in warning if expected else warning is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--user default on nopass ~* +@all -info", "ACL denies .* 'info'"),
        ("--cluster-enabled yes --cluster-port 0 --bind 127.0.0.1", "Cluster is not supported"),
    ],
)
def test_an_unusable_redis_is_named(tmp_path_factory, options, expected):
    with run_redis(tmp_path_factory.mktemp("r"), *options.split()) as connection:
        with pytest.raises(watchlearn.Error, match=expected):
            connection.check()


@pytest.fixture
def python_with_small_disk(tmp_path):
    """A command that runs Python with a private 96 MiB file system at `tmp_path/disk`."""
    (tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=96m none {tmp_path}/disk && exec {sys.executable} "$@"'
    (script := tmp_path / "python").write_text(
        f"#!/bin/sh\nexec unshare -rm sh -c '{mount}' - \"$@\""
    )
    script.chmod(0o755)
    if subprocess.run([script, "-V"], capture_output=True).returncode:
        pytest.skip("this system allows no private mount namespace")
    return script


def fill_disk(disk):
    """Return whether the reserve was released. A rewrite may free space, so it is repeated."""
    free_bytes = shutil.disk_usage(disk).free
    if not (disk / "reserve").exists():
        return True
    with contextlib.suppress(OSError), (disk / "filler").open("ab") as file:
        file.write(bytes(free_bytes))
    return False


@pytest.mark.long
def test_a_full_disk_refuses_new_work_while_reads_and_deletes_free_space(
    tmp_path, python_with_small_disk
):
    options = {"python": python_with_small_disk, "environment": {"WATCHLEARN_HOME": str(tmp_path)}}
    with (
        (tmp_path / "log").open("w") as log,
        run_service(tmp_path / "disk", "--workers=1", stderr=log, **options) as service,
    ):
        client, disk = service.client(), Path(f"/proc/{service.process.pid}/root{tmp_path}/disk")
        job, agents = client.submit(ENDLESS), []
        connection = Connection((disk / "redis-url").read_text())
        wait_until(lambda: connection.call("exists", key("checkpoint", job.id, 0)), 300)

        def create_agents(count):
            for _ in range(count):
                settings = {"algorithm": "dqn", "hidden": [700, 700], "seed": len(agents)}
                agents.append(client.agents.create(f"agent {len(agents)}", 1, 2, **settings))

        with pytest.raises(watchlearn.LimitExceeded, match="disk is nearly full"):
            create_agents(50)
        expected = agents[0].download("before").read_bytes()
        wait_until(lambda: fill_disk(disk))
        wait_until(lambda: "disk" in httpx.get(f"{service.url}/readyz").text)
        assert "disk is nearly full" in job.refresh().waiting
        with pytest.raises(watchlearn.LimitExceeded, match="disk is nearly full"):
            client.submit(ENDLESS)
        assert agents[0].download("after").read_bytes() == expected
        for agent in agents:
            agent.delete()
        assert job.refresh().state == "running"
        job.cancel()
        wait_until(lambda: client.status().storage.disk_free_bytes > 12 * 2**20)
        (disk / "filler").unlink()
        create_agents(1)
    assert "is nearly full, so new work is refused" in (tmp_path / "log").read_text()
