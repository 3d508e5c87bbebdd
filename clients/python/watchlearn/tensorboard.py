"""Scores and training metrics as TensorBoard event files."""

from __future__ import annotations

import os
import secrets
from pathlib import Path
from typing import Any

from watchlearn.callbacks import EvaluationEvent
from watchlearn.errors import Error, InvalidInput
from watchlearn.models.results import Result, SearchResult, TrainResult
from watchlearn.output_directory import create_directory, translate_write_errors
from watchlearn.paths import get_agent_path

MAX_OPEN_WRITERS = 128  # Each has a file and a thread.


def import_writer_class() -> Any:
    try:
        from tensorboardX import SummaryWriter  # type: ignore[import-untyped]
    except ImportError:
        raise Error("TensorBoard logs need tensorboardX: pip install tensorboardX") from None
    return SummaryWriter


class TensorBoardLog:
    """Writes each run to `directory`/JOB/agents/NAME/SEED. One thread may use it at a time."""

    def __init__(self, directory: str | os.PathLike[str], job_id: str) -> None:
        self._writer_class = import_writer_class()
        self.directory = create_directory(Path(directory) / job_id)
        self._writers: dict[tuple[str, int], Any] = {}  # The least recently used is the first.

    def add_event(self, event: EvaluationEvent) -> None:
        key = event.agent, event.seed
        self._writers[key] = writer = self._writers.pop(key, None) or self._open_writer(event)
        writer.add_scalar("eval/score", event.score, event.step)
        for name, value in event.metrics.items():
            writer.add_scalar(f"train/{name}", value, event.step)
        if len(self._writers) > MAX_OPEN_WRITERS:
            self._writers.pop(next(iter(self._writers))).close()

    def _open_writer(self, event: EvaluationEvent) -> Any:
        path = get_agent_path(self.directory, event.agent, event.seed).with_suffix("")
        with translate_write_errors(path):
            return self._writer_class(
                str(path),
                # A resumed run repeats the steps after its last checkpoint.
                purge_step=event.step if path.exists() else None,
                flush_secs=5,
                filename_suffix=f".{secrets.token_hex(4)}",
            )

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()


def save_tensorboard(result: Result, directory: str | os.PathLike[str]) -> Path:
    """Write the runs of a finished job as event files, and return the directory that has them."""
    trained = result.final if isinstance(result, SearchResult) else result
    if not isinstance(trained, TrainResult):
        raise InvalidInput.at("tensorboard", f"a job of kind {result.kind} has no training to log")
    log = TensorBoardLog(directory, result.job)
    try:
        for name, agent in trained.agents.items():
            for run, cpu_seconds in zip(agent.runs, trained.cpu_seconds[name], strict=True):
                for index, step in enumerate(run.steps):
                    seconds = cpu_seconds if step == run.total_steps else None
                    log.add_event(EvaluationEvent.from_run(name, run, index, seconds))
    finally:
        log.close()
    return log.directory
