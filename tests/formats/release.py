"""The files in release-0.1.0/, which that release wrote. Every later one must open them."""

import gzip
import json
from pathlib import Path

DIRECTORY = Path(__file__).parent / "release-0.1.0"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


def get_agent_path(name):
    return DIRECTORY / f"{name}.safetensors"


def load_redis_data(store):
    """Unfinished jobs, named agents whose streams were cut, and one of each other resource."""
    commands = json.loads(gzip.decompress((DIRECTORY / "redis.json.gz").read_bytes()))
    with store.connection.client() as redis:
        for command in commands:
            redis.execute_command(*(word.encode("latin-1") for word in command))
    store.connection.check()
