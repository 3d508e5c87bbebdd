"""The free space of the disk that a Redis on this machine writes to."""

import shutil
from pathlib import Path
from typing import NamedTuple

MAX_MARGIN_BYTES = 256 * 2**20


class DiskUsage(NamedTuple):
    total: int
    free: int

    @staticmethod
    def measure(directory: Path) -> DiskUsage:
        total, _, free = shutil.disk_usage(directory)
        return DiskUsage(total, free)

    @property
    def margin(self) -> int:
        """New work leaves this much free. Running work may use half; the rest is for deletes."""
        return min(MAX_MARGIN_BYTES, self.total // 8)

    def has_room_for_new_work(self, stored_bytes: int, extra_bytes: int = 0) -> bool:
        """Deleting frees space only by rewriting the append-only file, which needs a full copy."""
        return self.free >= stored_bytes + 2 * extra_bytes + self.margin

    def has_room_for_write(self, byte_count: int) -> bool:
        return self.free >= byte_count + self.margin // 2
