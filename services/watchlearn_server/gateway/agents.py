"""/v1/agents. An id is a name, or `job/name/seed`."""

import hashlib

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import TypeAdapter

from watchlearn import spec_files
from watchlearn.errors import Conflict
from watchlearn.models.base import parse
from watchlearn.models.resources import AgentInfo, AgentVersion, HistoryEntry, NewAgent, Page
from watchlearn.models.teachers import LiveTeacher
from watchlearn_server.gateway.agent_scores import add_scores
from watchlearn_server.gateway.context import (
    BINARY,
    FILE_BODY,
    Context,
    Cursor,
    Limit,
    Service,
    describe_body,
)
from watchlearn_server.jobs.named_agents import build_named_agent
from watchlearn_server.serialization.agent_files import SavedAgent

_NEW_AGENT = TypeAdapter(NewAgent)
_SCHEMA = NewAgent.model_json_schema(ref_template="#/components/schemas/{model}")
del _SCHEMA["$defs"]  # The response models already add these to OpenAPI's components.

router = APIRouter(tags=["agents"])


@router.post("/agents", status_code=201, openapi_extra=describe_body(_SCHEMA, "application/json"))
async def create_agent(request: Request, service: Service) -> AgentInfo:
    """Make a named agent for step control: a new one, or a copy of `settings.start_from`."""
    body = await request.body()
    return await run_in_threadpool(_create_agent, service, body)


def _create_agent(service: Context, body: bytes) -> AgentInfo:
    store, request = service.store, parse(_NEW_AGENT, spec_files.decode(body, is_json=True))
    description, file = build_named_agent(request, store)
    for teacher in description.settings.teachers or ():
        if isinstance(teacher, LiveTeacher) and teacher.dataset:
            store.datasets.ensure(teacher.dataset, description.spaces, "settings.teachers")
    if not store.agents.add(request.name, description, file):
        raise Conflict(f"there is an agent named {request.name!r} already; open it, or delete it")
    return store.agents.get_info(request.name)


@router.post("/agent-files", status_code=201, openapi_extra=FILE_BODY)
async def upload_agent(request: Request, service: Service) -> AgentInfo:
    """Store a saved agent's file. Its id comes from its content."""
    return await run_in_threadpool(_store_agent_file, service, await request.body())


def _store_agent_file(service: Context, file: bytes) -> AgentInfo:
    saved = SavedAgent.parse(file)
    saved.check()
    agent = f"upload/{hashlib.sha256(file).hexdigest()[:16]}/{saved.description.seed}"
    service.store.agents.add(agent, saved.description, file)
    return service.store.agents.get_info(agent)


@router.get("/agents")
def list_agents(
    service: Service,
    job: str | None = None,
    named: bool | None = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Page[AgentInfo]:
    """Newest first. The `named` ones are for step control."""
    page = service.store.agents.list_page(cursor, limit, job, named)
    add_scores(service.store, page.items)
    return page


@router.get("/agents/{agent:path}/file", response_class=StreamingResponse)
def download_agent(agent: str, service: Service) -> Response:
    """The agent as a safetensors file."""
    return StreamingResponse(service.store.agents.stream_file(agent), media_type=BINARY)


@router.get("/agents/{agent:path}/onnx", response_class=Response)
def export_agent(agent: str, service: Service) -> Response:
    """Its policy as an ONNX model, with the observation scaling inside."""
    from watchlearn_server.serialization.onnx_export import export_onnx  # ONNX is slow to import.

    return Response(
        export_onnx(SavedAgent.parse(service.store.agents.get_file(agent))), media_type=BINARY
    )


@router.get("/agents/{agent:path}/versions")
def list_versions(agent: str, service: Service) -> list[AgentVersion]:
    """Newest first."""
    return service.store.agents.list_versions(agent)


@router.get("/agents/{agent:path}/history")
def get_history(agent: str, service: Service) -> list[HistoryEntry]:
    """A named agent's returns, and its trust in each teacher, oldest first."""
    return service.store.agents.get_history(agent)


@router.post("/agents/{agent:path}/versions/{version}/restore")
def restore_version(agent: str, version: int, service: Service) -> AgentInfo:
    """Restore a version. The current state is kept as a version; the replay buffer is cleared."""
    service.store.agents.restore(agent, version)
    return service.store.agents.get_info(agent)


@router.get("/agents/{agent:path}")
def get_agent(agent: str, service: Service) -> AgentInfo:
    info = service.store.agents.get_info(agent)
    add_scores(service.store, [info])
    return info


@router.delete("/agents/{agent:path}", status_code=204)
def delete_agent(agent: str, service: Service) -> None:
    service.store.agents.delete(agent)
