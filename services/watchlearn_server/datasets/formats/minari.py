"""A Minari dataset's directory, zipped.

Minari would build the environment that the metadata names, and HDF5 can refer to any file. So
Minari gets a copy whose metadata has only the spaces, after the HDF5 file has been checked.
"""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from watchlearn.errors import Error
from watchlearn.models.datasets import Layout
from watchlearn.models.spaces import Spaces, as_spaces
from watchlearn_server.datasets.formats import hdf5
from watchlearn_server.datasets.formats.arrays import EpisodeTable
from watchlearn_server.datasets.formats.source import SourceFile
from watchlearn_server.datasets.limits import check_dataset_size
from watchlearn_server.datasets.table import FILE_FIELD, Array, Column, Table, create_file_error

_SAFE_METADATA_KEYS = (
    "observation_space",
    "action_space",
    "data_format",
    "total_episodes",
    "total_steps",
    "jpeg_encoding",
)
_DATA_FILE = re.compile(r"main_data\.hdf5|\d+/[\w-]+\.(arrow|parquet|json)")
_COLUMNS = [Column("observations"), Column("actions"), Column("rewards")]


def matches_file(file: SourceFile) -> bool:
    return any(Path(name).name == "metadata.json" for name in file.member_names)


def open_table(file: SourceFile, layout: Layout) -> Table:
    from minari.dataset.minari_storage import MinariStorage

    try:
        with tempfile.TemporaryDirectory() as directory:
            _extract_dataset(file.open_archive(), Path(directory))
            storage = MinariStorage.read(directory)
            spaces = as_spaces(
                storage.observation_space, storage.action_space, FILE_FIELD, layout.bins
            )
            check_dataset_size(storage.total_steps * spaces.row_bytes)
            episodes = list(_read_episodes(storage, spaces))
    except Error:
        raise
    except Exception as error:  # Minari asserts, and each of its back ends has errors of its own.
        raise create_file_error(f"Minari cannot read it: {type(error).__name__}: {error}") from None
    names = [f"episode {number:,}" for number in range(1, len(episodes) + 1)]
    table = EpisodeTable("Minari", _COLUMNS, names, lambda i, column: episodes[i][column], layout)
    table.spaces = spaces
    return table


def _extract_dataset(archive: zipfile.ZipFile, directory: Path) -> None:
    names = [name for name in archive.namelist() if Path(name).name == "metadata.json"]
    first, *others = [name for name in names if not Path(name).parent.name.isdigit()]
    if others:
        raise create_file_error("it holds several Minari datasets; give one dataset's directory")
    metadata, prefix = json.loads(archive.read(first)), first.removesuffix("metadata.json")
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise create_file_error(
            "its metadata has no spaces, and no environment named in a file is built"
        )
    safe_metadata = {key: metadata[key] for key in _SAFE_METADATA_KEYS if key in metadata}
    (directory / "metadata.json").write_text(json.dumps({"data_format": "hdf5"} | safe_metadata))
    for name in archive.namelist():
        if name.startswith(prefix) and _DATA_FILE.fullmatch(path := name.removeprefix(prefix)):
            (directory / path).parent.mkdir(exist_ok=True)
            with archive.open(name) as source, (directory / path).open("wb") as target:
                shutil.copyfileobj(source, target)
    if (directory / "main_data.hdf5").exists():
        with hdf5.open_file(directory / "main_data.hdf5") as file:
            check_dataset_size(sum(each.nbytes for each in hdf5.list_arrays(file).values()) // 4)


def _read_episodes(storage: Any, spaces: Spaces) -> Iterator[tuple[Array, Array, Array]]:
    byte_count = 0
    for episode in storage.get_episodes(range(storage.total_episodes)):
        observations = leaf = episode["observations"]
        while isinstance(leaf, dict | tuple):
            leaf = next(iter(leaf.values() if isinstance(leaf, dict) else leaf))
        rows = spaces.observation.encode(observations, (len(leaf),)).astype(spaces.storage)
        byte_count += rows.nbytes
        check_dataset_size(byte_count)
        yield rows, np.asarray(episode["actions"]), np.asarray(episode["rewards"])
