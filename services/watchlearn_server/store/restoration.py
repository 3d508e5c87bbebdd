"""Restoring a backup. Each resource is streamed into staging keys, then published atomically."""

import contextlib
import itertools
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from watchlearn.errors import Conflict, Error, InvalidInput
from watchlearn_server.store.backup import BACKUP_VERSION, KEY_TYPES, BackupSummary
from watchlearn_server.store.chunks import (
    CHUNK_FUNCTIONS,
    PIN_SECONDS,
    ChunkStore,
    Pin,
    is_chunked_field,
)
from watchlearn_server.store.connection import (
    BATCH_BYTES,
    FORMAT_VERSION,
    OLDEST_FORMAT_VERSION,
    Connection,
    key,
)
from watchlearn_server.store.jobs import COUNT_JOB_BYTES, JOB_FUNCTIONS

_MAX_BATCH_VALUES = 2000
_STAGING_SECONDS = 12 * PIN_SECONDS

# A repeat of a batch changes nothing: ARGV[3] is the number of values before it.
_STAGE = f"""
local staging, is_list = ARGV[1], ARGV[2] == 'list'
if not is_list or redis.call('LLEN', staging) == tonumber(ARGV[3]) then
  redis.call(is_list and 'RPUSH' or 'HSET', staging, unpack(ARGV, 4))
end
redis.call('EXPIRE', staging, {_STAGING_SECONDS})
"""

# From ARGV[4] on: each key's prefix, its type and its number of values.
_PUBLISH = """
local kind, name, pin = ARGV[1], ARGV[2], ARGV[3]
if redis.call('ZSCORE', key(kind), name) then return 0 end
local is_staged = true
for i = 4, #ARGV, 3 do
  local staging, is_list = key('staging', pin, ARGV[i]), ARGV[i + 1] == 'list'
  local count = is_list and redis.call('LLEN', staging) or 2 * redis.call('HLEN', staging)
  is_staged = is_staged and count == tonumber(ARGV[i + 2])
  if not is_list then
    local function check_value(value) is_staged = is_staged and has_chunks(value) end
    for_each_value(staging, check_value, ARGV[i])
  end
end
if not is_staged then return redis.error_reply('EXPIRED the staged values have expired') end
local sequence = next_sequence()
for i = 4, #ARGV, 3 do
  local destination = key(ARGV[i], name)
  redis.call('RENAME', key('staging', pin, ARGV[i]), destination)
  redis.call('PERSIST', destination)
  if ARGV[i + 1] == 'hash' then
    for_each_value(destination, function(value) for_each_chunk(value, retain_chunk) end)
  end
end
redis.call('ZADD', key(kind), sequence, name)
if kind == 'agents' then
  local job = string.match(name, '^(.-)/')
  redis.call('ZADD', key(job and 'fixed-agents' or 'named-agents'), sequence, name)
  if job and job ~= 'upload' then
    redis.call('ZADD', key('agents-of', job), sequence, name)
    if redis.call('EXISTS', key('job', job)) == 1 then
      local saved = redis.call('HMGET', key('agent', name), 'description', 'file')
      redis.call('HINCRBY', key('job', job), 'bytes', get_size(saved[1]) + get_size(saved[2]))
    end
  end
elseif kind == 'jobs' then
  if is_active(name) then start_job(name) end
  count_job_bytes(name)
end
return 1
"""

_ADVANCE_SEQUENCE = """
if tonumber(redis.call('GET', key('tick')) or 0) < tonumber(ARGV[1]) then
  redis.call('SET', key('tick'), ARGV[1])
end
"""

_ADD_TOKEN = """
local name, digest = ARGV[1], ARGV[2]
if redis.call('SISMEMBER', key('revoked'), digest) == 1 then return 0 end
if redis.call('HSETNX', key('token-names'), name, digest) == 0 then return 0 end
redis.call('HSET', key('tokens'), digest, ARGV[4])
return 1
"""


