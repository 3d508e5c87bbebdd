"""When a job last waited for the compiler. Its time estimate counts from then."""

import time

from watchlearn.models.resources import JobInfo
from watchlearn_server.store.connection import ALLOW_OOM, Connection

MAX_REPORT_AGE_SECONDS = 3.0  # An older report means that compilation has ended.

_REPORT = """
local job = key('job', ARGV[1])
if redis.call('HGET', job, 'state') == 'running' then
  redis.call('HSET', job, 'compiled', now .. ' ' .. ARGV[2])
end
"""


def report_compilation(connection: Connection, info: JobInfo) -> None:
    """Record that a worker is compiling for the job now, with the job's progress."""
    connection.register_script(ALLOW_OOM, _REPORT)(info.id, info.progress)


def apply_compilation_report(info: JobInfo, report: bytes | None) -> None:
    """Set `info.compiling`, and base `info.seconds_left` on the progress since `report`."""
    if report is None or info.state != "running":
        return
    milliseconds, progress = map(float, report.split())
    elapsed = max(time.time() - milliseconds / 1000, 0)
    info.compiling = elapsed < MAX_REPORT_AGE_SECONDS
    if info.progress > progress and not info.compiling:
        info.seconds_left = round(elapsed * (1 - info.progress) / (info.progress - progress), 1)
