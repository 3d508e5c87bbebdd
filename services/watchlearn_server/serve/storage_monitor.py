"""A thread that records what the private Redis has acknowledged, and keeps room on its disk."""

import contextlib
import logging
import os
import threading
from typing import Self

from watchlearn.errors import Error
from watchlearn_server.serve.redis_files import RedisFiles
from watchlearn_server.store.connection import Connection
from watchlearn_server.store.disk import DiskUsage

INTERVAL_SECONDS = 0.25
MAX_RESERVE_BYTES = 16 * 2**20

logger = logging.getLogger(__name__)


class StorageMonitor:
    def __init__(self, files: RedisFiles, url: str) -> None:
        self._files, self._connection = files, Connection(url)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run_forever, daemon=True)
        self._was_damaged = self._was_disk_full = False
        self._peak_dataset_bytes = 0  # Since the last rewrite that this monitor started.

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _run_forever(self) -> None:
        while not self._stopped.wait(INTERVAL_SECONDS):
            for task in self.adjust_reserve, self._record_acknowledged, self._reclaim_disk_space:
                with contextlib.suppress(Error, OSError):  # Redis is down, or replacing its files.
                    task()

    def adjust_reserve(self) -> None:
        """Keep a file that is deleted when the disk fills, so that Redis can still log deletes."""
        disk, path = DiskUsage.measure(self._files.data_dir), self._files.data_dir / "reserve"
        if disk.free < disk.margin // 4:
            path.unlink(missing_ok=True)
        elif disk.free > 2 * disk.margin and not path.exists():
            path.write_bytes(os.urandom(min(MAX_RESERVE_BYTES, disk.margin // 4)))

    def _record_acknowledged(self) -> None:
        damage = self._files.find_damage()
        state = None if damage else self._files.measure()
        self._connection.call("ping")  # Redis replies only after it has synced what `state` counts.
        if state and state != self._files.read_record():
            self._files.write_record(state)
        # One observation could be a rewrite that replaced the files between two reads.
        if damage and self._was_damaged and self._connection.start_rewrite():
            logger.error("Redis's files are damaged: %s; rewriting them from its memory", damage)
        self._was_damaged = damage is not None

    def _reclaim_disk_space(self) -> None:
        disk, info = DiskUsage.measure(self._files.directory), self._connection.call("info")
        stored_bytes = info["used_memory"]
        is_full = not disk.has_room_for_new_work(stored_bytes)
        if is_full != self._was_disk_full:
            state = "is nearly full, so new work is refused" if is_full else "has room again"
            message = "the disk of %s %s: %d MiB are free"
            logger.warning(message, self._files.data_dir, state, disk.free // 2**20)
        self._was_disk_full = is_full
        file_bytes, dataset_bytes = info.get("aof_current_size", 0), info["used_memory_dataset"]
        self._peak_dataset_bytes = max(self._peak_dataset_bytes, dataset_bytes)
        # A rewrite that fills the disk would make Redis exit at its next write.
        can_rewrite = disk.free > min(file_bytes, dataset_bytes) + disk.margin // 16
        self._connection.call("config_set", "auto-aof-rewrite-percentage", 100 * can_rewrite)
        appended_bytes = file_bytes - info.get("aof_base_size", 0)
        obsolete_bytes = max(appended_bytes, self._peak_dataset_bytes - dataset_bytes)
        is_nearly_full = not disk.has_room_for_new_work(stored_bytes, disk.margin // 2)
        is_worthwhile = is_nearly_full and obsolete_bytes > disk.margin // 16
        if can_rewrite and is_worthwhile and self._connection.start_rewrite():
            self._peak_dataset_bytes = dataset_bytes
