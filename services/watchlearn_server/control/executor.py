"""Where an agent's work runs, so that a slow agent delays only its own streams.

Each agent has one thread, which runs its work in order. Handing a call to a thread takes longer
than a small agent's step, so a short call runs on the event loop while that thread is idle.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from watchlearn.models.resources import AgentDescription
from watchlearn_server.networks.architecture import Architecture

MAX_INLINE_SECONDS = 0.001  # Of CPU time.
MAX_INLINE_OPERATIONS = 20_000_000  # Multiply-adds: about MAX_INLINE_SECONDS on one core.
# After a long call, calls of its kind use the thread for this many times its duration. That bounds
# the share of the event loop's time that unforeseen long calls can take.
BACKOFF_RATIO = 200


class AgentExecutor:
    """Its methods must be called on the event loop."""

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        """`on_failure` gets the exception of a call that nobody awaits."""
        self._thread, self._on_failure = ThreadPoolExecutor(1, "agent"), on_failure
        self.pending_count = 0

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """The call runs even if the caller is cancelled."""
        future = asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
        self.pending_count += 1
        future.add_done_callback(self._count_finished)
        return asyncio.shield(future)

    def enqueue(self, function: Callable[..., object], *arguments: Any) -> None:
        self.submit(function, *arguments).add_done_callback(self.report_failure)

    def _count_finished(self, future: asyncio.Future[Any]) -> None:
        self.pending_count -= 1

    def report_failure(self, future: asyncio.Future[Any]) -> None:
        """A done callback, for a future or task of this agent that nobody awaits."""
        if not future.cancelled() and (error := future.exception()):
            self._on_failure(error)


class Workload:
    """One kind of an agent's calls. Its estimated cost and its timings decide where they run."""

    def __init__(self, executor: AgentExecutor, operation_count: float = 0) -> None:
        self._executor, self._is_heavy = executor, operation_count > MAX_INLINE_OPERATIONS
        self._threaded_until = 0.0

    def _can_run_inline(self) -> bool:
        is_busy = self._is_heavy or self._executor.pending_count
        return not is_busy and time.monotonic() >= self._threaded_until

    def _call_timed[T](self, function: Callable[..., T], *arguments: Any) -> T:
        started = time.thread_time()
        value = function(*arguments)
        if (seconds := time.thread_time() - started) > MAX_INLINE_SECONDS:
            backoff_end = time.monotonic() + BACKOFF_RATIO * seconds
            self._threaded_until = max(self._threaded_until, backoff_end)
        return value

    async def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        if self._can_run_inline():
            return self._call_timed(function, *arguments)
        return await self._executor.submit(self._call_timed, function, *arguments)

    def start(self, function: Callable[..., object], *arguments: Any) -> None:
        """Like `run`, without waiting. The agent's later calls wait for it."""
        if self._can_run_inline():
            self._call_timed(function, *arguments)
        else:
            self._executor.enqueue(self._call_timed, function, *arguments)


class MessageCost(NamedTuple):
    """Rough upper estimates of the multiply-adds that one Step message causes."""

    acting: float
    updating: float

    @staticmethod
    def estimate(description: AgentDescription, env_count: int) -> MessageCost:
        settings, spaces = description.settings, description.spaces
        if settings.conv or settings.device == "cuda":
            return MessageCost(float("inf"), float("inf"))
        output_size = spaces.action.n + 2 * spaces.action.row_size
        forward = Architecture.create(settings, spaces, output_size).parameter_count
        gradient_step = 3 * forward * settings.batch_size
        clone_steps = getattr(settings, "clone_pace", 0) if settings.teachers else 0
        acting: float = env_count * (forward + clone_steps * gradient_step)
        if (
            settings.algorithm == "trust" and settings.teachers
        ):  # It trains clones between episodes.
            acting = float("inf")
        if getattr(settings, "background", False):
            return MessageCost(acting, 0)
        if rollout_steps := getattr(settings, "rollout_steps", 0):
            return MessageCost(acting, 3 * forward * rollout_steps * getattr(settings, "epochs", 1))
        update_count = max(env_count / getattr(settings, "train_every", 1), 1)
        return MessageCost(acting, update_count * gradient_step)
