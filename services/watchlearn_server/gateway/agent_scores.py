"""The score and the job's name of each trained agent, from its job's result."""

import contextlib
import functools
from collections.abc import Sequence

from watchlearn.errors import Conflict, NotFound
from watchlearn.models.resources import AgentInfo
from watchlearn.models.results import RESULT, Run, SearchResult, TrainResult
from watchlearn_server.store import Store


def add_scores(store: Store, agents: Sequence[AgentInfo]) -> None:
    """Set `job_name`, `score` and `metric` on each of `agents` that a job trained."""
    get_job = functools.cache(store.jobs.get_info)
    for agent in agents:
        job_id, separator, _ = agent.id.partition("/")
        if not separator:
            continue
        with contextlib.suppress(NotFound):  # An uploaded agent has no job.
            job = get_job(job_id)
            agent.job_name = job.name
            if job.state == "succeeded":
                agent.metric, scores = _load_scores(store, job_id)
                agent.score = scores.get(agent.id)


def load_train_result(store: Store, job: str) -> TrainResult:
    """Return the result of a `train` job, or of the final training of a `search` job."""
    result = RESULT.validate_json(store.jobs.get_result(job))
    result = result.final if isinstance(result, SearchResult) else result
    if not isinstance(result, TrainResult):
        raise Conflict(f"job {job} has the kind {result.kind}, which trains no agent")
    return result


@functools.lru_cache(maxsize=1024)
def _load_scores(store: Store, job: str) -> tuple[str, dict[str, float | None]]:
    """Return the job's metric, and its scores by agent id. A result never changes."""
    result = load_train_result(store, job)
    return result.metric, {
        f"{job}/{name}/{run.seed}": _get_saved_score(run)
        for name, agent in result.agents.items()
        for run in agent.runs
    }


def _get_saved_score(run: Run) -> float | None:
    """A run without `kept_score` has only the score of the checkpoint that was saved."""
    if run.kept_score is not None:
        return run.kept_score
    saved_step = run.total_steps if run.kept_step is None else run.kept_step
    return dict(zip(run.steps, run.scores, strict=True)).get(saved_step)
