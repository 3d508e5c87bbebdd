"""Driving many environments with one message a step."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, TypeAdapter

from watchlearn.control.actions import MaskIntersection, create_wire_actions
from watchlearn.control.connection import ConnectionOwner, StreamConnection
from watchlearn.errors import InvalidInput, InvalidStep
from watchlearn.models.base import Count, Input, Probability, Real, parse
from watchlearn.models.resources import AgentInfo
from watchlearn.transport import Transport
from watchlearn.v1 import control_pb2 as wire

_REASONS = {number: name.removeprefix("REASON_").lower() for name, number in wire.Reason.items()}
_NO_ACTION = (wire.REASON_NONE, wire.REASON_WATCHING)
_NEEDS_ACTION = (wire.STATUS_START, wire.STATUS_RUNNING, wire.STATUS_HELD)

logger = logging.getLogger("watchlearn")


class ControlOptions(Input):
    """What `connect`, `connect_many` and `drive` take."""

    learn: bool = True
    """If false the agent acts greedily and is left as it is."""
    can_hold: bool = False
    """The environment can stand still, so the agent may spend steps watching."""
    max_epsilon: Probability | None = None
    """The maximum probability of a random action."""
    action_repeat: Count = 1
    """Keep each action for this many steps."""
    deadline: Annotated[Real, Field(gt=0)] | None = None
    """Seconds to wait for an action, before `fallback` is taken in its place."""
    fallback: Any = None
    """An action, or a function from an observation to one."""
    max_backlog: Count = 1000
    """Unanswered steps that are kept. Later ones are left out until the server catches up."""
    patience: Annotated[Real, Field(gt=0)] = 60.0
    """Seconds to keep trying to reconnect, before `Unavailable`."""


class Decision(NamedTuple):
    action: Any
    reason: str
    """own, exploring, copied, watching, fallback, or none when the episode is over."""
    teacher: int | None
    """Whom it copies or watches: an index into the agent's `teachers`."""
    policy_version: int | None


