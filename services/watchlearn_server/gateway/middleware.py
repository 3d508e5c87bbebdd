"""ASGI middleware: the request body limit, security headers and the latency metric."""

import time

from fastapi.responses import JSONResponse
from prometheus_client import Histogram
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from watchlearn import spec_files
from watchlearn.errors import LimitExceeded

MAX_FILE_BYTES = 256 * 2**20
UPLOAD_PATHS = ("/v1/agent-files", "/v1/trial-files", "/v1/datasets")
# The default Content-Security-Policy: no scripts, no external resources and no framing.
DEFAULT_CSP = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"

_LATENCY = Histogram("watchlearn_http_seconds", "Response latency", ["method", "route", "status"])


def _get_body_limit(scope: Scope) -> int:
    return MAX_FILE_BYTES if scope["path"].endswith(UPLOAD_PATHS) else spec_files.MAX_BYTES


def build_body_limit_error(scope: Scope) -> LimitExceeded:
    return LimitExceeded(f"this request's body may have {_get_body_limit(scope):,} bytes at most")


class BodyLimitMiddleware:
    """Applies Starlette's body limit, with the size that belongs to the request's path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit = _get_body_limit(scope)
        content_length = Headers(scope=scope).get("content-length", "0")
        if content_length.isdigit() and int(content_length) > limit:
            # Starlette would answer in plain text, and only after the route had run.
            response = JSONResponse(build_body_limit_error(scope).to_wire(), 413)
            return await response(scope, receive, send)
        return await RequestBodyLimitMiddleware(self._app, limit)(scope, receive, send)


class ResponseMiddleware:
    """Adds security headers to each response, and records its latency."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at = time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                _add_security_headers(MutableHeaders(scope=message))
                _record_latency(scope, message["status"], time.perf_counter() - started_at)
            await send(message)

        await self._app(scope, receive, send_with_headers)


def _add_security_headers(headers: MutableHeaders) -> None:
    headers.setdefault("Content-Security-Policy", DEFAULT_CSP)
    headers.setdefault("Cache-Control", "no-store")
    headers.update({"X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"})


def _record_latency(scope: Scope, status: int, seconds: float) -> None:
    """Unmatched paths and methods share one label, which bounds the metric's cardinality."""
    route = getattr(scope.get("route"), "name", None)
    labels = (scope["method"], route) if route and status != 405 else ("", "")
    _LATENCY.labels(*labels, status).observe(seconds)
