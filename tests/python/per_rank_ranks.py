"""PerRank values on 4 gloo ranks, whose first few make the smaller jobs."""

import os
import random
import sys

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardwright as sw

dist.init_process_group("gloo")
os.chdir(sys.argv[1])
RANK = dist.get_rank()
GROUPS = {size: dist.new_group(range(size)) for size in (1, 2, 3, 4)}


def on(size, work):
    """Runs `work(group)` on the first ranks, and gives every rank their results."""
    results = [None] * 4
    dist.all_gather_object(results, work(GROUPS[size]) if size > RANK else None)
    return results[:size]


class Loader:
    def __init__(self, taken=()):
        self.taken = list(taken)
        self.seen = torch.tensor([len(self.taken)])

    def state_dict(self):
        return {"taken": self.taken, "seen": self.seen}

    def load_state_dict(self, state):
        self.taken, self.seen = state["taken"], state["seen"]


def check_a_value_stays_with_its_position_along_a_mesh():
    dp = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]
    across = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))["dp"]
    saved = {"data": sw.PerRank(Loader(range(3 + dp.get_local_rank())), mesh_dim=dp)}
    for name, format in ("native", None), ("one.pt", None), ("dcp", "dcp"):
        sw.async_save(saved, name, format).result()
        assert sw.diff(saved, name) == []
        sw.load({"data": sw.PerRank(loader := Loader(), mesh_dim=across)}, name)
        assert loader.taken == list(range(3 + RANK % 2)) and loader.seen == 3 + RANK % 2

        def without_tensor_parallelism(group, name=name):
            sw.load({"data": sw.PerRank(loader := Loader())}, name, group=group)
            return len(loader.taken)

        assert on(2, without_tensor_parallelism) == [3, 4]
        for mesh in None, (RANK, 4), (0, 1):
            with pytest.raises(sw.MismatchError, match="2 positions along a mesh"):
                sw.load({"data": sw.PerRank(Loader(), mesh_dim=mesh)}, name)


def check_ranks_at_one_position_must_agree():
    for value in RANK, torch.tensor([RANK]), bytes([RANK]) * 100_000:
        with pytest.raises(sw.MismatchError, match=r"data\.0"):
            sw.save({"data": sw.PerRank(value, mesh_dim=(RANK // 2, 2))}, "unequal")
    with pytest.raises(sw.MismatchError, match="seed them alike"):
        sw.save({"data": sw.PerRank({"seed": RANK}, mesh_dim=(RANK // 2, 2))}, "unequal")
    with pytest.raises(sw.UsageError, match="mesh_dim"):
        sw.save({"data": sw.PerRank(0, mesh_dim="dp")}, "unequal")
    assert not os.path.exists("unequal")


def check_values_by_rank_do_not_pass_for_positions():
    on(2, lambda group: sw.save({"at": sw.PerRank(RANK)}, "by-rank", group=group).tensors)
    with pytest.raises(sw.MismatchError, match="PerRank of 2 ranks"):
        sw.load({"at": sw.PerRank(0, mesh_dim=(RANK // 2, 2))}, "by-rank")


def check_a_hook_shares_the_saved_values_out():
    def deal(saved, position, positions):
        assert [int(one["seen"]) for one in saved] == [2, 2, 2]
        taken = sorted(n for one in saved for n in one["taken"])[position::positions]
        return {"taken": taken, "seen": torch.tensor([len(taken)])}

    def save(group):
        state = {"data": sw.PerRank(Loader([RANK, RANK + 3]))}
        sw.save(state | {"array": sw.PerRank(numpy.full(2, RANK))}, "three", group=group)

    def load(group):
        total = sw.PerRank(numpy.zeros(2, int), redistribute=lambda saved, *_: sum(saved))
        state = {"data": sw.PerRank(loader := Loader(), redistribute=deal), "array": total}
        report = sw.load(state, "three", {"per_rank": "keep"}, group=group)
        assert state["data"].value is loader and type(total.value) is numpy.ndarray
        return loader.taken, total.value.tolist(), "redistributed" in "".join(report.warnings)

    on(3, save)
    assert on(3, load) == [([n, n + 3], [n, n], False) for n in range(3)]
    assert on(2, load) == [([0, 2, 4], [3, 3], True), ([1, 3, 5], [3, 3], True)]
    assert [taken for taken, *_ in on(4, load)] == [[0, 4], [1, 5], [2], [3]]
    with pytest.raises(sw.MismatchError, match="`redistribute` hook"):
        sw.load({"data": sw.PerRank(Loader())}, "three")
    with pytest.raises(Exception, match="division by zero"):
        sw.load(
            {"data": sw.PerRank(Loader(), redistribute=lambda *_: deal(*_) if RANK else 1 / 0)},
            "three",
        )


def new_generators(seed):
    random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)
    own = [random.Random(seed), numpy.random.default_rng(seed), numpy.random.RandomState(seed)]
    state = {
        "one": torch.Generator().manual_seed(seed),
        "list": own,
        "dict": {"a": random.Random(seed)},
    }
    return {key: sw.PerRank(value) for key, value in state.items()} | {"all": sw.GlobalGenerators()}


def draws(state):
    own = [one.random() for one in (*state["list"].value, state["dict"].value["a"])]
    tensors = torch.rand(1, generator=state["one"].value), torch.rand(1)
    return [*own, random.random(), numpy.random.random(), *(one.item() for one in tensors)]


def check_old_ranks_keep_their_streams_and_new_ones_get_their_own():
    def save(name, seed, group):
        sw.save(state := new_generators(seed), name, group=group)
        return draws(state)

    def load(name, group):
        sw.load(state := new_generators(99), name, group=group)
        return draws(state)

    for name in "streams", "streams.pt":
        before = on(2, lambda group, name=name: save(name, RANK, group))
        after = on(4, lambda group, name=name: load(name, group))
        assert after[:2] == before
        assert all(len(set(of_ranks)) == 4 for of_ranks in zip(*after, strict=True))
        for size in 1, 3, 4:
            assert on(size, lambda group, name=name: load(name, group)) == after[:size]
    in_step = on(2, lambda group: save("in-step", 5, group))
    assert on(3, lambda group: load("in-step", group)) == [in_step[0]] * 3


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        dist.barrier()
        sys.stdout.write(f"{name} passed\n")
dist.destroy_process_group()
