"""The gRPC service: authorization, limits, and dispatch of messages to streams."""

import asyncio
import contextlib
import re
import time
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from watchlearn.errors import Conflict, Error, Forbidden, InvalidInput, LimitExceeded, NotFound
from watchlearn.v1 import control_pb2 as wire
from watchlearn.v1 import control_pb2_grpc
from watchlearn_server.config import ProcessConfig, format_address
from watchlearn_server.control.agent_cache import AgentCache
from watchlearn_server.control.auth import AuthInterceptor, get_authorization
from watchlearn_server.control.bandit_stream import BanditStream
from watchlearn_server.control.demonstrating import DemonstratingStream
from watchlearn_server.control.limits import MAX_MESSAGE_BYTES
from watchlearn_server.control.streams import Stream as AnyStream
from watchlearn_server.control.streams import build_error_reply
from watchlearn_server.store import Store

MAX_STREAMS = 1000
UNARY_IDLE_TIMEOUT_SECONDS = 60.0
SERVICE_NAME = wire.DESCRIPTOR.services_by_name["Control"].full_name
_STREAM_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or two servers would share the port unnoticed.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


class ControlService:
    def __init__(
        self,
        store: Store,
        agent_cache: AgentCache,
        token: str | None,
        max_streams: int = MAX_STREAMS,
    ) -> None:
        self._store, self._agent_cache, self._max_streams = store, agent_cache, max_streams
        self.auth = AuthInterceptor(store.tokens, token)
        self._streams: dict[str, tuple[AnyStream, object]] = {}  # With its call, if it has one.
        self._calls: dict[Any, str] = {}  # Streaming calls, with their Authorization metadata.

    @property
    def stream_count(self) -> int:
        return sum(not stream.closed for stream, _ in self._streams.values())

    async def abort_revoked_streams(self) -> None:
        revoked = await self.auth.find_revoked(set(self._calls.values()))
        for call, authorization in list(self._calls.items()):
            if authorization in revoked:
                with contextlib.suppress(grpc.aio.BaseError):  # It raises even on success.
                    await call.abort(grpc.StatusCode.UNAUTHENTICATED, "the token was revoked")

    async def Stream(self, requests: Any, context: Any) -> None:
        stream = None
        self._calls[context] = get_authorization(context.invocation_metadata())
        try:
            while (request := await context.read()) is not grpc.aio.EOF:
                try:
                    kind = request.WhichOneof("message")
                    if stream and kind != "open":
                        reply = await stream.receive(request, kind)
                    elif stream and request.stream_id != stream.id:
                        raise Conflict("a call carries one stream; make another call")
                    else:
                        can_write = await self._authorize(context, _is_read_only(request))
                        stream, reply = await self._open_stream(request, context)
                        stream.can_publish = can_write
                except Error as error:
                    reply = _reject_request(request, error)
                await context.write(reply)
                if stream:
                    stream.after_reply()
        finally:
            del self._calls[context]
            if stream:
                await asyncio.shield(self._detach_stream(stream.id, context))

    async def Call(self, request: wire.Request, context: Any) -> wire.Reply:
        try:
            if (kind := request.WhichOneof("message")) == "open":
                await self._authorize(context, _is_read_only(request))
                return (await self._open_stream(request, None))[1]
            if request.stream_id not in self._streams:
                raise NotFound(f"stream {request.stream_id!r} is not open; send Open")
            stream, _ = self._streams[request.stream_id]
            stream.can_publish = await self._authorize(context, getattr(stream, "frozen", False))
            reply = await stream.receive(request, kind)
            stream.after_reply()
            return reply
        except Error as error:
            return _reject_request(request, error)

    async def _authorize(self, context: Any, read_only: bool) -> bool:
        """Raise Forbidden unless the token allows the request. Return whether it may write."""
        principal = await self.auth.authenticate(get_authorization(context.invocation_metadata()))
        if principal.info.scope != "full" and not read_only:
            raise Forbidden(
                f"the token {principal.info.name!r} can only read; connect with learn=False"
            )
        return principal.info.scope == "full"

    async def _open_stream(
        self, request: wire.Request, call: object
    ) -> tuple[AnyStream, wire.Reply]:
        stream_id = request.stream_id
        open_message = request.open
        role = request.open.WhichOneof("role")
        if role is None:
            raise InvalidInput("a stream starts with Open, to drive, demonstrate or play")
        if not _STREAM_ID.fullmatch(stream_id):
            raise InvalidInput.at("stream_id", "should be 1 to 64 letters, digits, - or _")
        if open_message.resume_after >= 2**53:
            raise InvalidInput.at("resume_after", "is not a sequence number from this server")
        other_count = sum(
            other_id != stream_id and not other.closed
            for other_id, (other, _) in self._streams.items()
        )
        if other_count >= self._max_streams:
            raise LimitExceeded(f"a control server takes {self._max_streams:,} streams at most")
        existing = self._streams.get(stream_id)
        if existing and _is_read_only(request) != getattr(existing[0], "frozen", False):
            raise Conflict("a stream with this id is already open in another mode")
        if existing:
            self._streams[stream_id] = existing[0], call  # The old call's end must not detach it.
        try:
            stream = await self._create_stream(role, stream_id, open_message)
        except BaseException:
            await asyncio.shield(self._detach_stream(stream_id, call))
            raise
        if existing and existing[0] is not stream:
            existing[0].attached = False
        self._streams[stream_id] = stream, call
        return stream, wire.Reply(sequence=stream.sequence, durable=stream.durable)

    async def _create_stream(self, role: str, stream_id: str, open_message: wire.Open) -> AnyStream:
        if role == "drive":
            return await self._agent_cache.open(stream_id, open_message)
        if role == "play":
            return await asyncio.to_thread(
                BanditStream, self._store.bandits, stream_id, open_message
            )
        arguments = self._store.datasets, stream_id, open_message, self._agent_cache.notify
        return await asyncio.to_thread(DemonstratingStream, *arguments)

    async def _detach_stream(self, stream_id: str, call: object) -> None:
        if stream_id in self._streams and self._streams[stream_id][1] is call:
            stream, _ = self._streams.pop(stream_id)
            with contextlib.suppress(Error):
                await stream.detach()

    async def detach_idle_unary_streams(self) -> None:
        for stream, _ in list(self._streams.values()):
            if time.time() - stream.last_message_at > UNARY_IDLE_TIMEOUT_SECONDS:
                await self._detach_stream(stream.id, None)


def _is_read_only(request: wire.Request) -> bool:
    return request.open.WhichOneof("role") == "drive" and request.open.drive.frozen


def _reject_request(request: wire.Request, error: Error) -> wire.Reply:
    reply = build_error_reply(error)
    reply.sequence = request.sequence
    return reply


async def start_server(
    config: ProcessConfig, service: ControlService
) -> tuple[grpc.aio.Server, int]:
    """Return the server and its port."""
    server = grpc.aio.server(options=_OPTIONS, interceptors=[service.auth])
    control_pb2_grpc.add_ControlServicer_to_server(service, server)
    health_servicer = health.aio.HealthServicer()
    await health_servicer.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection(
        [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    address = format_address(config.host, config.grpc_port)
    if config.tls_cert and config.tls_key:
        key_pair = Path(config.tls_key).read_bytes(), Path(config.tls_cert).read_bytes()
        port = server.add_secure_port(address, grpc.ssl_server_credentials([key_pair]))
    else:
        port = server.add_insecure_port(address)
    await server.start()
    return server, port
