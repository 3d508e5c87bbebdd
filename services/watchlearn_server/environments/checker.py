"""Builds the environment that a request names in a child process, within time and memory limits.

The child, `checker_process.py`, answers one line of JSON with another. It is reused while it is
healthy, because starting it takes a second.
"""

import contextlib
import json
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, PositiveFloat, PositiveInt

from watchlearn import errors
from watchlearn.errors import InvalidInput, Unavailable
from watchlearn.models.specs import EnvSpec
from watchlearn_server.environments.description import TaskDescription
from watchlearn_server.environments.path_options import check_path_options

MAX_PROCESSES = 4
IMPORT_TIMEOUT_SECONDS = 120.0  # Imports run the operator's code, with no input from a request.
POLL_SECONDS = 0.02
MAX_RETAINED_BYTES = 256 * 2**20  # A child that one environment left larger is not reused.


class CheckLimits(BaseModel):
    seconds: PositiveFloat = 20.0
    memory_mib: PositiveInt = 1024
    allowed_directories: list[Path] = []


class _CheckFailed(Exception):
    """The child exceeded a limit, or exited. The message completes a sentence about it."""


class _Child:
    def __init__(self, modules: Sequence[str]) -> None:
        self.process = psutil.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.checker_process", *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # A worker logs the same warnings.
        )
        self.is_reusable = True

    def call(self, method: str, argument: str, seconds: float, memory_mib: int | None) -> Any:
        self.is_reusable, deadline = False, time.monotonic() + seconds
        try:
            initial_bytes = self.process.memory_info().rss
            self.process.stdin.write(json.dumps([method, argument, seconds]).encode() + b"\n")
            self.process.stdin.flush()
            while not select.select([self.process.stdout], [], [], POLL_SECONDS)[0]:
                added_bytes = self.process.memory_info().rss - initial_bytes
                if memory_mib and added_bytes > memory_mib * 2**20:
                    raise _CheckFailed(f"needs over {memory_mib:,} MiB (WATCHLEARN_ENV_MEMORY_MIB)")
                if time.monotonic() > deadline:
                    setting = " (WATCHLEARN_ENV_TIMEOUT)" if memory_mib else ""
                    raise _CheckFailed(f"takes over {seconds:g} s{setting}")
            reply = json.loads(self.process.stdout.readline())
            added_bytes = self.process.memory_info().rss - initial_bytes
        except psutil.Error, OSError, ValueError:
            self.stop()
            raise _CheckFailed(f"ends its process, with status {self.process.wait()}") from None
        self.is_reusable = not memory_mib or added_bytes < MAX_RETAINED_BYTES
        if "error" in reply:
            raise errors.from_wire(**reply["error"])
        return reply["value"]

    def stop(self) -> None:
        with contextlib.suppress(psutil.Error, OSError), self.process:
            self.process.kill()


class EnvironmentChecker:
    def __init__(self, modules: Sequence[str], limits: CheckLimits) -> None:
        """`modules` are the operator's, which register environments."""
        self._modules, self._limits = modules, limits
        self._slots, self._lock = threading.BoundedSemaphore(MAX_PROCESSES), threading.Lock()
        self._idle: _Child | None = None

    @contextlib.contextmanager
    def _borrow_child(self, field: str, subject: str) -> Iterator[_Child]:
        if not self._slots.acquire(timeout=self._limits.seconds):
            raise Unavailable(f"{MAX_PROCESSES} other environments are being checked; try again")
        try:
            with self._lock:
                child, self._idle = self._idle, None
            if child is None or child.process.poll() is not None:
                child = _Child(self._modules)
            try:
                yield child
            except _CheckFailed as failure:
                raise InvalidInput.at(field, f"{subject} {failure}") from None
            finally:
                with self._lock:
                    is_kept = child.is_reusable and self._idle is None
                    self._idle = child if is_kept else self._idle
                if not is_kept:
                    child.stop()
        finally:
            self._slots.release()

    def _query(self, method: str, name: str = "") -> Any:
        with self._borrow_child("env", "importing it") as child:
            return child.call(method, name, IMPORT_TIMEOUT_SECONDS, None)

    def can_make(self, name: str) -> bool:
        return bool(self._query("can_make", name))

    def is_registered(self, name: str) -> bool:
        return bool(self._query("is_registered", name))

    def list_environment_ids(self) -> list[str]:
        return list(self._query("list_environment_ids"))

    def describe(self, spec: EnvSpec) -> TaskDescription:
        limits = self._limits
        check_path_options(spec.options, limits.allowed_directories)
        field = "env.options" if spec.options else "env"
        with self._borrow_child(field, f"constructing {spec.id}") as child:
            child.call("can_make", spec.id, IMPORT_TIMEOUT_SECONDS, None)
            reply = child.call(
                "describe", spec.model_dump_json(), limits.seconds, limits.memory_mib
            )
        return TaskDescription.model_validate_json(reply)

    def close(self) -> None:
        with self._lock:
            child, self._idle = self._idle, None
        if child:
            child.stop()
