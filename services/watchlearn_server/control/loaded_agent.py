"""An agent that this server has loaded and, if it is a named one, holds the lease on."""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections.abc import Callable

from watchlearn.errors import Conflict, Error, Unavailable
from watchlearn.models.findings import Findings
from watchlearn.models.resources import HistoryEntry
from watchlearn.v1 import control_pb2 as wire
from watchlearn_server.agents.base import AgentContext, OffPolicyAgent, get_findings, get_trust
from watchlearn_server.control.background import BackgroundLearner
from watchlearn_server.control.driving import DrivingStream, check_options
from watchlearn_server.control.executor import AgentExecutor, Workload
from watchlearn_server.control.step_batch import EpisodeStats
from watchlearn_server.control.subscriber import DemonstrationSubscriber
from watchlearn_server.control.write_budget import WriteBudget
from watchlearn_server.jit import bind
from watchlearn_server.serialization.agent_files import (
    SavedAgent,
    encode_agent_file,
    snapshot_agent,
)
from watchlearn_server.serialization.checkpoints import Checkpoint, capture_state, restore_state
from watchlearn_server.state_tree import Scope
from watchlearn_server.store import Store
from watchlearn_server.store.agents import OWNER_LEASE_SECONDS, Snapshot, is_named
from watchlearn_server.store.datasets import STREAM_TTL_SECONDS

VERSION_SECONDS = 300.0
_PAGE_SCOPES = Scope.ALL & ~Scope.AGENT  # The rest is in the agent's file.

logger = logging.getLogger(__name__)


