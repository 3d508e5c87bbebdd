"""The heartbeat registry of workers and control servers, and gateway-to-worker RPC."""

import json
import secrets
import time
from collections.abc import Sequence

from watchlearn.errors import Unavailable
from watchlearn.models.service import ServiceInstance
from watchlearn_server.store.connection import ALLOW_OOM, Connection, key

HEARTBEAT_TIMEOUT_SECONDS = 5
RPC_TIMEOUT_SECONDS = 30

_HEARTBEAT = f"""
local instance = ARGV[1]
redis.call('ZREMRANGEBYSCORE', key('parts'), '-inf', now)
redis.call('ZADD', key('parts'), now + {HEARTBEAT_TIMEOUT_SECONDS * 1000}, instance)
redis.call('SET', key('part', instance), ARGV[2], 'EX', {2 * HEARTBEAT_TIMEOUT_SECONDS})
local capabilities = key('environments', instance)
if ARGV[3] ~= '' then redis.call('SET', capabilities, ARGV[3]) end
local registered = redis.call('EXPIRE', capabilities, {2 * HEARTBEAT_TIMEOUT_SECONDS})
return {{registered, redis.call('LPOP', key('questions', instance), 10) or {{}}}}
"""

_LIST_ALIVE = """
local values = {}
for i, instance in ipairs(redis.call('ZRANGEBYSCORE', key('parts'), now, '+inf')) do
  values[i] = redis.call('GET', key(ARGV[1], instance)) or ''
end
return values
"""

_PUSH = f"""
redis.call('RPUSH', ARGV[1], ARGV[2])
redis.call('EXPIRE', ARGV[1], {RPC_TIMEOUT_SECONDS})
"""


class InstanceStore:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._heartbeat = connection.register_script(ALLOW_OOM, _HEARTBEAT)
        self._list_alive = connection.register_script(_LIST_ALIVE)
        self._push = connection.register_script(_PUSH)

    def send_heartbeat(
        self, instance: ServiceInstance, environments: Sequence[str] = ()
    ) -> list[tuple[str, str]]:
        """Mark `instance` as alive. Return its pending RPC requests, each with its reply key."""
        arguments = instance.id, instance.model_dump_json()
        is_registered, requests = self._heartbeat(*arguments, "")
        if not is_registered:
            capabilities = json.dumps([instance.id, instance.gpu, environments])
            requests += self._heartbeat(*arguments, capabilities)[1]
        return [tuple(json.loads(request)) for request in requests]

    def deregister(self, instance_id: str) -> None:
        self._connection.call("zrem", key("parts"), instance_id)

    def list_alive(self, kind: str | None = None) -> list[ServiceInstance]:
        instances = [
            ServiceInstance.model_validate_json(entry)
            for entry in self._list_alive("part")
            if entry
        ]
        matching = (instance for instance in instances if kind in (None, instance.kind))
        return sorted(matching, key=lambda instance: (instance.host, instance.id))

    def get_worker_capabilities(self) -> dict[str, tuple[bool, list[str]]]:
        """Map each worker's id to whether it has a GPU, and its environment ids."""
        stored = (json.loads(entry) for entry in self._list_alive("environments") if entry)
        return {worker_id: (gpu, names) for worker_id, gpu, names in stored if names}

    def call_worker(self, worker_id: str, request: str) -> str:
        """Send an environment spec to a worker, and block until it replies."""
        reply_key = key("answer", secrets.token_hex(8))
        deadline = time.monotonic() + RPC_TIMEOUT_SECONDS
        self._push(key("questions", worker_id), json.dumps([request, reply_key]))
        while time.monotonic() < deadline:
            if popped := self._connection.call("blpop", reply_key, 1):
                return str(popped[1].decode())
        raise Unavailable(
            f"worker {worker_id} did not create the environment within {RPC_TIMEOUT_SECONDS} s"
        )

    def send_reply(self, reply_key: str, reply: str) -> None:
        self._push(reply_key, reply)
