"""One object under two names of a target never silently takes one value for both."""

import math
import random
from collections import OrderedDict, UserDict

import numpy as np
import pytest
import torch

import shardwright as sw


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return {k: v.clone() if torch.is_tensor(v) else v for k, v in self.state.items()}

    def load_state_dict(self, state):
        self.state = state


def loaded(saved, target, tmp_path):
    sw.save(saved, tmp_path / "saved", overwrite=True)
    sw.load(target, tmp_path / "saved")
    return target


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict])
def test_a_dict_under_several_names_gets_each_value(tmp_path, kind):
    def meter(step):
        return {"step": step, "inner": {"loss": step / 8}, "rows": [{"n": step}]}

    saved = {"best": meter(3), "last": meter(7), "again": meter(3), "first": meter(1)}
    shared = kind(meter(0))
    target = loaded(saved, dict.fromkeys(saved, shared), tmp_path)
    assert target == saved
    assert target["best"] is target["again"] is shared
    assert type(target["last"]) is kind


def test_items_of_a_list_and_per_rank_values_get_each_value(tmp_path):
    saved = {"meters": [{"n": 1}, {"n": 2}], "a": sw.PerRank({"n": 3}), "b": sw.PerRank({"n": 4})}
    shared = sw.PerRank({"n": 0})
    target = loaded(saved, {"meters": [{"n": 0}] * 2, "a": shared, "b": shared}, tmp_path)
    assert target["meters"] == [{"n": 1}, {"n": 2}]
    assert (shared.value, target["b"].value) == ({"n": 3}, {"n": 4})


def stepped_optimizer(seed):
    parameter = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.Adam([parameter])
    if seed:
        parameter.grad = torch.full([2], float(seed))
        optimizer.step()
    return optimizer


OBJECTS = {
    "plain": (lambda seed: Holder(n=seed, best=math.nan), lambda one: one.state["n"]),
    "tensor": (lambda seed: Holder(t=torch.tensor(seed + 0.5)), lambda one: one.state["t"].item()),
    "random": (random.Random, lambda one: one.random()),
    "numpy": (np.random.RandomState, lambda one: one.rand()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda one: one.initial_seed()),
    "optimizer": (stepped_optimizer, lambda one: repr(one.state_dict()["state"][0]["exp_avg"])),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_an_object_under_two_names_takes_only_equal_values(tmp_path, kind):
    make, look = OBJECTS[kind]
    shared = make(0)
    loaded({"a": make(1), "b": make(1)}, {"a": shared, "b": shared}, tmp_path)
    assert look(shared) == look(make(1))
    with pytest.raises(sw.MismatchError, match="'a' and 'b' are one"):
        loaded({"a": make(1), "b": make(2)}, dict.fromkeys("ab", make(0)), tmp_path)
