"""The private Redis's append-only files, and a record of how much of them it had acknowledged.

Redis loads a truncated file, or starts empty without its manifest, and reports no error. So the
files are compared with the record before each start, while they are still untouched.
"""

import contextlib
import hashlib
import os
import re
import shlex
import sys
from pathlib import Path

from pydantic import BaseModel, ValidationError

MANIFEST_NAME = "appendonly.aof.manifest"
_TAIL_BYTES = 4096
_RECORD_BYTES = 4096
_LOG_TAIL_BYTES = 16_384


class FileState(BaseModel):
    size: int
    tail_digest: str


class AcknowledgedState(BaseModel):
    base_sequence: int  # Each rewrite of the files increments it.
    files: dict[str, FileState]


def _read_range(path: Path, stop: int, length: int) -> bytes:
    with path.open("rb") as file:
        return file.read(stop - file.seek(max(stop - length, 0)))


def _get_file_state(path: Path, size: int) -> FileState:
    tail = _read_range(path, size, _TAIL_BYTES)
    return FileState(size=size, tail_digest=hashlib.sha256(tail).hexdigest()[:16])


class RedisFiles:
    def __init__(self, data_dir: Path) -> None:
        self.data_dir, self.directory = data_dir, data_dir / "redis"
        self.aof_directory = self.directory / "appendonlydir"
        self.record_path = data_dir / "acknowledged.json"

    def _read_manifest(self) -> tuple[int, list[str]]:
        """Return the base file's sequence number, and the files that Redis loads, base first."""
        manifest = (self.aof_directory / MANIFEST_NAME).read_text(errors="replace")
        entries = re.findall(r"^file (\S+) seq (\d+) type ([bi])\b", manifest, re.MULTILINE)
        base_sequence = next((int(sequence) for _, sequence, kind in entries if kind == "b"), 0)
        return base_sequence, [name for name, _, _ in entries]

    def measure(self) -> AcknowledgedState:
        base_sequence, names = self._read_manifest()
        paths = [self.aof_directory / name for name in names]
        files = {path.name: _get_file_state(path, path.stat().st_size) for path in paths}
        return AcknowledgedState(base_sequence=base_sequence, files=files)

    def read_record(self) -> AcknowledgedState | None:
        try:
            return AcknowledgedState.model_validate_json(self.record_path.read_bytes())
        except FileNotFoundError, ValidationError:
            return None

    def write_record(self, state: AcknowledgedState) -> None:
        """In place and at a fixed size, so that it also works on a full disk."""
        with os.fdopen(os.open(self.record_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(state.model_dump_json().encode().ljust(_RECORD_BYTES))
            file.truncate()
            os.fsync(file.fileno())

    def find_damage(self) -> str | None:
        """Describe how the files hold less than was acknowledged, if they do."""
        record = self.read_record()
        if not (record or any(self.aof_directory.glob("appendonly.aof.*"))):
            return None
        try:
            current = self.measure()
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        sizes = [state.size for state in current.files.values()]
        if not (sizes and current.base_sequence):
            return f"{MANIFEST_NAME} lists no base file"
        if record is None:  # Release 0.1.0 kept none.
            last_path = self.aof_directory / list(current.files)[-1]
            is_whole = len(sizes) == 1 or _read_range(last_path, sizes[-1], 2) in (b"", b"\r\n")
            return None if is_whole else f"{last_path.name} ends in the middle of a command"
        if current.base_sequence > record.base_sequence:
            return None
        for name, expected in record.files.items():
            if name not in current.files:
                return f"{name} is not in {MANIFEST_NAME}"
            if (size := current.files[name].size) < expected.size:
                return f"{name} has {size:,} bytes, but {expected.size:,} were acknowledged"
            if _get_file_state(self.aof_directory / name, expected.size) != expected:
                return f"the acknowledged end of {name} was overwritten"
        return None

    def describe_repair(self) -> str:
        command = [sys.executable, "-m", "watchlearn_server.serve.repair", str(self.data_dir)]
        return (
            f"The files in {self.directory} are unchanged. To keep a copy of them and continue "
            f"with the data that is still readable, run\n\n    {shlex.join(command)}\n\n"
            "Then `watchlearn restore BACKUP` adds what is missing from a backup."
        )

    def read_last_run_log(self) -> str:
        """Return the end of Redis's log, from its last start on."""
        with contextlib.suppress(OSError):
            path = self.directory / "redis.log"
            tail = _read_range(path, path.stat().st_size, _LOG_TAIL_BYTES)
            return tail.decode(errors="replace").rpartition(" is starting ")[2]
        return ""

    def list_compatible_servers(self) -> tuple[str, ...]:
        """The snapshot formats of Redis 7.4 and of Valkey 9 are each unreadable to the other."""
        for path in self.aof_directory.glob("*.base.rdb"):
            header = _read_range(path, 9, 9)
            if header.startswith(b"VALKEY"):
                return ("valkey-server",)
            if header.startswith(b"REDIS") and header >= b"REDIS0012":
                return ("redis-server",)
        return "valkey-server", "redis-server"
