"""A stream that drives an agent."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

import numpy as np

from watchlearn.errors import Error, InvalidInput, InvalidStep, LimitExceeded
from watchlearn.models.resources import AgentDescription
from watchlearn.models.spaces import Spaces
from watchlearn.v1 import control_pb2 as wire
from watchlearn_server.agents.base import Agent
from watchlearn_server.agents.env_states import EnvOptions
from watchlearn_server.agents.policy import PolicyActor
from watchlearn_server.control.background import BackgroundLearner
from watchlearn_server.control.codec import MessageCodec
from watchlearn_server.control.executor import AgentExecutor, MessageCost, Workload
from watchlearn_server.control.limits import get_max_env_count
from watchlearn_server.control.step_batch import (
    IDLE,
    MAX_REWARD,
    EpisodeStats,
    StepBatch,
    StepError,
    apply_batch,
    describe_non_finite,
)
from watchlearn_server.control.streams import Stream
from watchlearn_server.control.wire_actions import describe_non_member
from watchlearn_server.jit import bind
from watchlearn_server.serialization.arrays import encode_arrays, pop_prefixed
from watchlearn_server.serialization.checkpoints import (
    CORE_PAGE,
    Checkpoint,
    capture_state,
    restore_state,
)
from watchlearn_server.state_tree import Scope

type ApplyBatch = Callable[[bool, bool], tuple[int, int, int]]
# A stream's sequence number, and the one of its last truncation.
type StateVersion = tuple[int, int]


class DrivenAgent(Protocol):
    """What a stream needs of a `LoadedAgent`."""

    description: AgentDescription
    actor: Agent
    background: BackgroundLearner | None
    executor: AgentExecutor
    episode_stats: EpisodeStats
    trust: list[float]
    step_sinks: list[Callable[..., None]]
    terminal_error: Error | None
    update: Callable[[], None]

    async def save(self, as_version: bool = False) -> None: ...


def check_options(options: wire.Drive, spaces: Spaces) -> None:
    if options.environments > (limit := get_max_env_count(spaces)):
        raise LimitExceeded(f"a stream of this agent may have {limit:,} environments at most")
    if not 0 <= options.max_epsilon <= 1:
        raise InvalidInput.at("max_epsilon", "should be from 0 to 1")


class DrivingStream(Stream):
    def __init__(self, owner: DrivenAgent, stream_id: str, options: wire.Drive, sequence: int):
        super().__init__(stream_id, sequence)
        self._owner, self.options, self.frozen = owner, options, options.frozen
        self._is_update_due = False
        self._sent_trust: list[float] | None = None
        self._truncated_at = sequence
        self._saved_mark = self.state_version
        env_count, spaces = options.environments or 1, owner.description.spaces
        cost = MessageCost.estimate(owner.description, env_count)
        self._acting, self._updating = (Workload(owner.executor, count) for count in cost)
        episode_stats = EpisodeStats() if self.frozen else owner.episode_stats
        self._batch = StepBatch.create(env_count, spaces, options.action_repeat or 1, episode_stats)
        self._codec = MessageCodec(self._batch)
        max_epsilon = options.max_epsilon if options.HasField("max_epsilon") else 1.0
        self._agent = owner.actor.with_envs(EnvOptions(env_count, options.can_hold, max_epsilon))
        self._policy_actor: PolicyActor | None = None
        self._policy_network: object = None
        self._apply_batch: ApplyBatch | None = None
        if sequence:
            self._mark_gap(range(env_count))

    def compile(self) -> None:
        """It uses a copy, because it runs in a thread while other streams continue."""
        copy = DrivingStream(self._owner, "", self.options, sequence=0)
        copy._get_kernel()(False, True)

    def _get_kernel(self) -> ApplyBatch:
        if self.frozen:
            policy = self._agent.get_policy()  # A cloning agent switches between networks.
            if policy.network is not self._policy_network:
                spaces, env_count = self._owner.description.spaces, len(self._batch.statuses)
                actor = PolicyActor.create(policy, spaces, seed=0, env_count=env_count)
                actor = actor._replace(env_states=(self._policy_actor or actor).env_states)
                self._policy_actor, self._policy_network = actor, policy.network
                self._apply_batch = bind(apply_batch, actor, self._batch)
        if self._apply_batch is None:
            self._apply_batch = bind(apply_batch, self._agent, self._batch)
        return self._apply_batch

    async def dispatch(self, request: wire.Request, kind: str | None) -> wire.Reply:
        self.after_reply()  # In case the last reply was never sent.
        return await self._acting.run(self.process, request, kind)

    def apply(self, request: wire.Request, kind: str | None) -> wire.Reply:
        owner = self._owner
        if owner.terminal_error:
            raise owner.terminal_error
        if kind == "close":
            self.truncate_episodes()
            self.closed = True
            return wire.Reply()
        if kind != "step":
            raise InvalidInput("a stream that drives an agent takes Step and Close")
        step, env_indices = request.step, range(len(self._batch.statuses))
        if step.missed_deadlines:
            self._batch.episode_stats.missed_deadlines += step.missed_deadlines
        if step.after_gap:
            self._mark_gap(env_indices)
        try:
            error, env_index, input_index = self._get_kernel()(self._codec.decode_step(step), False)
            if error:
                raise self._describe_error(StepError(error), env_index, input_index)
        except InvalidStep:
            has_statuses = len(step.statuses) == len(env_indices)
            self._mark_gap(i for i in env_indices if not has_statuses or step.statuses[i] != IDLE)
            raise
        self._is_update_due = not self.frozen
        for add_steps in owner.step_sinks if self.can_publish else ():
            add_steps(*self._batch.trajectory.get_demonstrations())
        reply = self._codec.encode_reply()
        if self._sent_trust is not owner.trust:
            reply.trust[:] = self._sent_trust = owner.trust
        return reply

    def after_reply(self) -> None:
        if self._is_update_due:
            self._is_update_due = False
            if self._owner.background:
                self._owner.background.has_new_steps.set()
            else:
                self._updating.start(self._owner.update)

    def _describe_error(self, error: StepError, env_index: int, input_index: int) -> InvalidInput:
        batch, spaces = self._batch, self._owner.description.spaces
        value = batch.observations[env_index, input_index]
        field, message = {
            StepError.STATUS: ("statuses", f"{batch.statuses[env_index]} is not a status"),
            StepError.NO_EPISODE: ("statuses", "no episode is going; start one, with reset"),
            StepError.OBSERVATION: ("observations", describe_non_finite(value)),
            StepError.NOT_UINT8: (
                "observations",
                f"should be an integer from 0 to 255, not {value}",
            ),
            StepError.REWARD: (
                "rewards",
                f"should be a number within ±{MAX_REWARD:g}, not {batch.rewards[env_index]}",
            ),
            StepError.ACTION: (
                "actions",
                describe_non_member(spaces, batch.executed_values[env_index]),
            ),
            StepError.UNKNOWN_ACTION: (
                "actions",
                "the last reply had no action; say which was taken",
            ),
            StepError.MASK: ("masks", "no action is allowed"),
        }[error]
        suffix = f"[{input_index}]" if field == "observations" else ""
        return InvalidStep.at(f"{field}[{env_index}]{suffix}", message)

    def _mark_gap(self, env_indices: Iterable[int]) -> None:
        for env_index in env_indices:
            self._batch.envs.states[env_index].is_after_gap = True

    @property
    def has_pending_transitions(self) -> bool:
        return self._truncated_at != self.sequence and not (self.frozen or self.closed)

    def truncate_episodes(self) -> None:
        """Learns from the pending steps as if they were truncated. The stream may continue."""
        if self.has_pending_transitions:
            self._get_kernel()(False, True)
        self._truncated_at = self.sequence

    def flush(self) -> Awaitable[None] | None:
        if self.frozen:
            self.durable = self.sequence
        if self.closed:
            return self.detach()
        background = self._owner.background
        return background.apply_backpressure() if background else None

    async def detach(self) -> None:
        self.attached = False
        await self._owner.save(as_version=self.closed)

    @property
    def state_version(self) -> StateVersion:
        return self.sequence, self._truncated_at

    @property
    def needs_saving(self) -> bool:
        return self.state_version != self._saved_mark and not self.frozen

    def mark_saved(self, mark: StateVersion) -> None:
        self._saved_mark, self.durable = mark, mark[0]

    def encode(self) -> bytes:
        arrays = {
            "stream": np.array(
                [self.sequence, self._truncated_at, self.closed, int(self.last_message_at)]
            ),
            "options": np.frombuffer(self.options.SerializeToString(), np.uint8),
            "reply": np.frombuffer(self.replies[-1].SerializeToString(), np.uint8),
        }
        if not self.closed:
            arrays |= capture_state({"agent": self._agent}, Scope.ENV).core
            arrays |= capture_state({"envs": self._batch.envs}).core
        return encode_arrays(arrays)

    @staticmethod
    def decode(owner: DrivenAgent, stream_id: str, content: bytes) -> DrivingStream:
        arrays = Checkpoint.decode({CORE_PAGE: content}).arrays
        sequence, truncated_at, closed, last_message_at = arrays.pop("stream").tolist()
        options = wire.Drive.FromString(arrays.pop("options").tobytes())
        stream = DrivingStream(owner, stream_id, options, sequence)
        stream._truncated_at, stream.closed = truncated_at, bool(closed)
        stream.last_message_at = last_message_at
        stream.replies.append(wire.Reply.FromString(arrays.pop("reply").tobytes()))
        stream._batch.policy_version[0] = stream.replies[-1].policy_version  # For a repeat.
        stream.mark_saved(stream.state_version)
        if not closed:
            restore_state(stream._agent, pop_prefixed("agent.", arrays), Scope.ENV)
            restore_state({"envs": stream._batch.envs}, arrays)
        return stream
