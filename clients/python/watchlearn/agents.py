"""Agents on a service: those that jobs trained, and named ones for step control."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from watchlearn.datasets import Datasets
from watchlearn.errors import Conflict
from watchlearn.models.base import parse
from watchlearn.models.resources import AgentInfo, AgentVersion, HistoryEntry, NewAgent, Page
from watchlearn.models.spaces import Spaces, as_spaces
from watchlearn.paths import read_file
from watchlearn.transport import Transport, build_path, iterate_pages, write_file

if TYPE_CHECKING:
    from watchlearn.control import Control, VectorControl


class Agent:
    def __init__(self, transport: Transport, response: bytes) -> None:
        self._transport = transport
        self.info = AgentInfo.model_validate_json(response)
        """The last state received. `refresh` requests it again."""
        self.id = self.info.id

    def __repr__(self) -> str:
        return f"<Agent {self.id} {self.info.settings.algorithm}, {self.info.steps} steps>"

    def _fetch(self, *segments: str) -> bytes:
        return self._transport.request("GET", build_path("agents", self.id, *segments))

    def refresh(self) -> AgentInfo:
        self.info = AgentInfo.model_validate_json(self._fetch())
        return self.info

    def connect(self, **options: Any) -> Control:
        """Drive one environment. `watchlearn.ControlOptions` lists the options."""
        from watchlearn.control import Control, VectorControl

        return Control(VectorControl(self._transport, self.info, None, options))

    def connect_many(self, environments: int, **options: Any) -> VectorControl:
        """Drive many environments with one message a step."""
        from watchlearn.control import VectorControl

        return VectorControl(self._transport, self.info, environments, options)

    def drive(self, envs: Any, steps: int, seed: int | None = None, **options: Any) -> list[float]:
        """Step a Gymnasium vector environment `steps` times. Returns its episodes' returns."""
        from watchlearn.control import drive

        with self.connect_many(envs.num_envs, **options) as control:
            return drive(control, envs, steps, seed)

    def versions(self) -> list[AgentVersion]:
        """Return the saved versions, newest first."""
        return TypeAdapter(list[AgentVersion]).validate_json(self._fetch("versions"))

    def history(self) -> list[HistoryEntry]:
        """Return a named agent's mean return and trust in each teacher, at each checkpoint."""
        return TypeAdapter(list[HistoryEntry]).validate_json(self._fetch("history"))

    def restore(self, version: int) -> AgentInfo:
        self._transport.request(
            "POST", build_path("agents", self.id, "versions", version, "restore")
        )
        return self.refresh()

    def export(self, file: str | os.PathLike[str]) -> Path:
        """Write its policy as ONNX, with the observation scaling inside."""
        return write_file(self._fetch("onnx"), file)

    def download(self, file: str | os.PathLike[str]) -> Path:
        """Write the agent's own file, which a spec can name and `upload` takes."""
        return write_file(self._fetch("file"), file)

    def delete(self) -> None:
        self._transport.request("DELETE", build_path("agents", self.id))


class Agents:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def create(
        self,
        name: str,
        observation_space: Any = None,
        action_space: Any = None,
        *,
        seed: int = 0,
        bins: int | list[int] | None = None,
        exist_ok: bool = False,
        **settings: Any,
    ) -> Agent:
        """Create an agent for step control. `settings` are those of an agent in a spec.

        With `exist_ok`, an agent that has this name already is opened as it is. `bins`
        discretises continuous actions into that many values on each axis.
        """
        spaces: Spaces | None = None
        if observation_space is not None or action_space is not None:
            spaces = as_spaces(observation_space, action_space, bins=bins)
        if settings.get("start_from") and Path(settings["start_from"]).is_file():
            settings["start_from"] = self.upload(settings["start_from"]).id
        fields = {"name": name, "spaces": spaces, "seed": seed, "settings": settings}
        new_agent = parse(TypeAdapter(NewAgent), fields)
        Datasets(self._transport).upload_files_of(new_agent.settings.teachers or [], bins)
        body = new_agent.to_wire()
        try:
            return Agent(
                self._transport, self._transport.request("POST", build_path("agents"), json=body)
            )
        except Conflict:
            if not exist_ok:
                raise
        agent = self.get(name)
        if spaces:
            spaces.check_compatible(agent.info.spaces, "name", f"the agent named {name!r}")
        return agent

    def get(self, agent: str) -> Agent:
        return Agent(self._transport, self._transport.request("GET", build_path("agents", agent)))

    def list(self, job: str | None = None, page_size: int = 100) -> Iterator[AgentInfo]:
        """Iterate over all agents, or those of `job`, newest first."""
        return iterate_pages(
            self._transport, build_path("agents"), Page[AgentInfo], job=job, limit=page_size
        )

    def upload(self, file: str | os.PathLike[str]) -> Agent:
        response = self._transport.request(
            "POST", build_path("agent-files"), True, content=read_file(file)
        )
        return Agent(self._transport, response)
