"""A backup of all user data, as one zip file that works with any Redis or Valkey.

Each job, agent, dataset and study is one member: its values end to end, with their lengths in the
manifest. It is streamed from an atomic snapshot, so the service can keep running.
"""

import itertools
import json
import os
import secrets
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from watchlearn.errors import Conflict, InvalidInput
from watchlearn_server.store.chunks import ChunkStore, CorruptChunk, Pin, is_chunked_field
from watchlearn_server.store.connection import FORMAT_VERSION, Connection, key

BACKUP_VERSION = 1
# For each index: the prefix and the Redis type of every key that belongs to one member.
KEY_TYPES = {
    "jobs": {"job": "hash", "inputs": "hash"},
    "agents": {
        "agent": "hash",
        "versions": "hash",
        "pages": "hash",
        "streams": "hash",
        "history": "list",
    },
    "datasets": {"dataset": "hash", "chunks": "list", "discarded": "hash", "pieces": "hash"},
    "bandits": {"bandit": "hash"},
    "studies": {"study": "hash", "players": "hash"},
}
_LEASE_FIELDS = (b"owner", b"held_until")
# For each key prefix: its values, each as a series of parts. A hash's fields and values alternate.
type KeyValues = dict[str, Iterable[Iterable[bytes]]]


class BackupSummary(NamedTuple):
    copied: dict[str, int]
    skipped: list[str]


def back_up(connection: Connection, file: Path) -> BackupSummary:
    if file.exists():
        raise Conflict(f"{file} exists, and a backup never overwrites; name another file")
    partial = file.with_name(f"{file.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch(mode=0o600)
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            entries = list(_archive_resources(connection, archive))
            sequence = int(connection.call("get", key("tick")) or 0)
            versions = {"backup_version": BACKUP_VERSION, "format_version": FORMAT_VERSION}
            archive.writestr(
                "manifest.json", json.dumps(versions | {"tick": sequence, "entries": entries})
            )
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(file)
    except OSError as error:
        raise InvalidInput(f"cannot write {file}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
    kinds = [entry["kind"] for entry in entries]
    return BackupSummary({kind: kinds.count(kind) for kind in [*KEY_TYPES, "tokens"]}, [])


def _archive_resources(
    connection: Connection, archive: zipfile.ZipFile
) -> Iterator[dict[str, Any]]:
    """Yield the manifest's entries. An unfinished job restarts, so its agents are left out."""
    chunks, jobs_with_agents = ChunkStore(connection), {"upload"}
    for kind, key_types in KEY_TYPES.items():
        for name in map(bytes.decode, connection.call("zrange", key(kind), 0, -1)):
            if kind == "agents" and "/" in name and name.partition("/")[0] not in jobs_with_agents:
                continue
            keys = [key(prefix, name) for prefix in key_types]
            with chunks.open_pin() as pin:
                contents = pin.take_snapshot(keys)
                if not (fields := dict(itertools.batched(contents[0], 2, strict=True))):
                    continue
                values: KeyValues = {
                    prefix: _iterate_values(connection, pin, prefix, name, content)
                    for prefix, content in zip(key_types, contents, strict=True)
                }
                try:
                    entry = _archive_resource(archive, kind, name, values)
                except CorruptChunk as error:
                    raise Conflict(f"cannot back up {kind}/{name}: {error}") from None
            if kind == "jobs" and b"ended" in fields:
                jobs_with_agents.add(name)
            # Lists are read after the snapshot, so they are whole only if nothing deleted them.
            if connection.call("hget", keys[0], "created") == fields.get(b"created"):
                yield entry
    for name, digest in connection.call("hgetall", key("token-names")).items():
        if info := connection.call("hget", key("tokens"), digest):
            token: KeyValues = {"token-names": [[name], [digest]], "tokens": [[digest], [info]]}
            yield _archive_resource(archive, "tokens", name.decode(), token)


def _iterate_values(
    connection: Connection, pin: Pin, prefix: str, name: str, content: int | list[bytes]
) -> Iterator[Iterable[bytes]]:
    """`content` is from a snapshot: a list's length, or a hash's fields and values."""
    if isinstance(content, int):
        elements = connection.iterate_list(key(prefix, name), 0, content)
        yield from ([element] for element in elements)
        return
    for field, stored in itertools.batched(content, 2, strict=True):
        if not (prefix == "agent" and field in _LEASE_FIELDS):
            yield [field]
            yield pin.iterate_content(stored) if is_chunked_field(prefix, field) else [stored]


def _archive_resource(
    archive: zipfile.ZipFile, kind: str, name: str, keys: KeyValues
) -> dict[str, Any]:
    member = str(len(archive.filelist))
    with archive.open(member, "w", force_zip64=True) as output:
        lengths = {
            prefix: [sum(map(output.write, parts)) for parts in values]
            for prefix, values in keys.items()
        }
    return {"kind": kind, "name": name, "member": member, "lengths": lengths}
