"""Datasets. An uploaded dataset is an immutable file: the values of `pieces`, concatenated.

A demonstrated dataset is an append-only list of chunks of steps, with a set of discarded episodes.
Each chunk is written atomically with its stream's state, so a repeated message is stored once.

The stored field `birth` is the dataset's generation, which is unique even if its name is reused.
The stored field `edition` is its revision, which changes whenever an episode is discarded.
"""

import secrets
from typing import Any, NamedTuple

import numpy as np

from watchlearn.errors import Conflict, InvalidInput, NotFound
from watchlearn.models.datasets import DatasetInfo, EpisodeLabels
from watchlearn.models.resources import Page
from watchlearn.models.spaces import Spaces
from watchlearn_server.buffers.demonstrations import Demonstrations
from watchlearn_server.datasets.dataset import Dataset
from watchlearn_server.store.chunks import (
    CHUNK_FUNCTIONS,
    MAX_INLINE_BYTES,
    ChunkStore,
    build_staged_check,
)
from watchlearn_server.store.connection import ALLOW_OOM, Connection, key, parse_timestamp

STREAM_TTL_SECONDS = 3600  # How long an idle stream remains resumable.

_ENSURE = """
local hash = key('dataset', ARGV[1])
if redis.call('HSETNX', hash, 'created', now) == 1 then
  local generation = next_sequence()
  redis.call('HSET', hash, 'spaces', ARGV[2], 'steps', 0, 'birth', generation,
    'edition', generation)
  redis.call('ZADD', key('datasets'), generation, ARGV[1])
end
return redis.call('HMGET', hash, 'spaces', 'birth', 'upload')
"""

_UPLOAD = """
local hash, upload = key('dataset', ARGV[1]), ARGV[2]
if redis.call('EXISTS', hash) == 1 then return redis.call('HGET', hash, 'upload') == upload end
set_value(key('pieces', ARGV[1]), 0, ARGV[5])
local generation = next_sequence()
redis.call('HSET', hash, 'created', now, 'upload', upload, 'spaces', ARGV[3], 'steps', ARGV[4],
  'birth', generation, 'edition', generation)
redis.call('ZADD', key('datasets'), generation, ARGV[1])
return 1
"""

_APPEND = f"""
local dataset = ARGV[1]
local hash, stream = key('dataset', dataset), key('demonstrator', ARGV[3], dataset)
if redis.call('HGET', hash, 'birth') ~= ARGV[2] then return 0 end
if tonumber(redis.call('HGET', stream, 'sequence') or 0) >= tonumber(ARGV[4]) then return 1 end
redis.call('HSET', stream, 'sequence', ARGV[4], 'state', ARGV[5])
redis.call('EXPIRE', stream, {STREAM_TTL_SECONDS})
for i = 1, #ARGV[6], {MAX_INLINE_BYTES} do
  redis.call('RPUSH', key('chunks', dataset), string.sub(ARGV[6], i, i + {MAX_INLINE_BYTES - 1}))
end
redis.call('HINCRBY', hash, 'steps', ARGV[7])
for i = 8, #ARGV do
  local revision = next_sequence()
  redis.call('HSET', key('discarded', dataset), ARGV[i], revision)
  redis.call('HSET', hash, 'edition', revision)
end
return 1
"""

_READ = """
local fields = redis.call('HMGET', key('dataset', ARGV[1]), 'spaces', 'birth', 'edition', 'upload')
if not fields[1] then return nil end
local first = fields[3] == ARGV[2] and tonumber(ARGV[3]) or 0
local discarded = first == 0 and redis.call('HGETALL', key('discarded', ARGV[1])) or {}
local length = redis.call('LLEN', key('chunks', ARGV[1]))
return {fields[1], tonumber(fields[2]), tonumber(fields[3]), first, length, discarded, fields[4]}
"""

_DELETE = """
redis.call('UNLINK', key('dataset', ARGV[1]), key('chunks', ARGV[1]), key('discarded', ARGV[1]))
delete_hash(key('pieces', ARGV[1]))
redis.call('ZREM', key('datasets'), ARGV[1])
"""

