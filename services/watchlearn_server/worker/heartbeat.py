"""The worker's heartbeat, which publishes its capabilities and serves the gateway's RPCs."""

import contextlib
import json
import shutil
import threading
import time
from collections.abc import Callable

from watchlearn.errors import Error
from watchlearn.models.service import ServiceInstance
from watchlearn.models.specs import EnvSpec
from watchlearn_server.environments import list_environment_ids
from watchlearn_server.environments.checker import EnvironmentChecker
from watchlearn_server.store.instances import InstanceStore
from watchlearn_server.store.jobs import WorkerRequirements

HEARTBEAT_INTERVAL_SECONDS = 1.0


def _has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):  # Importing torch takes seconds, and 200 MB.
        return False
    import torch

    return torch.cuda.is_available()


class Heartbeat:
    def __init__(
        self, store: InstanceStore, instance: ServiceInstance, checker: EnvironmentChecker
    ) -> None:
        self._checker = checker
        self._store, self._instance, self._environments = store, instance, list_environment_ids()
        instance.gpu, self._stopped = _has_gpu(), False

    def can_run(self, requirements: WorkerRequirements) -> bool:
        return requirements.is_satisfied_by(self._instance.gpu, self._environments)

    def start(self, get_current_job: Callable[[], str | None]) -> None:
        def run_heartbeat_loop() -> None:
            while not self._stopped:
                time.sleep(HEARTBEAT_INTERVAL_SECONDS)
                self._instance.job = get_current_job()
                self._send_heartbeat()

        self._send_heartbeat()
        threading.Thread(target=run_heartbeat_loop, daemon=True).start()

    def _send_heartbeat(self) -> None:
        with contextlib.suppress(Error):
            for request in self._store.send_heartbeat(self._instance, self._environments):
                threading.Thread(
                    target=self._describe_environment, args=request, daemon=True
                ).start()

    def _describe_environment(self, request: str, reply_key: str) -> None:
        try:
            reply = self._checker.describe(EnvSpec.model_validate_json(request)).model_dump_json()
        except Error as error:
            reply = json.dumps(error.to_wire())
        with contextlib.suppress(Error):
            self._store.send_reply(reply_key, reply)

    def stop(self) -> None:
        self._stopped = True
        with contextlib.suppress(Error):
            self._store.deregister(self._instance.id)
