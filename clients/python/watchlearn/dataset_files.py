"""Reads a dataset from the local file system, as the bytes that are uploaded."""

from __future__ import annotations

import io
import logging
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from watchlearn.errors import InvalidInput
from watchlearn.models.datasets import ImportReport
from watchlearn.paths import read_file


def read_dataset_file(path: str | os.PathLike[str]) -> bytes:
    """A file as it is, or a Minari or LeRobot dataset's directory as a reproducible zip file.

    Of a LeRobot dataset, only meta/info.json and the Parquet files are packed, and no videos.
    """
    directory = Path(path)
    if not directory.is_dir():
        return read_file(path)
    lerobot_info = directory / "meta" / "info.json"
    if lerobot_info.is_file():
        return _pack_files(directory, [lerobot_info, *directory.glob("data/**/*.parquet")])
    for root in directory / "data", directory:
        if (root / "metadata.json").is_file():
            return _pack_files(root, filter(Path.is_file, root.rglob("*")))
    raise InvalidInput(
        f"{path} is a directory, but has neither LeRobot's meta/info.json "
        "nor Minari's data/metadata.json; name a file"
    )


def _pack_files(root: Path, files: Iterable[Path]) -> bytes:
    """With fixed timestamps and order, so that the same dataset gets the same name each time."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for file in sorted(files):
            entry = zipfile.ZipInfo(file.relative_to(root).as_posix())
            archive.writestr(entry, read_file(file), zipfile.ZIP_DEFLATED, compresslevel=1)
    return content.getvalue()


def log_import_report(file: str | os.PathLike[str], report: ImportReport | None) -> None:
    """As a warning, which Python prints by default, if a column was left out or there is a note."""
    if report is not None:
        level = logging.WARNING if report.unused_columns or report.notes else logging.INFO
        lines = "\n  ".join(report.format_lines())
        logging.getLogger("watchlearn").log(level, "Read %s\n  %s", os.fspath(file), lines)
