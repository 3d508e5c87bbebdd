"""Delivers the evaluations of an in-process run to the caller's process, one at a time."""

import contextlib
import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Client, Listener

from watchlearn.callbacks import EvaluationCallback, EvaluationEvent
from watchlearn.errors import JobFailed
from watchlearn_server import jobs


def combine_callbacks(callbacks: Sequence[EvaluationCallback]) -> EvaluationCallback:
    lock = threading.Lock()

    def call_all(event: EvaluationEvent) -> None:
        with lock:
            for callback in callbacks:
                callback(event)

    return call_all


@dataclass(frozen=True)
class RemoteCallback:
    """Called in a worker process. It waits until the caller's process has handled the event."""

    address: str
    key: bytes

    def __call__(self, event: EvaluationEvent | None) -> None:
        """None ends the server."""
        with Client(self.address, authkey=self.key) as connection:
            connection.send(event)
            if event is not None:
                event.is_stopped, failure = connection.recv()
                if failure:
                    raise JobFailed(failure)


@contextlib.contextmanager
def serve_callback(callback: EvaluationCallback) -> Iterator[RemoteCallback]:
    """Calls `callback` in a thread, for the events that arrive on a private Unix socket."""

    def serve_events() -> None:
        while True:
            # A worker that is terminated drops its connection.
            with contextlib.suppress(EOFError, OSError), listener.accept() as connection:
                event, failure = connection.recv(), None
                if event is None:
                    return
                try:
                    callback(event)
                except BaseException as error:  # The worker waits for a reply in any case.
                    failure = jobs.format_failure(error)
                connection.send((event.is_stopped, failure))

    key = secrets.token_bytes()
    with Listener(family="AF_UNIX", backlog=1024, authkey=key) as listener:
        remote_callback = RemoteCallback(str(listener.address), key)
        server = threading.Thread(target=serve_events, daemon=True)
        server.start()
        try:
            yield remote_callback
        finally:
            remote_callback(None)
            server.join()
