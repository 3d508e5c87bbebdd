"""The SDK's entry point."""

from __future__ import annotations

import json
import uuid
from pathlib import Path
from typing import Any

from watchlearn.agents import Agents
from watchlearn.bandits import Bandits
from watchlearn.datasets import Datasets
from watchlearn.jobs import Job, Jobs
from watchlearn.models.resources import JobInfo
from watchlearn.models.service import Status
from watchlearn.models.specs import TrainSpec
from watchlearn.paths import read_file
from watchlearn.spec_files import SpecLike, load_spec
from watchlearn.studies import Studies
from watchlearn.tokens import Tokens
from watchlearn.transport import Transport, build_path


class Client:
    """A connection to a service.

    `url` and `token` come from the arguments, else from `WATCHLEARN_URL` and `WATCHLEARN_TOKEN`,
    else from the service running on this machine. `ca_file` trusts a private certificate.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        timeout: float = 60.0,
        ca_file: str | None = None,
    ) -> None:
        self._transport = Transport(url, token, timeout, ca_file)
        self.url = self._transport.url
        self.jobs = Jobs(self._transport)
        self.agents = Agents(self._transport)
        self.bandits = Bandits(self._transport)
        self.datasets = Datasets(self._transport)
        self.studies = Studies(self._transport)
        self.tokens = Tokens(self._transport)

    def submit(self, spec: SpecLike, idempotency_key: str | None = None) -> Job:
        """Queue a job, uploading any files it names. A repeated key returns the same job."""
        spec_copy = load_spec(spec).model_copy(deep=True)
        for teachers in spec_copy.teacher_lists() if isinstance(spec_copy, TrainSpec) else ():
            self.datasets.upload_files_of(teachers)
        body = self._upload_referenced_files(spec_copy.to_wire())
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        response = self._transport.request(
            "POST", build_path("jobs"), True, json=body, headers=headers
        )
        return Job(self._transport, JobInfo.model_validate_json(response))

    def _upload_referenced_files(self, spec: dict[str, Any]) -> dict[str, Any]:
        references = [(spec, "agent")]
        for owner in (spec, *spec.get("agents", {}).values()):
            references.append((owner, "start_from"))
            references += [(t, "id") for t in owner.get("teachers") or () if t["kind"] == "agent"]
        for parent, field in references:
            if parent.get(field) and Path(parent[field]).is_file():
                parent[field] = self.agents.upload(parent[field]).id
        if spec["kind"] == "bandit-fit" and Path(spec["trials"]).is_file():
            content = read_file(spec["trials"])
            response = self._transport.request(
                "POST", build_path("trial-files"), True, content=content
            )
            spec["trials"] = json.loads(response)["id"]
        return spec

    def environments(self) -> list[str]:
        return list(json.loads(self._transport.request("GET", build_path("environments"))))

    def status(self) -> Status:
        """Return the state of the workers, the queue and the storage."""
        return Status.model_validate_json(self._transport.request("GET", build_path("status")))

    def dashboard_link(self) -> str:
        """Return a link that signs one browser in with this client's scope, for five minutes."""
        response = self._transport.request("POST", build_path("sign-in-codes"), True)
        return f"{self.url.rstrip('/')}/#code={json.loads(response)['code']}"

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
