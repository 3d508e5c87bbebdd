"""Monitoring: health checks, /v1/status and Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import REGISTRY, Collector
from pydantic import BaseModel

import watchlearn
from watchlearn.errors import NotFound, Unavailable
from watchlearn.models.service import ControlInfo, Status, Storage
from watchlearn.models.spaces import Spaces
from watchlearn.models.specs import EnvSpec
from watchlearn_server.environments import BUILT_IN
from watchlearn_server.gateway import cluster
from watchlearn_server.gateway.context import Service
from watchlearn_server.store import Store

public_router, router, metrics_router = (APIRouter(tags=["service"]) for _ in range(3))


class Readiness(BaseModel):
    status: Literal["ok", "degraded"]
    """`degraded`: jobs are accepted, but there is no worker or no control server."""
    workers: int
    control_servers: int


@public_router.get("/healthz", name="health")
async def check_liveness() -> dict[str, str]:
    """The gateway is running."""
    return {"status": "ok"}


@public_router.get("/readyz", name="readiness")
def check_readiness(service: Service) -> Readiness:
    """Redis is reachable, writable and not full. Otherwise 503."""
    connection = service.store.connection
    if capacity_error := connection.find_capacity_error():
        raise Unavailable(str(capacity_error))
    connection.check_writable()
    kinds = Counter(instance.kind for instance in service.store.instances.list_alive())
    status: Literal["ok", "degraded"] = "ok" if len(kinds) == 2 else "degraded"
    return Readiness(status=status, workers=kinds["worker"], control_servers=kinds["control"])


@router.get("/status", name="status")
def get_status(service: Service) -> Status:
    """The workers, the queue and the storage."""
    return _read_status(service.store)


def _read_status(store: Store) -> Status:
    memory, counts = store.connection.get_memory_usage(), store.jobs.count_resources()
    disk = store.connection.get_disk_usage()
    return Status(
        version=watchlearn.__version__,
        parts=store.instances.list_alive(),
        active_jobs=counts.pop("active"),
        storage=Storage(
            used_bytes=memory.used,
            limit_bytes=memory.limit,
            disk_free_bytes=disk.free if disk else None,
            full=store.connection.find_capacity_error() is not None,
            **counts,
        ),
    )


@router.get("/environments", name="environments")
def list_environments(service: Service) -> list[str]:
    """The ids that some running worker can run."""
    return cluster.list_environment_ids(service.store)


class BuiltIn(BaseModel):
    spaces: Spaces
    options: dict[str, Any]
    agent_defaults: dict[str, float]


@router.get("/environments/{name}", name="built_in_environment")
def get_built_in_environment(name: str, service: Service) -> BuiltIn:
    """The spaces and the defaults of `foraging` or `cartpole`."""
    if name not in BUILT_IN:
        raise NotFound(f"only {' and '.join(BUILT_IN)} are described")
    options = BUILT_IN[name].Options()
    task = cluster.create_task_factory(service.store, service.checker)(EnvSpec(id=name))
    return BuiltIn(
        spaces=task.spaces, options=dict(options), agent_defaults=task.get_agent_defaults()
    )


@router.get("/control", name="control")
def get_control_address(service: Service, agent: str | None = None) -> ControlInfo:
    """The address of this agent's control server. Request it again when a stream reconnects."""
    server = cluster.select_control_server(service.store, agent)
    is_colocated = server.beside_gateway or server.group == service.config.supervisor_id
    return ControlInfo(
        port=server.port, tls=server.tls, host=None if is_colocated else server.address
    )


class _ServiceCollector(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        status, events = _read_status(self._store), self._store.jobs.get_event_counts()
        workers = [instance for instance in status.parts if instance.kind == "worker"]
        gauges = {
            "workers": ("Running workers", len(workers)),
            "workers_busy": ("Workers running a shard", sum(bool(w.job) for w in workers)),
            "control_servers": ("Running control servers", len(status.parts) - len(workers)),
            "streams": (
                "Open step-control streams",
                sum(instance.streams for instance in status.parts),
            ),
            "jobs_active": ("Jobs queued or running", status.active_jobs),
            "jobs_stored": ("Stored jobs", status.storage.jobs),
            "storage_used_bytes": ("Redis's memory", status.storage.used_bytes),
            "storage_limit_bytes": ("Redis's maxmemory, or 0", status.storage.limit_bytes or 0),
        }
        for name, (description, value) in gauges.items():
            yield GaugeMetricFamily(f"watchlearn_{name}", description, value)
        jobs = CounterMetricFamily("watchlearn_jobs", "Jobs that entered a state", labels=["state"])
        for state in ("queued", "succeeded", "failed", "cancelled"):
            jobs.add_metric([state], events.get(state, 0))
        yield jobs
        yield CounterMetricFamily("watchlearn_shards", "Shards finished", events.get("shards", 0))
        yield CounterMetricFamily("watchlearn_leases_lost", "Leases lost", events.get("lost", 0))


@metrics_router.get("/metrics", name="prometheus", response_class=Response)
def get_metrics(service: Service) -> Response:
    """Service-wide metrics, identical on every gateway, and this gateway's request metrics."""
    shared = CollectorRegistry()
    shared.register(_ServiceCollector(service.store))
    return Response(
        generate_latest(shared) + generate_latest(REGISTRY), media_type=CONTENT_TYPE_LATEST
    )
