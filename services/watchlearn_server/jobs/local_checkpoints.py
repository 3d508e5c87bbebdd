"""The checkpoint of one shard of an in-process run, as an SQLite database of pages."""

import contextlib
import itertools
import operator
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

CHUNK_BYTES = 2**24  # SQLite limits a value to 1 GB, and a page has no size limit.


class CheckpointFile:
    """Each `save_pages` is one transaction, so a killed process leaves a complete checkpoint."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def exists(self) -> bool:
        return self._path.exists()

    def load_pages(self) -> dict[str, bytes]:
        """Return the latest version of every page."""
        if not self.exists():
            return {}
        with self._open_transaction() as database:
            rows = database.execute("SELECT name, content FROM chunks ORDER BY name, start")
            return {
                name: b"".join(content for _, content in chunks)
                for name, chunks in itertools.groupby(rows, operator.itemgetter(0))
            }

    def save_pages(self, changed_pages: Mapping[str, bytes]) -> None:
        with self._open_transaction() as database:
            for name, content in changed_pages.items():
                database.execute("DELETE FROM chunks WHERE name = ?", [name])
                for start in range(0, max(len(content), 1), CHUNK_BYTES):
                    chunk = content[start : start + CHUNK_BYTES]
                    database.execute("INSERT INTO chunks VALUES (?, ?, ?)", [name, start, chunk])

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with (
            contextlib.closing(sqlite3.connect(self._path, autocommit=False)) as database,
            database,
        ):
            database.execute(
                "CREATE TABLE IF NOT EXISTS chunks "
                "(name TEXT, start INTEGER, content BLOB, PRIMARY KEY (name, start))"
            )
            yield database
