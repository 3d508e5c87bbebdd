"""Saved agents. Trained and uploaded agents are immutable; named ones have versions and an owner.

The owner is the only control server that may write the agent, as long as it renews its lease.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from watchlearn.errors import Conflict, NotFound, Unavailable
from watchlearn.models.resources import (
    AgentDescription,
    AgentInfo,
    AgentVersion,
    HistoryEntry,
    Page,
)
from watchlearn_server.store.chunks import CHUNK_FUNCTIONS, ChunkStore, build_staged_check
from watchlearn_server.store.connection import (
    ALLOW_OOM,
    Connection,
    key,
    parse_timestamp,
)

OWNER_LEASE_SECONDS = 5.0
MAX_VERSIONS = 100
MAX_VERSIONS_BYTES = 256 * 2**20  # Of one agent's versions together.
MIN_VERSIONS = 2  # Kept whatever their size, so that a restore can be undone.
MAX_HISTORY_ENTRIES = 2000  # Beyond this, the older half is downsampled by two.

ADD_AGENT = """
local function add_agent(agent, description, file)
  if redis.call('HSETNX', key('agent', agent), 'created', now) == 0 then return 0 end
  redis.call('HSET', key('agent', agent), 'description', description)
  set_value(key('agent', agent), 'file', file)
  local sequence = next_sequence()
  redis.call('ZADD', key('agents'), sequence, agent)
  local index = string.find(agent, '/') and 'fixed-agents' or 'named-agents'
  redis.call('ZADD', key(index), sequence, agent)
  return 1
end
"""

_AGENT_FUNCTIONS = f"""{CHUNK_FUNCTIONS}
local agent = ARGV[1]
local hash = key('agent', agent)
local function has_owner()
  return tonumber(redis.call('HGET', hash, 'held_until') or 0) > now
end
local function has_streams()
  return has_owner() and tonumber(redis.call('HGET', hash, 'streams')) > 0
end
local function save_version()
  local versions, latest = key('versions', agent), redis.call('HINCRBY', hash, 'version', 1)
  local saved = redis.call('HMGET', hash, 'description', 'file')
  redis.call('HSET', versions, 'description ' .. latest, saved[1], 'created ' .. latest, now)
  set_value(versions, 'file ' .. latest, saved[2])
  local total_bytes = 0
  for age = 0, {MAX_VERSIONS} do
    local version = latest - age
    local file = redis.call('HGET', versions, 'file ' .. version)
    total_bytes = total_bytes + get_size(file)
    local is_over_budget = age >= {MIN_VERSIONS} and total_bytes > {MAX_VERSIONS_BYTES}
    if file and (is_over_budget or age == {MAX_VERSIONS}) then
      delete_value(versions, 'file ' .. version)
      redis.call('HDEL', versions, 'description ' .. version, 'created ' .. version)
    end
  end
end
"""

_ADD = """
if add_agent(agent, ARGV[2], ARGV[3]) == 0 then return 0 end
if ARGV[4] == 'named' then save_version() end
return 1
"""

_DELETE = """
if has_streams() then return 0 end
local job = string.match(agent, '^(.-)/') or ''
if redis.call('ZREM', key('agents-of', job), agent) == 1
    and redis.call('EXISTS', key('job', job)) == 1 then
  local saved = redis.call('HMGET', hash, 'description', 'file')
  redis.call('HINCRBY', key('job', job), 'bytes', -get_size(saved[1]) - get_size(saved[2]))
end
for _, prefix in ipairs({'agent', 'versions', 'pages', 'streams'}) do
  delete_hash(key(prefix, agent))
end
redis.call('UNLINK', key('history', agent))
for _, index in ipairs({'agents', 'named-agents', 'fixed-agents'}) do
  redis.call('ZREM', key(index), agent)
end
return 1
"""

_RESTORE = """
if has_streams() then return 0 end
local old = redis.call('HMGET', key('versions', agent), 'description ' .. ARGV[2],
  'file ' .. ARGV[2])
if not old[1] then return -1 end
for_each_chunk(old[2], retain_chunk) -- The next save_version may delete this version.
if redis.call('HGET', key('versions', agent), 'file ' .. redis.call('HGET', hash, 'version'))
    ~= redis.call('HGET', hash, 'file') then
  save_version()