def restore(connection: Connection, file: Path) -> BackupSummary:
    """Add the resources in `file`, skipping those whose id already exists."""
    summary = BackupSummary(dict.fromkeys([*KEY_TYPES, "tokens"], 0), [])
    writer = _ResourceWriter(connection)
    try:
        with zipfile.ZipFile(file) as archive:
            manifest = _read_manifest(archive, file)
            connection.register_script(_ADVANCE_SEQUENCE)(manifest["tick"])
            for entry in manifest["entries"]:
                with archive.open(entry["member"]) as source:
                    is_added = writer.add(entry["kind"], entry["name"], entry["lengths"], source)
                if is_added:
                    summary.copied[entry["kind"]] += 1
                else:
                    summary.skipped.append(f"{entry['kind']}/{entry['name']}")
    except (OSError, EOFError, LookupError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidInput(f"{file} is not a whole watchlearn backup: {error}") from None
    return summary


def _read_manifest(archive: zipfile.ZipFile, file: Path) -> Any:
    """It also verifies every member, so that a damaged backup writes nothing."""
    manifest = json.loads(archive.read("manifest.json"))
    if manifest["backup_version"] > BACKUP_VERSION or manifest["format_version"] > FORMAT_VERSION:
        raise Conflict(f"{file} is from a newer watchlearn; upgrade this one")
    if manifest["format_version"] < OLDEST_FORMAT_VERSION:
        raise Conflict(
            f"{file} has format {manifest['format_version']}, from an unreleased "
            f"version; the oldest supported is {OLDEST_FORMAT_VERSION}"
        )
    for entry in manifest["entries"]:
        size = sum(map(sum, entry["lengths"].values()))
        if archive.getinfo(entry["member"]).file_size != size:
            raise zipfile.BadZipFile(f"entry {entry['member']} does not have {size:,} bytes")
    if corrupt_member := archive.testzip():
        raise zipfile.BadZipFile(f"entry {corrupt_member} is corrupt")
    return manifest


def _read_items(
    source: IO[bytes], pin: Pin, prefix: str, key_type: str, lengths: list[int]
) -> Iterator[list[bytes]]:
    """Yield each element of a list, or each field of a hash with its stored value."""
    if key_type == "list":
        yield from ([source.read(length)] for length in lengths)
        return
    for field_length, length in itertools.batched(lengths, 2, strict=True):
        field = source.read(field_length)
        is_chunked = is_chunked_field(prefix, field)
        yield [field, pin.stage(source, length) if is_chunked else source.read(length)]


def _group_into_batches(items: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    byte_count = 0
    for item in items:
        batch += item
        byte_count += sum(map(len, item))
        if byte_count >= BATCH_BYTES or len(batch) >= _MAX_BATCH_VALUES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


class _ResourceWriter:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._chunks = connection, ChunkStore(connection)
        self._stage = connection.register_script(_STAGE)
        self._add_token = connection.register_script(_ADD_TOKEN)
        self._publish = connection.register_script(
            CHUNK_FUNCTIONS, JOB_FUNCTIONS, COUNT_JOB_BYTES, _PUBLISH
        )

    def add(self, kind: str, name: str, lengths: dict[str, list[int]], source: IO[bytes]) -> bool:
        """Return False if the resource exists, or is a token that was revoked."""
        if kind == "tokens":
            return bool(self._add_token(*map(source.read, itertools.chain(*lengths.values()))))
        if self._connection.call("zscore", key(kind), name) is not None:
            return False
        staged: list[object] = []
        with self._chunks.open_pin() as pin:
            try:
                for prefix, value_lengths in lengths.items():
                    key_type = KEY_TYPES[kind][prefix]
                    items = _read_items(source, pin, prefix, key_type, value_lengths)
                    self._stage_key(key("staging", pin.id, prefix), key_type, items)
                    staged += [prefix, key_type, len(value_lengths)] if value_lengths else []
                pin.flush()
                return bool(self._publish(kind, name, pin.id, *staged))
            finally:
                with contextlib.suppress(Error):  # Otherwise they expire.
                    self._connection.call("unlink", *(key("staging", pin.id, p) for p in lengths))

    def _stage_key(self, staging: str, key_type: str, items: Iterable[list[bytes]]) -> None:
        value_count = 0
        for batch in _group_into_batches(items):
            self._connection.check_disk_space(sum(map(len, batch)))
            self._stage(staging, key_type, value_count, *batch)
            value_count += len(batch)
