"""/v1/trial-files and /v1/bandit-agents"""

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from watchlearn.models.resources import Page
from watchlearn_server.gateway.context import FILE_BODY, Cursor, Limit, Service

router = APIRouter(tags=["bandits"])


@router.post("/trial-files", status_code=201, openapi_extra=FILE_BODY)
async def upload_trials(request: Request, service: Service) -> dict[str, str]:
    """Keep a CSV or xlsx table for a day. A `bandit-fit` spec takes the `id` as its `trials`."""
    return {"id": await run_in_threadpool(service.store.bandits.upload, await request.body())}


@router.delete("/trial-files/{upload:path}", status_code=204)
def delete_trials(upload: str, service: Service) -> None:
    """Jobs that use it are unaffected, because each has its own copy."""
    service.store.bandits.delete_upload(upload)


@router.get("/bandit-agents")
def list_bandit_agents(service: Service, cursor: Cursor = None, limit: Limit = 50) -> Page[str]:
    """Their names, newest first. Step control makes them."""
    return service.store.bandits.list_page(cursor, limit)


@router.delete("/bandit-agents/{agent}", status_code=204)
def delete_bandit_agent(agent: str, service: Service) -> None:
    service.store.bandits.delete(agent)
