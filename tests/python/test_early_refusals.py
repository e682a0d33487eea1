"""What can be known about a load is checked before the target changes."""

import argparse
import collections
import dataclasses
import enum

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import shardwright as sw
from test_statefuls import Keeper


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("size", [4, 100_000])
def test_a_tensor_subclass_in_dcp(tmp_path, size):
    """Quantised weights are such a subclass of several tensors, which DCP pickles as it is."""
    plain = {f"w{i}": torch.ones(i + 1) for i in range(40)}
    wrapped = TwoTensor(torch.ones(size), torch.ones(size))
    dcp.save(plain | {"wrapped": wrapped}, checkpoint_id=tmp_path)
    target = {name: torch.zeros_like(tensor) for name, tensor in plain.items()}
    with pytest.raises(sw.FormatError, match=r"subclass.*TwoTensor") as caught:
        sw.load(target | {"wrapped": torch.zeros(size)}, tmp_path)
    assert "overwritten" not in str(caught.value)
    assert not any(tensor.any() for tensor in target.values())
    sw.load(target, tmp_path, {"unexpected": ["wrapped"]})
    assert all(tensor.all() for tensor in target.values())


@dataclasses.dataclass
class Average:
    mean: torch.Tensor
    count: int


class Phase(enum.Enum):
    WARM_UP = 1
    TRAIN = 2


RECORDS = {
    "in an object": lambda n: Keeper({"args": argparse.Namespace(n=n)}),
    "in place of None": lambda n: Keeper({"args": argparse.Namespace(n=n) if n else None}),
    "in a deque": lambda n: Keeper({"q": collections.deque([argparse.Namespace()] * n)}),
    "beside a tensor": lambda n: Keeper({"t": torch.ones(1), "args": argparse.Namespace(n=n)}),
    "around a tensor": lambda n: Average(torch.ones(1), n),
}


@pytest.mark.parametrize("make", RECORDS.values(), ids=RECORDS)
def test_a_record_that_cannot_take_an_objects_place(tmp_path, make):
    sw.save({"w": torch.ones(2), "x": make(1)}, tmp_path / "a")
    target = {"w": torch.zeros(2), "x": make(0)}
    with pytest.raises(sw.UsageError, match="allow="):
        sw.load(target, tmp_path / "a")
    assert not target["w"].any()
    sw.load(target, tmp_path / "a", allow=[argparse.Namespace, Average])
    assert repr(vars(target["x"])) == repr(vars(make(1)))


def test_the_targets_own_objects_need_no_leave(tmp_path):
    sw.save({"average": Average(torch.ones(1), 3), "phase": Phase.TRAIN}, tmp_path / "a")
    target = {"average": (average := Average(torch.zeros(1), 3)), "phase": Phase.WARM_UP}
    sw.load(target, tmp_path / "a")
    assert target["average"] is average
    assert average.mean.all()
    assert target["phase"] is Phase.TRAIN


def test_a_meta_model_that_is_kept(tmp_path):
    sw.save({"w": torch.ones(2), "m": nn.Linear(2, 2)}, tmp_path / "a")
    target = {"w": torch.zeros(2), "m": nn.Linear(2, 2, device="meta")}
    with pytest.raises(sw.MismatchError, match="without data"):
        sw.load(target, tmp_path / "a", {"keep": ["m"]})
    assert not target["w"].any()
