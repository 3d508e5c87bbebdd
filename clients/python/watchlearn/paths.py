"""The paths of runs and their agents, and reading of input files."""

import hashlib
import os
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from watchlearn.errors import InvalidInput

RUNS = Path("watchlearn-runs")
AGENTS_DIRECTORY = "agents"
MAX_FILE_NAME_BYTES = 255


def generate_id() -> str:
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(4)


def get_agent_path(
    directory: Path, name: str, seed: int | str, agent_names: Iterable[str] = ()
) -> Path:
    """Return the path at which a run saves an agent. `agent_names` are all the agents of the run.

    A name is hashed if it is too long for a file name, or differs from another only in case.
    """
    encoded = _encode_name(name)
    has_collision = any(
        other != name and _encode_name(other).lower() == encoded.lower() for other in agent_names
    )
    if has_collision or len(encoded) > MAX_FILE_NAME_BYTES:
        encoded = _hash_name(name)
    return directory / AGENTS_DIRECTORY / encoded / f"{seed}.safetensors"


def find_agent_path(directory: Path, name: str, seed: int | str) -> Path:
    """Return the path of an agent that a run has saved, without the names of its other agents."""
    path = get_agent_path(directory, name, seed)
    hashed_path = directory / AGENTS_DIRECTORY / _hash_name(name) / path.name
    return hashed_path if hashed_path.parent.is_dir() else path


def _encode_name(name: str) -> str:
    return quote(name, safe="=,")


def _hash_name(name: str) -> str:
    """`_encode_name` escapes the plus sign, so the result equals no encoded name."""
    return f"{_encode_name(name[:16])}+{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def read_file(file: str | os.PathLike[str]) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
