"""Authentication of every gRPC call except the health checks."""

import asyncio
import time
from typing import Any

import grpc
from grpc_health.v1 import health

from watchlearn.errors import Error, Forbidden, Unauthorized
from watchlearn_server.store.tokens import Principal, TokenStore

CACHE_TTL_SECONDS = 1.0  # Saves most unary calls a round trip to Redis.


def get_authorization(metadata: Any) -> str:
    return str(dict(metadata).get("authorization", ""))


class AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, store: TokenStore, service_token: str | None) -> None:
        self._store, self._service_token = store, service_token
        self._cache: dict[str, Principal] = {}
        self._cache_cleared_at = 0.0

    async def authenticate(self, authorization: str) -> Principal:
        if time.monotonic() > self._cache_cleared_at + CACHE_TTL_SECONDS:
            self._cache, self._cache_cleared_at = {}, time.monotonic()
        if not (principal := self._cache.get(authorization)):
            principal = await asyncio.to_thread(
                self._store.authenticate, authorization, self._service_token
            )
            if principal.info.scope == "play":
                raise Forbidden("this token is for playing one study, and grants no other access")
            self._cache[authorization] = principal
        return principal

    async def find_revoked(self, authorizations: set[str]) -> set[str]:
        self._cache_cleared_at, revoked = 0.0, set()
        for authorization in authorizations:
            try:
                await self.authenticate(authorization)
            except Unauthorized:
                revoked.add(authorization)
        return revoked

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        try:
            if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
                await self.authenticate(get_authorization(details.invocation_metadata))
        except Error as error:
            is_unauthorized, reason = isinstance(error, Unauthorized), str(error)
            status = (
                grpc.StatusCode.UNAUTHENTICATED if is_unauthorized else grpc.StatusCode.UNAVAILABLE
            )

            async def deny(requests: Any, context: Any) -> None:
                await context.abort(status, reason)

            return grpc.stream_stream_rpc_method_handler(deny)
        return await continuation(details)
