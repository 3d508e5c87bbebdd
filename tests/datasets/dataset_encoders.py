"""Writes test data in each file format, through the format's usual library."""

import io
import json

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from watchlearn.models.datasets import Layout
from watchlearn_server import datasets


def read_dataset(content, **layout):
    content = content.encode() if isinstance(content, str) else content
    return datasets.read(content, Layout(**layout))


def get_episode_lengths(dataset):
    return np.bincount(dataset.steps.episodes).tolist()


def encode_npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def encode_json_lines(objects):
    return "\n".join(json.dumps(each, default=lambda array: array.tolist()) for each in objects)


def encode_json_steps(**columns):
    rows = zip(*columns.values(), strict=True)
    return encode_json_lines(dict(zip(columns, row, strict=True)) for row in rows)


def _convert_to_lists(columns):
    return {
        n: each.tolist() if isinstance(each, np.ndarray) else each for n, each in columns.items()
    }


def encode_csv(**columns):
    return pandas.DataFrame(_convert_to_lists(columns)).to_csv(index=False)


def encode_parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(_convert_to_lists(columns)), file)
    return file.getvalue()


def encode_hdf5(**arrays):
    h5py = pytest.importorskip("h5py")
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        for path, array in arrays.items():
            file[path] = array
    return content.getvalue()


ENCODERS = [encode_npz, encode_csv, encode_parquet, encode_json_steps, encode_hdf5]
