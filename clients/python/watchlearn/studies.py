"""Studies on a service: the asteroid game, and what its players chose."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from watchlearn.jobs import Job
from watchlearn.models.base import parse
from watchlearn.models.resources import JobInfo, Page
from watchlearn.models.studies import NewStudy, PlayerInfo, StudyInfo, StudyLink
from watchlearn.transport import Transport, build_path, iterate_pages, write_file


class Studies:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def _request(self, method: str, *segments: str, **options: Any) -> bytes:
        return self._transport.request(method, build_path("studies", *segments), **options)

    def create(self, name: str, **settings: Any) -> StudyInfo:
        """`settings` are the fields of `NewStudy`. The default design is the paper's."""
        body = parse(TypeAdapter(NewStudy), {"name": name, **settings}).to_wire()
        return StudyInfo.model_validate_json(self._request("POST", json=body))

    def link(self, study: str) -> str:
        """Create a link for participants. Earlier links remain valid."""
        link = StudyLink.model_validate_json(self._request("POST", study, "links"))
        return self._transport.url.rstrip("/") + link.path

    def revoke_links(self, study: str) -> None:
        self._request("DELETE", study, "links")

    def get(self, study: str) -> StudyInfo:
        return StudyInfo.model_validate_json(self._request("GET", study))

    def list(self, page_size: int = 100) -> Iterator[StudyInfo]:
        return iterate_pages(
            self._transport, build_path("studies"), Page[StudyInfo], limit=page_size
        )

    def download(self, study: str, file: str | os.PathLike[str]) -> Path:
        """Write its trials as CSV, which `watchlearn fit` reads."""
        return write_file(self._request("GET", study, "csv"), file)

    def download_players(self, study: str, file: str | os.PathLike[str]) -> Path:
        """Write a CSV with a row for each player: external ids, consent, progress and bonus."""
        return write_file(self._request("GET", study, "players.csv"), file)

    def list_players(self, study: str, page_size: int = 100) -> Iterator[PlayerInfo]:
        """Iterate over its players, newest first."""
        url = build_path("studies", study, "players")
        return iterate_pages(self._transport, url, Page[PlayerInfo], limit=page_size)

    def exclude_player(self, study: str, player: str, excluded: bool = True) -> PlayerInfo:
        """Leave a player out of the CSV and of fits, or with `excluded=False` put one back."""
        body = self._request("PATCH", study, "players", player, json={"excluded": excluded})
        return PlayerInfo.model_validate_json(body)

    def erase_player(self, study: str, player: str) -> None:
        """Delete a player's trials, consent record and external ids."""
        self._request("DELETE", study, "players", player)

    def fit(self, study: str) -> Job:
        return Job(
            self._transport, JobInfo.model_validate_json(self._request("POST", study, "fit"))
        )

    def close(self, study: str) -> StudyInfo:
        """No new player can start. Those who have started can finish."""
        return StudyInfo.model_validate_json(self._request("POST", study, "close"))

    def delete(self, study: str) -> None:
        self._request("DELETE", study)
