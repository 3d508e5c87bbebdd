"""A file's content, after gzip decompression."""

import gzip
import io
import zipfile
import zlib

from watchlearn_server import sheets
from watchlearn_server.datasets.limits import ByteBudget
from watchlearn_server.datasets.table import FILE_FIELD, create_file_error

# What reading a damaged or encrypted member of a zip file raises.
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_CHUNK_BYTES = 2**22


class SourceFile:
    def __init__(self, content: bytes) -> None:
        self.content = _decompress_gzip(content) if content.startswith(b"\x1f\x8b") else content
        self.is_archive = sheets.is_archive(self.content)
        self.member_names = self.open_archive().namelist() if self.is_archive else []

    def open_archive(self) -> zipfile.ZipFile:
        return sheets.open_archive(self.content, FILE_FIELD)


def _decompress_gzip(content: bytes) -> bytes:
    """The size is checked in a first pass, so a file past the limit allocates nothing."""
    budget = ByteBudget()
    try:
        with gzip.open(io.BytesIO(content)) as file:
            while chunk := file.read(_CHUNK_BYTES):
                budget.reserve(len(chunk))
            size = file.tell()
            file.seek(0)
            return file.read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise create_file_error(f"the gzip file is damaged: {error}") from None
