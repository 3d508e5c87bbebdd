"""The Redis connection, checks of the server's configuration, and shared Lua helpers.

Every write is one Lua script, which makes it atomic. Each is idempotent, so it can be retried.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from watchlearn.errors import Conflict, InvalidInput, LimitExceeded, Unavailable
from watchlearn_server.store.disk import DiskUsage

FORMAT_VERSION = 3
OLDEST_FORMAT_VERSION = 2
BATCH_BYTES = 4 * 2**20
MIN_SERVER_VERSION = (6, 2)
TIMEOUT_SECONDS = 8
FULL_THRESHOLD = 0.9  # Fraction of `maxmemory`. The rest is reserved for running jobs.

# A key is "wl:" and segments joined by "|". A user-supplied name is always the last segment.
_PRELUDE = """
local function key(...) return 'wl:' .. table.concat({...}, '|') end
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local function next_sequence() return redis.call('INCR', key('tick')) end
"""

# Redis skips its out-of-memory check once a script has written. Use for bounded writes only.
ALLOW_OOM = "redis.call('DEL', key('nothing'))"


class StorageFull(LimitExceeded):
    """Redis's memory or its disk has no room for a write."""


def _build_memory_error(detail: str = "") -> StorageFull:
    return StorageFull(
        f"Redis is full{detail}, so new work is rejected (stored data is kept); "
        "delete old jobs, agents or datasets, or raise its maxmemory"
    )


def _build_disk_error(disk: DiskUsage) -> StorageFull:
    return StorageFull(
        f"Redis's disk is nearly full ({disk.free / 2**20:,.0f} MiB are free), so new work is "
        "rejected (stored data is kept); free some space, or delete old jobs, agents or datasets"
    )


class MemoryUsage(NamedTuple):
    used: int
    limit: int | None

    @property
    def full(self) -> bool:
        return self.limit is not None and self.used >= FULL_THRESHOLD * self.limit


def key(*segments: object) -> str:
    return "wl:" + "|".join(map(str, segments))


def parse_timestamp(milliseconds: bytes) -> datetime:
    return datetime.fromtimestamp(int(milliseconds) / 1000, UTC)


def flatten_fields(fields: Mapping[Any, Any]) -> list[Any]:
    return [item for pair in fields.items() for item in pair]


def decode_fields(fields: Mapping[bytes, bytes]) -> dict[str, bytes]:
    return {name.decode(): value for name, value in fields.items()}


