"""The files from which an in-process run is resumed. Its state directory has:

manifest.json      the job's ID, its resolved spec and the names of its inputs
input-N            a copy of input N
shard-N.sqlite     the checkpoint of an unfinished shard
shard-N.output     the output of a finished shard
shard-N.json       the scores and checksums of a finished shard; written last
scores.csv         the scores of the finished shards; written when the run is interrupted
"""

import contextlib
import os
import secrets
import shutil
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal

import filelock
from pydantic import BaseModel, TypeAdapter, ValidationError

from watchlearn.errors import Conflict, InvalidInput
from watchlearn.models.results import RESULT, Result, Run
from watchlearn.models.specs import Spec
from watchlearn.output_directory import RESULT_FILE, STATE_DIRECTORY, translate_write_errors
from watchlearn.paths import get_agent_path, read_file
from watchlearn_server.jobs.base import Output
from watchlearn_server.jobs.local_checkpoints import CheckpointFile
from watchlearn_server.sheets import write_csv


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    job_id: str
    spec: Spec
    input_names: list[str]
    env_modules: list[str]
    factory_spaces: str | None
    """The spaces of the `env` factory's environment as JSON, if the run has a factory."""
    tensorboard_directory: Path | None = None


class ShardRecord(BaseModel):
    runs: dict[str, Run]
    checksums: dict[str, int]
    """The CRC-32 of each file that the shard wrote, by its path in the output directory."""


class RunDirectory:
    """An output directory that `claim_directory` returned. Every write is atomic."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.result_path = path / RESULT_FILE
        self.state_path = path / STATE_DIRECTORY
        self.manifest_path = self.state_path / "manifest.json"

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The operating system releases the lock if the process is killed."""
        with translate_write_errors(self.path):
            try:
                lock = filelock.FileLock(self.state_path / "lock").acquire(blocking=False)
            except filelock.Timeout:
                message = f"the run in {self.path} is in progress; stop it before resuming"
                raise Conflict(message) from None
        with lock:
            yield

    def save_job(self, manifest: Manifest, inputs: Mapping[str, bytes]) -> None:
        for index, name in enumerate(manifest.input_names):
            self._write_file(self._get_input_path(index), inputs[name])
        self._write_file(self.manifest_path, manifest.model_dump_json().encode())

    def load_manifest(self) -> Manifest:
        return _load_json(TypeAdapter(Manifest), self.manifest_path)

    def load_inputs(self, manifest: Manifest) -> dict[str, bytes]:
        return {
            name: read_file(self._get_input_path(index))
            for index, name in enumerate(manifest.input_names)
        }

    def get_checkpoint(self, index: int) -> CheckpointFile:
        return CheckpointFile(self._get_shard_path(index, "sqlite"))

    def save_shard(
        self, index: int, output: Output, runs: dict[str, Run], agent_names: Collection[str]
    ) -> None:
        files = {self._get_shard_path(index, "output"): output.data}
        for agent in output.agents:
            path = get_agent_path(self.path, agent.name, agent.description.seed, agent_names)
            files[path] = agent.file
        checksums = {
            path.relative_to(self.path).as_posix(): zlib.crc32(content)
            for path, content in files.items()
        }
        record = ShardRecord(runs=runs, checksums=checksums)
        files[self._get_shard_path(index, "json")] = record.model_dump_json().encode()
        # fsync would dominate a short shard's time. If a power failure truncates its files, the
        # checksums differ and the shard is repeated.
        checkpoint = self.get_checkpoint(index)
        for path, content in files.items():
            self._write_file(path, content, sync=checkpoint.exists())
        checkpoint.delete()

    def load_outputs(self) -> dict[int, bytes]:
        """Return the output of each finished shard whose files are intact, by shard index."""
        return {
            index: self._get_shard_path(index, "output").read_bytes()
            for index, record in self._load_records()
            if all(
                (self.path / name).is_file() and zlib.crc32(read_file(self.path / name)) == checksum
                for name, checksum in record.checksums.items()
            )
        }

    def has_shard_files(self) -> bool:
        return any(self.state_path.glob("shard-*"))

    def export_scores(self) -> Path | None:
        """Write the scores of the finished shards as CSV, if there are any, and return its path."""
        rows = [
            {"agent": name, "seed": run.seed, "step": step, "score": score}
            for _, record in self._load_records()
            for name, run in record.runs.items()
            for step, score in zip(run.steps, run.scores, strict=True)
        ]
        if not rows:
            return None
        path = self.state_path / "scores.csv"
        self._write_file(path, write_csv(rows))
        return path

    def save_result(self, result: Result) -> None:
        if os.path.lexists(self.result_path):
            raise self._create_result_conflict()
        self._write_file(self.result_path, result.model_dump_json().encode())

    def load_result(self) -> Result:
        result = _load_json(RESULT, self.result_path)
        if self.manifest_path.exists() and self.load_manifest().job_id != result.job:
            raise self._create_result_conflict()
        if result.directory is not None:
            result.directory = str(self.path)  # The directory may have been moved.
        return result

    def delete_state(self) -> None:
        # On NFS the open lock file keeps the directory from being removed.
        shutil.rmtree(self.state_path, ignore_errors=True)

    def _create_result_conflict(self) -> Conflict:
        return Conflict(f"{self.result_path} is not this run's result; move it and resume the run")

    def _get_input_path(self, index: int) -> Path:
        return self.state_path / f"input-{index}"

    def _get_shard_path(self, index: int, suffix: str) -> Path:
        return self.state_path / f"shard-{index}.{suffix}"

    def _load_records(self) -> Iterator[tuple[int, ShardRecord]]:
        paths = self.state_path.glob("shard-*.json")
        for index, path in sorted((int(path.stem.removeprefix("shard-")), path) for path in paths):
            try:
                record = ShardRecord.model_validate_json(path.read_bytes())
            except ValidationError:  # Truncated by a power failure.
                continue
            yield index, record

    def _write_file(self, path: Path, content: bytes, sync: bool = True) -> None:
        temporary_path = self.state_path / f"{secrets.token_hex(8)}.tmp"
        with translate_write_errors(path):
            with temporary_path.open("xb") as file:
                file.write(content)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.replace(path)


def _load_json[T](adapter: TypeAdapter[T], path: Path) -> T:
    try:
        return adapter.validate_json(read_file(path))
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise InvalidInput(f"{path} is corrupt, or is not a watchlearn file: {reason}") from None
