"""The client side of the job queue: submit, list, cancel and delete."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from watchlearn.errors import Conflict, JobCancelled, JobFailed, LimitExceeded, NotFound
from watchlearn.models.resources import JobInfo, Page
from watchlearn.models.specs import SPEC, Spec
from watchlearn_server.store.chunks import CHUNK_FUNCTIONS, ChunkStore, build_staged_check
from watchlearn_server.store.compilation import apply_compilation_report
from watchlearn_server.store.connection import (
    ALLOW_OOM,
    Connection,
    StorageFull,
    decode_fields,
    key,
    parse_timestamp,
)

IDEMPOTENCY_TTL_SECONDS = 24 * 3600
PROGRESS_SCALE = 1000  # Progress is counted in thousandths of a shard.

MAX_ACTIVE_JOBS = 10_000

# The counter `next` is the first shard that was never claimed; the list `queue` has requeued ones.
# Jobs with a claimable shard are in a `ready` sorted set, where the lowest score is served first.
# There is one such set for each distinct worker requirement; the set `demands` lists them.
JOB_FUNCTIONS = """
local function is_active(job)
  local state = redis.call('HGET', key('job', job), 'state')
  return state == 'queued' or state == 'running'
end
local function get_requirements(job) return redis.call('HGET', key('job', job), 'needs') or '' end
local function mark_ready(job, score)
  redis.call('ZADD', key('ready', get_requirements(job)), 'NX', score, job)
  redis.call('SADD', key('demands'), get_requirements(job))
end
local function unmark_ready(job)
  local ready = key('ready', get_requirements(job))
  redis.call('ZREM', ready, job)
  if redis.call('EXISTS', ready) == 0 then
    redis.call('SREM', key('demands'), get_requirements(job))
  end
end
local function start_job(job)
  redis.call('HSET', key('job', job), 'state', 'queued', 'next', 0, 'done', 0, 'work', 0,
    'bytes', redis.call('HSTRLEN', key('job', job), 'spec'))
  redis.call('SADD', key('active'), job)
  redis.call('HINCRBY', key('events'), 'queued', 1)
  mark_ready(job, 0)
end
local function end_job(job, state, reason)
  unmark_ready(job)
  redis.call('SREM', key('active'), job)
  redis.call('HSET', key('job', job), 'state', state, 'ended', now, 'error', reason)
  redis.call('HINCRBY', key('events'), state, 1)
  for _, shard in ipairs(redis.call('HKEYS', key('tokens', job))) do
    redis.call('ZREM', key('leases'), job .. '|' .. shard)
  end
  for _, shard in ipairs(redis.call('HKEYS', key('progress', job))) do
    delete_hash(key('checkpoint', job, shard))
  end
  for _, prefix in ipairs({'queue', 'tokens', 'attempts', 'progress'}) do
    redis.call('UNLINK', key(prefix, job))
  end
  delete_hash(key('outputs', job))
  delete_hash(key('inputs', job))
end
"""

_CREATE = f"""
local job, idempotency, digest = ARGV[1], ARGV[2], ARGV[3]
if redis.call('EXISTS', key('job', job)) == 1 then return {{job, digest}} end
if redis.call('SCARD', key('active')) >= {MAX_ACTIVE_JOBS} then return nil end
if idempotency ~= '' then
  local existing = redis.call('HMGET', idempotency, 'job', 'digest')
  if existing[1] then return existing end
  redis.call('HSET', idempotency, 'job', job, 'digest', digest)
  redis.call('EXPIRE', idempotency, ARGV[4])
end
redis.call('HSET', key('job', job), 'created', now, 'idempotency', idempotency, 'kind', ARGV[5],
  'name', ARGV[6], 'shards', ARGV[7], 'spec', ARGV[8], 'needs', ARGV[9], 'metric', ARGV[10],
  'about', ARGV[11])
set_values(key('inputs', job), 12)
redis.call('ZADD', key('jobs'), next_sequence(), job)
start_job(job)
return {{job, digest}}
"""

COUNT_JOB_BYTES = """
local function count_job_bytes(job)
  local total = 0
  local function add_fields(hash, ...)
    for _, value in ipairs(redis.call('HMGET', hash, ...)) do total = total + get_size(value) end
  end
  if redis.call('EXISTS', key('job', job)) == 0 then return end
  add_fields(key('job', job), 'spec', 'result', 'overview', 'submitted', 'trial_file')
  for _, agent in ipairs(redis.call('ZRANGE', key('agents-of', job), 0, -1)) do
    add_fields(key('agent', agent), 'description', 'file')
  end
  for_each_value(key('report', job), function(value) total = total + get_size(value) end)
  redis.call('HSET', key('job', job), 'bytes', total)
