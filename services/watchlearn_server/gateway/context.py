"""Shared route dependencies: the application context, pagination and raw request bodies."""

from typing import Annotated, Any, NamedTuple

from celery import Celery
from fastapi import Depends, Query, Request

from watchlearn_server.config import ProcessConfig
from watchlearn_server.environments.checker import EnvironmentChecker
from watchlearn_server.store import Store


class Context(NamedTuple):
    config: ProcessConfig
    store: Store
    celery: Celery
    checker: EnvironmentChecker


async def _get_context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Service = Annotated[Context, Depends(_get_context)]
Cursor = Annotated[int | None, Query(ge=0, le=2**53, description="The last page's `next`.")]
Limit = Annotated[int, Query(ge=1, le=1000)]


def describe_body(schema: dict[str, Any], *media_types: str) -> dict[str, Any]:
    """Describes, for OpenAPI, a body that the route reads itself."""
    content = {media_type: {"schema": schema} for media_type in media_types}
    return {"requestBody": {"required": True, "content": content}}


BINARY = "application/octet-stream"
FILE_BODY = describe_body({"type": "string", "format": "binary"}, BINARY)
