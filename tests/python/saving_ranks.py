"""Saves whose ranks hold replicas, and large plain values. It runs on 2 ranks."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import shardwright as sw

dist.init_process_group("gloo")
RANK = dist.get_rank()
os.chdir(sys.argv[1])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(3))

    def forward(self, batch):
        self.seen += RANK + 1
        return batch


def trained():
    """Each rank has had batches of its own, so the buffers differ."""
    layers = [*(nn.Linear(64, 64) for _ in range(6)), nn.BatchNorm1d(64), Counting()]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(RANK)
    model(torch.randn(4, 64)).pow(3).sum().backward()
    optimizer.step()
    return model, optimizer


def as_dcp_has_it(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def check_the_writer_spreads_replicas_and_takes_the_first_ranks_buffers():
    state = as_dcp_has_it(*(held := trained()))
    dcp.save(state, storage_writer=sw.StorageWriter("now", "dcp"))
    dcp.async_save(state, storage_writer=sw.StorageWriter("later", "dcp")).result()
    for folder in ("now", "later"):
        small, large = sorted(path.stat().st_size for path in Path(folder).glob("*.distcp"))
        assert small > large / 2
        found = sw.read(folder)["model"]
        assert found["7.seen"].tolist() == [1, 1, 1]
        assert torch.equal(found["6.running_mean"], held[0].module[6].running_mean) == (RANK == 0)


def check_the_writer_refuses_other_tensors_that_differ():
    model, optimizer = trained()
    with torch.no_grad():
        model.module[2].bias += RANK
    cases = {
        r"model\.2\.bias": as_dcp_has_it(model, optimizer),
        "position": {"position": torch.tensor([RANK])},
    }
    for name, state in cases.items():
        for save in (dcp.save, lambda *given, **how: dcp.async_save(*given, **how).result()):
            with pytest.raises(dcp.CheckpointException, match=rf"differ between(.|\n)*{name}"):
                save(state, storage_writer=sw.StorageWriter("differing"))
    assert not os.path.exists("differing")


class Wrapper:
    def __init__(self, model, optimizer):
        self.held = model, optimizer

    def state_dict(self):
        return as_dcp_has_it(*self.held)

    def load_state_dict(self, state):
        raise NotImplementedError


def check_every_save_finds_the_buffers_in_a_state_dict():
    model, optimizer = trained()
    layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), Counting())
    sharded = fully_shard(layers, mesh=init_device_mesh("cpu", (2,)))
    sharded(torch.randn(4, 2)).sum().backward()
    state = {
        "wrapped": Wrapper(model, optimizer),
        "fsdp": Wrapper(sharded, torch.optim.SGD(sharded.parameters())),
        "plain": model.state_dict(),
        "copies": [copy.deepcopy(model.module.state_dict())],
    }
    run = sw.Checkpointer("run")
    reports = [
        sw.save(state, "buffers"),
        sw.async_save(state, "buffers_later").result(),
        run.save(1, state),
        run.async_save(2, state).result(),
    ]
    assert all("wrapped.model.7.seen" in report.differing_buffers for report in reports)
    assert run.steps() == [1, 2]
    for folder in ("buffers", "buffers_later", *Path("run").glob("step*")):
        found = sw.read(folder)
        assert found["fsdp"]["model"]["2.seen"].tolist() == [1, 1, 1]
        assert found["wrapped"]["model"]["7.seen"].tolist() == [1, 1, 1]
        assert found["plain"]["module.7.seen"].tolist() == [1, 1, 1]
        assert found["copies"][0]["7.seen"].tolist() == [1, 1, 1]

    own = torch.full([64], float(RANK))
    with torch.no_grad():
        model.module[2].bias += RANK
    others = {
        r"2\.bias": model.state_dict(),
        "running_mean": {"running_mean": own},
        r"rewards\.running_mean": {"rewards": {"running_mean": own}},
    }
    for name, other in others.items():
        with pytest.raises(sw.MismatchError, match=rf"differ between(.|\n)*{name}"):
            sw.save(other, "not_buffers")

    # A module on its own has no path that could tell its buffers from their namesakes.
    alone = nn.BatchNorm1d(64)
    alone.running_mean += RANK
    report = sw.save({"norm": copy.deepcopy(alone.state_dict())}, "buffers_alone")
    assert report.differing_buffers == ["norm.running_mean"]
    for other in ({"running_mean": own}, {"rewards": {"running_mean": own, "running_var": own}}):
        with pytest.raises(sw.MismatchError, match=r"differ between(.|\n)*running_mean"):
            sw.save(other, "not_buffers")
    assert not os.path.exists("not_buffers")


def check_dcp_loads_what_ddp_saved():
    model, optimizer = trained()
    sw.save({"model": model, "optimizer": optimizer}, "ddp", "dcp")
    dcp.load(target := as_dcp_has_it(*trained()), checkpoint_id="ddp")
    first = model.module[0].weight
    assert torch.equal(target["model"]["0.weight"], first)
    moment = target["optimizer"]["state"]["0.weight"]["exp_avg"]
    assert torch.equal(moment, optimizer.state[first]["exp_avg"])


def check_large_values_that_ranks_share_or_have_alone():
    def own(rank):
        return {"blob": bytes([rank]) * (1_500_000 + rank), "rows": [{"n": rank}] * 200}

    shared = {"text": "é" * 50_000, "order": list(range(5000))}
    state = {
        **shared,
        "own": sw.PerRank(own(RANK)),
        f"only{RANK}": [RANK] * 300,
        "merged": dict.fromkeys(range(RANK * 1100, RANK * 1100 + 1100), RANK),
    }
    for format in ("hdf5", "torch", "torch-sharded", "safetensors"):
        sw.save(state, format, format, sync=False)
        target = dict.fromkeys([*shared, "only0", "only1", "merged"]) | {"own": sw.PerRank(None)}
        sw.load(target, format)
        assert target.pop("own").value == own(RANK)
        assert target.pop("merged") == {key: key // 1100 for key in range(2200)}
        assert target == shared | {"only0": [0] * 300, "only1": [1] * 300}
    with pytest.raises(sw.MismatchError, match=r'"order": it is "<list.* on rank 0 but "<list'):
        sw.save({"order": [*range(5000), RANK]}, "unequal")


def check_a_repeated_save_sees_new_placements_ties_and_values_in_the_same_memory():
    mesh, local = init_device_mesh("cpu", (2,)), torch.zeros(4, 4)
    backwards = DeviceMesh("cpu", [1, 0])
    ways = [(mesh, 0), (mesh, 0), (mesh, 1), (backwards, 1), (mesh, 1), (mesh, 1), (mesh, 1)]
    for step, (ranks, dim) in enumerate(ways):
        parts = [torch.arange(16.0).view(4, 4) + 100 * rank + step for rank in range(2)]
        first, second = (DTensor.from_local(local, ranks, [Shard(dim)]) for _ in range(2))
        local.copy_(parts[RANK])
        is_tied = step != 5
        sw.async_save({"a": first, "b": first if is_tied else second}, f"again{step}").result()
        found = sw.read(f"again{step}")
        whole = torch.cat([parts[rank] for rank in ranks.mesh.tolist()], dim)
        assert torch.equal(found["a"], whole) and torch.equal(found["b"], whole)
        assert (found["a"] is found["b"]) == is_tied

    # A buffer may differ between ranks. The same memory may not, once it is no longer a buffer.
    model = Counting()
    model(None)
    seen = model.state_dict()
    sw.async_save(seen, "as_buffer").result()
    del model.seen
    with pytest.raises(sw.MismatchError, match="differ between"):
        sw.async_save(seen, "as_tensor")


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print(name, "passed", flush=True)
dist.destroy_process_group()
