"""/v1/jobs"""

import asyncio
import io
import logging
import time
import zipfile
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, get_args

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from fastapi.sse import EventSourceResponse

from watchlearn import spec_files
from watchlearn.errors import Error, InvalidInput, LimitExceeded
from watchlearn.models.resources import JobInfo, Page
from watchlearn.models.results import RESULT, Overview, Result
from watchlearn.models.specs import AnySpec, Spec, TrainSpec
from watchlearn.paths import generate_id
from watchlearn_server import celery_app, jobs
from watchlearn_server.agents import memory_limits
from watchlearn_server.analysis import live
from watchlearn_server.environments import BUILT_IN, create_task, override_task_factory
from watchlearn_server.gateway import cluster, submissions
from watchlearn_server.gateway.context import (
    Context,
    Cursor,
    Limit,
    Service,
    describe_body,
)
from watchlearn_server.gateway.error_responses import JSON_ERROR_RESPONSES
from watchlearn_server.store.jobs import PlanSummary, Submission, WorkerRequirements

EVENT_REPEAT_SECONDS = 5.0  # An unchanged job is sent again after this long.
TOKEN_CHECK_SECONDS = 1.0
MAX_EVENT_STREAMS = 1000
_SPEC = {"oneOf": [{"$ref": f"#/components/schemas/{m.__name__}"} for m in get_args(AnySpec)]}

router = APIRouter(prefix="/jobs", tags=["jobs"])
logger = logging.getLogger(__name__)
_event_streams: set[Request] = set()
_report_executor = ThreadPoolExecutor(1)  # Matplotlib is not thread-safe.


@router.post(
    "",
    name="submit",
    status_code=202,
    openapi_extra=describe_body(_SPEC, "application/json", "application/yaml"),
)
async def submit_job(
    request: Request,
    service: Service,
    idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
) -> JobInfo:
    """Queue a job. For a day, a repeat with the same `Idempotency-Key` gives the same job."""
    body = await request.body()
    is_json = "json" in request.headers.get("content-type", "")
    return await run_in_threadpool(_submit_body, service, body, is_json, idempotency_key)


def _submit_body(
    service: Context, body: bytes, is_json: bool, idempotency_key: str | None
) -> JobInfo:
    try:
        info = enqueue_job(service, spec := spec_files.decode_spec(body, is_json), idempotency_key)
        submissions.save_submission(service, info.id, spec, None if is_json else body)
        return info
    except InvalidInput as error:
        spec_files.add_lines(error, body)
        raise


def enqueue_job(service: Context, spec: Spec, idempotency_key: str | None) -> JobInfo:
    store, submission = service.store, Submission(idempotency_key, spec)
    if existing := store.jobs.find_by_idempotency_key(submission):
        return store.jobs.get_info(existing)
    store.connection.check_capacity()
    with override_task_factory(cluster.create_task_factory(store, service.checker)):
        resolved, inputs = jobs.resolve(spec, store)
        plan = jobs.create_plan(resolved, inputs)
        store.connection.check_capacity(_estimate_checkpoint_bytes(resolved))
    summary = PlanSummary(plan.shards, WorkerRequirements(plan.env, plan.gpu), plan.metric)
    job = store.jobs.create(generate_id(), submission, resolved, summary, inputs)
    logger.info("the job was accepted", extra={"job": job})
    info = get_job(job, service)
    any_worker_can_run = (
        plan.env in (None, *BUILT_IN) and "/" not in (plan.env or "") and not plan.gpu
    )
    celery_app.notify_workers(
        service.celery,
        store,
        plan.shards if any_worker_can_run else len(store.instances.list_alive()),
    )
    return info


def _estimate_checkpoint_bytes(spec: Spec) -> int:
    """Of the largest shard of a resolved spec. A job cannot run unless Redis has room for it."""
    if not isinstance(spec, TrainSpec):
        return 0
    spaces = create_task(spec.env).spaces if spec.env else spec.spaces
    assert spaces is not None
    # A budget in episodes gives no bound on the replay buffer's rows.
    max_replay_bytes = (spec.steps or 0) * memory_limits.estimate_transition_bytes(spaces)
    return max(
        memory_limits.estimate_network_bytes(agent, spaces)
        + min(memory_limits.estimate_replay_bytes(agent, spaces), max_replay_bytes)
        for agent in spec.agents.values()
    )


@router.get("")
def list_jobs(service: Service, cursor: Cursor = None, limit: Limit = 50) -> Page[JobInfo]:
    """Newest first."""
    page = service.store.jobs.list_page(cursor, limit)
    cluster.set_waiting_reasons(service.store, page.items)
    return page


@router.get("/{job}")
def get_job(job: str, service: Service) -> JobInfo:
    info = service.store.jobs.get_info(job)
    cluster.set_waiting_reasons(service.store, [info])
    return info


