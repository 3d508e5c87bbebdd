"""Large values as content-addressed, reference-counted chunks.

A hash field holds either a small value itself, or a reference: a prefix, the value's size and its
chunks' digests. A writer stages the chunks first, and then publishes the reference in one script.
A pin keeps chunks alive while they are staged or read. It expires if its process dies.
"""

import contextlib
import hashlib
import io
import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from watchlearn.errors import Conflict, Error, Unavailable
from watchlearn_server.store.connection import ALLOW_OOM, Connection, flatten_fields, key

CHUNK_BYTES = 2**20 - 64  # With Redis's string header, it fits a 1 MiB allocation.
MAX_INLINE_BYTES = 64 * 2**10
BATCH_CHUNKS = 8
PIN_SECONDS = 300  # Since the pin's last use.

_PREFIX = b"wl-chunks "
_HEADER_LENGTH = len(_PREFIX) + 16
_DIGEST_LENGTH = 40

# For each key prefix, the start of the names of the fields that may hold a reference. Any other
# field is literal, even if it has a user's text that looks like a reference.
CHUNKED_FIELDS: dict[str, tuple[bytes, ...]] = {
    "job": (b"result", b"overview", b"trial_file"),
    "agent": (b"file",),
    "versions": (b"file ",),
    **dict.fromkeys(
        ["pages", "streams", "pieces", "inputs", "outputs", "checkpoint", "report"], (b"",)
    ),
}

_LUA_FIELD_STARTS = ", ".join(
    f"'{prefix}|{start.decode()}'" for prefix, starts in CHUNKED_FIELDS.items() for start in starts
)

CHUNK_FUNCTIONS = f"""
local field_starts = {{{_LUA_FIELD_STARTS}}}
local function is_chunked_field(prefix, field)
  local name = prefix .. '|' .. field
  for _, start in ipairs(field_starts) do
    if string.sub(name, 1, #start) == start then return true end
  end
end
local function is_reference(value)
  return value and string.sub(value, 1, {len(_PREFIX)}) == '{_PREFIX.decode()}'
end
local function get_size(value)
  if not is_reference(value) then return #(value or '') end
  return tonumber(string.sub(value, {len(_PREFIX) + 1}, {_HEADER_LENGTH}))
end
local function for_each_chunk(value, action)
  if not is_reference(value) then return end
  for i = {_HEADER_LENGTH + 1}, #value, {_DIGEST_LENGTH} do
    action(string.sub(value, i, i + {_DIGEST_LENGTH - 1}))
  end
end
local function has_chunks(value)
  local is_complete = true
  for_each_chunk(value, function(digest)
    is_complete = is_complete and redis.call('EXISTS', key('chunk', digest)) == 1
  end)
  return is_complete
end
local function retain_chunk(digest) redis.call('HINCRBY', key('chunk-counts'), digest, 1) end
local function release_chunk(digest)
  if redis.call('HINCRBY', key('chunk-counts'), digest, -1) <= 0 then
    redis.call('HDEL', key('chunk-counts'), digest)
    redis.call('UNLINK', key('chunk', digest))
  end
end
local function set_value(hash, field, value)
  for_each_chunk(value, retain_chunk)
  for_each_chunk(redis.call('HGET', hash, field), release_chunk)
  redis.call('HSET', hash, field, value)
end
local function set_values(hash, first, last)
  for i = first, last or #ARGV, 2 do set_value(hash, ARGV[i], ARGV[i + 1]) end
end
local function delete_value(hash, field)
  for_each_chunk(redis.call('HGET', hash, field), release_chunk)
  redis.call('HDEL', hash, field)
end
local function for_each_value(hash, action, prefix)
  prefix = prefix or string.match(hash, ':([^|]*)')
  for _, field in ipairs(redis.call('HKEYS', hash)) do
    if is_chunked_field(prefix, field) then action(redis.call('HGET', hash, field)) end
  end
end
local function delete_hash(hash)
  for_each_value(hash, function(value) for_each_chunk(value, release_chunk) end)
  redis.call('UNLINK', hash)
end
"""


def build_staged_check(first_index: int) -> str:
    """Return the start of a script that publishes the stored values from `ARGV[first_index]` on.

    It rejects a writer whose pin has expired.
    """
    return f"""
for i = {first_index}, #ARGV do
  if not has_chunks(ARGV[i]) then return redis.error_reply('EXPIRED the chunks have expired') end
end
"""


PIN_FUNCTIONS = f"""
local function renew_pin(pin) redis.call('ZADD', key('pins'), now + {PIN_SECONDS * 1000}, pin) end
local function pin_chunk(pin, digest)
  if redis.call('SADD', key('pin', pin), digest) == 1 then retain_chunk(digest) end
end
local function release_pin(pin)
  redis.call('ZREM', key('pins'), pin)
  for _, digest in ipairs(redis.call('SMEMBERS', key('pin', pin))) do release_chunk(digest) end
  redis.call('UNLINK', key('pin', pin))
end
"""

