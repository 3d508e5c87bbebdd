"""The agents that this server has loaded, and which of them watch each other."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from watchlearn.errors import Error, InvalidInput, Unavailable
from watchlearn.v1 import control_pb2 as wire
from watchlearn_server.control.driving import DrivingStream
from watchlearn_server.control.executor import Workload
from watchlearn_server.control.loaded_agent import LoadedAgent
from watchlearn_server.store import Store

CHECKPOINT_SECONDS = 1.0
IDLE_SECONDS = 120.0

logger = logging.getLogger(__name__)


def _defer(sink: Callable[..., None], workload: Workload) -> Callable[..., None]:
    """Return a function that any thread can call, to queue `sink` with copies of its arrays."""
    loop = asyncio.get_running_loop()

    def queue_steps(*arrays: Any) -> None:
        loop.call_soon_threadsafe(workload.start, sink, *(array.copy() for array in arrays))

    return queue_steps


class AgentCache:
    def __init__(self, store: Store, idle_seconds: float = IDLE_SECONDS, server: str = "") -> None:
        self._server = server
        self._store, self._idle_seconds = store, idle_seconds
        self.loaded: dict[str, LoadedAgent] = {}
        self._loading: dict[str, asyncio.Task[LoadedAgent]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, stream_id: str, opening: wire.Open) -> DrivingStream:
        name = opening.drive.agent
        if (agent := self.loaded.get(name)) and agent.terminal_error is None:
            with contextlib.suppress(Unavailable):  # It was restored or replaced meanwhile.
                return await agent.open_stream(stream_id, opening)
        if name not in self._loading:
            self._loading[name] = asyncio.create_task(self._load(name))
        agent = await asyncio.shield(self._loading[name])
        return await agent.open_stream(stream_id, opening)

    async def _load(self, name: str) -> LoadedAgent:
        try:
            agent = self.loaded[name] = await asyncio.to_thread(
                LoadedAgent, self._store, name, self._server
            )
        finally:
            del self._loading[name]
        self._connect_subscribers()
        task = asyncio.create_task(self._maintain(agent))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return agent

    async def _maintain(self, agent: LoadedAgent) -> None:
        background = agent.background
        tasks = [asyncio.create_task(agent.renew_lease_forever())]
        tasks += [asyncio.create_task(background.run_forever())] if background else []
        for task in tasks:
            task.add_done_callback(agent.executor.report_failure)
        try:
            while agent.terminal_error is None:
                await asyncio.sleep(CHECKPOINT_SECONDS)
                try:
                    await agent.run_maintenance(self._idle_seconds)
                except Error as error:
                    logger.info("%s", error, extra={"agent": agent.name})
        finally:
            agent.terminal_error = agent.terminal_error or Unavailable(
                f"agent {agent.name!r} was unloaded"
            )
            for task in tasks:
                task.cancel()
            if self.loaded.get(agent.name) is agent:
                del self.loaded[agent.name]
            self._connect_subscribers()

    def _connect_subscribers(self) -> None:
        step_sinks = defaultdict(list)
        for subscriber in self.loaded.values():
            for teacher, name in subscriber.subscriber.agent_names.items():
                watched = self.loaded.get(name)
                if watched:
                    with contextlib.suppress(InvalidInput):  # Another agent has taken the name.
                        sink = subscriber.subscriber.create_sink(
                            teacher, watched.description.spaces
                        )
                        step_sinks[name].append(_defer(sink, Workload(subscriber.executor)))
        for name, agent in self.loaded.items():
            agent.step_sinks = list(step_sinks[name])

    async def notify(self, dataset: str) -> None:
        """Watchers on other servers see the change at their next checkpoint."""
        for agent in list(self.loaded.values()):
            if dataset in agent.subscriber.dataset_names.values():
                await agent.subscriber.poll(agent.actor, agent.executor)

    async def unload_all(self) -> None:
        await asyncio.gather(
            *(agent.unload() for agent in self.loaded.values()), return_exceptions=True
        )
