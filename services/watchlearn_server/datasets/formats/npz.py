"""NumPy's NPZ: an array for each column."""

import functools
import io
import tokenize
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from watchlearn import spec_files
from watchlearn.models.base import parse
from watchlearn.models.datasets import Layout
from watchlearn.models.spaces import Spaces
from watchlearn_server.datasets.formats.arrays import ArrayTable
from watchlearn_server.datasets.formats.source import ARCHIVE_ERRORS, SourceFile
from watchlearn_server.datasets.table import Array, Column, Table, create_file_error

_METADATA_NAMES = ("spaces", "input_names")  # As `record` and the NPZ download write them.


def matches_file(file: SourceFile) -> bool:
    return any(name.endswith(".npy") for name in file.member_names)


def open_table(file: SourceFile, layout: Layout) -> Table:
    archive = np.load(io.BytesIO(file.content), allow_pickle=False)
    load = functools.partial(_load_array, archive)
    names = [name for name in archive.files if name not in _METADATA_NAMES]
    columns = [Column.from_path(name.split("/"), "/") for name in names]
    table = ArrayTable("NPZ", columns, lambda index: load(names[index]), layout)
    if "spaces" in archive.files:
        fields = spec_files.decode(str(load("spaces")).encode(), is_json=True)
        table.spaces = parse(TypeAdapter(Spaces), fields, "spaces")
    if "input_names" in archive.files:
        table.observation_names = [str(name) for name in load("input_names").flat]
    return table


def _load_array(archive: Any, name: str) -> Array:
    try:
        return np.asarray(archive[name])
    except (ValueError, MemoryError, tokenize.TokenError, *ARCHIVE_ERRORS) as error:
        is_pickled = "allow_pickle" in str(error)
        reason = "it is pickled, which could run any code; save plain numbers"
        raise create_file_error(
            f"{name} cannot be read: {reason if is_pickled else error}"
        ) from None
