"""Gradient steps in a thread, so that a large network's updates never delay an action.

Streams drive the `actor` of a `LearnerSplit`, which has its own copy of the network, and a queue
in place of the replay buffer. The two sides are synchronised only between batches of updates.
"""

import asyncio
import time

from watchlearn.models.agents import OffPolicySettings
from watchlearn.models.resources import AgentDescription
from watchlearn_server.agents.base import OffPolicyAgent
from watchlearn_server.buffers.replay import ReplayBuffer
from watchlearn_server.control.executor import AgentExecutor, Workload
from watchlearn_server.control.limits import get_max_env_count
from watchlearn_server.jit import bind

SYNC_SECONDS = 0.02
MAX_PENDING_UPDATES = 1000  # If steps arrive faster than updates complete, the excess is dropped.


class BackgroundLearner:
    def __init__(
        self, agent: OffPolicyAgent, description: AgentDescription, executor: AgentExecutor
    ) -> None:
        settings, spaces = description.settings, description.spaces
        assert isinstance(settings, OffPolicySettings), "only these have `background`"
        self._transitions_per_message = get_max_env_count(spaces) * (settings.n_step + 1)
        self._split = split = agent.split_learner(spaces, 8 * self._transitions_per_message)
        self._drain_queue = bind(ReplayBuffer.move_from, split.replay, split.transition_queue)
        trained = split.trained_network
        self._publish = bind(type(trained).copy_from, split.acting_network, trained)
        self._learning_starts = settings.learning_starts
        self.actor = split.actor
        self._workload = Workload(executor)
        self.lock = asyncio.Lock()
        self.has_new_steps = asyncio.Event()
        self.synchronize()  # It compiles here, off the event loop.

    def synchronize(self) -> None:
        """The caller must hold `lock`, and run it through the agent's executor."""
        self._drain_queue()
        trained, acting = (
            self._split.trained_network.normalizer,
            self._split.acting_network.normalizer,
        )
        trained.shift[:], trained.scale[:] = acting.shift, acting.scale
        self._publish()

    async def apply_backpressure(self) -> None:
        """Called after each message. It waits only if the transition queue is filling up."""
        if self._split.transition_queue.get_size() > self._transitions_per_message:
            async with self.lock:
                await self._workload.run(self.synchronize)

    async def run_forever(self) -> None:
        while True:
            async with self.lock:
                self.has_new_steps.clear()
                if pending_count := await self._workload.run(self._start_batch):
                    update_count = await asyncio.to_thread(self._run_updates, pending_count)
                    await self._workload.run(self._finish_batch, update_count)
            if not pending_count:
                await self.has_new_steps.wait()

    def _start_batch(self) -> int:
        """Returns the number of pending updates."""
        self.synchronize()
        counters = self._split.counters
        has_started = self._split.replay.rows_written[0] >= self._learning_starts
        limit = MAX_PENDING_UPDATES if has_started else 0
        counters.pending_updates = min(counters.pending_updates, limit)
        return int(counters.pending_updates)

    def _finish_batch(self, update_count: int) -> None:
        self._split.counters.pending_updates -= update_count

    def _run_updates(self, max_count: int) -> int:
        count, deadline = 0, time.monotonic() + SYNC_SECONDS
        while count < max_count and time.monotonic() < deadline:
            self._split.update()
            count += 1
        return count