@router.get("/{job}/overview", response_model=Overview)
def get_overview(job: str, service: Service) -> Response:
    """Its spec and its curves so far; once it has succeeded, its tables too."""
    store = service.store.jobs
    if store.get_info(job).state != "succeeded":
        content = (
            live.build_partial_overview(store.get_spec(job), *store.get_curves(job))
            .model_dump_json()
            .encode()
        )
    elif not (content := store.get_overview(job) or b""):
        content = (
            live.build_final_overview(RESULT.validate_json(store.get_result(job)))
            .model_dump_json()
            .encode()
        )
        store.cache_overview(job, content)
    return Response(content, media_type="application/json")


@router.get("/{job}/result", response_model=Result)
def get_result(job: str, service: Service) -> Response:
    return Response(service.store.jobs.get_result(job), media_type="application/json")


async def _open_event_stream(
    job: str, request: Request, service: Service
) -> AsyncIterator[JobInfo]:
    """A dependency, so that an unknown job or too many streams get an error status."""
    info = await run_in_threadpool(get_job, job, service)
    if len(_event_streams) >= MAX_EVENT_STREAMS:
        raise LimitExceeded(f"a gateway has {MAX_EVENT_STREAMS:,} event streams at most")
    _event_streams.add(request)
    try:
        yield info
    finally:
        _event_streams.remove(request)


@router.get("/{job}/events", response_class=EventSourceResponse, responses=JSON_ERROR_RESPONSES)
async def get_events(
    info: Annotated[JobInfo, Depends(_open_event_stream)], request: Request, service: Service
) -> AsyncIterator[JobInfo]:
    """Server-sent events, each the job as `GET /v1/jobs/{job}` gives it, until it ends."""

    def refresh_job(previous: JobInfo, check_token: bool) -> JobInfo:
        if check_token:
            service.store.tokens.authenticate(
                request.headers["authorization"], service.config.token
            )
            return get_job(previous.id, service)
        latest = service.store.jobs.get_info(previous.id)
        latest.waiting = previous.waiting if latest.state == previous.state else None
        return latest

    sent_status, sent_at = None, 0.0
    started_at = checked_at = time.monotonic()
    while True:
        now, status = time.monotonic(), (info.state, info.progress, info.waiting)
        if status != sent_status or now - sent_at > EVENT_REPEAT_SECONDS:
            sent_status, sent_at = status, now
            yield info
        if info.is_finished:
            return
        await asyncio.sleep(_get_poll_interval(now - started_at))
        if check_token := now - checked_at > TOKEN_CHECK_SECONDS:
            checked_at = now
        try:
            info = await run_in_threadpool(refresh_job, info, check_token)
        except Error:  # The client reconnects, and gets the error as a status.
            return


def _get_poll_interval(stream_age: float) -> float:
    """Return 10 to 250 ms, increasing with the stream's age and the number of open streams."""
    return min(max(stream_age / 100, 0.01) * (1 + len(_event_streams) / 4), 0.25)


async def _get_report_files(service: Context, job: str) -> dict[str, bytes]:
    store = service.store.jobs

    def render_report() -> dict[str, bytes]:
        from watchlearn_server.analysis.report import render_report  # Matplotlib is slow to import.

        if not (files := store.get_report(job)):
            files = render_report(RESULT.validate_json(store.get_result(job)))
            store.cache_report(job, files)
        return files

    stored = await run_in_threadpool(store.get_report, job)
    return stored or await asyncio.wrap_future(_report_executor.submit(render_report))


@router.get("/{job}/report", response_class=HTMLResponse)
async def get_report(job: str, service: Service) -> HTMLResponse:
    """One self-contained page."""
    return HTMLResponse((await _get_report_files(service, job))["report.html"])


@router.get("/{job}/report.zip", response_class=Response)
async def get_report_files(job: str, service: Service) -> Response:
    """The page, each figure as SVG and PNG, the numbers as CSV, and the resolved spec."""
    archive = io.BytesIO()
    inputs = await run_in_threadpool(submissions.get_input_files, service, job)
    with zipfile.ZipFile(archive, "w") as files:
        for name, content in (await _get_report_files(service, job) | inputs).items():
            files.writestr(name, content)
    return Response(archive.getvalue(), media_type="application/zip")


@router.post("/{job}/cancel")
def cancel_job(job: str, service: Service) -> JobInfo:
    """A job that has ended stays as it is."""
    return service.store.jobs.cancel(job)


@router.delete("/{job}", status_code=204)
def delete_job(job: str, service: Service) -> None:
    """Delete a job that has ended, with its result and the agents it trained."""
    service.store.jobs.delete(job)
