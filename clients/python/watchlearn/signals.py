"""Signal handling for an in-process run and its worker processes.

A worker imports this module first, so it has only standard-library imports, which are quick.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
STOP_TIMEOUT_SECONDS = 5.0
DUPLICATE_SIGNAL_SECONDS = 0.5  # timeout(1) signals both the process and its process group.
PARENT_POLL_SECONDS = 0.1


@contextlib.contextmanager
def defer_stop_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """Call `request_stop` on a stop signal, and raise the signal's exception after the block.

    The exception is `KeyboardInterrupt` for SIGINT, and `SystemExit` otherwise. A second signal,
    or `STOP_TIMEOUT_SECONDS` after the first, raises it inside the block. A signal that the
    application ignores or handles keeps its handler.
    """
    interrupt: BaseException | None = None
    interrupt_time = 0.0
    timer: threading.Timer | None = None

    def handle_signal(number: int, frame: FrameType | None) -> None:
        nonlocal interrupt, interrupt_time, timer
        if interrupt is None:
            interrupt_time = time.monotonic()
            interrupt = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
            request_stop()
            timer = threading.Timer(STOP_TIMEOUT_SECONDS, os.kill, (os.getpid(), number))
            timer.start()
        elif time.monotonic() - interrupt_time > DUPLICATE_SIGNAL_SECONDS:
            raise interrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    default_handlers = signal.SIG_DFL, signal.default_int_handler
    previous_handlers = {
        number: signal.signal(number, handle_signal)
        for number in STOP_SIGNALS
        if is_main_thread and signal.getsignal(number) in default_handlers
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if timer is not None:
            timer.cancel()
        if interrupt is not None:
            raise interrupt from None


def initialize_worker(parent_pid: int) -> None:
    """Leave stop signals to the parent process, and exit when it does, even by SIGKILL."""
    for number in STOP_SIGNALS:
        # An environment's subprocesses would inherit SIG_IGN.
        signal.signal(number, lambda number, frame: None)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)
