"""A stream of numbered messages that survives reconnections and server restarts."""

from __future__ import annotations

import queue
import threading
import time
import uuid
from collections import deque
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import grpc

from watchlearn import discovery, errors
from watchlearn.models.service import ControlInfo
from watchlearn.transport import Transport, build_path
from watchlearn.v1 import control_pb2 as wire
from watchlearn.v1.control_pb2_grpc import ControlStub

RETRY_SECONDS = 0.1
_OPTIONS = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 3000),  # In fact the time allowed for connecting.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel then inherits no backoff.
]
_FATAL_ERRORS: dict[grpc.StatusCode, type[errors.Error]] = {
    grpc.StatusCode.UNAUTHENTICATED: errors.Unauthorized,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.LimitExceeded,
    grpc.StatusCode.UNIMPLEMENTED: errors.Error,
    grpc.StatusCode.UNKNOWN: errors.Error,
}


def parse_error(reply: wire.Reply) -> errors.Error:
    code, message, field = reply.error.code, reply.error.message, reply.error.field
    problems = [{"field": field, "message": message.removeprefix(f"{field}: ")}] if field else []
    return errors.from_wire(code, message, problems)


class StreamConnection:
    """`send` never waits. `wait` does the reading, unless `read_in_background` has been called."""

    def __init__(
        self, transport: Transport, open_message: wire.Open, reconnect_timeout: float = 60.0
    ) -> None:
        self._transport, self._open_message, self._reconnect_timeout = (
            transport,
            open_message,
            reconnect_timeout,
        )
        self._id = uuid.uuid4().hex
        self.sent_sequence = self.acked_sequence = self.persisted_sequence = 0
        self._unpersisted: deque[wire.Request] = deque()  # All after `persisted_sequence`.
        self._send_queue: queue.SimpleQueue[wire.Request | None] | None = None
        self._channel: grpc.Channel | None = None
        self._replies: Any = None
        self._lock = threading.Lock()
        self._reply_received = threading.Condition(self._lock)
        self._latest_reply = wire.Reply()
        self._step_error: errors.Error | None = None  # The error in `_latest_reply`.
        self._late_error: errors.Error | None = None
        self._terminal_error: errors.Error | None = None
        self._in_background = False
        self._server: ControlInfo | None = None
        self._reconnect()

    def send(self, request: wire.Request) -> None:
        with self._lock:
            if self._terminal_error:
                raise self._terminal_error
            self.sent_sequence = request.sequence = self.sent_sequence + 1
            self._unpersisted.append(request)
            if self._send_queue:
                self._send_queue.put(request)

    def wait(self, timeout: float | None = None) -> wire.Reply | None:
        """The reply to the last message, and never an earlier one. None on timeout."""
        if self._in_background:
            with self._reply_received:
                self._reply_received.wait_for(
                    lambda: self.acked_sequence == self.sent_sequence or self._terminal_error,
                    timeout,
                )
        else:
            while self.acked_sequence < self.sent_sequence and not self._terminal_error:
                self._read()
        if self.acked_sequence < self.sent_sequence:
            if self._terminal_error:
                raise self._terminal_error
            return None
        if self._step_error:
            self._late_error = None
            raise self._step_error
        return self._latest_reply

    def call(self, request: wire.Request) -> wire.Reply:
        self.send(request)
        return self.wait() or self._latest_reply

    def pop_late_error(self) -> errors.Error | None:
        """Returns and clears a step error that arrived after its `wait` had timed out."""
        error, self._late_error = self._late_error, None
        return error

    def read_in_background(self) -> None:
        def read() -> None:
            while not self._terminal_error:
                self._read()
                with self._reply_received:
                    self._reply_received.notify_all()

        if not self._in_background:
            self._in_background = True
            threading.Thread(target=read, daemon=True).start()

    def _read(self) -> None:
        try:
            try:
                reply, step_error = self._receive_reply()
            except errors.Unavailable:
                self._reconnect()
                return
        except errors.Error as error:
            self._terminate(error)
            return
        if (sequence := reply.sequence) > self.acked_sequence:
            self._late_error = step_error or self._late_error
            self._latest_reply, self._step_error, self.acked_sequence = reply, step_error, sequence
        if reply.durable > self.persisted_sequence:
            with self._lock:
                self._release(reply.durable)

    def _release(self, durable: int) -> None:
        self.persisted_sequence = max(self.persisted_sequence, min(durable, self.acked_sequence))
        while self._unpersisted and self._unpersisted[0].sequence <= self.persisted_sequence:
            self._unpersisted.popleft()

    def _receive_reply(self) -> tuple[wire.Reply, errors.Error | None]:
        """Also returns its `InvalidStep`, if it has one. Any other error is raised."""
        try:
            reply: wire.Reply = next(self._replies)
        except KeyboardInterrupt:  # It leaves a read pending, so this call is of no more use.
            self._replies = iter(())
            raise
        except StopIteration:
            raise errors.Unavailable("the control server ended the stream") from None
        except grpc.RpcError as error:
            raise _FATAL_ERRORS.get(error.code(), errors.Unavailable)(
                str(error.details())
            ) from None
        step_error = parse_error(reply) if reply.HasField("error") else None
        if step_error and not isinstance(step_error, errors.InvalidStep):
            raise step_error
        return reply, step_error

    def _reconnect(self) -> None:
        deadline = time.monotonic() + self._reconnect_timeout
        while not self._terminal_error:
            try:
                return self._connect()
            except errors.Unavailable as error:
                self._disconnect()
                if time.monotonic() > deadline:
                    raise errors.Unavailable(
                        f"no step control for {self._reconnect_timeout:g} s: {error}"
                    ) from None
            except BaseException:
                self._disconnect()
                raise
            time.sleep(RETRY_SECONDS)
        return None

    def _locate_server(self) -> ControlInfo:
        """Another server may own the agent by now. If the gateway is down, use the last one."""
        open_message = self._open_message
        agent = (
            open_message.drive.agent or open_message.play.agent or open_message.demonstrate.dataset
        )
        try:
            timeout = 1 if self._server else 10
            answer = self._transport.request_once(
                "GET", build_path("control"), params={"agent": agent}, timeout=timeout
            )
            self._server = ControlInfo.model_validate_json(answer)
        except errors.Unavailable:
            if self._server is None:
                raise
        return self._server

    def _connect(self) -> None:
        self._disconnect()
        self._channel = channel = self._new_channel(self._locate_server())
        send_queue: queue.SimpleQueue[wire.Request | None] = queue.SimpleQueue()
        self._open_message.resume_after = self.persisted_sequence
        send_queue.put(wire.Request(stream_id=self._id, open=self._open_message))
        metadata = [("authorization", f"Bearer {self._transport.token}")]
        self._replies = ControlStub(channel).Stream(iter(send_queue.get, None), metadata=metadata)
        self._replies.add_callback(lambda: send_queue.put(None))
        opened, _ = self._receive_reply()
        with self._lock:
            # The last that the server has is sent again if its reply never came.
            first = opened.sequence + (self.acked_sequence >= opened.sequence)
            self.acked_sequence = max(self.acked_sequence, first - 1)
            self._release(opened.durable)
            for request in self._unpersisted:
                if request.sequence >= first:
                    send_queue.put(request)
            self._send_queue = send_queue

    def _new_channel(self, server: ControlInfo) -> grpc.Channel:
        url, ca_file = self._transport.url, self._transport.ca_file
        host = server.host or urlsplit(url).hostname or ""
        target = f"{f'[{host}]' if ':' in host else host}:{server.port}"
        options = [
            *_OPTIONS,
            ("grpc.enable_http_proxy", int(not discovery.is_loopback(f"//{target}"))),
        ]
        if not (server.tls or url.startswith("https")):
            return grpc.insecure_channel(target, options)
        roots = Path(ca_file).read_bytes() if ca_file else None
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), options)

    def _disconnect(self) -> None:
        with self._lock:
            send_queue, channel, self._send_queue, self._channel = (
                self._send_queue,
                self._channel,
                None,
                None,
            )
        if send_queue:
            send_queue.put(None)
        if channel:
            channel.close()

    def _terminate(self, error: errors.Error) -> None:
        self._terminal_error = self._terminal_error or error
        self._disconnect()

    def close(self, best_effort: bool = False) -> None:
        """Waits until every message is on disk. `best_effort` waits 2 s and raises no error."""
        if self._terminal_error:
            return
        try:
            self.send(wire.Request(close=wire.Close()))
            self.read_in_background()
            if self.wait(2 if best_effort else self._reconnect_timeout) is None:
                step_count = self.sent_sequence - 1 - self.persisted_sequence
                raise errors.Unavailable(f"the last {step_count} steps were not saved")
        except errors.Error:
            if not best_effort:
                raise
        finally:
            self._terminate(errors.Conflict("the stream is closed"))


Self = TypeVar("Self")


class ConnectionOwner:
    """A context manager that closes its connection on exit."""

    _connection: StreamConnection

    def close(self) -> None:
        """Returns once all that was sent is on disk."""
        self._connection.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._connection.close(best_effort=error is not None)
