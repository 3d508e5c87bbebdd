"""Jobs on a service."""

from __future__ import annotations

import io
import os
import re
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import tenacity

from watchlearn.errors import Timeout, Unavailable
from watchlearn.models.resources import JobInfo, Page
from watchlearn.models.results import RESULT, Result
from watchlearn.output_directory import REPORT_FILE, write_new_files
from watchlearn.transport import Transport, build_path, iterate_pages

RECONNECT_TIMEOUT_SECONDS = 60.0  # Since the last event.
RECONNECT_DELAY_SECONDS = 0.25
READ_TIMEOUT_SECONDS = 15.0


def parse_event_data(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the value of each complete `data` line of a server-sent event stream.

    The lines are split as bytes, because httpx's `iter_lines` also splits at U+0085, U+2028 and
    U+2029, which JSON strings may contain.
    """
    partial_line = b""
    for chunk in chunks:
        *lines, partial_line = re.split(rb"[\r\n]", partial_line + chunk)
        yield from (line.removeprefix(b"data:") for line in lines if line.startswith(b"data:"))


class Job:
    def __init__(self, transport: Transport, info: JobInfo) -> None:
        self._transport = transport
        self.id = info.id
        self.info = info
        """The last state received. `refresh` requests it again."""

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.info.state}>"

    def refresh(self) -> JobInfo:
        return self._update_info(self._transport.request("GET", build_path("jobs", self.id)))

    def _update_info(self, body: bytes) -> JobInfo:
        self.info = JobInfo.model_validate_json(body)
        return self.info

    def events(self, timeout: float | None = None) -> Iterator[JobInfo]:
        """Yield the job's state until it ends. This reconnects if the service restarts."""
        start_time = last_event_time = time.monotonic()

        def limit_to_timeout(seconds: float) -> float:
            if timeout is None:
                return seconds
            remaining_seconds = start_time + timeout - time.monotonic()
            if remaining_seconds <= 0:
                raise Timeout(f"job {self.id} is still {self.info.state} after {timeout} s")
            return min(seconds, remaining_seconds)

        def has_reconnect_timed_out() -> bool:
            return time.monotonic() - last_event_time > RECONNECT_TIMEOUT_SECONDS

        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            wait=lambda _: limit_to_timeout(RECONNECT_DELAY_SECONDS),
            stop=lambda _: has_reconnect_timed_out(),
            reraise=True,
        ):
            with attempt:
                for info in self._stream_events(limit_to_timeout(READ_TIMEOUT_SECONDS)):
                    last_event_time = time.monotonic()
                    yield info
                    if info.is_finished:
                        return
                    limit_to_timeout(0)

    def _stream_events(self, read_timeout: float) -> Iterator[JobInfo]:
        url = build_path("jobs", self.id, "events")
        with self._transport.stream("GET", url, timeout=read_timeout) as response:
            yield from map(self._update_info, parse_event_data(response.iter_bytes()))
        raise Unavailable(f"the event stream of job {self.id} closed before the job ended")

    def wait(
        self, timeout: float | None = None, on_progress: Callable[[float], None] | None = None
    ) -> Result:
        """Return the result, or raise `JobFailed`, `JobCancelled` or `Timeout`."""
        for info in self.events(timeout):
            if on_progress:
                on_progress(info.progress)
        return self.result()

    def result(self) -> Result:
        return RESULT.validate_json(
            self._transport.request("GET", build_path("jobs", self.id, "result"))
        )

    def save_report(self, directory: str | os.PathLike[str]) -> Path:
        """Write the HTML page, figures, CSV files and spec, and return the page's path.

        They go into a new subdirectory if they would overwrite a file in `directory`.
        """
        return write_new_files(self.fetch_report(), Path(directory)) / REPORT_FILE

    def fetch_report(self) -> dict[str, bytes]:
        """Return the content of each report file, by file name."""
        content = self._transport.request("GET", build_path("jobs", self.id, "report.zip"))
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {Path(name).name: archive.read(name) for name in archive.namelist()}

    def cancel(self) -> JobInfo:
        return self._update_info(
            self._transport.request("POST", build_path("jobs", self.id, "cancel"), True)
        )

    def delete(self) -> None:
        """Delete a job that has ended, with its result and the agents it trained."""
        self._transport.request("DELETE", build_path("jobs", self.id))


class Jobs:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def get(self, job: str) -> Job:
        body = self._transport.request("GET", build_path("jobs", job))
        return Job(self._transport, JobInfo.model_validate_json(body))

    def list(self, page_size: int = 100) -> Iterator[JobInfo]:
        """Iterate over all jobs, newest first."""
        return iterate_pages(self._transport, build_path("jobs"), Page[JobInfo], limit=page_size)
