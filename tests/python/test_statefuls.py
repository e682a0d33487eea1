"""What an object declares in its state_dict() is checked, and its state may still grow."""

import argparse
import collections
import copy
import sys

import numpy as np
import pytest
import torch
from torch import nn

import shardwright as sw
from harness import assert_same_tensors
from programs import run


class Keeper:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Lenient:
    """As training frameworks write them."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return dict(self.model.state_dict())

    def load_state_dict(self, state):
        self.model.load_state_dict(state, strict=False)


def layers(count=2):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


HOLDERS = {
    "an object": Lenient,
    "an object in an object": lambda model: Keeper({"inner": Lenient(model), "step": 0}),
    "an object's own dict": lambda model: Keeper({"weights": dict(model.state_dict())}),
    "a PerRank object": lambda model: sw.PerRank(Lenient(model)),
    "a PerRank dict": lambda model: sw.PerRank(dict(model.state_dict())),
    "a PerRank module": sw.PerRank,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_tensors_are_matched_and_checked_whatever_holds_them(tmp_path, hold):
    source, target = layers(), layers()
    sw.save({"m": hold(nn.DataParallel(source))}, tmp_path / "a")
    for other, complaint in ((layers(3), "(?i)missing"), (layers(1), "(?i)unexpected")):
        before = copy.deepcopy(other.state_dict())
        with pytest.raises(sw.MismatchError, match=complaint):
            sw.load({"m": hold(other)}, tmp_path / "a")
        assert_same_tensors(other.state_dict(), before)
    assert sw.load({"m": hold(target)}, tmp_path / "a").warnings == []
    assert_same_tensors(target.state_dict(), source.state_dict())


def test_the_policy_can_excuse_an_objects_tensor(tmp_path):
    sw.save({"k": Keeper({"a": torch.ones(2)})}, tmp_path / "a")
    target = Keeper({"a": torch.zeros(2), "b": torch.full([2], 5.0)})
    assert sw.load({"k": target}, tmp_path / "a", {"missing": ["k.b"]}).missing == ["k.b"]
    assert_same_tensors(target.state, {"a": torch.ones(2), "b": torch.full([2], 5.0)})


@pytest.mark.parametrize("kind", [list, tuple, collections.deque])
def test_a_buffer_grows_by_itself_and_shrinks_when_asked(tmp_path, kind):
    def buffer(values):
        return Keeper({"items": kind(torch.full([2], float(value)) for value in values)})

    sw.save({"b": buffer([1, 2, 3])}, tmp_path / "a")
    with pytest.raises(sw.MismatchError, match=r"b\.items\.(items\.)?3"):
        sw.load({"b": buffer([0] * 4)}, tmp_path / "a")
    for length, policy in ((0, None), (2, None), (3, None), (5, {"resize": ["b.items"]})):
        target = buffer([0] * length)
        assert sw.load({"b": target}, tmp_path / "a", policy).warnings == []
        assert repr(target.state) == repr(buffer([1, 2, 3]).state)


@pytest.mark.parametrize("tensors", [{}, {"rng": torch.ones(2)}])
def test_an_object_gets_the_saved_keys_in_the_saved_order(tmp_path, tensors):
    saved = {"cache": {"z": 1, "a": 2}, "best": 0.5, **tensors, "epoch": 3, "worker": {"at": 7}}
    checkpoints = sw.Checkpointer(tmp_path)
    checkpoints.save(1, {"k": Keeper(saved)})
    fresh = {key: torch.zeros(2) for key in tensors}
    target = Keeper({"epoch": 0, "worker": None, "cache": {"a": 0}, **fresh})
    checkpoints.resume({"k": target})
    assert repr(target.state) == repr(saved)
    assert sorted(checkpoints.report.unused) == ["k.best", "k.cache.z"]
    assert checkpoints.report.warnings == []


@pytest.mark.parametrize("tensors", [{}, {"rng": torch.ones(2)}])
def test_keys_that_only_one_side_has_are_reported(tmp_path, tensors):
    sw.save({"k": Keeper({"dp_rank_0": 5, "dp_rank_1": 6, **tensors})}, tmp_path / "a")
    report = sw.load({"k": Keeper({"dp_rank_0": 0, "new": 0, **tensors})}, tmp_path / "a")
    assert (report.unused, report.missing) == (["k.dp_rank_1"], ["k.new"])
    assert [warning.rpartition(": ")[2] for warning in report.warnings] == ["k.dp_rank_1", "k.new"]

    target = Keeper({"dp_rank_2": 9, **tensors})
    with pytest.raises(sw.MismatchError, match=r"k\.dp_rank_2.*other ranks"):
        sw.load({"k": target}, tmp_path / "a")
    assert sw.load({"k": target}, tmp_path / "a", {"per_rank": "keep"}).missing == ["k.dp_rank_2"]


class Refilling(Keeper):
    def load_state_dict(self, state):
        for key in list(state):
            own, saved = self.state[key], state.pop(key)
            if hasattr(own, "shape"):
                own[...] = 0
                own += saved
            else:
                own.clear()
                own.extend(saved) if isinstance(own, collections.deque) else own.update(saved)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.full([2], n),
        lambda n: torch.tensor(n),
        lambda n: collections.deque([torch.full([2], n)]),
        lambda n: collections.deque([1, 2]),
        lambda n: collections.Counter("aab"),
        lambda n: {7},
    ],
)
def test_an_object_may_clear_its_state_before_it_reads_the_saved_one(tmp_path, make):
    sw.save({"k": Refilling({"x": make(3)})}, tmp_path / "a")
    sw.load({"k": (target := Refilling({"x": make(1)}))}, tmp_path / "a")
    assert repr(target.state) == repr({"x": make(3)})


@pytest.mark.parametrize(
    "reset",
    [
        lambda own: own.data.zero_(),
        lambda own: own.copy_(torch.ones(4)),
        lambda own: own[1:].fill_(9),
        lambda own: torch.zeros(4, out=own),
        lambda own: torch._foreach_mul_([own], 0),
        nn.init.normal_,
    ],
)
def test_saved_values_and_their_views_outlast_any_write_to_the_objects_own(tmp_path, reset):
    class Resetting(Keeper):
        def load_state_dict(self, state):
            head, tail = state["x"].split(2)
            reset(own := self.state["x"])
            own[:2], own[2:] = head, tail

    sw.save({"k": Keeper({"x": torch.arange(4.0)})}, tmp_path / "a")
    sw.load({"k": (target := Resetting({"x": torch.zeros(4)}))}, tmp_path / "a")
    assert target.state["x"].tolist() == [0, 1, 2, 3]


def test_an_object_that_only_takes_its_tensors_is_called_once_and_copies_nothing(tmp_path):
    class Taking(Keeper):
        def load_state_dict(self, state):
            self.state["x"].copy_(state["x"])
            given.append(state["x"].clamp_(max=2))

    own, given = torch.zeros(4), []
    sw.save({"k": Keeper({"x": torch.arange(4.0)})}, tmp_path / "a")
    sw.load({"k": Taking({"x": own})}, tmp_path / "a")
    assert [tensor.data_ptr() for tensor in given] == [own.data_ptr()]
    assert own.tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize("make", [np.array, lambda x: nn.Parameter(torch.tensor(x), False)])
def test_clearing_what_cannot_be_guarded_is_an_error(tmp_path, make):
    class Clearing(Keeper):
        def load_state_dict(self, state):
            own = self.state["x"]
            own.fill(0) if isinstance(own, np.ndarray) else own.zero_()
            own += state["x"]

    sw.save({"k": Keeper({"x": make([0.0, 1.0])})}, tmp_path / "a")
    with pytest.raises(sw.UsageError, match=r"'k' .* return copies"):
        sw.load({"k": Clearing({"x": make([0.0, 0.0])})}, tmp_path / "a")
    sw.load({"k": (target := Keeper({"x": (own := make([0.0, 0.0]))}))}, tmp_path / "a")
    assert target.state["x"] is own
    assert own.tolist() == [0, 1]


def test_a_policy_may_skip_a_foreign_value_that_an_object_has_not_declared(tmp_path):
    sw.save({"k": Keeper({"model": layers(), "args": argparse.Namespace()})}, tmp_path / "a")
    target = Keeper({"model": layers()})
    with pytest.raises(sw.UsageError, match="allow="):
        sw.load({"k": target}, tmp_path / "a")
    sw.load({"k": target}, tmp_path / "a", {"unexpected": ["k.args"]})
    assert list(target.state) == ["model"]


def test_an_object_that_holds_a_module_gets_plain_values_that_it_has_not_declared(tmp_path):
    sw.save({"k": Keeper({"model": (source := layers()), "best": {"loss": 0.5}})}, tmp_path / "a")
    report = sw.load({"k": (target := Keeper({"model": layers()}))}, tmp_path / "a")
    assert (target.state["best"], report.unused) == ({"loss": 0.5}, ["k.best.loss"])
    assert_same_tensors(target.state["model"].state_dict(), source.state_dict())


LOADERS = """
import os, sys, shardwright as sw
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
class Loader:
    position = 0
    def state_dict(self): return {f"dp_rank_{rank}": self.position}
    def load_state_dict(self, state): self.position = state[f"dp_rank_{rank}"]
report = sw.load({"loader": (loader := Loader())}, "three")
assert (loader.position, report.unused) == (10 + rank, ["loader.dp_rank_2"]), report.unused
assert sw.load({"loader": loader}, "two").warnings == []
try:
    sw.load({"loader": loader}, "one")
except sw.MismatchError as error:
    sys.exit("loader.dp_rank_1" not in str(error))
sys.exit("a rank's position was not missed")
"""


def test_a_loaders_positions_on_another_number_of_ranks(tmp_path):
    for count, name in enumerate(("one", "two", "three"), 1):
        sw.save({"loader": {f"dp_rank_{r}": 10 + r for r in range(count)}}, tmp_path / name)
    run(sys.executable, "-c", LOADERS, ranks=2, cwd=tmp_path)