end
"""

_CACHE_OVERVIEW = """
local hash = key('job', ARGV[1])
if redis.call('EXISTS', hash) == 1 and redis.call('HEXISTS', hash, 'overview') == 0 then
  set_value(hash, 'overview', ARGV[2])
  redis.call('HINCRBY', hash, 'bytes', get_size(ARGV[2]))
end
"""

_CANCEL = "if is_active(ARGV[1]) then end_job(ARGV[1], 'cancelled', '') end"

_DELETE = """
local job = ARGV[1]
if is_active(job) then return 0 end
for _, agent in ipairs(redis.call('ZRANGE', key('agents-of', job), 0, -1)) do
  delete_hash(key('agent', agent))
  redis.call('ZREM', key('agents'), agent)
  redis.call('ZREM', key('fixed-agents'), agent)
end
local idempotency = redis.call('HGET', key('job', job), 'idempotency')
if idempotency and redis.call('HGET', idempotency, 'job') == job then
  redis.call('DEL', idempotency)
end
delete_hash(key('job', job))
delete_hash(key('report', job))
redis.call('UNLINK', key('agents-of', job), key('curves', job))
redis.call('ZREM', key('jobs'), job)
return 1
"""

_CACHE_REPORT = """
local hash, report = key('job', ARGV[1]), key('report', ARGV[1])
if redis.call('EXISTS', hash) == 1 and redis.call('EXISTS', report) == 0 then
  set_values(report, 2)
  for i = 3, #ARGV, 2 do redis.call('HINCRBY', hash, 'bytes', get_size(ARGV[i])) end
end
"""

_FIELDS = [
    "state",
    "kind",
    "name",
    "shards",
    "done",
    "work",
    "created",
    "started",
    "ended",
    "error",
    "bytes",
    "about",
    "compiled",
]


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class WorkerRequirements(NamedTuple):
    """The capabilities that a worker needs to claim a job's shards."""

    env: str | None = None
    gpu: bool = False

    def __str__(self) -> str:
        return f"{int(self.gpu)}{self.env or ''}"

    @staticmethod
    def parse(text: bytes) -> WorkerRequirements:
        return WorkerRequirements(text[1:].decode() or None, text[:1] == b"1")

    def is_satisfied_by(self, gpu: bool, environments: Collection[str]) -> bool:
        return (gpu or not self.gpu) and (self.env is None or self.env in environments)


class PlanSummary(NamedTuple):
    """The fields of a job's plan that the scheduler needs."""

    shards: int
    requirements: WorkerRequirements = WorkerRequirements()
    metric: str = "return"


class Submission:
    """A request's idempotency key, with the digest of its spec."""

    def __init__(self, idempotency_key: str | None, spec: Spec) -> None:
        self.key = (
            key("idempotency", _compute_digest(idempotency_key.encode())) if idempotency_key else ""
        )
        self.digest = _compute_digest(spec.model_dump_json(exclude_unset=True).encode())

    def verify_job(self, job: bytes, digest: bytes) -> str:
        if digest.decode() != self.digest:
            raise Conflict(f"that idempotency key belongs to job {job.decode()}, with another spec")
        return job.decode()


class StoredInputs(Mapping[str, bytes]):
    """A job's inputs, fetched lazily."""

    def __init__(self, connection: Connection, chunks: ChunkStore, job: str) -> None:
        self._connection, self._chunks, self._key = connection, chunks, key("inputs", job)

    def __getitem__(self, name: str) -> bytes:
        content = self._chunks.read_field(self._key, name)
        if content is None:
            raise KeyError(name)
        return content

    def __iter__(self) -> Iterator[str]:
        return (name.decode() for name in self._connection.call("hkeys", self._key))

    def __len__(self) -> int:
        return int(self._connection.call("hlen", self._key))


