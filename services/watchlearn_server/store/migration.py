"""The migration of Redis data from format 2 to 3, which moves large values into chunks.

The format number changes first, together with a marker that is removed last. Each step between
is atomic and idempotent, so any process continues an interrupted migration, and several may run it.
"""

import logging
import time

from watchlearn.errors import Conflict
from watchlearn_server.store.chunks import (
    CHUNK_FUNCTIONS,
    CHUNKED_FIELDS,
    MAX_INLINE_BYTES,
    ChunkStore,
    build_staged_check,
    is_chunked_field,
    is_reference,
)
from watchlearn_server.store.connection import ALLOW_OOM, FORMAT_VERSION, Connection, key
from watchlearn_server.store.instances import HEARTBEAT_TIMEOUT_SECONDS, InstanceStore
from watchlearn_server.store.jobs import COUNT_JOB_BYTES

_START = f"""
redis.call('SET', key('migration'), 1)
redis.call('SET', key('format'), {FORMAT_VERSION})
"""

_LIST_LARGE_FIELDS = f"""
local fields = {{}}
for _, field in ipairs(redis.call('HKEYS', ARGV[1])) do
  if redis.call('HSTRLEN', ARGV[1], field) > {MAX_INLINE_BYTES} then table.insert(fields, field) end
end
return fields
"""

_REPLACE = """
if redis.call('HSTRLEN', ARGV[1], ARGV[2]) ~= get_size(ARGV[3]) then return end
for_each_chunk(ARGV[3], retain_chunk)
redis.call('HSET', ARGV[1], ARGV[2], ARGV[3])
"""

logger = logging.getLogger(__name__)


def migrate(connection: Connection) -> None:
    """Call `Connection.check` first."""
    if _wait_for_old_processes(connection):
        connection.register_script(ALLOW_OOM, _START)()
    if not connection.call("exists", key("migration")):
        return
    logger.info("migrating the stored data to format %d", FORMAT_VERSION)
    _move_values_into_chunks(connection)
    count_bytes = connection.register_script(
        ALLOW_OOM, CHUNK_FUNCTIONS, COUNT_JOB_BYTES, "count_job_bytes(ARGV[1])"
    )
    for job in connection.call("zrange", key("jobs"), 0, -1):
        count_bytes(job)
    connection.call("delete", key("migration"))


def _wait_for_old_processes(connection: Connection) -> bool:
    """Return whether the data has an old format, once no process of that version is running."""
    deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS + 1
    while int(connection.call("get", key("format")) or FORMAT_VERSION) < FORMAT_VERSION:
        if not (instances := InstanceStore(connection).list_alive()):
            return True
        if time.monotonic() > deadline:
            raise Conflict(
                f"the stored data must be migrated, but a {instances[0].kind} of an older "
                f"watchlearn is using it on {instances[0].host}; stop all of its processes first"
            )
        time.sleep(0.2)
    return False


def _move_values_into_chunks(connection: Connection) -> None:
    chunks = ChunkStore(connection)
    list_large_fields = connection.register_script(_LIST_LARGE_FIELDS)
    replace = connection.register_script(
        ALLOW_OOM, CHUNK_FUNCTIONS, build_staged_check(3), _REPLACE
    )
    for prefix in CHUNKED_FIELDS:
        with connection.client() as client:
            names = list(client.scan_iter(key(prefix, "*"), count=1000))
        for name in names:
            for field in list_large_fields(name):
                content = is_chunked_field(prefix, field) and connection.call("hget", name, field)
                if content and not is_reference(content):
                    with chunks.stage([content], allow_oom=True) as (stored,):
                        replace(name, field, stored)
