"""Running the shards of an in-process run on a pool of threads or processes."""

import contextlib
import enum
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np

from watchlearn.callbacks import EvaluationCallback
from watchlearn.errors import JobFailed
from watchlearn.signals import defer_stop_signals, initialize_worker
from watchlearn_server import jobs
from watchlearn_server.environments.registry import import_modules
from watchlearn_server.jobs.base import Plan, Shard
from watchlearn_server.jobs.local_events import serve_callback
from watchlearn_server.jobs.local_state import RunDirectory
from watchlearn_server.networks.feature_extractors import ModuleSource, use_feature_extractor

type ProgressCallback = Callable[[float], None]

CHECKPOINT_INTERVAL_SECONDS = 10.0
MAX_CHECKPOINT_OVERHEAD = 0.02  # Of a shard's time. Slower checkpoints are written less often.
CHECKPOINT_WAIT_SECONDS = 2.0  # After a signal, for a point at which the shard can be saved.
PROGRESS_INTERVAL_SECONDS = 0.1


class Command(enum.IntEnum):
    RUN = 0
    CHECKPOINT_AND_STOP = 1
    ABORT = 2


class SharedStatus:
    """The progress of each shard and the command to all workers, in shared memory."""

    def __init__(self, path: Path, shard_count: int) -> None:
        self._values = np.memmap(path, np.float32, "w+", shape=shard_count + 1)

    def get_command(self) -> Command:
        return Command(int(self._values[-1]))

    def set_command(self, command: Command) -> None:
        self._values[-1] = command

    def get_mean_progress(self) -> float:
        return float(self._values[:-1].mean())

    def set_progress(self, index: int, progress: float) -> None:
        self._values[index] = progress


class ShardRunner(NamedTuple):
    """What a worker needs to run any shard of a job. It is pickled for worker processes."""

    plan: Plan
    directory: RunDirectory
    agent_names: Collection[str]
    env_modules: Sequence[str]
    checkpoint_interval_seconds: float
    feature_extractor: ModuleSource | None = None
    on_evaluation: EvaluationCallback | None = None

    def run_shard(self, index: int, status: SharedStatus) -> tuple[int, bytes | None]:
        """Return `index` and the shard's output, which is None if the run was stopped first."""
        if status.get_command() != Command.RUN:
            return index, None
        import_modules(self.env_modules)
        try:
            with use_feature_extractor(self.feature_extractor):
                shard = self.plan.open(index, self.directory.get_checkpoint(index).load_pages())
                shard.on_evaluation = self.on_evaluation
                if not self._advance_shard(shard, index, status):
                    return index, None
                output = shard.get_output()
            self.directory.save_shard(index, output, shard.get_curves(), self.agent_names)
        except Exception as error:
            raise JobFailed(jobs.format_failure(error)) from None
        status.set_progress(index, 1)
        return index, output.data

    def _advance_shard(self, shard: Shard, index: int, status: SharedStatus) -> bool:
        """Run `shard` with periodic checkpoints, and return whether it finished."""
        checkpoint = self.directory.get_checkpoint(index)
        checkpoint_time = time.monotonic() + self.checkpoint_interval_seconds
        stop_deadline, supports_checkpoints = math.inf, False
        for can_checkpoint in shard.run_in_chunks():
            command, now = status.get_command(), time.monotonic()
            if command == Command.ABORT:
                return False
            status.set_progress(index, shard.progress)
            supports_checkpoints |= can_checkpoint
            is_stopping = command == Command.CHECKPOINT_AND_STOP
            if can_checkpoint and (is_stopping or now >= checkpoint_time):
                checkpoint.save_pages(shard.create_checkpoint())
                min_interval = (time.monotonic() - now) / MAX_CHECKPOINT_OVERHEAD
                checkpoint_time = now + max(self.checkpoint_interval_seconds, min_interval)
            if is_stopping:
                stop_deadline = min(stop_deadline, now + CHECKPOINT_WAIT_SECONDS)
                if can_checkpoint or not supports_checkpoints or now > stop_deadline:
                    return False
        return True


def run_shards(
    runner: ShardRunner, max_workers: int | None, on_progress: ProgressCallback | None
) -> list[bytes]:
    """Run the unfinished shards, and return the outputs of all shards in order."""
    plan, outputs = runner.plan, runner.directory.load_outputs()
    pending = [index for index in range(plan.shards) if index not in outputs]
    worker_count = min(
        max_workers or joblib.cpu_count(), len(pending) or 1, plan.max_parallel_shards
    )
    with contextlib.ExitStack() as stack:
        if runner.on_evaluation and worker_count > 1 and not plan.releases_gil:
            remote_callback = stack.enter_context(serve_callback(runner.on_evaluation))
            runner = runner._replace(on_evaluation=remote_callback)
        status = stack.enter_context(_share_status(plan.shards))
        for index in outputs:
            status.set_progress(index, 1)
        tasks = (
            joblib.delayed(runner.run_shard)(index, status)
            for index in pending
            if status.get_command() == Command.RUN
        )
        with (
            _report_progress(status, on_progress),
            defer_stop_signals(lambda: status.set_command(Command.CHECKPOINT_AND_STOP)),
        ):
            try:
                outputs.update(_create_pool(worker_count, plan.releases_gil)(tasks))
            except BrokenProcessPool as error:
                raise JobFailed(f"a worker process failed: {error}") from None
    return [outputs[index] for index in range(plan.shards)]


def _create_pool(worker_count: int, use_threads: bool) -> joblib.Parallel:
    if use_threads:
        return joblib.Parallel(worker_count, backend="threading")
    return joblib.Parallel(
        worker_count, backend="loky", initializer=initialize_worker, initargs=(os.getpid(),)
    )


@contextlib.contextmanager
def _share_status(shard_count: int) -> Iterator[SharedStatus]:
    with tempfile.TemporaryDirectory() as directory:
        status = SharedStatus(Path(directory) / "status", shard_count)
        try:
            yield status
        finally:
            status.set_command(Command.ABORT)  # joblib cannot stop a thread after an exception.


@contextlib.contextmanager
def _report_progress(status: SharedStatus, on_progress: ProgressCallback | None) -> Iterator[None]:
    finished = threading.Event()

    def poll_progress() -> None:
        is_finished = False
        while on_progress and not is_finished:
            is_finished = finished.wait(PROGRESS_INTERVAL_SECONDS)
            on_progress(status.get_mean_progress())

    reporter = threading.Thread(target=poll_progress, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()
