"""Environment variables, and the configuration that a supervisor passes to each child process."""

import logging
import os
import signal
import socket
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from watchlearn.errors import InvalidInput
from watchlearn.models.service import ServiceInstance
from watchlearn_server import logs
from watchlearn_server.environments.checker import CheckLimits

CONFIG_VARIABLE = "WATCHLEARN_PROCESS_CONFIG"
WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
ORPHAN_TIMEOUT_SECONDS = 5.0  # For a graceful shutdown, once the supervisor has exited.


class Settings(BaseSettings):
    """The `WATCHLEARN_*` environment variables. An empty variable counts as unset."""

    model_config = SettingsConfigDict(env_prefix="WATCHLEARN_", env_ignore_empty=True)

    token: str | None = None
    ca_file: str | None = None
    log_level: str = "info"
    env_paths: str = ""
    env_timeout: float = Field(CheckLimits().seconds, gt=0, le=3600)
    env_memory_mib: PositiveInt = CheckLimits().memory_mib

    def get_check_limits(self) -> CheckLimits:
        directories = [Path(each).absolute() for each in self.env_paths.split(os.pathsep) if each]
        return CheckLimits(
            seconds=self.env_timeout,
            memory_mib=self.env_memory_mib,
            allowed_directories=directories,
        )


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        raise InvalidInput.at(f"WATCHLEARN_{problem['loc'][0]}".upper(), problem["msg"]) from None


class ProcessConfig(BaseModel):
    redis_url: str
    token: str | None = None  # Has the scope `full`, and is not stored in Redis.
    supervisor_id: str = ""
    index: int = 0  # Among the supervisor's children.
    host: str = "127.0.0.1"
    http_socket: int = -1  # An inherited listening descriptor, which stays open across restarts.
    grpc_port: int = 0
    advertise: str | None = None
    beside_gateway: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    ca_file: str | None = None
    env_modules: list[str] = []
    check_limits: CheckLimits = CheckLimits()
    log_level: int = logging.INFO

    @property
    def local_host(self) -> str:
        """The address at which this machine reaches a server that is bound to `host`."""
        return WILDCARD_TO_LOOPBACK.get(self.host, self.host)

    def create_instance(self, kind: Literal["worker", "control"]) -> ServiceInstance:
        """Describe this process for its heartbeat. The id is stable across restarts."""
        return ServiceInstance(
            id=f"{self.supervisor_id}-{self.index}",
            kind=kind,
            group=self.supervisor_id,
            host=socket.gethostname(),
            started=datetime.now(UTC),
        )


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def initialize_process(name: str) -> ProcessConfig:
    """Load a child process's configuration, set up logging, and exit when the supervisor does."""
    config = ProcessConfig.model_validate_json(os.environ.pop(CONFIG_VARIABLE))
    logs.configure_logging(name, config.log_level)
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    return config


def _exit_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns at end of file, even if the supervisor was killed.
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait(ORPHAN_TIMEOUT_SECONDS)
    os._exit(1)


def notify_ready() -> None:
    """Notify the supervisor, which reads this process's standard output until it closes."""
    os.write(sys.stdout.fileno(), b"ready\n")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