def _get_next_batch_size(batch_size: int, values: list[bytes | None]) -> int:
    largest = max((len(value or b"") for value in values), default=0)
    return min(max(BATCH_BYTES // (largest + 1), 1), 4 * batch_size, 256)


class Connection:
    def __init__(self, url: str) -> None:
        self._is_local = url.startswith("unix://")
        try:
            self._client: Any = redis.Redis.from_url(
                url,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=3,
                retry=Retry(NoBackoff(), 1),
                max_connections=1000,
            )
        except ValueError:  # Its message could contain the password.
            raise InvalidInput(
                "invalid Redis URL; expected redis://, rediss:// or unix://"
            ) from None

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.AuthenticationError as error:
            raise Unavailable(f"Redis rejected the password in its URL: {error}") from error
        except (redis.ConnectionError, redis.TimeoutError) as error:
            raise Unavailable(f"Redis cannot be reached: {error}") from error
        except redis.exceptions.NoPermissionError as error:
            raise Unavailable(
                f"Redis's ACL denies a command that watchlearn needs: {error}"
            ) from error
        except redis.ResponseError as error:
            if isinstance(error, redis.OutOfMemoryError) or "OOM " in str(error):
                raise _build_memory_error() from error
            if str(error).startswith("EXPIRED"):
                raise Unavailable("the write took too long, and was discarded") from error
            if isinstance(error, redis.ReadOnlyError) or str(error).startswith(("MISCONF", "BUSY")):
                raise Unavailable(f"Redis is not accepting writes: {error}") from error
            raise

    def call(self, command: str, *args: Any, **options: Any) -> Any:
        with self.client() as client:
            return getattr(client, command)(*args, **options)

    def build_script(self, *sources: str) -> str:
        return "\n".join([_PRELUDE, *sources])

    def register_script(self, *sources: str) -> Callable[..., Any]:
        registered = self._client.register_script(self.build_script(*sources))

        def run(*args: Any) -> Any:
            with self.client():
                return registered(args=args)

        return run

    def read_index_page(
        self, index: str, cursor: int | None, limit: int
    ) -> tuple[list[str], int | None]:
        """Return members of a sorted set, newest first, and the cursor of the next page."""
        start = "+inf" if cursor is None else f"({cursor}"
        members = self.call("zrevrangebyscore", index, start, "-inf", 0, limit + 1, withscores=True)
        next_cursor = int(members[limit - 1][1]) if len(members) > limit else None
        return [member.decode() for member, _ in members[:limit]], next_cursor

    def get_hash_fields(self, hashes: list[str], names: list[str]) -> list[dict[str, bytes]]:
        """Return the fields `names` of each hash, omitting absent ones."""
        with self.client() as client, client.pipeline(transaction=False) as pipeline:
            for item in hashes:
                pipeline.hmget(item, names)
            rows = pipeline.execute()
        return [{n: v for n, v in zip(names, row, strict=True) if v is not None} for row in rows]

    def read_large_hash(self, name: str) -> dict[str, bytes]:
        """Read a hash in batches of about 4 MiB, so that other clients are not blocked."""
        names, fields, batch_size = self.call("hkeys", name), dict[str, bytes](), 1
        while names:
            batch = [names.pop() for _ in range(min(batch_size, len(names)))]
            values = self.call("hmget", name, batch)
            fields |= {n.decode(): v for n, v in zip(batch, values, strict=True) if v is not None}
            batch_size = _get_next_batch_size(batch_size, values)
        return fields

    def iterate_list(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        """Yield the elements in `range(start, stop)` that exist, read in batches."""
        batch_size = 1
        while start < stop:
            values = self.call("lrange", name, start, min(start + batch_size, stop) - 1)
            yield from values
            start += batch_size
            batch_size = _get_next_batch_size(batch_size, values)

    def check(self) -> None:
        """Reject a server that cannot hold the data safely, and data in an unsupported format."""
        info = self.call("info")
        if tuple(map(int, str(info["redis_version"]).split(".")[:2])) < MIN_SERVER_VERSION:
            raise Conflict(f"Redis {info['redis_version']} is too old; 6.2 or newer is needed")
        if info.get("cluster_enabled"):
            raise Conflict(
                "Redis Cluster is not supported, because each write is one script over many keys; "
                "use a server with cluster-enabled no"
            )
        if info["maxmemory_policy"] != "noeviction":
            raise Conflict(
                f"Redis has maxmemory-policy {info['maxmemory_policy']}, which deletes jobs "
                "silently; set it to noeviction"
            )
        stored = self.call("get", key("format"))
        if stored is None:
            self.call("set", key("format"), FORMAT_VERSION)
        elif int(stored) > FORMAT_VERSION:
            raise Conflict(f"the stored data has format {int(stored)}; upgrade watchlearn")
        elif int(stored) < OLDEST_FORMAT_VERSION:
            raise Conflict(
                f"the stored data has format {int(stored)}, from an unreleased version; the oldest "
                f"supported is {OLDEST_FORMAT_VERSION}, so use an empty Redis or data directory"
            )

    def check_writable(self) -> None:
        self.call("delete", key("nothing"))

    def get_memory_usage(self) -> MemoryUsage:
        info = self.call("info", "memory")
        used = info["used_memory"] - info.get("mem_not_counted_for_evict", 0)
        return MemoryUsage(used, info["maxmemory"] or None)

    @functools.cached_property
    def _local_directory(self) -> Path | None:
        directory = self._get_setting("dir") if self._is_local else None
        return Path(directory) if directory else None

    def _get_setting(self, name: str) -> str | None:
        """Return None if the server refuses CONFIG, as hosted ones do."""
        with self.client() as client, contextlib.suppress(redis.ResponseError):
            return str(client.config_get(name).get(name, "")) or None
        return None

    def get_disk_usage(self) -> DiskUsage | None:
        """Return None unless Redis is on a unix socket, and its directory is visible here."""
        try:
            return DiskUsage.measure(self._local_directory) if self._local_directory else None
        except OSError:
            return None

    def find_capacity_error(self, extra_bytes: int = 0) -> StorageFull | None:
        """Return the reason to refuse new work that stores `extra_bytes`, if there is one."""
        (used, limit), disk = self.get_memory_usage(), self.get_disk_usage()
        if MemoryUsage(used, limit).full:
            return _build_memory_error()
        if MemoryUsage(used + extra_bytes, limit).full:
            return _build_memory_error(f" with the {extra_bytes / 2**20:,.0f} MiB that this needs")
        if disk and not disk.has_room_for_new_work(used, extra_bytes):
            return _build_disk_error(disk)
        return None

    def check_capacity(self, extra_bytes: int = 0) -> None:
        if capacity_error := self.find_capacity_error(extra_bytes):
            raise capacity_error

    def check_disk_space(self, byte_count: int = 0) -> None:
        """For a write of work that was accepted. Redis exits if it cannot append to its file."""
        if (disk := self.get_disk_usage()) and not disk.has_room_for_write(byte_count):
            raise _build_disk_error(disk)

    def start_rewrite(self) -> bool:
        """Start to rewrite the append-only file. Return False if a rewrite is in progress."""
        with self.client() as client, contextlib.suppress(redis.ResponseError):
            return bool(client.bgrewriteaof())
        return False

    def get_durability_warning(self) -> str | None:
        """Return why an acknowledged write might not survive a crash, if it might not."""
        if not self.call("info", "persistence")["aof_enabled"]:
            return "This Redis has no append-only file, so a crash of it loses recent work."
        policy = self._get_setting("appendfsync")
        if policy == "always":
            return None
        cause = f"has appendfsync {policy}" if policy else "does not allow CONFIG GET appendfsync"
        return (
            f"This Redis {cause}. Without appendfsync always, a crash of its machine loses "
            "recent work."
        )
