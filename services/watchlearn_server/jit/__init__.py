"""Everything that knows about Numba, so that the algorithms need not."""

from watchlearn_server.jit.binding import (
    bind,
    inline,
    inline_view,
    jit_struct,
    jitable,
    overridable,
)
from watchlearn_server.jit.callbacks import PythonCallback
from watchlearn_server.jit.matrix_view import matrix_view
from watchlearn_server.jit.records import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    Record,
    RecordArray,
    allocate_aligned,
    copy_into,
    stored_as,
)
from watchlearn_server.jit.rng import Generator, derive_seed

__all__ = [
    "Array",
    "BoolArray",
    "FloatArray",
    "Generator",
    "IntArray",
    "PythonCallback",
    "Record",
    "RecordArray",
    "allocate_aligned",
    "bind",
    "copy_into",
    "derive_seed",
    "inline",
    "inline_view",
    "jit_struct",
    "jitable",
    "matrix_view",
    "overridable",
    "stored_as",
]
