"""Size limits of a dataset, and of what its file expands to."""

from watchlearn.errors import LimitExceeded
from watchlearn_server.sheets import MAX_UNPACKED_BYTES

MAX_DATASET_BYTES = 480 * 2**20  # The gateway holds a few copies of it while it reads the file.
MAX_BYTES_PER_COLUMN = 16 * 2**10  # One-hot rows of Discrete(4096).
MAX_EXPANDED_BYTES = 32 * 2**20  # A dataset up to this size may have any number per column.


def check_dataset_size(byte_count: int) -> None:
    if byte_count > MAX_DATASET_BYTES:
        raise LimitExceeded(
            f"a dataset may take {MAX_DATASET_BYTES // 2**20} MiB at most; split it"
        )


def check_expansion(step_count: int, column_count: int, row_bytes: int) -> None:
    """Refuses a file that is tiny beside its one-hot rows."""
    byte_count = step_count * row_bytes
    if row_bytes > MAX_BYTES_PER_COLUMN * column_count and byte_count > MAX_EXPANDED_BYTES:
        raise LimitExceeded(
            f"as one-hot rows of {row_bytes:,} bytes, its observations would take "
            f"{byte_count // 2**20:,} MiB; leave out `spaces`, so that their indices are stored"
        )


class ByteBudget:
    """Bounds what one compressed file expands to, before the memory is allocated."""

    def __init__(self) -> None:
        self._remaining_bytes = MAX_UNPACKED_BYTES

    def reserve(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise LimitExceeded("the file unpacks to more than 1 GiB; split it")
