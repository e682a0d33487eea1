"""Checkpoints that releases have written must open for ever. Never write these files anew."""

import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

from harness import assert_bit_equal, assert_same_tensors, shardwright
from native_reader import DTYPES
from test_trainer import train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VERSION_1 = Path(__file__).parents[1] / "fixtures/native-1"


def state_of_version_1():
    """What `sharded` holds, on 3 shards, with `columns` cut by columns."""
    model = OrderedDict(bool=torch.arange(7) % 3 == 0)
    for code, name in enumerate(DTYPES[1:]):
        dtype = getattr(torch, name)
        raw = (torch.arange(10 * dtype.itemsize) * 7 + code).to(torch.uint8)
        model[name] = raw.view(dtype).reshape(5, 2)
    model |= {"scalar": torch.tensor(3), "empty": torch.ones(0, 2), "tied": model["float32"]}
    model["parameter"] = torch.nn.Parameter(torch.ones(2))
    model._metadata = {"": {"version": 2}}
    plain = {0: [None, True, -5, 2**70, 0.1, "naïve", b"\xff"], "betas": (0.9, 0.99), "set": {1}}
    return {"model": model, "columns": torch.arange(35.0).reshape(5, 7), "plain": plain}


def test_version_1_opens_whole(tmp_path):
    shardwright("convert", VERSION_1 / "sharded", tmp_path / "out.pt", ranks=2)
    found, expected = torch.load(tmp_path / "out.pt", weights_only=False), state_of_version_1()
    assert_same_tensors(found["model"], expected["model"])
    assert_bit_equal(found["columns"], expected["columns"])
    assert found["plain"] == expected["plain"]
    assert found["model"]._metadata == expected["model"]._metadata
    assert found["model"]["tied"].data_ptr() == found["model"]["float32"].data_ptr()
    assert isinstance(found["model"]["parameter"], torch.nn.Parameter)


def test_a_run_of_version_1_goes_on(tmp_path):
    shutil.copytree(VERSION_1 / "run", tmp_path / "run")
    resumed = train(tmp_path / "run", 75, ranks=2)
    assert list(resumed) == [75]
    assert abs(resumed[75] - train(tmp_path / "whole", 75)[75]) < 1e-4
