"""Large values with a time to live. A pin with the key's name and expiry holds their chunks."""

from watchlearn_server.store.chunks import (
    CHUNK_FUNCTIONS,
    PIN_FUNCTIONS,
    ChunkStore,
    MissingChunk,
    build_staged_check,
)
from watchlearn_server.store.connection import Connection

_SET = """
local name, seconds, stored = ARGV[1], ARGV[2], ARGV[3]
redis.call('SET', name, stored, 'EX', seconds)
if is_reference(stored) then
  for_each_chunk(stored, function(digest) pin_chunk(name, digest) end)
  redis.call('ZADD', key('pins'), now + 1000 * seconds, name)
end
"""

_DELETE = "redis.call('UNLINK', ARGV[1]) release_pin(ARGV[1])"


class ExpiringValueStore:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._chunks = connection, ChunkStore(connection)
        functions = CHUNK_FUNCTIONS, PIN_FUNCTIONS
        self._set = connection.register_script(*functions, build_staged_check(3), _SET)
        self._delete = connection.register_script(*functions, _DELETE)

    def set_value(self, name: str, content: bytes, ttl_seconds: int) -> None:
        with self._chunks.stage([content]) as (stored,):
            self._set(name, ttl_seconds, stored)

    def get_value(self, name: str) -> bytes | None:
        stored = self._connection.call("get", name)
        try:
            return None if stored is None else self._chunks.load_value(stored)
        except MissingChunk:  # It expired, or was deleted, during the read.
            return None

    def delete_value(self, name: str) -> None:
        self._delete(name)
