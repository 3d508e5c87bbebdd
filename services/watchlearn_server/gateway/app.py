"""The FastAPI application: routers, error handlers and the lease reaper."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from fastapi import Depends, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import watchlearn
from watchlearn import errors
from watchlearn_server import celery_app
from watchlearn_server.config import ProcessConfig
from watchlearn_server.environments.checker import EnvironmentChecker
from watchlearn_server.gateway import (
    access,
    agents,
    bandits,
    control_proxy,
    datasets,
    episodes,
    findings,
    health,
    jobs,
    pages,
    play,
    studies,
    submissions,
)
from watchlearn_server.gateway.context import Context
from watchlearn_server.gateway.error_responses import ERROR_RESPONSES, handle_error
from watchlearn_server.gateway.middleware import (
    BodyLimitMiddleware,
    ResponseMiddleware,
)
from watchlearn_server.store import Store

REAPER_INTERVAL_SECONDS = 1.0

logger = logging.getLogger(__name__)


def _reap_leases(context: Context) -> None:
    context.store.chunks.release_expired_pins()
    if context.store.leases.requeue_expired():
        celery_app.notify_workers(context.celery, context.store, celery_app.MAX_QUEUED_MESSAGES)


@contextlib.asynccontextmanager
async def _run_lease_reaper(app: FastAPI) -> AsyncIterator[None]:
    async def reap_forever() -> None:
        while True:
            try:
                await asyncio.to_thread(_reap_leases, app.state.context)
            except Exception as error:  # No error may end this task.
                logger.warning("the lease reaper failed: %s", error)
            await asyncio.sleep(REAPER_INTERVAL_SECONDS)

    task = asyncio.create_task(reap_forever())
    yield
    task.cancel()
    app.state.context.checker.close()


def create_app(config: ProcessConfig) -> FastAPI:
    app = FastAPI(
        title="watchlearn",
        version=watchlearn.__version__,
        summary="Agents that learn by doing and by watching others.",
        lifespan=_run_lease_reaper,
        separate_input_output_schemas=False,
        docs_url=None,
        redoc_url=None,
    )
    app.state.context = Context(
        config,
        Store(config.redis_url),
        celery_app.create_app(config.redis_url),
        EnvironmentChecker(config.env_modules, config.check_limits),
    )
    for kind in errors.Error, RequestValidationError, HTTPException, ClientDisconnect:
        app.add_exception_handler(kind, handle_error)
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(ResponseMiddleware)  # Outermost, so that it also handles a 413.
    resource_modules = (
        jobs,
        agents,
        datasets,
        bandits,
        studies,
        health,
        access,
        episodes,
        submissions,
        findings,
    )
    for prefix, router, dependency in [
        ("", health.public_router, None),
        ("", pages.router, None),
        ("/v1", play.router, None),  # Its routes check the token themselves.
        # The control server checks the scope of each message.
        ("/v1", control_proxy.router, access.require_api_scope),
        ("", health.metrics_router, access.require_method_scope),
        ("/v1", access.public_router, None),
        ("/v1", access.self_router, access.require_api_scope),
        *(("/v1", module.router, access.require_method_scope) for module in resource_modules),
    ]:
        dependencies = [Depends(dependency)] if dependency else []
        app.include_router(
            router, prefix=prefix, dependencies=dependencies, responses=ERROR_RESPONSES
        )
    return app
