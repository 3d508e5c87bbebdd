"""Uploaded trial tables, and bandit agents under step control."""

import hashlib

from watchlearn.errors import Conflict, NotFound
from watchlearn.models.resources import Page
from watchlearn_server.store.connection import Connection, key
from watchlearn_server.store.expiring_values import ExpiringValueStore

UPLOAD_TTL_SECONDS = 24 * 3600  # Each job stores its own copy.

# The stream that opened the agent last is the only one that may write it.
_OPEN = """
local hash = key('bandit', ARGV[1])
if redis.call('HSETNX', hash, 'state', ARGV[3]) == 1 then
  redis.call('ZADD', key('bandits'), next_sequence(), ARGV[1])
elseif ARGV[4] == 'resuming' and redis.call('HGET', hash, 'stream') ~= ARGV[2] then
  return nil
end
redis.call('HSET', hash, 'stream', ARGV[2])
return redis.call('HGET', hash, 'state')
"""

_SAVE = """
if redis.call('HGET', key('bandit', ARGV[1]), 'stream') ~= ARGV[2] then return 0 end
redis.call('HSET', key('bandit', ARGV[1]), 'state', ARGV[3])
return 1
"""

_DELETE = """
redis.call('ZREM', key('bandits'), ARGV[1])
return redis.call('DEL', key('bandit', ARGV[1]))
"""


class BanditStore:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._uploads = connection, ExpiringValueStore(connection)
        self._open, self._save, self._delete = map(
            connection.register_script, (_OPEN, _SAVE, _DELETE)
        )

    def upload(self, content: bytes) -> str:
        self._connection.check_capacity(len(content))
        name = f"upload/{hashlib.sha256(content).hexdigest()[:16]}"
        self._uploads.set_value(key("trials", name), content, UPLOAD_TTL_SECONDS)
        return name

    def delete_upload(self, name: str) -> None:
        self._uploads.delete_value(key("trials", name))

    def get_trial_file(self, name: str) -> bytes:
        content = self._uploads.get_value(key("trials", name))
        if content is None:
            raise NotFound(f"there is no file {name!r}, and no upload of the last day has that id")
        return content

    def get_state(self, agent: str) -> bytes | None:
        state: bytes | None = self._connection.call("hget", key("bandit", agent), "state")
        return state

    def open(self, agent: str, stream: str, initial_state: str, resuming: bool) -> bytes:
        state: bytes | None = self._open(agent, stream, initial_state, "resuming" * resuming)
        if state is None:
            raise _build_ownership_error(agent)
        return state

    def save(self, agent: str, stream: str, state: str) -> None:
        self._connection.check_disk_space(len(state))
        if not self._save(agent, stream, state):
            raise _build_ownership_error(agent)

    def list_page(self, cursor: int | None, limit: int) -> Page[str]:
        names, next_cursor = self._connection.read_index_page(key("bandits"), cursor, limit)
        return Page(items=names, next=next_cursor)

    def delete(self, agent: str) -> None:
        if not self._delete(agent):
            raise NotFound(f"there is no bandit agent {agent!r}")


def _build_ownership_error(agent: str) -> Conflict:
    return Conflict(f"bandit agent {agent!r} was opened by another stream, or deleted")