end
redis.call('HSET', hash, 'description', old[1])
set_value(hash, 'file', old[2])
for_each_chunk(old[2], release_chunk)
redis.call('HDEL', hash, 'owner', 'held_until')
delete_hash(key('pages', agent))
delete_hash(key('streams', agent))
save_version()
return 1
"""

_ACQUIRE = """
if redis.call('EXISTS', hash) == 0 then return -1 end
if has_owner() and redis.call('HGET', hash, 'owner') ~= ARGV[2] then return 0 end
redis.call('HSET', hash, 'owner', ARGV[2], 'held_until', now + ARGV[3], 'streams', 1)
return 1
"""

_RENEW = """
if redis.call('HGET', hash, 'owner') ~= ARGV[2] then return 0 end
redis.call('HSET', hash, 'held_until', now + ARGV[3], 'streams', ARGV[4])
"""

_SAVE = f"""
redis.call('HSET', hash, 'description', ARGV[5])
set_value(hash, 'file', ARGV[6])
if ARGV[7] == 'version' then save_version() end
local history = key('history', agent)
if redis.call('LINDEX', history, -1) ~= ARGV[8]
    and redis.call('RPUSH', history, ARGV[8]) > {MAX_HISTORY_ENTRIES} then
  for i = 1, {MAX_HISTORY_ENTRIES // 2}, 2 do redis.call('LSET', history, i, '') end
  redis.call('LREM', history, 0, '')
end
local last_page = 9 + 2 * ARGV[9]
set_values(key('pages', agent), 10, last_page)
for i = last_page + 1, #ARGV, 2 do
  if ARGV[i + 1] == '' then
    delete_value(key('streams', agent), ARGV[i])
  else
    set_value(key('streams', agent), ARGV[i], ARGV[i + 1])
  end
end
"""

_FIELDS = ["description", "created", "streams", "held_until"]


class Snapshot(NamedTuple):
    """The state of a named agent, which a control server saves atomically."""

    description: AgentDescription
    file: bytes
    pages: dict[str, bytes]  # Only the checkpoint pages that changed.
    streams: dict[str, bytes]  # Only the streams that changed. An empty value deletes one.
    history_entry: HistoryEntry

    @property
    def byte_count(self) -> int:
        return sum(map(len, [self.file, *self.pages.values(), *self.streams.values()]))


def is_named(agent: str) -> bool:
    return "/" not in agent


class AgentStore:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._chunks = connection, ChunkStore(connection)
        self._add = connection.register_script(
            _AGENT_FUNCTIONS, build_staged_check(3), ADD_AGENT, _ADD
        )
        self._delete = connection.register_script(ALLOW_OOM, _AGENT_FUNCTIONS, _DELETE)
        self._restore = connection.register_script(_AGENT_FUNCTIONS, _RESTORE)
        self._acquire = connection.register_script(ALLOW_OOM, _AGENT_FUNCTIONS, _ACQUIRE)
        self._renew = connection.register_script(ALLOW_OOM, _AGENT_FUNCTIONS, _RENEW, "return 1")
        self._save = connection.register_script(
            _AGENT_FUNCTIONS, build_staged_check(6), _RENEW, _SAVE, "return 1"
        )

    def add(self, agent: str, description: AgentDescription, file: bytes) -> bool:
        """Return False if the id already exists."""
        self._connection.check_capacity(len(file))
        kind = "named" if is_named(agent) else "fixed"
        with self._chunks.stage([file]) as (stored_file,):
            return bool(self._add(agent, description.model_dump_json(), stored_file, kind))

    def get_info(self, agent: str) -> AgentInfo:
        (fields,) = self._connection.get_hash_fields([key("agent", agent)], _FIELDS)
        if not fields:
            raise _build_not_found_error(agent)
        return _parse_info(agent, fields)

    def list_page(
        self, cursor: int | None, limit: int, job: str | None, named: bool | None
    ) -> Page[AgentInfo]:
        index = key({None: "agents", True: "named-agents", False: "fixed-agents"}[named])
        index = index if job is None else key("agents-of", job)
        agents, next_cursor = self._connection.read_index_page(index, cursor, limit)
        rows = self._connection.get_hash_fields([key("agent", agent) for agent in agents], _FIELDS)
        items = [_parse_info(agent, row) for agent, row in zip(agents, rows, strict=True) if row]
        return Page(items=items, next=next_cursor)

    def get_file(self, agent: str) -> bytes:
        file = self._chunks.read_field(key("agent", agent), "file")
        if file is None:
            raise _build_not_found_error(agent)
        return file

    def stream_file(self, agent: str) -> Iterator[bytes]:
        """Return the file's parts. It raises `NotFound` at once, and not on iteration."""
        parts = self._chunks.iterate_field(key("agent", agent), "file")
        if (first := next(parts, None)) is None:
            raise _build_not_found_error(agent)
        return itertools.chain([first], parts)

    def delete(self, agent: str) -> None:
        self.get_info(agent)
        if not self._delete(agent):
            raise _build_in_use_error(agent)

    def list_versions(self, agent: str) -> list[AgentVersion]:
        self.get_info(agent)
        latest = int(self._connection.call("hget", key("agent", agent), "version") or 0)
        numbers: Sequence[int] = range(latest, max(latest - MAX_VERSIONS, 0), -1)
        names = [f"{field} {n}" for n in numbers for field in ("description", "created")]
        (fields,) = self._connection.get_hash_fields([key("versions", agent)], [*names, "none"])
        return [
            AgentVersion(
                version=n,
                steps=AgentDescription.model_validate_json(fields[f"description {n}"]).steps,
                created=parse_timestamp(fields[f"created {n}"]),
            )
            for n in numbers
            if f"created {n}" in fields
        ]

    def get_history(self, agent: str) -> list[HistoryEntry]:
        self.get_info(agent)
        stored = self._connection.call("lrange", key("history", agent), 0, -1)
        return [HistoryEntry.model_validate_json(entry) for entry in stored]

    def restore(self, agent: str, version: int) -> None:
        self.get_info(agent)
        status = self._restore(agent, version)
        if status == 0:
            raise _build_in_use_error(agent)
        if status < 0:
            raise NotFound(f"agent {agent!r} has no version {version}")

    def get_owner(self, agent: str) -> str | None:
        """Return the id of the control server that holds the agent's lease, if any."""
        owner, expiry = self._connection.call("hmget", key("agent", agent), ["owner", "held_until"])
        is_leased = owner and int(expiry or 0) > time.time() * 1000
        return str(owner.decode().partition(" ")[0]) if is_leased else None

    def acquire(self, agent: str, owner: str) -> None:
        status = self._acquire(agent, owner, int(OWNER_LEASE_SECONDS * 1000))
        if status < 0:
            raise _build_not_found_error(agent)
        if status == 0:
            raise Unavailable(f"another control server owns agent {agent!r}")

    def load(self, agent: str) -> tuple[bytes, dict[str, bytes], dict[str, bytes]]:
        """Return the agent file, the checkpoint pages and the stream states."""
        pages, streams = (self._chunks.read_hash(key(p, agent)) for p in ("pages", "streams"))
        return self.get_file(agent), pages, streams

    def renew(
        self, agent: str, owner: str, streams: int, seconds: float = OWNER_LEASE_SECONDS
    ) -> bool:
        """Extend the lease; `seconds=0` releases it. Return False if `owner` has lost it."""
        return bool(self._renew(agent, owner, int(seconds * 1000), streams))

    def save(self, agent: str, owner: str, streams: int, snapshot: Snapshot, version: bool) -> bool:
        lease = [agent, owner, int(OWNER_LEASE_SECONDS * 1000), streams]
        self._connection.check_disk_space()
        contents = [snapshot.file, *snapshot.pages.values(), *snapshot.streams.values()]
        with self._chunks.stage(contents) as (file, *stored):
            fields = itertools.chain(
                *zip([*snapshot.pages, *snapshot.streams], stored, strict=True)
            )
            saved = [snapshot.description.model_dump_json(), file, "version" * version]
            saved.append(snapshot.history_entry.model_dump_json())
            return bool(self._save(*lease, *saved, len(snapshot.pages), *fields))


def _build_not_found_error(agent: str) -> NotFound:
    return NotFound(f"there is no agent {agent!r}")


def _build_in_use_error(agent: str) -> Conflict:
    return Conflict(f"agent {agent!r} has streams connected; close them first")


def _parse_info(agent: str, fields: dict[str, Any]) -> AgentInfo:
    is_leased = int(fields.get("held_until", 0)) > time.time() * 1000
    return AgentInfo(
        **dict(AgentDescription.model_validate_json(fields["description"])),
        id=agent,
        created=parse_timestamp(fields["created"]),
        streams=int(fields["streams"]) if is_leased else 0,
    )