_PIN = """
renew_pin(ARGV[1])
local missing = {}
for i = 2, #ARGV do
  pin_chunk(ARGV[1], ARGV[i])
  if redis.call('EXISTS', key('chunk', ARGV[i])) == 0 then table.insert(missing, ARGV[i]) end
end
return missing
"""

_WRITE = """
for i = 1, #ARGV, 2 do
  if redis.call('HEXISTS', key('chunk-counts'), ARGV[i]) == 1 then
    redis.call('SET', key('chunk', ARGV[i]), ARGV[i + 1])
  end
end
"""

_SNAPSHOT = """
local contents = {}
for i = 2, #ARGV do
  if redis.call('TYPE', ARGV[i]).ok == 'list' then
    contents[i - 1] = redis.call('LLEN', ARGV[i])
  else
    contents[i - 1] = redis.call('HGETALL', ARGV[i])
    for _, value in ipairs(contents[i - 1]) do
      for_each_chunk(value, function(digest) pin_chunk(ARGV[1], digest) end)
    end
  end
end
if redis.call('EXISTS', key('pin', ARGV[1])) == 1 then renew_pin(ARGV[1]) end
return contents
"""

_RELEASE_EXPIRED = """
for _, pin in ipairs(redis.call('ZRANGEBYSCORE', key('pins'), '-inf', now)) do release_pin(pin) end
"""


class CorruptChunk(Conflict):
    def __init__(self, digest: str) -> None:
        super().__init__(
            f"the stored chunk {digest} is corrupt; delete the resource that contains it, and "
            "restore that from a backup"
        )


class MissingChunk(Unavailable):
    def __init__(self) -> None:
        super().__init__("the stored value was replaced or deleted while it was being read")


def is_reference(stored: bytes) -> bool:
    return stored.startswith(_PREFIX)


def is_chunked_field(prefix: str, field: bytes) -> bool:
    return field.startswith(CHUNKED_FIELDS.get(prefix, ()))


def get_size(stored: bytes) -> int:
    return int(stored[len(_PREFIX) : _HEADER_LENGTH]) if is_reference(stored) else len(stored)


def _list_digests(stored: bytes) -> list[str]:
    starts = range(_HEADER_LENGTH, len(stored), _DIGEST_LENGTH) if is_reference(stored) else ()
    return [stored[start : start + _DIGEST_LENGTH].decode() for start in starts]


def _compute_digest(chunk: bytes) -> str:
    return hashlib.sha256(chunk).hexdigest()[:_DIGEST_LENGTH]


def _read_exactly(source: IO[bytes], size: int) -> bytes:
    content = source.read(size)
    if len(content) != size:
        raise EOFError(f"expected {size:,} bytes, and read {len(content):,}")
    return content


def _split_into_chunks(source: IO[bytes], size: int) -> Iterator[bytes]:
    """A safetensors header gets its own chunk, so a change of its length shifts no other one."""
    first = _read_exactly(source, min(size, 8))
    header_size = len(first) + int.from_bytes(first, "little")
    first_size = header_size if header_size < CHUNK_BYTES < size else min(size, CHUNK_BYTES)
    yield first + _read_exactly(source, first_size - len(first))
    for start in range(first_size, size, CHUNK_BYTES):
        yield _read_exactly(source, min(size - start, CHUNK_BYTES))


class Pin:
    """Holds a reference to each chunk that it has staged or found in a snapshot."""

    def __init__(self, store: ChunkStore, allow_oom: bool) -> None:
        self._store, self._allow_oom = store, allow_oom
        self.id, self.is_used = secrets.token_hex(8), False
        self._pending: dict[str, bytes] = {}
        self._pending_bytes = 0

    def stage(self, source: IO[bytes], size: int) -> bytes:
        """Return the stored form of the next `size` bytes. `flush` before publishing it."""
        if size <= MAX_INLINE_BYTES:
            content = _read_exactly(source, size)
            if not is_reference(content):
                return content
            source = io.BytesIO(content)
        digests = []
        for chunk in _split_into_chunks(source, size):
            digests.append(_compute_digest(chunk))
            self._pending[digests[-1]] = chunk
            self._pending_bytes += len(chunk)
            if self._pending_bytes >= BATCH_CHUNKS * CHUNK_BYTES:
                self.flush()
        return b"%s%016d%s" % (_PREFIX, size, "".join(digests).encode())

    def flush(self) -> None:
        """Write the pending chunks that Redis does not have yet."""
        if self._pending:
            self.is_used = True
            self._store.write_missing(self.id, self._pending, self._allow_oom)
            self._pending, self._pending_bytes = {}, 0

    def take_snapshot(self, keys: Sequence[str]) -> list[Any]:
        """Atomically read each hash as alternating fields and values, and each list's length."""
        self.is_used = True
        return self._store.take_snapshot(self.id, keys)

    def iterate_content(self, stored: bytes) -> Iterator[bytes]:
        """Yield the content of a value in this pin's snapshot."""
        if not is_reference(stored):
            yield stored
        for digests in itertools.batched(_list_digests(stored), BATCH_CHUNKS, strict=False):
            self._store.write_missing(self.id, {}, allow_oom=True)  # It renews the pin.
            yield from self._store.fetch_chunks(digests)


