"""A LeRobot dataset's directory, zipped: meta/info.json, and Parquet files under data/.

Version 2 has a file for each episode, and version 3 has many episodes in a file. Both have a row
for each frame. Video features are in separate files, which are not read.
"""

import re

from pydantic import BaseModel, ValidationError

from watchlearn.models.datasets import Layout
from watchlearn_server.datasets.cells import Series
from watchlearn_server.datasets.columns import get_numbers
from watchlearn_server.datasets.formats.parquet import ParquetTable
from watchlearn_server.datasets.formats.source import ARCHIVE_ERRORS, SourceFile
from watchlearn_server.datasets.table import Array, Column, Table, create_file_error

_INFO_PATH = "meta/info.json"
_EXCLUSIONS = {
    "video": "video is not read",
    "image": "camera images are not read",
    "string": "text",
}


class Feature(BaseModel):
    dtype: str = ""


class Info(BaseModel):
    codebase_version: str = "v2.0"
    total_frames: int | None = None
    features: dict[str, Feature] = {}


def _find_info_files(file: SourceFile) -> list[str]:
    return [name for name in file.member_names if f"/{name}".endswith(f"/{_INFO_PATH}")]


def matches_file(file: SourceFile) -> bool:
    return bool(_find_info_files(file))


def open_table(file: SourceFile, layout: Layout) -> Table:
    info_name, *others = _find_info_files(file)
    if others:
        raise create_file_error("it holds several LeRobot datasets; give one dataset's directory")
    data_file = re.compile(re.escape(info_name.removesuffix(_INFO_PATH)) + r"data/.+\.parquet")
    names = sorted(filter(data_file.fullmatch, file.member_names), key=get_numbers)
    archive = file.open_archive()
    try:
        info = Info.model_validate_json(archive.read(info_name))
        contents = {name: archive.read(name) for name in names}
    except (ValidationError, *ARCHIVE_ERRORS) as error:
        raise create_file_error(f"the LeRobot dataset cannot be read: {error}") from None
    if not re.match(r"v?[23]\.", info.codebase_version):
        raise create_file_error(
            f"its codebase_version is {info.codebase_version}; convert it to LeRobot v2 or v3"
        )
    if not contents:
        raise create_file_error("the LeRobot dataset has no Parquet files under data/")
    return LeRobotTable(info, contents)


class LeRobotTable(ParquetTable):
    def __init__(self, info: Info, contents: dict[str, bytes]) -> None:
        super().__init__(f"LeRobot {info.codebase_version}", contents)
        self.has_unique_ids = True
        self._stored_column_count = len(self.columns)
        exclusions = {
            name: _EXCLUSIONS[feature.dtype]
            for name, feature in info.features.items()
            if feature.dtype in _EXCLUSIONS
        }
        for index, column in enumerate(self.columns):
            if column.root in exclusions:
                self.exclude_column(index, exclusions[column.root])
            elif column.name == "next.done":
                self.exclude_column(index, "episode_index defines the episodes")
        stored = {column.root for column in self.columns}
        self.columns += [
            Column(name, exclusion=reason)
            for name, reason in exclusions.items()
            if name not in stored
        ]
        if info.total_frames not in (None, self.row_count):
            self.notes.append(
                f"{_INFO_PATH} lists {info.total_frames:,} frames, "
                f"but the files under data/ have {self.row_count:,}."
            )

    def _check_stored(self, index: int) -> None:
        if index >= self._stored_column_count:
            column = self.columns[index]
            raise create_file_error(f"{column.name} cannot be used: {column.exclusion}")

    def get_cells(self, index: int) -> Series:
        self._check_stored(index)
        return super().get_cells(index)

    def read_numbers(self, index: int) -> Array:
        self._check_stored(index)
        return super().read_numbers(index)
