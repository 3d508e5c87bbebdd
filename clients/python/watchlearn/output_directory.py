"""Selecting and writing an output directory without overwriting any existing file."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from watchlearn.errors import InvalidInput
from watchlearn.paths import AGENTS_DIRECTORY, generate_id

RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
STATE_DIRECTORY = "watchlearn-resume"  # It exists from the start of a run until its result does.

_FIGURES = (
    "appendix behaviour cartpole curves foraging map models paper rewards scores search social "
    "trust"
)
_TABLES = (
    "cells claims comparisons conditions curves episodes fits humans runs scores search steps tests"
)
OUTPUT_NAMES = frozenset(
    [AGENTS_DIRECTORY, RESULT_FILE, REPORT_FILE, "spec.yaml", "resolved-spec.yaml"]
    + [f"{figure}.{suffix}" for figure in _FIGURES.split() for suffix in ("svg", "png")]
    + [f"{table}.csv" for table in _TABLES.split()]
)


@contextlib.contextmanager
def translate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"cannot write to {path}: {error.strerror}") from None


def create_directory(directory: Path) -> Path:
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def select_directory(directory: Path) -> Path:
    """Create `directory`, or a new subdirectory if it has a file that a run would write."""
    is_occupied = _has_output(directory) or os.path.lexists(directory / STATE_DIRECTORY)
    return create_directory(directory / generate_id() if is_occupied else directory).absolute()


def claim_directory(directory: Path) -> Path:
    """As `select_directory`, but exclusively: the caller owns the `STATE_DIRECTORY` inside."""
    state_directory = create_directory(directory) / STATE_DIRECTORY
    with translate_write_errors(directory), contextlib.suppress(FileExistsError):
        state_directory.mkdir()
        # Checked after mkdir, because a run writes its result before it removes its state.
        if not _has_output(directory):
            return directory.absolute()
        state_directory.rmdir()
    return claim_directory(directory / generate_id())


def _has_output(directory: Path) -> bool:
    return any(os.path.lexists(directory / name) for name in OUTPUT_NAMES)


def write_new_files(files: Mapping[str, bytes], directory: Path) -> Path:
    """Write `files` into `directory`, and return the directory that has them.

    It is a new subdirectory if one of the names exists with other content, or if `directory`
    belongs to an unfinished run.
    """
    create_directory(directory)
    with translate_write_errors(directory):
        if not os.path.lexists(directory / STATE_DIRECTORY) and _create_files(files, directory):
            return directory
    return write_new_files(files, directory / generate_id())


def _create_files(files: Mapping[str, bytes], directory: Path) -> bool:
    """Create all the missing files, or none. Return whether `directory` now has all of `files`."""
    with contextlib.ExitStack() as rollback:
        for name, content in sorted(files.items()):
            path = directory / name
            try:
                with path.open("xb") as file:
                    rollback.callback(path.unlink)
                    file.write(content)
            except FileExistsError:
                if not _has_content(path, content):
                    return False
        rollback.pop_all()
    return True


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
