"""A social bandit model, driven trial by trial."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from watchlearn.control.connection import ConnectionOwner, StreamConnection
from watchlearn.errors import InvalidStep
from watchlearn.models.bandits import BanditAgentSettings
from watchlearn.models.base import parse
from watchlearn.transport import Transport
from watchlearn.v1 import control_pb2 as wire


class Beliefs(NamedTuple):
    """Beta(alpha, beta) for each arm's payoff."""

    alpha: list[float]
    beta: list[float]
    experience: dict[str, float]
    """Its estimate of each teacher's pulls on this bandit, the watched ones included."""


class BanditControl(ConnectionOwner):
    """Arms count from 0, and a reward is 0 or 1. When a call returns, it is on disk."""

    def __init__(self, transport: Transport, name: str, settings: dict[str, Any]) -> None:
        fields = parse(TypeAdapter(BanditAgentSettings), settings).to_wire()
        self._connection = StreamConnection(
            transport, wire.Open(play=wire.Play(agent=name, settings=json.dumps(fields)))
        )

    def choose(self) -> int:
        return self._send_move(choose=True).actions[0]

    def report(self, arm: int, reward: float) -> None:
        """One of its own pulls: the arm really taken, and what it paid."""
        self._send_move([arm], [reward])

    def watch(
        self, arms: Iterable[int], rewards: Iterable[float] = (), teacher: str = "teacher"
    ) -> None:
        """Someone else's pulls on the same bandit, in order, with their rewards if it sees them."""
        self._send_move(arms, rewards, teacher=teacher or "teacher")

    def new_bandit(self) -> None:
        """The payoffs are new, so its observations are discarded."""
        self._send_move(new_bandit=True)

    def beliefs(self) -> Beliefs:
        beliefs = self._send_move().beliefs
        return Beliefs(beliefs.alpha[:], beliefs.beta[:], dict(beliefs.experience))

    def _send_move(
        self, arms: Iterable[int] = (), rewards: Iterable[float] = (), **fields: Any
    ) -> wire.Reply:
        try:
            move = wire.BanditMove(
                arms=map(operator.index, arms), rewards=map(float, rewards), **fields
            )
        except (TypeError, ValueError) as error:
            raise InvalidStep(f"arms are whole numbers, and rewards are 0 or 1: {error}") from None
        return self._connection.call(wire.Request(bandit=move))
