"""The service itself: its tokens, its instances and its storage."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from watchlearn.models.base import Input, Name

Scope = Literal["read", "full", "play"]


class NewToken(Input):
    name: Name
    scope: Literal["read", "full"] = "full"
    """`read` can read every resource, and drive an agent that does not learn."""


class TokenInfo(BaseModel):
    name: str
    scope: Scope
    """`play` only allows playing one study."""
    created: datetime
    study: str | None = None


class IssuedToken(TokenInfo):
    token: str
    """It is shown this once. The service keeps only its hash."""


class ServiceInstance(BaseModel):
    """A running worker or control server."""

    id: str
    kind: Literal["worker", "control"]
    group: str
    """Shared by all the instances that one command started."""
    host: str
    started: datetime
    gpu: bool = False
    job: str | None = None
    """The ID of the job that a worker is running."""
    streams: int = 0
    address: str | None = None
    """The host name by which clients reach a control server."""
    beside_gateway: bool = False
    """Only the gateway uses `address`. Clients use the gateway's own host, as with containers."""
    port: int = 0
    tls: bool = False


class Storage(BaseModel):
    used_bytes: int
    limit_bytes: int | None
    """Redis's `maxmemory`. New work is rejected from 90% of it."""
    disk_free_bytes: int | None = None
    """On the disk of a Redis that is on the gateway's machine."""
    full: bool
    """New work is rejected, for lack of memory or of disk space."""
    jobs: int
    agents: int
    datasets: int


class Status(BaseModel):
    version: str
    parts: list[ServiceInstance]
    active_jobs: int
    """Queued or running."""
    storage: Storage


class ControlInfo(BaseModel):
    """The address of the step-control server."""

    port: int
    tls: bool
    host: str | None = None
    """Defaults to the gateway's host."""
