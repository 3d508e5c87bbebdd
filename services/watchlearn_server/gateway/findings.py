"""What the `trust` agents of a finished job found: operators, and the episodes to keep."""

from fastapi import APIRouter, Response
from pydantic import BaseModel

from watchlearn.errors import Conflict, NotFound
from watchlearn.models.findings import Findings
from watchlearn_server.gateway.agent_scores import load_train_result
from watchlearn_server.gateway.context import Limit, Service
from watchlearn_server.sheets import write_csv

router = APIRouter(prefix="/jobs", tags=["jobs"])


class RunFindings(BaseModel):
    agent: str
    seed: int
    findings: Findings


@router.get("/{job}/findings")
def list_findings(job: str, service: Service, limit: Limit = 50) -> list[RunFindings]:
    """The findings of the first `limit` seeds of each agent that has any."""
    return [
        RunFindings(agent=name, seed=run.seed, findings=run.findings)
        for name, agent in load_train_result(service.store, job).agents.items()
        for run in agent.runs[:limit]
        if run.findings
    ]


@router.get("/{job}/kept-episodes.csv", response_class=Response)
def download_kept_episodes(job: str, agent: str, seed: int, service: Service) -> Response:
    """A row for each episode of a dataset that one run found worth keeping."""
    agents = load_train_result(service.store, job).agents
    runs = {(name, run.seed): run for name, each in agents.items() for run in each.runs}
    if (run := runs.get((agent, seed))) is None:
        raise NotFound(f"job {job} has no agent {agent!r} with seed {seed}")
    rows = [
        {
            "teacher": group.teacher,
            "episode": episode,
            "group": group.group,
            "clone_return": group.clone_return.value,
        }
        for group in (run.findings.groups if run.findings else ())
        if group.keep
        for episode in group.episodes
    ]
    if not rows:
        raise Conflict(f"agent {agent!r} with seed {seed} found no episode of a dataset to keep")
    return Response(write_csv(rows), media_type="text/csv")