class LoadedAgent:
    def __init__(self, store: Store, name: str, server_id: str) -> None:
        """It blocks on Redis and on the compiler."""
        self.name, self._store = name, store.agents
        self.executor = AgentExecutor(self._handle_failure)
        self._lease_id = f"{server_id} {secrets.token_hex(8)}" if is_named(name) else None
        if self._lease_id:
            store.agents.acquire(name, self._lease_id)
        file, pages, streams = store.agents.load(name)
        saved = SavedAgent.parse(file)
        self.description = description = saved.description
        settings, spaces = description.settings, description.spaces
        if not self._lease_id:  # A job's agent only acts here.
            settings.teachers = []
        arrays, self._cursor, _ = Checkpoint.decode(pages)
        revisions, created = arrays.pop("editions", None), store.agents.get_info(name).created
        self.subscriber = DemonstrationSubscriber(store.datasets, description, created, revisions)
        self._saved_revisions = self.subscriber.get_revisions() if revisions is None else revisions
        context = AgentContext(
            spaces,
            self.subscriber.buffer,
            description.seed,
            teachers=self.subscriber.teacher_infos,
            is_step_control=True,
        )
        agent = (
            saved.load_agent(settings, context) if self._lease_id else saved.load_for_inference()
        )
        if arrays:
            restore_state(agent, arrays, _PAGE_SCOPES)
        self.subscriber.apply_discards(agent)
        self._agent = self.actor = agent
        self._step_offset = description.steps - agent.get_counters().step_count
        self._saved_activity = agent.get_counters().activity
        self.background: BackgroundLearner | None = None
        self.update: Callable[[], None]  # Only an agent that learns in lockstep has one.
        if self._lease_id and getattr(settings, "background", False):
            assert isinstance(agent, OffPolicyAgent), "checked at creation"
            self.background = BackgroundLearner(agent, description, self.executor)
            self.actor = self.background.actor
        elif self._lease_id:
            self.update = bind(type(agent).update, agent)
            self.update()  # Those that were pending at the last checkpoint. It compiles here.
        # Episode numbers must exceed those of any earlier load.
        self.episode_stats = EpisodeStats(started_count=time.time_ns() // 1000)
        self.trust = get_trust(agent)
        self.step_sinks: list[Callable[..., None]] = []
        self.terminal_error: Error | None = None
        self.streams = {
            stream_id: DrivingStream.decode(self, stream_id, content)
            for stream_id, content in streams.items()
        }
        self._last_use_time = self._last_renewal_time = self._last_version_time = time.monotonic()
        self._last_version_steps = description.steps
        self._save_lock, self._bookkeeping = asyncio.Lock(), Workload(self.executor)
        self._write_budget = WriteBudget(description.steps)

    def _handle_failure(self, error: BaseException) -> None:
        logger.error("the agent failed", exc_info=error, extra={"agent": self.name})
        self.terminal_error = self.terminal_error or Conflict(
            f"agent {self.name!r} failed with {error!r}, and goes back to its last checkpoint"
        )

    def _get_step_count(self) -> int:
        return self._step_offset + self._agent.get_counters().step_count

    @property
    def attached_count(self) -> int:
        return sum(stream.attached for stream in self.streams.values())

    async def open_stream(self, stream_id: str, opening: wire.Open) -> DrivingStream:
        options = opening.drive
        check_options(options, self.description.spaces)
        if not (self._lease_id or options.frozen):
            raise Conflict(
                "a job's agent never changes: connect with learn=False, or copy it with "
                f"agents.create(NAME, start_from={self.name!r})"
            )
        new_stream = await asyncio.to_thread(self._create_stream, stream_id, opening)
        stream = self.streams.setdefault(stream_id, new_stream)
        if stream.frozen != options.frozen:
            raise Conflict("a stream cannot change whether it learns; use a new id")
        if stream is new_stream and not options.frozen:
            await self._truncate_detached_streams(min_silence_seconds=0, excluded=stream)
        stream.attached, stream.last_message_at = True, time.time()
        try:
            await self.save()
        except BaseException:
            stream.attached = False
            raise
        return stream

    def _create_stream(self, stream_id: str, opening: wire.Open) -> DrivingStream:
        if self._lease_id is None:  # No lease would reveal that it was deleted with its job.
            self._store.get_info(self.name)
        stream = DrivingStream(self, stream_id, opening.drive, opening.resume_after)
        stream.compile()
        return stream

    async def _truncate_detached_streams(
        self, min_silence_seconds: float, excluded: object = None
    ) -> None:
        for stream in list(self.streams.values()):
            is_gone = (
                not stream.attached and time.time() - stream.last_message_at >= min_silence_seconds
            )
            if is_gone and stream is not excluded and stream.has_pending_transitions:
                await asyncio.to_thread(stream.compile)
                if not stream.attached:
                    await self.executor.submit(stream.truncate_episodes)

    async def run_maintenance(self, idle_seconds: float) -> None:
        """About once a second: writes a due checkpoint, renews the lease, unloads an idle agent."""
        await self._truncate_detached_streams(min_silence_seconds=idle_seconds / 2)
        with contextlib.suppress(Unavailable):  # `save` handles an unreachable Redis.
            await self.subscriber.poll(self._agent, self.executor)
        is_version_due = time.monotonic() - self._last_version_time > VERSION_SECONDS
        await asyncio.shield(self._save(is_version_due, is_final=False, is_periodic=True))
        if self.attached_count:
            self._last_use_time = time.monotonic()
        elif time.monotonic() - self._last_use_time > idle_seconds:
            await self.unload()

    async def renew_lease_forever(self) -> None:
        """For the times when a long update or write delays `run_maintenance`."""
        while self._lease_id and self.terminal_error is None:
            if time.monotonic() - self._last_renewal_time > OWNER_LEASE_SECONDS / 2:
                with contextlib.suppress(Error):  # The next save reports it.
                    await asyncio.to_thread(
                        self._store.renew, self.name, self._lease_id, self.attached_count
                    )
            await asyncio.sleep(OWNER_LEASE_SECONDS / 5)

    async def unload(self) -> None:
        """Streams that are still attached reconnect, to this server or another."""
        if self.terminal_error is None:
            self.terminal_error = Unavailable(f"agent {self.name!r} was unloaded")
            await self.save(as_version=True, is_final=True)

    async def save(self, as_version: bool = False, is_final: bool = False) -> None:
        # A caller that is cancelled must not let a later save overtake this one.
        await asyncio.shield(self._save(as_version, is_final))

    async def _save(self, as_version: bool, is_final: bool, is_periodic: bool = False) -> None:
        if self.terminal_error and not is_final:
            raise self.terminal_error
        if self._lease_id is None:
            self._remove_streams(lambda stream: not stream.attached)
            return
        async with self._save_lock:
            if self.terminal_error and not is_final:
                raise self.terminal_error
            write = await self._prepare_write(self._lease_id, as_version, is_periodic)
            try:
                has_lease = await asyncio.to_thread(write)
                if is_final:
                    await asyncio.to_thread(self._store.renew, self.name, self._lease_id, 0, 0)
            except Error as error:
                if time.monotonic() - self._last_renewal_time > OWNER_LEASE_SECONDS:
                    self.terminal_error = error
                raise
            self._last_renewal_time = time.monotonic()
            if not has_lease:
                message = f"agent {self.name!r} was restored, deleted or taken over"
                self.terminal_error = Unavailable(message)
                raise self.terminal_error

    def _remove_streams(self, predicate: Callable[[DrivingStream], bool]) -> None:
        self.streams = {s.id: s for s in self.streams.values() if not predicate(s)}

    async def _prepare_write(
        self, lease_id: str, as_version: bool, is_periodic: bool
    ) -> Callable[[], bool]:
        """Returns a checkpoint's write or else a renewal of the lease, which a thread can run."""
        is_due = not is_periodic or self._write_budget.is_due(self._get_step_count())
        if is_due or as_version or self._has_new_revisions():
            async with self.background.lock if self.background else contextlib.nullcontext():
                expired_ids = self._remove_finished_streams()
                streams = list(self.streams.values())
                changes = streams, expired_ids, as_version
                may_have_changes = self.executor.pending_count or self._has_changes(*changes)
                if may_have_changes and (
                    write := await self.executor.submit(self._capture, lease_id, *changes)
                ):
                    return write
        else:
            await self._bookkeeping.run(self._refresh_trust)
        return functools.partial(self._store.renew, self.name, lease_id, self.attached_count)

    def _remove_finished_streams(self) -> list[str]:
        """Returns the ids of those that must also be deleted from the store."""
        self._remove_streams(lambda stream: stream.frozen and not stream.attached)
        expired_ids = [
            stream.id
            for stream in self.streams.values()
            if not (stream.attached or stream.has_pending_transitions)
            and time.time() - stream.last_message_at > STREAM_TTL_SECONDS
        ]
        self._remove_streams(lambda stream: stream.id in expired_ids)
        return expired_ids

    def _has_new_revisions(self) -> bool:
        return bool((self.subscriber.get_revisions() != self._saved_revisions).any())

    def _has_changes(
        self, streams: list[DrivingStream], expired_ids: list[str], as_version: bool
    ) -> bool:
        return (
            bool(expired_ids)
            or any(stream.needs_saving for stream in streams)
            or (as_version and self._get_step_count() != self._last_version_steps)
            or self._has_new_revisions()
            or self._agent.get_counters().activity != self._saved_activity
        )

    def _capture(
        self, lease_id: str, streams: list[DrivingStream], expired_ids: list[str], as_version: bool
    ) -> Callable[[], bool] | None:
        """Copies all that changed, in the agent's thread. Returns the write, if there is one."""
        if not self._has_changes(streams, expired_ids, as_version):
            return None
        if self.background:
            self.background.synchronize()
        if not self._agent.is_finite():
            self.terminal_error = Conflict(
                f"agent {self.name!r} diverged, and goes back to its last checkpoint; "
                "scale the rewards down, or copy it with a lower learning_rate"
            )
            self._store.renew(self.name, lease_id, 0, 0)
            raise self.terminal_error
        changed = [(stream, stream.state_version) for stream in streams if stream.needs_saving]
        steps, revisions = self._get_step_count(), self.subscriber.get_revisions()
        as_version = as_version and steps != self._last_version_steps
        arrays = snapshot_agent(self._agent, with_replay=False, wrapper_state={})
        findings = get_findings(self._agent, with_episodes=False)
        description = self.description.model_copy(update={"steps": steps, "findings": findings})
        capture = capture_state(self._agent, _PAGE_SCOPES, self._cursor)
        capture.core["editions"] = revisions
        history_entry = self._create_history_entry(steps, findings)
        activity = self._agent.get_counters().activity
        states = {stream.id: stream.encode() for stream, _ in changed}
        states |= dict.fromkeys(expired_ids, b"")

        def write() -> bool:
            file = encode_agent_file(arrays, description)
            snapshot = Snapshot(description, file, capture.encode(), states, history_entry)
            attached_count = sum(stream.attached for stream in streams)
            if not self._store.save(self.name, lease_id, attached_count, snapshot, as_version):
                return False
            self._cursor, self._saved_revisions = capture.get_cursor(), revisions
            self._saved_activity = activity
            self._write_budget.record_write(snapshot.byte_count, steps)
            for stream, mark in changed:
                stream.mark_saved(mark)
            if as_version:
                self._last_version_time, self._last_version_steps = time.monotonic(), steps
            return True

        return write

    def _refresh_trust(self) -> None:
        self.trust = get_trust(self._agent)

    def _create_history_entry(self, steps: int, findings: Findings | None) -> HistoryEntry:
        stats, self.trust = self.episode_stats, get_trust(self._agent)
        count, step_count = int(stats.finished_count), int(stats.step_count)
        entry = HistoryEntry(
            steps=steps,
            episodes=count,
            mean_return=stats.total_return / count if count else None,
            trust=self.trust,
            intervention_rate=stats.corrected_steps / step_count if step_count else None,
            missed_deadlines=int(stats.missed_deadlines),
            deployed=findings.deployed if findings else None,
        )
        stats.finished_count = stats.step_count = stats.corrected_steps = stats.missed_deadlines = 0
        stats.total_return = 0.0
        return entry
