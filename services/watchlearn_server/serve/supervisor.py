"""The supervisor starts child processes, restarts any that exits, and stops them in order."""

import contextlib
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Self

from watchlearn.errors import Unavailable

SHUTDOWN_TIMEOUT_SECONDS = 6.0  # For a worker to checkpoint.
RESTART_INTERVAL_SECONDS = 1.0  # The minimum time between two starts of one child.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class Child:
    name: str
    command: list[str]
    environment: dict[str, str] | None = None
    pass_fds: Sequence[int] = ()
    notifies_ready: bool = False  # It writes "ready" on its standard output.
    on_exit: Callable[[str], None] | None = None  # Gets `exit_status`, before a restart.
    describe_failure: Callable[[], str] = lambda: ""  # The cause of an exit, if it is known.
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0

    def start(self, capture_stdout: bool) -> None:
        if self.process and self.process.stdin:
            self.process.stdin.close()
        # In a new session, so that Ctrl-C reaches only the supervisor.
        self.process = subprocess.Popen(
            self.command,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE
            if capture_stdout and self.notifies_ready
            else subprocess.DEVNULL,
            pass_fds=self.pass_fds,
            start_new_session=True,
        )
        self.started_at = time.monotonic()

    @property
    def exit_status(self) -> str:
        """The exit code or signal of its last process; empty if none has exited."""
        code = self.process and self.process.returncode
        if not isinstance(code, int):
            return ""
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"

    @property
    def is_dead(self) -> bool:
        return self.process is None or self.process.poll() is not None


class _ShutdownRequested(BaseException):
    pass


class Supervisor:
    def __init__(self, print_warning: Callable[[str], None]) -> None:
        self._print_warning = print_warning
        self._stages: list[Sequence[Child]] = []

    def __enter__(self) -> Self:
        for signal_number in _SIGNALS:
            signal.signal(signal_number, self._on_signal)
        return self

    def _on_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self._ignore_signals()
        raise _ShutdownRequested

    def _ignore_signals(self) -> None:
        for signal_number in _SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)

    def start(self, *children: Child) -> None:
        """Start these concurrently, and wait until they are ready."""
        self._stages.append(children)
        for child in children:
            child.start(capture_stdout=True)
        for child in children:
            if output := child.process and child.process.stdout:
                with output:
                    if not any(line.endswith(b"ready\n") for line in output):
                        raise Unavailable(f"the {child.name} could not start; see its error above")

    def monitor_children(self) -> None:
        while True:
            time.sleep(0.2)
            for child in (child for stage in self._stages for child in stage):
                if child.is_dead and time.monotonic() > child.started_at + RESTART_INTERVAL_SECONDS:
                    if child.on_exit:
                        child.on_exit(child.exit_status)
                    self._print_warning(
                        f"The {child.name} ended with {child.exit_status}; starting it again. "
                        f"{child.describe_failure()}".strip()
                    )
                    child.start(capture_stdout=False)

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        self._ignore_signals()
        for stage in reversed(self._stages):
            processes = [child.process for child in stage if child.process]
            deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
            for process in processes:
                process.terminate()
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
                process.kill()
                process.wait()
        return isinstance(error, _ShutdownRequested)
