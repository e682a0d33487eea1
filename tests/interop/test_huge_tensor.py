"""A tensor above 4 GiB, through every format. On demand: it needs 13 GiB of disk."""

import os
import shutil
import zipfile

import h5py
import numpy as np
import pytest
import torch
from safetensors import safe_open

from harness import shardwright
from test_trips import FORMATS

pytestmark = pytest.mark.skipif(
    not os.environ.get("SHARDWRIGHT_HUGE"), reason="on demand: set SHARDWRIGHT_HUGE"
)

ROWS, COLUMNS = 4101, 2**18


def row(number):
    return np.arange(number * COLUMNS, (number + 1) * COLUMNS, dtype=np.int32)


def last_row_by_the_owner(kind, path):
    if kind == "torch":
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
        state = torch.load(path, mmap=True)
        assert state["after"].tolist() == [7]
        return state["huge"][-1].clone()
    if kind == "h5":
        with h5py.File(path) as file:
            return file["huge"][-1]
    with safe_open(path, "np") as file:
        return file.get_slice("huge")[ROWS - 1 :][0]


def test_every_format(tmp_path):
    with h5py.File(source := tmp_path / "source", "w", track_order=True) as file:
        huge = file.create_dataset("huge", (ROWS, COLUMNS), np.int32)
        for number in range(ROWS):
            huge[number] = row(number)
        file["after"] = [7]
    path = source
    for kind in FORMATS:
        before, path = path, tmp_path / kind
        shardwright(
            "convert", before, path, "--to", kind, "--shards", 1, "--no-sync", ranks=2, timeout=900
        )
        if before != source:
            shutil.rmtree(before) if before.is_dir() else before.unlink()
        shardwright("diff", source, path, ranks=2, timeout=900)
        if kind in ("torch", "h5", "safetensors"):
            assert np.array_equal(last_row_by_the_owner(kind, path), row(ROWS - 1))
