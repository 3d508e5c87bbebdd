"""The worker loop: claim a shard's lease, run it for a time slice, then commit or checkpoint it.

A shard that cannot checkpoint when its turn ends, as in a long evaluation, is suspended: it keeps
its lease and stays in memory while a shard of another job has a turn.
"""

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tenacity

from watchlearn.errors import Error, Unavailable
from watchlearn_server import jobs
from watchlearn_server.analysis import live
from watchlearn_server.jobs.base import Plan, Shard
from watchlearn_server.store import Store
from watchlearn_server.store.connection import StorageFull
from watchlearn_server.store.jobs import WorkerRequirements
from watchlearn_server.store.leases import Lease
from watchlearn_server.worker.compilation import report_if_compiling

SLICE_SECONDS = 1.5
CHECKPOINT_TIME_RATIO = 20  # A shard runs this many times as long as its last checkpoint took,
MAX_CHECKPOINT_INTERVAL_SECONDS = 60.0  # up to this, unless another job is waiting.
MAX_SUSPENDED_SHARDS = 4
RENEW_INTERVAL_SECONDS = 0.3  # Also the latency of progress updates and of cancellation.
STOP_TIMEOUT_SECONDS = 3.0  # How long a shard may keep running after a stop request.
STORAGE_RETRY_SECONDS = 1.0
RETRY_TIMEOUT_SECONDS = 60.0  # How long finished work is held while Redis is unavailable.

logger = logging.getLogger(__name__)


