"""Demonstrations on a service."""

from __future__ import annotations

import os
from collections.abc import Iterator, MutableSequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from watchlearn.dataset_files import log_import_report, read_dataset_file
from watchlearn.models.base import parse
from watchlearn.models.datasets import (
    DatasetDetails,
    DatasetInfo,
    DatasetSummary,
    Layout,
)
from watchlearn.models.resources import Page
from watchlearn.models.spaces import as_spaces
from watchlearn.models.teachers import DatasetTeacher, TeacherSpec
from watchlearn.transport import Transport, build_path, iterate_pages, write_file

if TYPE_CHECKING:
    from watchlearn.control import Demonstrator


class Datasets:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def upload(
        self,
        file: str | os.PathLike[str],
        name: str | None = None,
        *,
        observation_space: Any = None,
        action_space: Any = None,
        **layout: Any,
    ) -> DatasetDetails:
        """Store a CSV, xlsx, Parquet, JSON, NPZ or HDF5 file, or a Minari or LeRobot directory.

        `layout` takes `columns`, `gap` and `bins`. Unless given, the name comes from the content.
        """
        if observation_space is not None or action_space is not None:
            layout["spaces"] = as_spaces(observation_space, action_space, bins=layout.get("bins"))
        options = parse(TypeAdapter(Layout), layout)
        spaces = options.spaces and options.spaces.model_dump_json(exclude_none=True)
        query = {"name": name, "gap": options.gap, "bins": options.bins, "spaces": spaces}
        params = {k: v for k, v in (query | dict(options.columns)).items() if v is not None}
        response = self._transport.request(
            "POST", build_path("datasets"), not name, params=params, content=read_dataset_file(file)
        )
        details = DatasetDetails.model_validate_json(response)
        log_import_report(file, details.import_report)
        return details

    def upload_files_of(self, teachers: MutableSequence[TeacherSpec], bins: Any = None) -> None:
        """Each teacher that names a path is replaced by one that names its upload."""
        for index, teacher in enumerate(teachers):
            if isinstance(teacher, DatasetTeacher) and teacher.path:
                layout: dict[str, Any] = dict(teacher.layout) | {"bins": teacher.bins or bins}
                stored = self.upload(teacher.path, **layout)
                teachers[index] = DatasetTeacher(
                    id=stored.id, **teacher.model_dump(include={"noise", "group_by"})
                )

    def demonstrate(
        self, dataset: str, observation_space: Any, action_space: Any, bins: Any = None
    ) -> Demonstrator:
        """Add episodes to a dataset, which is made if it is new. Live watchers see each step."""
        from watchlearn.control import Demonstrator

        spaces = as_spaces(observation_space, action_space, bins=bins)
        return Demonstrator(self._transport, dataset, spaces)

    def get(self, dataset: str) -> DatasetSummary:
        response = self._transport.request("GET", build_path("datasets", dataset))
        return DatasetSummary.model_validate_json(response)

    def list(self, page_size: int = 100) -> Iterator[DatasetInfo]:
        """All of them, newest first."""
        return iterate_pages(
            self._transport, build_path("datasets"), Page[DatasetInfo], limit=page_size
        )

    def download(self, dataset: str, file: str | os.PathLike[str]) -> Path:
        """Write it as CSV, or as NPZ if the file's name ends so."""
        extension = "npz" if Path(file).suffix.lower() == ".npz" else "csv"
        return write_file(
            self._transport.request("GET", build_path("datasets", dataset, extension)), file
        )

    def delete(self, dataset: str) -> None:
        self._transport.request("DELETE", build_path("datasets", dataset))
