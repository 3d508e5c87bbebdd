"""Discovery of a local service, through an endpoint file that only its user can read."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import platformdirs

DEFAULT_PORT = 8470


class Endpoint(NamedTuple):
    url: str
    token: str | None


def get_home_directory() -> Path:
    return Path(os.environ.get("WATCHLEARN_HOME") or platformdirs.user_data_dir("watchlearn"))


def write_private(path: Path, text: str) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)


@contextlib.contextmanager
def advertise(url: str, token: str) -> Iterator[None]:
    endpoint_file = get_home_directory() / "services" / f"{os.getpid()}.json"
    endpoint_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_private(endpoint_file, json.dumps({"url": url, "token": token}))
    try:
        yield
    finally:
        endpoint_file.unlink(missing_ok=True)


def _list_local_endpoints() -> list[Endpoint]:
    """Return the endpoints of the running local services, newest first."""
    endpoints = []
    for endpoint_file in (get_home_directory() / "services").glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            os.kill(int(endpoint_file.stem), 0)
            endpoints.append(
                (endpoint_file.stat().st_mtime, Endpoint(**json.loads(endpoint_file.read_text())))
            )
    return [endpoint for _, endpoint in sorted(endpoints, reverse=True)]


def _get_origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.replace("localhost", "127.0.0.1")


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def find_endpoint(url: str | None, token: str | None) -> Endpoint:
    """Use the arguments, else the environment, else a local service, whose token only it gets."""
    url = url or os.environ.get("WATCHLEARN_URL")
    token = token or os.environ.get("WATCHLEARN_TOKEN")
    if url and "://" not in url:
        url = f"http://{url}"
    for local in _list_local_endpoints():
        if not url or _get_origin(url) == _get_origin(local.url):
            return Endpoint(url or local.url, token or local.token)
    return Endpoint(url or f"http://127.0.0.1:{DEFAULT_PORT}", token)
