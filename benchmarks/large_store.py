"""A store of over 2 GB, with agents above the 512 MB of a Redis value: backup and restore."""

import hashlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import watchlearn
from service_process import run_service

MAX_COMMAND_BYTES = 500e6
SETTINGS = {"algorithm": "dqn", "hidden": [6000, 6000], "learning_starts": 8, "batch_size": 8}


def run_command(*arguments):
    """Return its peak memory in bytes, without the Redis that it starts, and its seconds."""
    process = psutil.Popen([sys.executable, "-m", "watchlearn", *map(str, arguments)])
    peak_bytes, start = 0, time.monotonic()
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return peak_bytes, time.monotonic() - start


def create_agents(client):
    """A job's agent, and a named one whose two versions differ."""
    spec = {"env": "cartpole", "steps": 16, "agents": {"dqn": SETTINGS}}
    client.submit(spec | {"eval": {"every": 16, "episodes": 1}}).wait(600)
    for name, stream_count in ("large", 2), ("other", 0):
        agent = client.agents.create(name, 4, 2, seed=stream_count + 1, **SETTINGS)
        for _ in range(stream_count):
            with agent.connect(patience=600) as control:
                control.reset([0] * 4)
                for index in range(16):
                    control.step([index] * 4, 1.0)


def describe_agents(client, directory):
    description = {}
    for info in client.agents.list():
        agent = client.agents.get(info.id)
        with agent.download(directory / "agent").open("rb") as file:
            description[info.id] = hashlib.file_digest(file, "sha256").digest(), agent.versions()
    return description


def main(directory):
    old, new, backup = directory / "old", directory / "new", directory / "backup.zip"
    with run_service(old, "--workers=1") as service:
        client = watchlearn.Client(service.url, service.token, timeout=600)
        create_agents(client)
        expected, used_bytes = (
            describe_agents(client, directory),
            client.status().storage.used_bytes,
        )
        costs = {"backup": run_command("backup", backup, "--data-dir", old)}
    costs["restore"] = run_command("restore", backup, "--data-dir", new)
    with run_service(new, "--workers=0") as service:
        client = watchlearn.Client(service.url, service.token, timeout=600)
        assert describe_agents(client, directory) == expected
    print(f"A store of {used_bytes / 1e9:.1f} GB was restored whole.")
    for command, (peak_bytes, seconds) in costs.items():
        print(f"{command}: {peak_bytes / 1e6:.0f} MB, {seconds:.0f} s")
    return any(peak_bytes > MAX_COMMAND_BYTES for peak_bytes, _ in costs.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(int(main(Path(temporary_directory))))
