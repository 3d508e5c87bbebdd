"""Named tokens of a service."""

from __future__ import annotations

from pydantic import TypeAdapter

from watchlearn.models.service import IssuedToken, TokenInfo
from watchlearn.transport import Transport, build_path

_TOKEN_LIST = TypeAdapter(list[TokenInfo])
TokenList = list[TokenInfo]


class Tokens:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def create(self, name: str, scope: str = "full") -> IssuedToken:
        """`scope` is `full` or `read`. The token itself cannot be shown again."""
        body = {"name": name, "scope": scope}
        return IssuedToken.model_validate_json(
            self._transport.request("POST", build_path("tokens"), json=body)
        )

    def list(self) -> TokenList:
        return _TOKEN_LIST.validate_json(self._transport.request("GET", build_path("tokens")))

    def revoke(self, name: str) -> None:
        self._transport.request("DELETE", build_path("tokens", name))
