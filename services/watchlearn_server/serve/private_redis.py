"""The service's private Redis: on a unix socket, with an fsync before each acknowledgement."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import tenacity

from watchlearn.errors import Conflict, InvalidInput, Unavailable
from watchlearn_server.serve.redis_files import RedisFiles
from watchlearn_server.serve.storage_monitor import StorageMonitor
from watchlearn_server.serve.supervisor import Child
from watchlearn_server.store.connection import Connection
from watchlearn_server.store.disk import DiskUsage

_INSTALLERS = {
    "brew": "brew install valkey",
    "apt-get": "sudo apt-get install redis-server",
    "dnf": "sudo dnf install valkey",
    "pacman": "sudo pacman -S valkey",
    "apk": "sudo apk add valkey",
}


def find_server(names: Sequence[str] = ("valkey-server", "redis-server")) -> str:
    """Search PATH, then the interpreter's directory, where `make` installs it."""
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    for name in names:
        if executable := shutil.which(name, path=path):
            return executable
    if len(names) == 1:
        raise Unavailable(f"only {names[0]} can load the stored data, and it is not on PATH")
    conda = "conda install -c conda-forge valkey-server"
    command = next((line for tool, line in _INSTALLERS.items() if shutil.which(tool)), conda)
    raise Unavailable(
        f"neither valkey-server nor redis-server is on PATH. Install one with\n\n    {command}\n\n"
        "or pass --redis-url."
    )


@contextlib.contextmanager
def private_redis(data_dir: Path) -> Iterator[tuple[str, Child]]:
    """Yield its URL, and the unstarted child process for a supervisor to run."""
    files, url_file = RedisFiles(data_dir), data_dir / "redis-url"
    server, redis_dir = find_server(files.list_compatible_servers()), files.directory
    if url_file.exists():
        _stop_orphan(url_file.read_text(), redis_dir)
    _prepare_files(files)
    redis_dir.mkdir(mode=0o700, exist_ok=True)
    # Not in the data directory, because a socket's path is limited to about 100 characters.
    with tempfile.TemporaryDirectory(prefix="watchlearn-") as socket_dir:
        settings = {
            "port": "0",
            "unixsocket": f"{socket_dir}/redis",
            "unixsocketperm": "700",
            "dir": str(redis_dir),
            "logfile": "redis.log",
            "save": "",
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory": str(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2),
            "maxmemory-policy": "noeviction",
        }
        url = f"unix://{socket_dir}/redis"
        monitor = StorageMonitor(files, url)
        try:
            monitor.adjust_reserve()
            url_file.write_text(url)
        except OSError as error:
            raise Unavailable(f"cannot write in {data_dir}: {error.strerror}") from None
        options = [
            argument for name, value in settings.items() for argument in (f"--{name}", value)
        ]
        child = Child(
            "Redis server",
            [server, *options],
            on_exit=lambda _: _prepare_restart(files, child),
            describe_failure=lambda: _describe_failure(files),
        )
        with monitor:
            yield url, child
        if child.process and child.process.poll() == 0 and not files.find_damage():
            with contextlib.suppress(OSError):  # Redis 6.2 has no manifest.
                files.write_record(files.measure())
        url_file.unlink()


def _prepare_files(files: RedisFiles) -> None:
    if damage := files.find_damage():
        raise Conflict(
            f"stored data is lost, so the service will not start: {damage}. "
            + files.describe_repair()
        )
    for path in files.directory.glob("temp-rewriteaof-*"):  # Of a rewrite that was killed.
        path.unlink(missing_ok=True)


def _has_failed_to_load(files: RedisFiles) -> bool:
    log = files.read_last_run_log()
    is_load_error = re.search(r" # .*(append only file|AOF|RDB|manifest)", log)
    is_running_or_full = re.search(r"(?i)ready to accept|No space left", log)
    return bool(is_load_error and not is_running_or_full)


def _prepare_restart(files: RedisFiles, child: Child) -> None:
    _prepare_files(files)
    if child.process and child.process.returncode > 0 and _has_failed_to_load(files):
        raise Conflict(f"Redis could not start again. {_describe_failure(files)}")


def _describe_failure(files: RedisFiles) -> str:
    disk = DiskUsage.measure(files.data_dir)
    warnings = re.findall(r" # (?!WARNING)(.*)", files.read_last_run_log())
    log_summary = f"Its log, redis.log, ends: {' '.join(warnings[-3:])}" if warnings else ""
    if _has_failed_to_load(files):
        return f"Its files are damaged. {log_summary}\n{files.describe_repair()}"
    if not disk.has_room_for_write(0):
        return f"The disk of {files.data_dir} is full; free some space."
    return log_summary


@contextlib.contextmanager
def run_temporary_redis(locked_data_dir: Path) -> Iterator[str]:
    """Yield the URL of a running private Redis."""
    with private_redis(locked_data_dir) as (url, child), subprocess.Popen(child.command) as process:
        child.process = process
        try:
            wait_for_redis(url, child)
            yield url
        finally:
            process.terminate()


@contextlib.contextmanager
def lock_data_dir(data_dir: Path) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        try:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(data_dir / "lock", timeout=0))
        except filelock.Timeout:
            raise Conflict(
                f"another service is using {data_dir}; stop it, or pass --data-dir"
            ) from None
        except OSError as error:
            raise InvalidInput(f"cannot use {data_dir} for data: {error.strerror}") from None
        yield data_dir.absolute()


@contextlib.contextmanager
def open_data_dir_redis(data_dir: Path) -> Iterator[str]:
    """Yield the URL of the running service's Redis, or of a temporary one on `data_dir`."""
    with contextlib.ExitStack() as stack:
        try:
            locked_dir = stack.enter_context(lock_data_dir(data_dir))
        except Conflict:
            if not (data_dir / "redis-url").exists():
                raise InvalidInput(
                    "that service has no Redis of its own; pass --redis-url"
                ) from None
            url = (data_dir / "redis-url").read_text()
        else:
            url = stack.enter_context(run_temporary_redis(locked_dir))
        yield url


def _stop_orphan(url: str, redis_dir: Path) -> None:
    """A killed `serve` leaves its Redis running, and two must never share the files."""
    with contextlib.suppress(Unavailable):
        connection = Connection(url)  # In a copied data directory, `url` is the original's.
        if Path(connection.call("config_get", "dir")["dir"]) == redis_dir.resolve():
            connection.call("shutdown")


def wait_for_redis(url: str, child: Child | None) -> Connection:
    """Wait while the private Redis `child` loads its files. An external Redis gets one attempt."""
    connection = Connection(url)
    if child is None:
        connection.check()
        return connection
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        stop=lambda _: child.is_dead,
        wait=tenacity.wait_fixed(0.02),
    )
    try:
        retrying(connection.check)
    except tenacity.RetryError:
        raise Unavailable(f"Redis could not start. {child.describe_failure()}") from None
    return connection
