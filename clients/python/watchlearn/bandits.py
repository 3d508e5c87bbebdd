"""Bandit agents on a service."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from watchlearn.models.resources import Page
from watchlearn.transport import Transport, build_path, iterate_pages

if TYPE_CHECKING:
    from watchlearn.control import BanditControl


class Bandits:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def connect(self, name: str, **settings: Any) -> BanditControl:
        """Open the agent with this name, or create it with `settings` if it does not exist."""
        from watchlearn.control import BanditControl

        return BanditControl(self._transport, name, settings)

    def list(self) -> Iterator[str]:
        return iterate_pages(self._transport, build_path("bandit-agents"), Page[str])

    def delete(self, name: str) -> None:
        self._transport.request("DELETE", build_path("bandit-agents", name))
