"""Runs a job's shards directly, to compare a resumed run with an undisturbed one."""

import re

import numpy as np
import pytest

import watchlearn
from helpers import get_runs
from watchlearn_server import jobs
from watchlearn_server.jobs.local import FileResourceLoader
from watchlearn_server.serialization import checkpoints
from watchlearn_server.serialization.arrays import decode_arrays, pop_prefixed
from watchlearn_server.serialization.sparse_rows import SparseRows
from watchlearn_server.training import session


def run_shards(spec, resume):
    """One seed's scores and files. With `resume`, restored from many checkpoints."""
    plan = jobs.create_plan(
        *jobs.resolve(watchlearn.load_spec(spec | {"seeds": 1}), FileResourceLoader())
    )
    outputs, resume_count = [], 0
    for index in range(plan.shards):
        pages, shard = {}, plan.open(index, {})
        while any(
            can_checkpoint and resume and i >= 60
            for i, can_checkpoint in enumerate(shard.run_in_chunks())
        ):
            pages |= shard.create_checkpoint()
            shard, resume_count = plan.open(index, pages), resume_count + 1
        outputs.append(shard.get_output())
    files = [agent.file for output in outputs for agent in output.agents]
    return get_runs(plan.summarize([output.data for output in outputs])), files, resume_count


def join_pages(file):
    """A file's arrays, however its replay is cut into pages."""
    arrays, joined = decode_arrays(file), {}
    for page in [key.removesuffix(".indices") for key in arrays if re.search(r"#\d+.indices", key)]:
        sparse = SparseRows(**pop_prefixed(f"{page}.", arrays))
        arrays[page] = np.empty(sparse.shape, sparse.values.dtype)
        sparse.copy_rows(0, arrays[page])
    for key, array in sorted(arrays.items(), key=lambda item: int(item[0].partition("#")[2] or 0)):
        name = key.partition("#")[0]
        joined[name] = joined.get(name, b"") + array.tobytes()
    return joined


def run_with_many_resumptions(spec):
    """As `run_shards`, with chunks of one step and small pages."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "YIELD_SECONDS", 1e-9)
        patch.setattr(checkpoints, "PAGE_BYTES", 5000)
        return run_shards(spec, resume=True)


def assert_resumption_changes_nothing(spec):
    expected_runs, expected_files, _ = run_shards(spec, resume=False)
    actual_runs, actual_files, resume_count = run_with_many_resumptions(spec)
    assert resume_count >= 3
    assert actual_runs == expected_runs
    assert actual_files
    for actual, expected in zip(actual_files, expected_files, strict=True):
        assert join_pages(actual) == join_pages(expected)
