"""The bytes of checkpoints and agent files: safetensors, and sparse ring pages."""

import threading
import time

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import watchlearn
from watchlearn_server.serialization.arrays import decode_arrays, encode_arrays
from watchlearn_server.serialization.checkpoints import Checkpoint, capture_state, restore_state
from watchlearn_server.serialization.safetensors_format import decode_file, encode_file
from watchlearn_server.state_tree import Ring

ARRAYS = numpy_strategies.arrays(
    st.sampled_from(["?", "u1", "i1", "u2", "i4", ">i4", "i8", "u8", "f2", "f4", ">f8", "f8"]),
    numpy_strategies.array_shapes(min_dims=0, min_side=0),
)
FILE = encode_arrays({"a": np.arange(3), "b": np.arange(3)})
WIDTH = 2000  # A page has 32 rows.


def describe_arrays(arrays):
    return {
        name: (array.dtype.name, array.shape, array.astype(array.dtype.name).tobytes())
        for name, array in arrays.items()
    }


@settings(max_examples=50)
@given(st.dictionaries(st.text(max_size=5), ARRAYS, max_size=4))
def test_files_are_interchangeable_with_those_of_the_safetensors_library(arrays):
    transposed = {name: array.T for name, array in arrays.items()}
    loaded = safetensors.numpy.load(encode_file(transposed))
    assert describe_arrays(loaded) == describe_arrays(transposed)
    decoded = decode_file(safetensors.numpy.save(arrays, metadata={"key": "value"}))
    assert describe_arrays(decoded) == describe_arrays(arrays)
    assert all(array.flags.writeable and array.flags.aligned for array in decoded.values())


@pytest.mark.parametrize(
    "file",
    [
        b"",
        FILE[:-1],
        FILE + b"\0",
        FILE.replace(b"[24,48]", b"[0, 24]"),
        FILE.replace(b"[3]", b"[4]"),
        FILE.replace(b"[3]", b'"3"'),
        FILE.replace(b"I64", b"O64"),
        (2).to_bytes(8, "little") + b"[]",
        (100_000).to_bytes(8, "little") + b"[" * 100_000,
    ],
    ids=len,
)
def test_an_inconsistent_file_is_refused(file):
    with pytest.raises(watchlearn.InvalidInput, match="not a watchlearn file"):
        decode_arrays(file)


@pytest.mark.parametrize("is_encoding", [True, False])
def test_other_threads_run_while_a_large_file_is_copied(is_encoding):
    arrays = {"weights": np.ones(2**25)}
    function, argument = (
        (encode_file, arrays) if is_encoding else (decode_file, encode_file(arrays))
    )
    thread = threading.Thread(target=function, args=[argument])
    cpu_times = [time.process_time()]  # Unlike wall time, it does not depend on the machine's load.
    thread.start()
    while thread.is_alive():
        cpu_times.append(time.process_time())
        time.sleep(0.001)
    cpu_times.append(time.process_time())
    assert np.diff(cpu_times).max() < 0.7 * (cpu_times[-1] - cpu_times[0])


def create_ring(capacity, fill_value=0):
    column = np.full((capacity, WIDTH), fill_value, np.float32)
    return Ring(np.zeros(1, np.int64), {"observations": column})


def append_rows(ring, rows):
    column = ring.columns["observations"]
    for row in rows:
        column[ring.rows_written[0] % len(column)] = row
        ring.rows_written[0] += 1


def list_rows(ring):
    """The bytes of its rows, oldest first."""
    column, rows_written = ring.columns["observations"], int(ring.rows_written[0])
    positions = range(max(rows_written - len(column), 0), rows_written)
    return [column[position % len(column)].tobytes() for position in positions]


@settings(max_examples=40)
@given(
    capacities=st.lists(st.sampled_from([1, 31, 64, 100]), min_size=2, max_size=2),
    batches=st.lists(
        st.tuples(st.integers(0, 90), st.sampled_from([0, 0.001, 0.01, 1])), min_size=1, max_size=4
    ),
)
def test_sparse_and_dense_pages_restore_the_newest_rows_bit_for_bit(capacities, batches):
    rng, ring, pages, cursor = np.random.default_rng(0), create_ring(capacities[0]), {}, None
    for row_count, density in batches:
        values = rng.choice([1, -2.5, -0.0, np.nan], (row_count, WIDTH))
        append_rows(ring, np.where(rng.random(values.shape) < density, values, 0))
        snapshot = capture_state({"ring": ring}, cursor=cursor)
        pages, cursor = pages | snapshot.encode(), snapshot.get_cursor()
    restored = create_ring(capacities[1], fill_value=7)
    restore_state({"ring": restored}, Checkpoint.decode(pages).arrays)
    assert list_rows(restored) == list_rows(ring)[-capacities[1] :]


def test_one_hot_rows_are_stored_as_indices():
    append_rows(ring := create_ring(1000), np.eye(1000, WIDTH))
    assert sum(map(len, capture_state({"ring": ring}).encode().values())) < 30 * 1000


@pytest.mark.parametrize(
    ("part", "array"),
    [
        ("indices", np.int32([0, 2 * WIDTH])),
        ("indices", np.int32([-1, 0])),
        ("indices", np.int32([0])),
        ("indices", np.float32([0, 1])),
        ("values", np.ones(2)),
        ("shape", np.array([2, WIDTH + 1])),
        ("shape", np.array([2**40, WIDTH])),
        ("shape", np.array(2)),
        ("unknown", np.ones(2)),
    ],
)
def test_a_damaged_sparse_page_is_refused(part, array):
    append_rows(ring := create_ring(2), np.eye(2, WIDTH))
    arrays = capture_state({"ring": ring}).get_arrays() | {f"ring.observations#0.{part}": array}
    with pytest.raises(watchlearn.InvalidInput, match="does not match the agent"):
        restore_state({"ring": create_ring(2)}, arrays)