class JobStore:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._chunks = connection, ChunkStore(connection)
        register = functools.partial(connection.register_script, CHUNK_FUNCTIONS, JOB_FUNCTIONS)
        self._create = register(build_staged_check(12), _CREATE)
        self._cancel = register(_CANCEL)
        self._delete = register(ALLOW_OOM, _DELETE)
        self._cache_overview = register(build_staged_check(2), _CACHE_OVERVIEW)
        self._cache_report = register(build_staged_check(2), _CACHE_REPORT)

    def find_by_idempotency_key(self, submission: Submission) -> str | None:
        """Return the job that was already created with this idempotency key, if any."""
        job, digest = self._connection.call("hmget", submission.key, ["job", "digest"])
        return submission.verify_job(job, digest) if job else None

    def create(
        self,
        job: str,
        submission: Submission,
        spec: Spec,
        summary: PlanSummary,
        inputs: dict[str, bytes],
    ) -> str:
        request = [job, submission.key, submission.digest, IDEMPOTENCY_TTL_SECONDS]
        fields = [spec.kind, spec.name or "", summary.shards, spec.model_dump_json()]
        fields += [str(summary.requirements), summary.metric, spec.summary]
        self._connection.check_capacity(sum(map(len, inputs.values())))
        with self._chunks.stage_fields(inputs) as stored_inputs:
            created = self._create(*request, *fields, *stored_inputs)
        if not created:
            raise LimitExceeded(
                f"{MAX_ACTIVE_JOBS:,} jobs are already active; wait, or cancel some"
            )
        return submission.verify_job(*created)

    def get_requirements(self, jobs: list[str]) -> list[WorkerRequirements]:
        rows = self._connection.get_hash_fields([key("job", job) for job in jobs], ["needs"])
        return [WorkerRequirements.parse(row.get("needs", b"")) for row in rows]

    def count_resources(self) -> dict[str, int]:
        counts = {n: self._connection.call("zcard", key(n)) for n in ("jobs", "agents", "datasets")}
        return counts | {"active": self._connection.call("scard", key("active"))}

    def get_event_counts(self) -> dict[str, int]:
        """Return the cumulative counters of job states, finished shards and lost leases."""
        stored = decode_fields(self._connection.call("hgetall", key("events")))
        return {name: int(count) for name, count in stored.items()}

    def get_curves(self, job: str) -> tuple[str, list[bytes]]:
        """Return the job's metric, and each shard's encoded learning curves so far."""
        metric = self._connection.call("hget", key("job", job), "metric") or b"return"
        return metric.decode(), self._connection.call("hvals", key("curves", job))

    def get_overview(self, job: str) -> bytes | None:
        return self._chunks.read_field(key("job", job), "overview")

    def cache_overview(self, job: str, overview: bytes) -> None:
        with contextlib.suppress(StorageFull):
            self._connection.check_capacity(len(overview))
            with self._chunks.stage([overview]) as (stored,):
                self._cache_overview(job, stored)

    def get_info(self, job: str) -> JobInfo:
        (fields,) = self._connection.get_hash_fields([key("job", job)], _FIELDS)
        if not fields:
            raise NotFound(f"there is no job {job!r}")
        return _parse_info(job, fields)

    def list_page(self, cursor: int | None, limit: int) -> Page[JobInfo]:
        jobs, next_cursor = self._connection.read_index_page(key("jobs"), cursor, limit)
        rows = self._connection.get_hash_fields([key("job", job) for job in jobs], _FIELDS)
        return Page(
            items=[_parse_info(j, row) for j, row in zip(jobs, rows, strict=True) if row],
            next=next_cursor,
        )

    def get_spec(self, job: str) -> Spec:
        return SPEC.validate_json(self._get_field(job, "spec"))

    def get_inputs(self, job: str) -> StoredInputs:
        return StoredInputs(self._connection, self._chunks, job)

    def get_result(self, job: str) -> bytes:
        """Return the result as JSON."""
        info = self.get_info(job)
        if info.state == "failed":
            raise JobFailed(f"job {job} failed: {info.error}")
        if info.state == "cancelled":
            raise JobCancelled(f"job {job} was cancelled")
        if not info.is_finished:
            raise Conflict(f"job {job} is {info.state}, and has no result yet")
        return self._get_field(job, "result")

    def _get_field(self, job: str, name: str) -> bytes:
        content = self._chunks.read_field(key("job", job), name)
        if content is None:
            raise NotFound(f"there is no job {job!r}")
        return content

    def get_report(self, job: str) -> dict[str, bytes]:
        return self._chunks.read_hash(key("report", job))

    def cache_report(self, job: str, files: dict[str, bytes]) -> None:
        with contextlib.suppress(StorageFull):
            self._connection.check_capacity(sum(map(len, files.values())))
            with self._chunks.stage_fields(files) as stored:
                self._cache_report(job, *stored)

    def cancel(self, job: str) -> JobInfo:
        self._cancel(job)
        return self.get_info(job)

    def delete(self, job: str) -> None:
        self.get_info(job)
        if not self._delete(job):
            raise Conflict(f"job {job} has not ended; cancel it first")


def _parse_info(job: str, fields: dict[str, Any]) -> JobInfo:
    shards = int(fields["shards"])
    info = JobInfo(
        id=job,
        state=fields["state"].decode(),
        kind=fields["kind"].decode(),
        name=fields["name"].decode() or None,
        progress=min(int(fields["work"]) / (shards * PROGRESS_SCALE), 1),
        shards=shards,
        shards_done=int(fields["done"]),
        stored_bytes=int(fields.get("bytes", 0)),
        about=fields.get("about", b"").decode(),
        error=fields.get("error", b"").decode() or None,
        **{
            name: parse_timestamp(fields[name])
            for name in ("created", "started", "ended")
            if name in fields
        },
    )
    if info.state == "running" and info.started and info.progress > 0:
        elapsed = max(time.time() - info.started.timestamp(), 0)
        info.seconds_left = round(elapsed * (1 - info.progress) / info.progress, 1)
    apply_compilation_report(info, fields.get("compiled"))
    return info