_FIELDS = ["spaces", "steps", "created", "upload"]


class ReadCursor(NamedTuple):
    """A reader's position: the revision that it read, and the number of chunks consumed."""

    revision: int = 0
    chunks: int = 0


class ReadResult(NamedTuple):
    steps: Demonstrations
    cursor: ReadCursor
    unchanged_step_count: int | None = None  # After a revision: the length of the common prefix.
    labels: EpisodeLabels = EpisodeLabels()


class DatasetUpdate(NamedTuple):
    """The changes made by one message of a demonstration stream."""

    stream: str
    sequence: int
    state: bytes
    spaces: Spaces  # The dataset's, which encode `steps`.
    steps: Demonstrations
    discarded: dict[int, int]  # Episode id to length in steps.


def _get_step_dtype(spaces: Spaces) -> np.dtype[Any]:
    observations = "observations", spaces.observation_dtype, (spaces.observation.size,)
    actions = "actions", spaces.action.row_dtype, (spaces.action.row_size,)
    return np.dtype([observations, actions, ("episodes", "<i8")]).newbyteorder("<")


class DatasetStore:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._chunks = connection, ChunkStore(connection)
        self._ensure = connection.register_script(_ENSURE)
        self._append = connection.register_script(_APPEND)
        self._upload = connection.register_script(CHUNK_FUNCTIONS, build_staged_check(5), _UPLOAD)
        self._read = connection.register_script(_READ)
        self._delete = connection.register_script(ALLOW_OOM, CHUNK_FUNCTIONS, _DELETE)

    def ensure(self, dataset: str, spaces: Spaces, field: str) -> tuple[int, Spaces]:
        """Create the dataset if new, check `spaces`, and return its generation and spaces."""
        stored_spaces, generation, upload = self._ensure(dataset, spaces.model_dump_json())
        if upload:
            raise Conflict(f"dataset {dataset!r} was uploaded, and cannot grow; use another name")
        stored_spaces = Spaces.model_validate_json(stored_spaces)
        spaces.check_compatible(stored_spaces, field, f"dataset {dataset!r}")
        return int(generation), stored_spaces

    def exists(self, dataset: str) -> bool:
        return bool(self._connection.call("exists", key("dataset", dataset)))

    def get_info(self, dataset: str) -> DatasetInfo:
        (fields,) = self._connection.get_hash_fields([key("dataset", dataset)], _FIELDS)
        if not fields:
            raise _build_not_found_error(dataset)
        return _parse_info(dataset, fields)

    def list_page(self, cursor: int | None, limit: int) -> Page[DatasetInfo]:
        names, next_cursor = self._connection.read_index_page(key("datasets"), cursor, limit)
        rows = self._connection.get_hash_fields([key("dataset", name) for name in names], _FIELDS)
        return Page(
            items=[_parse_info(n, r) for n, r in zip(names, rows, strict=True) if r],
            next=next_cursor,
        )

    def append(self, dataset: str, generation: int, entry: DatasetUpdate) -> None:
        rows = np.empty(len(entry.steps.actions), _get_step_dtype(entry.spaces))
        for name, column in entry.steps._asdict().items():
            rows[name] = column
        self._connection.check_disk_space(rows.nbytes)
        step_delta = len(rows) - sum(entry.discarded.values())
        stream = [entry.stream, entry.sequence, entry.state]
        if not self._append(
            dataset, generation, *stream, rows.tobytes(), step_delta, *entry.discarded
        ):
            raise _build_not_found_error(dataset)

    def get_stream_state(self, dataset: str, stream: str) -> bytes | None:
        state: bytes | None = self._connection.call(
            "hget", key("demonstrator", stream, dataset), "state"
        )
        return state

    def read(self, dataset: str, spaces: Spaces, since: ReadCursor) -> ReadResult:
        """Return the steps after `since`, or all steps if the dataset was revised."""
        reply = self._read(dataset, *since)
        if reply is None:
            raise _build_not_found_error(dataset)
        stored_spaces, generation, revision, first, length, discards, upload = reply
        if upload:
            return self._read_upload(dataset, spaces, since, revision)
        stored_spaces = Spaces.model_validate_json(stored_spaces)
        content = self._read_elements(dataset, generation, first, length)
        rows = np.frombuffer(content, _get_step_dtype(stored_spaces))
        episodes, revisions = np.array(list(map(int, discards)), np.int64).reshape(-1, 2).T
        rows = rows[~np.isin(rows["episodes"], episodes[revisions <= since.revision])]
        kept = ~np.isin(rows["episodes"], episodes)
        unchanged_step_count = 0 if since.revision < generation else int(np.argmin([*kept, False]))
        steps = Demonstrations(*(rows[name][kept] for name in Demonstrations._fields))
        try:
            spaces.check_compatible(stored_spaces, "", "")
            steps = steps._replace(
                observations=spaces.convert_rows(steps.observations, stored_spaces)
            )
        except InvalidInput, ValueError:  # The name now belongs to another dataset.
            raise _build_not_found_error(dataset) from None
        cursor = ReadCursor(revision, length)
        return ReadResult(
            steps, cursor, None if revision == since.revision else unchanged_step_count
        )

    def _read_elements(self, dataset: str, generation: int, start: int, stop: int) -> bytes:
        content = b"".join(self._connection.iterate_list(key("chunks", dataset), start, stop))
        if start < stop:
            current = self._connection.call("hget", key("dataset", dataset), "birth")
            if int(current or 0) != generation:  # It was deleted between two batches.
                raise _build_not_found_error(dataset)
        return content

    def _read_upload(
        self, dataset: str, spaces: Spaces, since: ReadCursor, revision: int
    ) -> ReadResult:
        is_current = since.revision == revision
        if is_current and since.chunks:
            return ReadResult(Demonstrations.create_empty(spaces), since)
        content = self.load(dataset)
        try:
            steps = content.convert_to(spaces, "")
        except InvalidInput:  # The name now belongs to another dataset.
            raise _build_not_found_error(dataset) from None
        return ReadResult(steps, ReadCursor(revision, 1), None if is_current else 0, content.labels)

    def upload(self, dataset: str, content: Dataset) -> bool:
        """Return False if the name exists."""
        file = content.encode()
        self._connection.check_capacity(len(file))
        metadata = content.spaces.model_dump_json(), len(content.steps.actions)
        with self._chunks.stage([file]) as (stored,):
            return bool(self._upload(dataset, secrets.token_hex(8), *metadata, stored))

    def load(self, dataset: str) -> Dataset:
        """Return all steps grouped by episode, with episodes renumbered in order of start."""
        info = self.get_info(dataset)
        if info.uploaded:
            parts = self._chunks.read_hash(key("pieces", dataset))
            if not parts or self.get_info(dataset) != info:
                raise _build_not_found_error(dataset)
            return Dataset.decode(b"".join(parts[i] for i in sorted(parts, key=int)))
        steps = self.read(dataset, info.spaces, ReadCursor()).steps
        _, first_rows, inverse = np.unique(steps.episodes, return_index=True, return_inverse=True)
        steps = steps._replace(episodes=first_rows.argsort().argsort()[inverse])
        return Dataset(info.spaces, steps.select(steps.episodes.argsort(kind="stable")))

    def delete(self, dataset: str) -> None:
        self.get_info(dataset)
        self._delete(dataset)


def _build_not_found_error(dataset: str) -> NotFound:
    return NotFound(f"there is no dataset {dataset!r}")


def _parse_info(dataset: str, fields: dict[str, Any]) -> DatasetInfo:
    return DatasetInfo(
        id=dataset,
        spaces=Spaces.model_validate_json(fields["spaces"]),
        steps=int(fields["steps"]),
        created=parse_timestamp(fields["created"]),
        uploaded="upload" in fields,
    )