class ChunkStore:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        functions = CHUNK_FUNCTIONS, PIN_FUNCTIONS
        self._pin = connection.register_script(ALLOW_OOM, *functions, _PIN)
        self._write = connection.register_script(_WRITE)
        self._write_despite_oom = connection.register_script(ALLOW_OOM, _WRITE)
        self._snapshot = connection.register_script(ALLOW_OOM, *functions, _SNAPSHOT)
        self._release = connection.register_script(*functions, "release_pin(ARGV[1])")
        self._release_expired = connection.register_script(*functions, _RELEASE_EXPIRED)

    @contextlib.contextmanager
    def open_pin(self, allow_oom: bool = False) -> Iterator[Pin]:
        pin = Pin(self, allow_oom)
        try:
            yield pin
        finally:
            if pin.is_used:
                with contextlib.suppress(Error):  # Otherwise it expires.
                    self._release(pin.id)

    @contextlib.contextmanager
    def stage(self, contents: Iterable[bytes], allow_oom: bool = False) -> Iterator[list[bytes]]:
        """Yield the stored form of each of `contents`, to be published within the block."""
        with self.open_pin(allow_oom) as pin:
            stored = [pin.stage(io.BytesIO(content), len(content)) for content in contents]
            pin.flush()
            yield stored

    @contextlib.contextmanager
    def stage_fields(
        self, fields: Mapping[str, bytes], allow_oom: bool = False
    ) -> Iterator[list[Any]]:
        """Like `stage`. It yields names and stored values alternately, for `set_values`."""
        with self.stage(fields.values(), allow_oom) as stored:
            yield flatten_fields(dict(zip(fields, stored, strict=True)))

    def write_missing(self, pin: str, chunks: Mapping[str, bytes], allow_oom: bool) -> None:
        if missing := [digest.decode() for digest in self._pin(pin, *chunks)]:
            self._connection.check_disk_space(sum(len(chunks[digest]) for digest in missing))
            write = self._write_despite_oom if allow_oom else self._write
            write(*flatten_fields({digest: chunks[digest] for digest in missing}))

    def take_snapshot(self, pin: str, keys: Sequence[str]) -> list[Any]:
        return list(self._snapshot(pin, *keys))

    def release_expired_pins(self) -> None:
        self._release_expired()

    def fetch_chunks(self, digests: Iterable[str]) -> Iterator[bytes]:
        for batch in itertools.batched(digests, BATCH_CHUNKS, strict=False):
            chunks = self._connection.call("mget", [key("chunk", digest) for digest in batch])
            for digest, chunk in zip(batch, chunks, strict=True):
                if chunk is None:
                    raise MissingChunk
                if _compute_digest(chunk) != digest:
                    raise CorruptChunk(digest)
                yield chunk

    def _load_values(self, stored_values: Sequence[bytes]) -> Iterator[bytes]:
        digests = [_list_digests(stored) for stored in stored_values]
        chunks = self.fetch_chunks(itertools.chain(*digests))
        for stored, value_digests in zip(stored_values, digests, strict=True):
            content = io.BytesIO()
            content.writelines(itertools.islice(chunks, len(value_digests)))
            yield content.getvalue() if is_reference(stored) else stored

    def load_value(self, stored: bytes) -> bytes:
        return next(self._load_values([stored]))

    def read_hash(self, name: str) -> dict[str, bytes]:
        """For a hash that is not being written: a concurrent write may raise `MissingChunk`."""
        stored = self._connection.read_large_hash(name)
        return dict(zip(stored, self._load_values(list(stored.values())), strict=True))

    def read_field(self, name: str, field: str) -> bytes | None:
        stored = self._connection.call("hget", name, field)
        try:
            return None if stored is None else self.load_value(stored)
        except MissingChunk:  # A pin costs a write, so the first attempt has none.
            return b"".join(self.iterate_field(name, field)) or None

    def iterate_field(self, name: str, field: str) -> Iterator[bytes]:
        """Yield a field's content as it was at the first iteration, or nothing if it is absent."""
        with self.open_pin() as pin:
            (items,) = pin.take_snapshot([name])
            for stored_field, stored in itertools.batched(items, 2, strict=True):
                if stored_field == field.encode():
                    yield from pin.iterate_content(stored)
