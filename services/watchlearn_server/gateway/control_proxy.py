"""Step control over HTTP, for a browser: each request's message is proxied to a control server."""

import functools
from pathlib import Path

import certifi
import grpc
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from google.protobuf import json_format

from watchlearn.errors import Forbidden, InvalidInput, Unavailable
from watchlearn.v1 import control_pb2 as wire
from watchlearn.v1.control_pb2_grpc import ControlStub
from watchlearn_server.config import format_address
from watchlearn_server.gateway import cluster
from watchlearn_server.gateway.context import Context, Service, describe_body

CALL_TIMEOUT_SECONDS = 120  # The first stream on a machine waits for compilation.

router = APIRouter(tags=["service"])


@router.post(
    "/control",
    name="call",
    response_class=Response,
    openapi_extra=describe_body({"type": "object"}, "application/json"),
)
async def call_control_server(
    request: Request, service: Service, agent: str | None = None
) -> Response:
    """control.proto's unary `Call`, in protobuf's JSON. Keep `agent` the same for a stream."""
    try:
        message = json_format.Parse(await request.body(), wire.Request())
    except (json_format.ParseError, ValueError, RecursionError) as error:
        raise InvalidInput(f"the body is not a Request of control.proto: {error}") from None
    reply = await run_in_threadpool(
        _forward_request, service, agent, message, request.headers["authorization"]
    )
    return Response(json_format.MessageToJson(reply, indent=None), media_type="application/json")


def _forward_request(
    service: Context, agent: str | None, message: wire.Request, token: str
) -> wire.Reply:
    server, config = cluster.select_control_server(service.store, agent), service.config
    is_local = server.group == config.supervisor_id and not server.tls
    target = format_address(config.local_host if is_local else server.address or "", server.port)
    try:
        stub = _get_stub(target, server.tls, config.tls_cert, config.ca_file)
        reply: wire.Reply = stub.Call(message, CALL_TIMEOUT_SECONDS, [("authorization", token)])
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise Forbidden("the control server does not know this token") from None
        _get_stub.cache_clear()  # A new channel reconnects without backoff.
        raise Unavailable(f"the control server did not answer: {error.details()}") from None
    return reply


@functools.lru_cache(maxsize=64)
def _get_stub(target: str, tls: bool, certificate: str | None, ca_file: str | None) -> ControlStub:
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if not tls:
        return ControlStub(grpc.insecure_channel(target, options))
    files = certifi.where(), certificate, ca_file
    roots = b"\n".join(Path(file).read_bytes() for file in files if file)
    return ControlStub(grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), options))