def call_with_retry[T](function: Callable[..., T], *arguments: Any) -> T:
    """Retry `function` while Redis is unavailable, for up to RETRY_TIMEOUT_SECONDS."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        stop=tenacity.stop_after_delay(RETRY_TIMEOUT_SECONDS),
        wait=tenacity.wait_fixed(RENEW_INTERVAL_SECONDS),
        reraise=True,
    )
    return retrying(function, *arguments)


@dataclass
class _ShardRun:
    """The execution of one shard under one lease."""

    lease: Lease
    shard: Shard | None = None
    chunks: Iterator[bool] | None = None
    checkpoint_due_at: float = 0.0
    checkpoint_seconds: float = 0.0  # The duration of its last checkpoint.
    lease_lost: bool = False
    stop_requested_at: float | None = None
    published_score_count: int = 0

    def log(self, level: int, message: str, *values: object) -> None:
        logger.log(
            level, message, *values, extra={"job": self.lease.job, "shard": self.lease.shard}
        )

    def encode_new_curves(self) -> bytes:
        """Return the learning curves, or nothing if no score was added since the last call."""
        curves = (
            self.shard.get_curves() if self.shard and self.lease.shard < live.MAX_SHARDS else {}
        )
        previous_count = self.published_score_count
        self.published_score_count = sum(len(curve.scores) for curve in curves.values())
        return live.encode(curves) if self.published_score_count != previous_count else b""


class ShardWorker:
    def __init__(
        self,
        store: Store,
        slice_seconds: float = SLICE_SECONDS,
        name: str = "",
        can_run: Callable[[WorkerRequirements], bool] = lambda requirements: True,
        on_stuck: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_stuck` must end the process: nothing else interrupts an environment that hangs."""
        self._store, self._slice_seconds = store, slice_seconds
        self._name, self._can_run, self._on_stuck = name, can_run, on_stuck
        self.stopping = False  # Set it to checkpoint the current shard as soon as possible.
        self._current: _ShardRun | None = None
        self._paused: _ShardRun | None = None  # Reused if this worker claims the shard again.
        self._suspended = deque[_ShardRun]()
        self._is_claim_due = True  # Claims alternate with the turns of suspended shards.
        self._get_plan = functools.lru_cache(maxsize=8)(self._load_plan)
        threading.Thread(target=self._renew_lease_forever, daemon=True).start()

    @property
    def job(self) -> str | None:
        run = self._current
        return run.lease.job if run else None

    def run_time_slice(self) -> bool:
        """Run the worker loop for one time slice. Return whether work may remain."""
        deadline = time.monotonic() + self._slice_seconds
        try:
            while run := self._select_run():
                self._process_lease(run)
                if self.stopping or (time.monotonic() > deadline and not self._suspended):
                    return True
        except StorageFull:  # Jobs stay queued, and their `waiting` field has the reason.
            return False
        except Unavailable as error:  # The lease expires, and the shard is requeued.
            logger.warning("%s", error)
        finally:
            self.release_suspended()
        self._paused = None
        return False

    def release_suspended(self) -> None:
        with contextlib.suppress(IndexError, Error):  # On an error, the leases expire.
            while True:
                self._store.leases.release(self._suspended.popleft().lease)
        self._suspended.clear()

    def _list_suspended_leases(self) -> list[Lease]:
        return [run.lease for run in self._suspended]

    def _select_run(self) -> _ShardRun | None:
        leases, suspended = self._store.leases, self._list_suspended_leases()
        if not suspended:
            self._is_claim_due = True
            lease = leases.claim(worker=self._name, can_run=self._can_run)
            return lease and _ShardRun(lease)
        if self._is_claim_due and len(suspended) < MAX_SUSPENDED_SHARDS:
            self._is_claim_due = False
            with contextlib.suppress(StorageFull, Unavailable):
                if lease := leases.claim(
                    worker=self._name, can_run=self._can_run, suspended=suspended
                ):
                    return _ShardRun(lease)
        self._is_claim_due = True
        with contextlib.suppress(Unavailable):
            leases.set_held(self._name, suspended[0], suspended[1:])
        return self._suspended.popleft()

    def _is_other_job_waiting(self, run: _ShardRun) -> bool:
        with contextlib.suppress(Unavailable):
            is_ready = self._store.leases.has_ready_job(self._can_run, [run.lease.job])
            return is_ready or bool(self._suspended)
        return False

    def _load_plan(self, job: str) -> Plan:
        return jobs.create_plan(self._store.jobs.get_spec(job), self._store.jobs.get_inputs(job))

    def _process_lease(self, run: _ShardRun) -> None:
        leases, lease, self._current = self._store.leases, run.lease, run
        try:
            plan = call_with_retry(self._get_plan, lease.job)
            if lease.shard == plan.shards:
                outputs = call_with_retry(leases.get_outputs, lease.job)
                result = jobs.build_result(lease.job, plan, outputs)
                if call_with_retry(leases.succeed, lease, result.model_dump_json()):
                    run.log(logging.INFO, "the job succeeded")
            else:
                self._run_shard(plan, run)
        except Unavailable:
            raise
        except StorageFull:  # It continues from its last checkpoint once there is room.
            call_with_retry(leases.release, lease)
            time.sleep(STORAGE_RETRY_SECONDS)
            raise
        except Exception as error:
            if call_with_retry(leases.fail, lease, jobs.format_failure(error)):
                run.log(logging.WARNING, "the job failed: %s", error)
        finally:
            self._current = None

    def _open_shard(self, plan: Plan, run: _ShardRun) -> float:
        """Return the minimum length of its turn, in seconds."""
        lease, started = run.lease, time.monotonic()
        paused, self._paused = self._paused, None
        if paused and paused.shard and paused.lease.token == lease.checkpoint_token:
            run.shard, run.checkpoint_seconds = paused.shard, paused.checkpoint_seconds
            return 0.0
        del paused  # Two large replay buffers would double the worker's memory.
        pages = call_with_retry(self._store.leases.load_checkpoint, lease)
        load_seconds = time.monotonic() - started
        run.shard = call_with_retry(plan.open, lease.shard, pages)
        # A shard would otherwise spend most of its time loading a large replay buffer, or
        # replaying episodes in `open`. That may include compilation, so it counts only once.
        return max(10 * load_seconds, time.monotonic() - started) if pages else 0.0

    def _run_shard(self, plan: Plan, run: _ShardRun) -> None:
        min_seconds = 0.0 if run.shard else self._open_shard(plan, run)
        assert run.shard is not None
        if run.chunks is None:
            run.chunks = run.shard.run_in_chunks()
            interval = CHECKPOINT_TIME_RATIO * run.checkpoint_seconds
            run.checkpoint_due_at = time.monotonic() + max(
                min(interval, MAX_CHECKPOINT_INTERVAL_SECONDS), self._slice_seconds, min_seconds
            )
        slice_deadline, should_yield = (
            time.monotonic() + max(self._slice_seconds, min_seconds),
            False,
        )
        for may_checkpoint in run.chunks:
            if run.lease_lost:
                return
            now = time.monotonic()
            if now > slice_deadline and should_yield and not may_checkpoint:
                self._suspended.append(run)
                return
            if now > slice_deadline and not should_yield:
                should_yield = self._is_other_job_waiting(run)
                # The next poll or, if the turn is over, the time limit for reaching a checkpoint.
                slice_deadline = now + self._slice_seconds / 3
            if may_checkpoint and (should_yield or now > run.checkpoint_due_at or self.stopping):
                self._pause_shard(run, run.shard)
                return
        run.published_score_count = 0
        output = run.shard.get_output()
        call_with_retry(self._store.leases.commit, run.lease, *output, run.encode_new_curves())

    def _pause_shard(self, run: _ShardRun, shard: Shard) -> None:
        leases, started = self._store.leases, time.monotonic()
        call_with_retry(leases.renew, run.lease, shard.progress, run.encode_new_curves())
        if call_with_retry(leases.pause, run.lease, shard.progress, shard.create_checkpoint()):
            run.chunks, run.checkpoint_seconds = None, time.monotonic() - started
            self._paused = run

    def _renew_lease_forever(self) -> None:
        """Run in a thread, so that leases survive compilation or a slow environment."""
        while True:
            time.sleep(RENEW_INTERVAL_SECONDS)
            current = self._current
            for run in filter(None, [current, *self._suspended.copy()]):
                self._renew_lease(run)
            if current and (current.lease_lost or self.stopping):
                self._enforce_stop_timeout(current)

    def _renew_lease(self, run: _ShardRun) -> None:
        progress = run.shard.progress if run.shard else None
        try:
            curves = run.encode_new_curves()
            run.lease_lost = not self._store.leases.renew(run.lease, progress, curves)
            report_if_compiling(self._store, run.lease.job)
        except Exception as error:  # No error may end the renewing thread.
            run.log(logging.WARNING, "the lease was not renewed: %s", error)

    def _enforce_stop_timeout(self, run: _ShardRun) -> None:
        run.stop_requested_at = run.stop_requested_at or time.monotonic()
        if time.monotonic() > run.stop_requested_at + STOP_TIMEOUT_SECONDS and run is self._current:
            message = "shard %d did not stop within %g s; terminating the worker"
            run.log(logging.WARNING, message, run.lease.shard, STOP_TIMEOUT_SECONDS)
            with contextlib.suppress(Error):
                self._store.leases.release(run.lease)
            self._on_stuck()
