"""The worker side of the job queue: shards are claimed under a lease with a fencing token.

When the last shard is committed one more is queued, numbered `shards`: it writes the result.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from watchlearn.models.resources import AgentDescription
from watchlearn_server.store.agents import ADD_AGENT
from watchlearn_server.store.chunks import CHUNK_FUNCTIONS, ChunkStore, build_staged_check
from watchlearn_server.store.connection import ALLOW_OOM, Connection, key
from watchlearn_server.store.jobs import JOB_FUNCTIONS, PROGRESS_SCALE, WorkerRequirements

LEASE_SECONDS = 10.0
MAX_ATTEMPTS = 5  # Consecutive lost leases, with no checkpoint between, that fail a job.

_REQUEUE = """
local function requeue(job, shard, score)
  redis.call('ZREM', key('leases'), job .. '|' .. shard)
  redis.call('HDEL', key('tokens', job), shard)
  redis.call('LPUSH', key('queue', job), shard)
  mark_ready(job, score)
end
"""

_EXPIRE_LEASE = f"""
local function expire_lease(job, shard, reason)
  redis.call('ZREM', key('leases'), job .. '|' .. shard)
  if not is_active(job) then return end
  redis.call('HINCRBY', key('events'), 'lost', 1)
  if redis.call('HINCRBY', key('attempts', job), shard, 1) < {MAX_ATTEMPTS} then
    requeue(job, shard, next_sequence())
  else
    end_job(job, 'failed', 'the worker died on shard ' .. shard .. ', {MAX_ATTEMPTS} times in a '
      .. 'row (' .. reason .. '); it may be running out of memory, or the environment may be '
      .. 'crashing it')
  end
end
"""

_REQUEUE_EXPIRED = """
for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key('leases'), '-inf', now)) do
  local job, shard = string.match(lease, '(.*)|(.*)')
  expire_lease(job, shard, 'its lease expired')
end
return redis.call('SMEMBERS', key('demands'))
"""

# `held` lists a worker's leases. The first was running; the others were suspended, and blameless.
_REPORT_EXIT = """
local is_running = true
for job, shard, token in string.gmatch(redis.call('GET', key('held', ARGV[1])) or '',
    '([^ ,]+) (%d+) (%d+)') do
  if redis.call('HGET', key('tokens', job), shard) == token then
    if is_running then expire_lease(job, shard, ARGV[2]) else requeue(job, shard, 0) end
  end
  is_running = false
end
"""

# ARGV[1] has the jobs to skip, and each argument from `first` on is a worker requirement.
_FIND_JOB = """
local function find_job(first)
  local skipped, skipped_count, job, earliest = {}, 0
  for name in string.gmatch(ARGV[1], '[^,]+') do
    skipped[name], skipped_count = true, skipped_count + 1
  end
  for i = first, #ARGV do
    local ready = redis.call('ZRANGE', key('ready', ARGV[i]), 0, skipped_count, 'WITHSCORES')
    for j = 1, #ready, 2 do
      if not skipped[ready[j]] and (not job or tonumber(ready[j + 1]) < earliest) then
        job, earliest = ready[j], tonumber(ready[j + 1])
      end
    end
  end
  return job
end
"""

_CLAIM = """
local job = find_job(5)
if not job then return nil end
local hash, token = key('job', job), next_sequence()
local shards = tonumber(redis.call('HGET', hash, 'shards'))
local shard = redis.call('LPOP', key('queue', job)) or redis.call('HINCRBY', hash, 'next', 1) - 1
local has_unclaimed = tonumber(redis.call('HGET', hash, 'next')) < shards
if has_unclaimed or redis.call('LLEN', key('queue', job)) > 0 then
  redis.call('ZADD', key('ready', get_requirements(job)), token, job)
else
  unmark_ready(job)
end
redis.call('HSET', key('tokens', job), shard, token)
redis.call('ZADD', key('leases'), now + ARGV[2], job .. '|' .. shard)
redis.call('HSET', hash, 'state', 'running')
redis.call('HSETNX', hash, 'started', now)
if ARGV[3] ~= '' then
  local held = job .. ' ' .. shard .. ' ' .. token .. ',' .. ARGV[4]
  redis.call('SET', key('held', ARGV[3]), held, 'EX', 86400)
