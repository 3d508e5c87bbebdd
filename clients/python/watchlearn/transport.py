"""HTTP calls that raise watchlearn's errors, with finite timeouts."""

import contextlib
import io
import os
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import tenacity

from watchlearn import discovery, errors
from watchlearn.models.resources import Page, T
from watchlearn.output_directory import translate_write_errors

MAX_ATTEMPTS = 4


def build_path(*segments: object) -> str:
    """Percent-encode `segments` as a URL path. Slashes are kept, because agent IDs have them."""
    return "/v1/" + "/".join(quote(str(segment)) for segment in segments)


class Transport:
    def __init__(self, url: str | None, token: str | None, timeout: float, ca_file: str | None):
        try:
            self.url, self.token = discovery.find_endpoint(url, token)
            self.ca_file = ca_file or os.environ.get("WATCHLEARN_CA_FILE")
            use_tls = self.url.startswith("https")
            self._http = httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {self.token}"} if self.token else {},
                timeout=httpx.Timeout(timeout, connect=min(timeout, 5)),
                # Loading the system's certificates takes longer than a small job does.
                verify=ssl.create_default_context(cafile=self.ca_file)
                if use_tls
                else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                trust_env=not discovery.is_loopback(self.url),
            )
        except (httpx.InvalidURL, OSError, ValueError) as error:
            raise errors.InvalidInput(f"the URL, token or CA file is unusable: {error}") from None

    def close(self) -> None:
        self._http.close()

    def request(self, method: str, url: str, idempotent: bool = False, **options: Any) -> bytes:
        """Send a request. A GET, or an `idempotent` request, is retried on `Unavailable`."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(errors.Unavailable),
            wait=tenacity.wait_exponential(multiplier=0.1, exp_base=4, max=1.5),
            stop=tenacity.stop_after_attempt(MAX_ATTEMPTS if idempotent or method == "GET" else 1),
            reraise=True,
        )
        return retrying(self.request_once, method, url, **options)

    def request_once(self, method: str, url: str, **options: Any) -> bytes:
        with self.stream(method, url, **options) as response:
            return response.read()

    @contextlib.contextmanager
    def stream(self, method: str, url: str, **options: Any) -> Iterator[httpx.Response]:
        if isinstance(options.get("content"), bytes):
            # httpx sends a file in chunks, but copies the rest of a bytes body after each write.
            options["content"] = io.BytesIO(options["content"])
        try:
            with self._http.stream(method, url, **options) as response:
                if not response.is_success:
                    response.read()
                    raise _parse_error(response)
                yield response
        except httpx.HTTPError as error:
            raise errors.Unavailable(
                f"no response from {self.url} ({error or type(error).__name__}); "
                "is `watchlearn serve` running there?"
            ) from None


def _parse_error(response: httpx.Response) -> errors.Error:
    try:
        body = response.json()
        return errors.from_wire(body["code"], body["message"], body["problems"])
    except (ValueError, LookupError, TypeError):
        status = response.status_code
        error_class = {404: errors.NotFound}.get(
            status, errors.Unavailable if status > 500 else errors.Error
        )
        return error_class(f"{response.url} returned {status} {response.reason_phrase}")


def iterate_pages(
    transport: Transport, url: str, model: type[Page[T]], **params: Any
) -> Iterator[T]:
    """Iterate over the items of a paginated list, and request each page on demand."""
    while True:
        query = {name: value for name, value in params.items() if value is not None}
        page = model.model_validate_json(transport.request("GET", url, params=query))
        yield from page.items
        if page.next is None:
            return
        params["cursor"] = page.next


def write_file(content: bytes, file: str | os.PathLike[str]) -> Path:
    with translate_write_errors(file):
        Path(file).write_bytes(content)
    return Path(file)