class VectorControl(ConnectionOwner):
    def __init__(
        self, transport: Transport, agent: AgentInfo, count: int | None, options: dict[str, Any]
    ) -> None:
        """With no `count` there is one environment, whose observations come in no batch."""
        self.options = parsed = parse(TypeAdapter(ControlOptions), options)
        if (parsed.deadline is None) != (parsed.fallback is None):
            raise InvalidInput("deadline and fallback go together")
        self.count = 1 if count is None else parse(TypeAdapter(Count), count, "environments")
        self.spaces, self._leading = agent.spaces, () if count is None else (count,)
        self._actions = create_wire_actions(agent.spaces)
        self._fallback_values: list[Any] | None = None
        if parsed.fallback is not None and not callable(parsed.fallback):
            self._fallback_values = self._encode_fallback(parsed.fallback)
        drive = wire.Drive(
            agent=agent.id,
            environments=self.count,
            frozen=not parsed.learn,
            can_hold=parsed.can_hold,
            max_epsilon=parsed.max_epsilon,
            action_repeat=parsed.action_repeat,
        )
        self._connection = StreamConnection(transport, wire.Open(drive=drive), parsed.patience)
        if parsed.deadline:
            self._connection.read_in_background()
        self._action_values = self._actions.placeholder * self.count
        self.reasons: list[Any] = [wire.REASON_NONE] * self.count
        self.missed = self.dropped = 0
        """Steps that took the fallback, and steps that were never sent."""
        self.trust: list[float] = []
        """A `trust` agent's trust in each teacher, from 0 to 1. It is updated every second."""
        self._deadline, self._max_backlog = parsed.deadline, parsed.max_backlog
        self._has_teachers = bool(agent.settings.teachers)
        self._pack, self._mask_key = agent.spaces.observation.pack, agent.spaces.mask_key
        self._reply: wire.Reply | None = None
        self._is_done = [True] * self.count
        self._after_gap, self._reported_missed = False, 0

    def _encode_fallback(self, action: Any) -> list[Any]:
        try:
            return self._actions.encode(action, ())
        except (TypeError, ValueError) as error:
            message = f"{action} is not one of the agent's actions: {error}"
            raise InvalidStep.at("fallback", message) from None

    @property
    def actions(self) -> NDArray[Any]:
        """What each environment is to do next."""
        return self._actions.decode_batch(self._action_values)

    def action(self, environment: int) -> Any:
        return self._actions.decode_one(self._action_values, environment)

    def reset(
        self, observations: Any, masks: Any = None, only: ArrayLike | None = None
    ) -> NDArray[Any]:
        """Start an episode in every environment, or in those where `only` is true."""
        starting = np.broadcast_to(True if only is None else only, self.count)
        statuses = np.where(starting, wire.STATUS_START, wire.STATUS_IDLE).tolist()
        self.exchange(statuses, observations, None, masks, None)
        return self.actions

    def step(
        self,
        observations: Any,
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        masks: Any = None,
        actions: ArrayLike | None = None,
        corrected: bool = True,
    ) -> NDArray[Any]:
        """Report a step of each, and get the next actions. `actions` are those really taken.

        They count as an operator's corrections, unless `corrected` is false.

        Where an episode ends, give its final observation. That environment's action is then a
        placeholder, and its next observation starts an episode: Gymnasium's default autoreset.
        An environment that was `holding` is taken to have stood still.
        """
        try:
            ended = np.where(truncated, wire.STATUS_TRUNCATED, wire.STATUS_RUNNING)
            statuses = np.where(terminated, wire.STATUS_TERMINATED, ended)
            statuses = np.where(self.holding, wire.STATUS_HELD, statuses)
            statuses = np.where(self._is_done, wire.STATUS_START, statuses)
        except ValueError:
            raise self.reject_step(
                "terminated", f"give one for each of {self.count} environments"
            ) from None
        self.exchange(statuses.tolist(), observations, rewards, masks, actions, corrected)
        return self.actions

    @property
    def holding(self) -> NDArray[np.bool_]:
        """Which environments are to stand still, with `can_hold`, while the agent watches."""
        return np.isin(self.reasons, wire.REASON_WATCHING)

    def decision(self, environment: int) -> Decision:
        action, reason, reply = self.action(environment), self.reasons[environment], self._reply
        if reply is None:
            is_done = self._is_done[environment]
            return Decision(
                None if is_done else action, "none" if is_done else "fallback", None, None
            )
        teacher = reply.teachers[environment]
        return Decision(
            None if reason in _NO_ACTION else action,
            _REASONS[reason],
            teacher if teacher >= 0 else None,
            reply.policy_version,
        )

    def exchange(
        self,
        statuses: list[int],
        observations: Any,
        rewards: Any,
        masks: Any,
        actions: Any,
        corrected: bool = False,
    ) -> None:
        """One message, with the protocol's own statuses."""
        connection, deadline = self._connection, self._deadline
        expiry_time = deadline and time.monotonic() + deadline
        request = self._build_request(statuses, observations, rewards, masks, actions)
        if corrected and actions is not None and self._reply is not None:  # Else it is a fallback.
            request.step.corrected = True
        for i, status in enumerate(statuses):
            if status:
                self._is_done[i] = status not in _NEEDS_ACTION
        self._reply = reply = None
        if self._send(request):
            try:
                self._reply = reply = connection.wait(
                    expiry_time and expiry_time - time.monotonic()
                )
            except InvalidStep:
                self.reasons = [wire.REASON_NONE] * self.count
                raise
        if reply is None:
            self._apply_fallback(statuses, observations)
        elif all(statuses):
            self._action_values = getattr(reply, self._actions.field)[:]
            self.reasons = reply.reasons[:]
        else:
            self._merge_reply(statuses, reply)
        if self._has_teachers and reply is not None and reply.trust:
            self.trust = reply.trust[:]
        if deadline and (error := connection.pop_late_error()):
            logger.warning("an earlier step was refused: %s", error)

    def _send(self, request: wire.Request) -> bool:
        if self._connection.sent_sequence - self._connection.acked_sequence >= self._max_backlog:
            self.dropped += 1
            self._after_gap = True
            return False
        if self._after_gap:
            request.step.after_gap, self._after_gap = True, False
        if self.missed > self._reported_missed:
            request.step.missed_deadlines = self.missed - self._reported_missed
            self._reported_missed = self.missed
        self._connection.send(request)
        return True

    def _merge_reply(self, statuses: list[int], reply: wire.Reply) -> None:
        """An idle environment keeps its previous action."""
        values, width = getattr(reply, self._actions.field), self._actions.width
        for i, status in enumerate(statuses):
            if status:
                span = slice(i * width, (i + 1) * width)
                self._action_values[span], self.reasons[i] = values[span], reply.reasons[i]

    def _build_request(
        self, statuses: list[int], observations: Any, rewards: Any, masks: Any, actions: Any
    ) -> wire.Request:
        field = "observations"
        try:
            step: Any = {"statuses": statuses, field: self._pack(observations, self._leading)}
            if rewards is not None:
                field = "rewards"
                step[field] = list(map(float, rewards))
                field = "actions"
                step[self._actions.field] = (
                    self._action_values
                    if actions is None
                    else self._actions.encode_override(actions, self._leading)
                )
            if masks is not None or self._mask_key:
                field = "masks"
                step[field] = self._pack_masks(masks, observations)
            field = "actions"  # Only they can still be out of range.
            return wire.Request(step=step)
        except (TypeError, ValueError) as error:
            raise self.reject_step(field, str(error)) from None

    def _pack_masks(self, masks: Any, observations: Any) -> bytes:
        """A mask in a Dict observation applies together with the one in `masks`."""
        if masks is not None and len(masks) != self.count:
            raise ValueError(f"there should be {self.count} masks, not {len(masks)}")
        rows = []
        for i in range(self.count):
            sources = [] if masks is None else [masks[i]]
            if self._mask_key:
                sources.append(self._get_observation(observations, i)[self._mask_key])
            mask = sources[0] if len(sources) == 1 else MaskIntersection(sources)
            rows.append(self._actions.encode_mask(mask).tobytes())
        return b"".join(rows)

    def _get_observation(self, observations: Any, env_index: int) -> Any:
        return get_batch_item(observations, env_index) if self._leading else observations

    def reject_step(self, field: str, message: str) -> InvalidInput:
        """The error for a step that cannot be sent. No transition will span that step."""
        self._after_gap, self.reasons = True, [wire.REASON_NONE] * self.count
        return InvalidStep.at(field, message)

    def _apply_fallback(self, statuses: list[int], observations: Any) -> None:
        fallback, width = self.options.fallback, self._actions.width
        self.missed += 1
        for i, status in enumerate(statuses):
            if status in _NEEDS_ACTION and fallback is not None:
                values = self._fallback_values or self._encode_fallback(
                    fallback(self._get_observation(observations, i))
                )
                self._action_values[i * width : (i + 1) * width] = values
            if status:
                self.reasons[i] = wire.REASON_OWN if status in _NEEDS_ACTION else wire.REASON_NONE


def get_batch_item(batch: Any, i: int) -> Any:
    """One environment's item. The batch of a Dict or a Tuple holds one batch for each member."""
    if isinstance(batch, Mapping):
        return {key: get_batch_item(part, i) for key, part in batch.items()}
    if isinstance(batch, tuple) and all(isinstance(p, np.ndarray | Mapping | tuple) for p in batch):
        return tuple(get_batch_item(part, i) for part in batch)
    return batch[i]