end
local checkpoint_token = redis.call('HGET', key('checkpoint', job, shard), 'token') or 0
return {job, tonumber(shard), token, tonumber(checkpoint_token)}
"""

_CHECK_FENCING_TOKEN = f"""
local job, shard, token = ARGV[1], ARGV[2], ARGV[3]
if redis.call('HGET', key('tokens', job), shard) ~= token then return 0 end
{ALLOW_OOM}
local function set_curves(curves)
  if curves ~= '' then redis.call('HSET', key('curves', job), shard, curves) end
end
local function set_progress(progress)
  local before = redis.call('HGET', key('progress', job), shard) or 0
  redis.call('HSET', key('progress', job), shard, progress)
  redis.call('HINCRBY', key('job', job), 'work', progress - before)
end
"""

_RENEW = """
redis.call('ZADD', key('leases'), now + ARGV[5], job .. '|' .. shard)
if ARGV[4] ~= '' then set_progress(ARGV[4]) end
set_curves(ARGV[6])
return 1
"""

_PAUSE = """
set_progress(ARGV[4])
set_values(key('checkpoint', job, shard), 5)
redis.call('HSET', key('checkpoint', job, shard), 'token', token)
redis.call('HDEL', key('attempts', job), shard)
requeue(job, shard, next_sequence())
return 1
"""

_COMMIT = f"""
set_progress({PROGRESS_SCALE})
set_value(key('outputs', job), shard, ARGV[4])
set_curves(ARGV[5])
redis.call('HINCRBY', key('events'), 'shards', 1)
for i = 6, #ARGV, 3 do
  redis.call('HINCRBY', key('job', job), 'bytes', #ARGV[i + 1] + get_size(ARGV[i + 2]))
  add_agent(ARGV[i], ARGV[i + 1], ARGV[i + 2])
  redis.call('ZADD', key('agents-of', job), next_sequence(), ARGV[i])
end
for _, prefix in ipairs({{'tokens', 'attempts', 'progress'}}) do
  redis.call('HDEL', key(prefix, job), shard)
end
redis.call('ZREM', key('leases'), job .. '|' .. shard)
delete_hash(key('checkpoint', job, shard))
local shards = redis.call('HGET', key('job', job), 'shards')
if redis.call('HINCRBY', key('job', job), 'done', 1) == tonumber(shards) then
  requeue(job, shards, 0)
end
return 1
"""

_SUCCEED = """
set_value(key('job', job), 'result', ARGV[4])
redis.call('HINCRBY', key('job', job), 'bytes', get_size(ARGV[4]))
redis.call('UNLINK', key('curves', job))
end_job(job, 'succeeded', '')
return 1
"""

_FAIL = "end_job(job, 'failed', ARGV[4]) return 1"


class Lease(NamedTuple):
    job: str
    shard: int
    token: int
    checkpoint_token: int  # The token under which the shard was last paused, or zero.

    @property
    def fencing_arguments(self) -> tuple[str, int, int]:
        return self.job, self.shard, self.token


def _encode_leases(leases: Sequence[Lease]) -> str:
    return ",".join(" ".join(map(str, lease.fencing_arguments)) for lease in leases)


class LeaseStore:
    """Each write returns False, and changes nothing, if the caller has lost the lease."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._chunks = connection, ChunkStore(connection)
        register = functools.partial(
            connection.register_script, CHUNK_FUNCTIONS, JOB_FUNCTIONS, _REQUEUE
        )
        self._requeue_expired = register(_EXPIRE_LEASE, _REQUEUE_EXPIRED)
        self._report_exit = register(_EXPIRE_LEASE, _REPORT_EXIT)
        self._find_job = register(_FIND_JOB, "return find_job(2)")
        self._claim = register(_FIND_JOB, _CLAIM)
        self._renew = connection.register_script(_CHECK_FENCING_TOKEN, _RENEW)
        check_staged = build_staged_check(4)
        self._pause = register(_CHECK_FENCING_TOKEN, check_staged, _PAUSE)
        self._release = register(_CHECK_FENCING_TOKEN, "requeue(job, shard, 0)")
        self._commit = register(_CHECK_FENCING_TOKEN, check_staged, ADD_AGENT, _COMMIT)
        self._succeed = register(_CHECK_FENCING_TOKEN, check_staged, _SUCCEED)
        self._fail = register(_CHECK_FENCING_TOKEN, _FAIL)
        self._set_held = register(
            ALLOW_OOM, "redis.call('SET', key('held', ARGV[1]), ARGV[2], 'EX', 86400)"
        )

    def requeue_expired(self) -> list[WorkerRequirements]:
        """Requeue shards whose leases expired. Return the requirements of all ready jobs."""
        return [WorkerRequirements.parse(value) for value in self._requeue_expired()]

    def report_worker_exit(self, worker: str, reason: str) -> None:
        """Requeue the worker's shard immediately, without waiting for its lease to expire."""
        self._report_exit(worker, reason)

    def claim(
        self,
        seconds: float = LEASE_SECONDS,
        worker: str = "",
        can_run: Callable[[WorkerRequirements], bool] = lambda requirements: True,
        suspended: Sequence[Lease] = (),
    ) -> Lease | None:
        """Lease a shard of the least recently served job that satisfies `can_run`.

        `suspended` are the worker's other leases. Their jobs are skipped.
        """
        if not (supported := self._list_supported(can_run)):
            return None
        self._connection.check_disk_space()
        skipped_jobs = ",".join(lease.job for lease in suspended)
        claimed = self._claim(
            skipped_jobs, int(seconds * 1000), worker, _encode_leases(suspended), *supported
        )
        return None if claimed is None else Lease(claimed[0].decode(), *claimed[1:])

    def _list_supported(self, can_run: Callable[[WorkerRequirements], bool]) -> list[str]:
        return [str(each) for each in self.requeue_expired() if can_run(each)]

    def has_ready_job(
        self, can_run: Callable[[WorkerRequirements], bool], skipped_jobs: Collection[str]
    ) -> bool:
        return bool(self._find_job(",".join(skipped_jobs), *self._list_supported(can_run)))

    def set_held(self, worker: str, running: Lease, suspended: Sequence[Lease]) -> None:
        """Record which lease `report_worker_exit` counts as a failed attempt."""
        self._set_held(worker, _encode_leases([running, *suspended]))

    def renew(self, lease: Lease, progress: float | None, curves: bytes = b"") -> bool:
        scaled_progress = "" if progress is None else int(progress * PROGRESS_SCALE)
        milliseconds = int(LEASE_SECONDS * 1000)
        return bool(self._renew(*lease.fencing_arguments, scaled_progress, milliseconds, curves))

    def release(self, lease: Lease) -> None:
        """Requeue the shard at its last checkpoint, without counting a failed attempt."""
        self._release(*lease.fencing_arguments)

    def pause(self, lease: Lease, progress: float, pages: dict[str, bytes]) -> bool:
        scaled_progress = int(progress * PROGRESS_SCALE)
        with self._chunks.stage_fields(pages, allow_oom=True) as stored:
            return bool(self._pause(*lease.fencing_arguments, scaled_progress, *stored))

    def load_checkpoint(self, lease: Lease) -> dict[str, bytes]:
        if not lease.checkpoint_token:
            return {}
        pages = self._chunks.read_hash(key("checkpoint", lease.job, lease.shard))
        pages.pop("token", None)
        return pages

    def commit(
        self,
        lease: Lease,
        output: bytes,
        agents: Sequence[tuple[str, AgentDescription, bytes]],
        curves: bytes = b"",
    ) -> bool:
        contents = [output, *(file for _, _, file in agents)]
        with self._chunks.stage(contents, allow_oom=True) as (stored_output, *stored_files):
            agent_fields = [
                value
                for (name, description, _), stored_file in zip(agents, stored_files, strict=True)
                for value in (
                    f"{lease.job}/{name}/{description.seed}",
                    description.model_dump_json(),
                    stored_file,
                )
            ]
            arguments = *lease.fencing_arguments, stored_output, curves
            return bool(self._commit(*arguments, *agent_fields))

    def get_outputs(self, job: str) -> list[bytes]:
        by_shard = self._chunks.read_hash(key("outputs", job))
        return [by_shard[shard] for shard in sorted(by_shard, key=int)]

    def succeed(self, lease: Lease, result: str) -> bool:
        with self._chunks.stage([result.encode()], allow_oom=True) as (stored,):
            return bool(self._succeed(*lease.fencing_arguments, stored))

    def fail(self, lease: Lease, reason: str) -> bool:
        return bool(self._fail(*lease.fencing_arguments, reason))

    def get_queue_length(self, queue: str) -> int:
        """Return the number of messages in a Celery queue."""
        return int(self._connection.call("llen", queue))
