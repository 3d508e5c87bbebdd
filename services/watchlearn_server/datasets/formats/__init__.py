"""File formats. To add one, write a module that implements `Format`, and list it in `FORMATS`."""

import re
from typing import Protocol

from watchlearn.models.datasets import Layout
from watchlearn_server.datasets.formats import (
    delimited,
    hdf5,
    json_lines,
    lerobot,
    minari,
    npz,
    parquet,
    rllib,
    xlsx,
)
from watchlearn_server.datasets.formats.source import SourceFile
from watchlearn_server.datasets.table import Table, create_file_error


class Format(Protocol):
    def matches_file(self, file: SourceFile) -> bool:
        """Whether the content is in this format."""

    def open_table(self, file: SourceFile, layout: Layout) -> Table: ...


# The first match reads the file. CSV has no signature, so it comes last.
FORMATS: list[Format] = [lerobot, minari, npz, xlsx, parquet, hdf5, rllib, json_lines, delimited]

_UNSUPPORTED_SIGNATURES = {
    rb"\x80": "it is a pickle, which could run any code; save it as NPZ, or as CSV",
    rb"\x93NUMPY": "it is a single NumPy array; save observations and actions with numpy.savez",
    rb"ARROW1|\xff{4}": "it is an Arrow file; save it as Parquet",
    rb"\xd0\xcf\x11\xe0": "it is an xls or an encrypted workbook; save it as plain xlsx",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "it is compressed, but not with gzip; decompress it",
    rb"(?s).{257}ustar[\0 ]": "it is a tar archive; extract it",
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
}


def open_table(content: bytes, layout: Layout) -> Table:
    file = SourceFile(content)
    for signature, message in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, file.content):
            raise create_file_error(message)
    for file_format in FORMATS:
        if file_format.matches_file(file):
            return file_format.open_table(file, layout)
    raise create_file_error(
        "it is a zip file, but not NPZ, xlsx, or a Minari or LeRobot dataset; extract it"
    )
