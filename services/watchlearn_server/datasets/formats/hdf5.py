"""HDF5: an array for each column, as in D4RL, or a group for each episode, as in robomimic."""

import contextlib
import functools
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from watchlearn.errors import Error
from watchlearn.models.datasets import Layout
from watchlearn_server.datasets.columns import get_numbers
from watchlearn_server.datasets.formats.arrays import ArrayTable, EpisodeTable
from watchlearn_server.datasets.formats.source import SourceFile
from watchlearn_server.datasets.limits import ByteBudget
from watchlearn_server.datasets.table import Array, Column, Table, create_file_error

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_EPISODE_MEMBER = re.compile(r"((?:data/)?(?:demo|ep|episode|traj|trajectory)_?\d+)/(.+)")


def matches_file(file: SourceFile) -> bool:
    return file.content.startswith(_SIGNATURE)


def open_table(file: SourceFile, layout: Layout) -> Table:
    with _translate_errors():
        arrays = list_arrays(open_file(io.BytesIO(file.content)))
    budget = ByteBudget()

    @functools.cache
    def load_path(path: str) -> Array:
        if path not in arrays or not arrays[path].shape:
            raise create_file_error(f"{path} should be an array, with an entry for each step")
        array = arrays[path]
        with _translate_errors():
            budget.reserve(max(array.nbytes, math.prod(array.chunks or ()) * array.dtype.itemsize))
            if array.dtype.hasobject and not _import_h5py().check_string_dtype(array.dtype):
                raise create_file_error(f"{path} should have one shape at every step")
            return np.asarray(array[()])

    members = {path: match for path in arrays if (match := _EPISODE_MEMBER.fullmatch(path))}
    if not members:
        columns = _create_columns(arrays)
        return ArrayTable("HDF5", columns, lambda index: load_path(columns[index].name), layout)
    groups = sorted({match[1] for match in members.values()}, key=lambda g: (get_numbers(g), g))
    columns = _create_columns({match[2]: arrays[path] for path, match in members.items()})
    columns += [
        Column(path, exclusion="outside the episodes' groups")
        for path in arrays
        if path not in members
    ]
    return EpisodeTable(
        "HDF5",
        columns,
        groups,
        lambda episode, index: load_path(f"{groups[episode]}/{columns[index].name}"),
        layout,
    )


def _import_h5py() -> Any:
    try:
        import h5py
    except ModuleNotFoundError:
        raise create_file_error(
            "reading HDF5 needs h5py; run `pip install 'watchlearn[hdf5]'` where the file is "
            "read, which is the service for an upload"
        ) from None
    return h5py


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # h5py reports a damaged file with most of the built-in types.
        raise create_file_error(f"the HDF5 file cannot be read: {error}") from None


def open_file(source: Path | io.BytesIO) -> Any:
    return _import_h5py().File(source, "r")


def list_arrays(file: Any) -> dict[str, Any]:
    """Each `h5py.Dataset` by its path, unread. A file that can refer to other files is refused."""
    h5py = _import_h5py()
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    for path, link in links.items():
        if not isinstance(path, str):
            raise create_file_error(f"its HDF5 file has a name that is not UTF-8: {path!r}")
        if not isinstance(link, h5py.HardLink):
            raise create_file_error(
                f"its HDF5 file has links, which could lead to other files; copy the data to {path}"
            )
    arrays = {path: item for path in links if isinstance(item := file[path], h5py.Dataset)}
    for path, array in arrays.items():
        if array.external or array.is_virtual:
            raise create_file_error(f"its HDF5 file keeps the data of {path} in other files")
    return arrays


def _create_columns(arrays: dict[str, Any]) -> list[Column]:
    """Camera images are left out of a group that also has low-dimensional state."""
    columns = [Column.from_path(path.split("/"), "/") for path in arrays]
    state_groups = {each.group for each in columns if arrays[each.name].ndim < 4} - {""}
    for index, column in enumerate(columns):
        if not arrays[column.name].shape:
            columns[index] = column._replace(exclusion="a single value")
        elif arrays[column.name].ndim >= 4 and column.group in state_groups:
            columns[index] = column._replace(exclusion="camera images")
    return columns
