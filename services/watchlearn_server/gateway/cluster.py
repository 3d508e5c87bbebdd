"""Service discovery: the capabilities of the workers, and routing to control servers."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence

from watchlearn import errors
from watchlearn.errors import NotFound, Unavailable
from watchlearn.models.resources import JobInfo
from watchlearn.models.service import ServiceInstance
from watchlearn.models.specs import EnvSpec
from watchlearn.models.teachers import LiveTeacher
from watchlearn_server import environments
from watchlearn_server.environments.base import Task
from watchlearn_server.environments.checker import EnvironmentChecker
from watchlearn_server.environments.description import DescribedTask, TaskDescription
from watchlearn_server.store import Store
from watchlearn_server.store.jobs import WorkerRequirements

# Their options are validated and bounded, and they are no more than a few small arrays.
_TRUSTED_ENVIRONMENTS = ("foraging", "cartpole")


def list_environment_ids(store: Store) -> list[str]:
    workers = store.instances.get_worker_capabilities().values()
    return list(dict.fromkeys(name for _, names in workers for name in names))


def create_task_factory(store: Store, checker: EnvironmentChecker) -> Callable[[EnvSpec], Task]:
    """Return a factory for one request. It asks a worker about environments missing here."""

    @functools.cache
    def create_task(spec_json: str) -> Task:
        spec = EnvSpec.model_validate_json(spec_json)
        if spec.id in _TRUSTED_ENVIRONMENTS:
            return environments.create_local_task(spec)
        if checker.can_make(spec.id):
            return DescribedTask(checker.describe(spec))
        for worker, (_, names) in store.instances.get_worker_capabilities().items():
            if spec.id in names:
                reply = json.loads(store.instances.call_worker(worker, spec_json))
                if "spaces" not in reply:
                    raise errors.from_wire(**reply)
                return DescribedTask(TaskDescription.model_validate(reply))
        if checker.is_registered(spec.id):  # Raises an error that names the missing package.
            return DescribedTask(checker.describe(spec))
        known = list_environment_ids(store) or checker.list_environment_ids()
        raise environments.create_unknown_environment_error(spec.id, known)

    return lambda spec: create_task(spec.model_dump_json())


def set_waiting_reasons(store: Store, jobs: Sequence[JobInfo]) -> None:
    """Set `waiting` on each active job that no worker is running."""
    active = [job for job in jobs if not job.is_finished]
    if not active:
        return
    workers = store.instances.get_worker_capabilities().values()
    capacity_error = store.connection.find_capacity_error()
    all_requirements = store.jobs.get_requirements([job.id for job in active])
    for job, requirements in zip(active, all_requirements, strict=True):
        if capacity_error:
            job.waiting = str(capacity_error)
        elif not workers:
            job.waiting = "no worker is running; start one with `watchlearn worker`"
        elif not any(
            WorkerRequirements(requirements.env).is_satisfied_by(*worker) for worker in workers
        ):
            job.waiting = (
                f"no worker has the environment {requirements.env}; start one with --env-module"
            )
        elif not any(requirements.is_satisfied_by(*worker) for worker in workers):
            job.waiting = "no worker that has its environment has a GPU; or use `device: auto`"
        elif job.state == "queued":
            job.waiting = "the workers are busy; jobs take turns"


def select_control_server(store: Store, agent: str | None) -> ServiceInstance:
    """Return the agent's owner, or else that of its first live teacher, recursively.

    An agent observes a live teacher only on the same server. If no agent in the chain has an
    owner, the server is chosen by rendezvous hashing.
    """
    servers = {server.id: server for server in store.instances.list_alive("control")}
    if not servers:
        raise Unavailable("no control server is running; start one with `watchlearn control`")
    chain = [agent or ""]
    while (owner := store.agents.get_owner(chain[-1])) not in servers:
        teacher = _get_first_live_teacher(store, chain[-1])
        if teacher is None or teacher in chain:
            hash_key = min(chain[chain.index(teacher) :]) if teacher else chain[-1]
            return max(
                servers.values(),
                key=lambda s: hashlib.sha256(f"{s.id} {hash_key}".encode()).digest(),
            )
        chain.append(teacher)
    return servers[owner or ""]


def _get_first_live_teacher(store: Store, agent: str) -> str | None:
    try:
        teachers = store.agents.get_info(agent).settings.teachers or ()
    except NotFound:
        return None
    return next((t.agent for t in teachers if isinstance(t, LiveTeacher) and t.agent), None)
