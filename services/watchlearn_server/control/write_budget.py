"""When a named agent's next periodic checkpoint is due, so that writes follow the work done."""

import time

BYTES_PER_STEP = BYTES_PER_SECOND = 8 * 2**10
BURST_BYTES = 2 * 2**20
# Whatever the balance, a checkpoint is due after a second for each MiB of the last, within these.
DEADLINE_RANGE_SECONDS = 30, 300


class WriteBudget:
    """A token bucket of bytes. A client keeps its messages until they are in a checkpoint."""

    def __init__(self, step_count: int) -> None:
        self._balance, self._written_bytes = float(BURST_BYTES), 0
        self._written_at, self._written_step_count = time.monotonic(), step_count

    def _get_balance(self, step_count: int) -> float:
        refill_bytes = BYTES_PER_STEP * (step_count - self._written_step_count)
        refill_bytes += BYTES_PER_SECOND * int(time.monotonic() - self._written_at)
        return min(self._balance + refill_bytes, BURST_BYTES)

    def is_due(self, step_count: int) -> bool:
        shortest, longest = DEADLINE_RANGE_SECONDS
        deadline = self._written_at + min(max(self._written_bytes / 2**20, shortest), longest)
        return self._get_balance(step_count) > 0 or time.monotonic() > deadline

    def record_write(self, byte_count: int, step_count: int) -> None:
        self._balance = max(self._get_balance(step_count), 0) - byte_count
        self._written_bytes, self._written_at = byte_count, time.monotonic()
        self._written_step_count = step_count
