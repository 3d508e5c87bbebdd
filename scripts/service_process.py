"""`watchlearn serve` as a child process on free ports: for the demo, benchmarks and tests."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from watchlearn.client import Client
from watchlearn.errors import Unavailable


class Running(NamedTuple):
    url: str
    token: str
    process: subprocess.Popen[str]

    def client(self) -> Client:
        return Client(self.url, self.token)

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables for a command that uses this service."""
        return {**os.environ, "WATCHLEARN_URL": self.url, "WATCHLEARN_TOKEN": self.token}


@contextlib.contextmanager
def run_service(
    data_dir: Path,
    *options: str,
    environment: Mapping[str, str] | None = None,
    python: str | Path = sys.executable,
    stderr: IO[str] | None = None,
) -> Iterator[Running]:
    """Yield the service once it is ready. It logs to `stderr`, by default the caller's."""
    variables = {**os.environ, "WATCHLEARN_TOKEN": secrets.token_hex(), **(environment or {})}
    variables.setdefault("WATCHLEARN_HOME", str(data_dir))  # Hides it from client discovery.
    variables.setdefault("WATCHLEARN_LOG_LEVEL", "warning")
    command = [str(python), "-m", "watchlearn", "serve", "--data-dir", str(data_dir)]
    process = subprocess.Popen(
        [*command, "--port=0", "--grpc-port=0", *options],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )
    assert process.stdout is not None
    try:
        url = _read_url(process.stdout)
        threading.Thread(target=process.stdout.read, daemon=True).start()  # Drains the pipe.
        yield Running(url, variables["WATCHLEARN_TOKEN"], process)
    finally:
        process.terminate()
        process.wait()


def _read_url(stdout: IO[str]) -> str:
    for line in stdout:
        if match := re.search(r"ready at (\S+)", line):
            return match[1]
    raise Unavailable("`watchlearn serve` exited before it was ready; see its standard error")
