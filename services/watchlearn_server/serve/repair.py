"""`python -m watchlearn_server.serve.repair DATA_DIR`: continue from damaged Redis files."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from watchlearn.errors import Error, InvalidInput
from watchlearn_server.serve.private_redis import find_server, lock_data_dir, run_temporary_redis
from watchlearn_server.serve.redis_files import MANIFEST_NAME, RedisFiles
from watchlearn_server.store import Store


def repair(data_dir: Path) -> str:
    """Move the files aside, and copy back their longest readable prefix. Return a summary."""
    files = RedisFiles(data_dir)
    if not (files.directory.is_dir() or files.record_path.exists()):
        raise InvalidInput(f"{data_dir} holds no service's data")
    with lock_data_dir(data_dir):
        server = find_server(files.list_compatible_servers())
        prefix = time.strftime("redis-damaged-%Y%m%d-")
        preserved = Path(tempfile.mkdtemp(prefix=prefix, dir=data_dir))
        with tempfile.TemporaryDirectory(dir=data_dir) as directory:
            repaired = Path(directory, "redis")
            (repaired / files.aof_directory.name).mkdir(parents=True)
            _copy_readable_prefix(files, repaired / files.aof_directory.name, server)
            if files.directory.exists():
                files.directory.rename(preserved / "redis")
            repaired.rename(files.directory)
        if files.record_path.exists():
            files.record_path.rename(preserved / files.record_path.name)
        with run_temporary_redis(data_dir.absolute()) as url:
            counts = Store(url).jobs.count_resources()
    remaining = ", ".join(f"{counts[kind]:,} {kind}" for kind in ("jobs", "agents", "datasets"))
    return (
        f"The damaged files are in {preserved}. Still readable: {remaining}. "
        "`watchlearn restore BACKUP` adds what is missing."
    )


def _list_by_sequence(directory: Path, kind: str) -> list[tuple[int, Path]]:
    pattern = re.compile(rf"appendonly\.aof\.(\d+)\.{kind}\.(rdb|aof)")
    matches = ((pattern.fullmatch(path.name), path) for path in directory.glob("*"))
    return sorted((int(match[1]), path) for match, path in matches if match)


def _run_checker(server: str, tool: str, *arguments: str | Path) -> bool:
    """The server's executable is also its file checkers. It selects one by its own name."""
    command = [tool, *arguments]
    process = subprocess.run(command, executable=server, input=b"y\n", capture_output=True)
    return process.returncode == 0


def _copy_readable_prefix(files: RedisFiles, destination: Path, server: str) -> None:
    """Later commands depend on earlier ones, so nothing after the first damage is kept."""
    bases = _list_by_sequence(files.aof_directory, "base")
    if not bases or not _run_checker(server, "redis-check-rdb", bases[-1][1]):
        return
    base_sequence, base = bases[-1]
    shutil.copy(base, destination)
    manifest = f"file {base.name} seq {base_sequence} type b\n"
    record, increments = files.read_record(), _list_by_sequence(files.aof_directory, "incr")
    recorded = record.files if record and record.base_sequence == base_sequence else {}
    for sequence, path in increments:
        if recorded and path.name not in recorded and path.stat().st_mtime < base.stat().st_mtime:
            continue  # The base file includes it.
        copy = Path(shutil.copy(path, destination))
        if not _run_checker(server, "redis-check-aof", "--fix", copy):
            copy.unlink()
            break
        manifest += f"file {path.name} seq {sequence} type i\n"
        acknowledged_size = recorded[path.name].size if path.name in recorded else 0
        if copy.stat().st_size < max(path.stat().st_size, acknowledged_size):
            break
    (destination / MANIFEST_NAME).write_text(manifest)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=repair.__doc__)
    parser.add_argument("data_dir", type=Path)
    try:
        print(repair(parser.parse_args().data_dir))
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
