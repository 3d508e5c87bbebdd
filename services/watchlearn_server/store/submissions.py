"""What a job was submitted with: its spec's text, and a fit's trial file.

They are fields of the job's hash, so they are backed up and deleted with the job.
"""

import contextlib
import zlib

from watchlearn_server.store.chunks import CHUNK_FUNCTIONS, ChunkStore, build_staged_check
from watchlearn_server.store.connection import Connection, StorageFull, key

SEARCH_PAGE_SIZE = 1000  # Jobs.

_SAVE = """
local job = key('job', ARGV[1])
if redis.call('EXISTS', job) == 1 and redis.call('HEXISTS', job, 'submitted') == 0 then
  redis.call('HSET', job, 'submitted', ARGV[2])
  if ARGV[3] ~= '' then
    redis.call('HSET', job, 'trial_upload', ARGV[3])
    set_value(job, 'trial_file', ARGV[4])
  end
  redis.call('HINCRBY', job, 'bytes', #ARGV[2] + get_size(ARGV[4]))
end
"""


class SubmissionStore:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._chunks = connection, ChunkStore(connection)
        self._save = connection.register_script(CHUNK_FUNCTIONS, build_staged_check(4), _SAVE)

    def save(self, job: str, spec_text: bytes, trial_file: tuple[str, bytes] | None) -> None:
        """`trial_file` is an upload's id and content. A repeat changes nothing."""
        upload, content = trial_file or ("", b"")
        compressed = content and zlib.compress(content, 1)
        # The job is queued, so its request has succeeded even if there is no room.
        with contextlib.suppress(StorageFull), self._chunks.stage([compressed]) as (stored,):
            self._save(job, spec_text, upload, stored)

    def get_spec_text(self, job: str) -> bytes | None:
        text: bytes | None = self._connection.call("hget", key("job", job), "submitted")
        return text

    def get_trial_file(self, job: str) -> bytes | None:
        compressed = self._chunks.read_field(key("job", job), "trial_file")
        return zlib.decompress(compressed) if compressed else None

    def find_trial_file(self, upload: str) -> bytes | None:
        """Return the content of an expired or deleted upload, if a job has a copy."""
        cursor = None
        while True:
            jobs, cursor = self._connection.read_index_page(key("jobs"), cursor, SEARCH_PAGE_SIZE)
            hashes = [key("job", job) for job in jobs]
            rows = self._connection.get_hash_fields(hashes, ["trial_upload"])
            for job, row in zip(jobs, rows, strict=True):
                if row and row["trial_upload"].decode() == upload:
                    return self.get_trial_file(job)
            if cursor is None:
                return None
