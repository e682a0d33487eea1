"""One FSDP2 rank, which resumes each checkpoint that write_deepspeed.py left in a folder."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from harness import assert_bit_equal
from write_deepspeed import Network

dist.init_process_group("gloo")
for path in Path(sys.argv[1]).glob("*.pt"):
    expected = torch.load(path)
    model = fully_shard(Network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.groups()[::-1])
    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    sw.load(state, path.with_suffix(""))
    assert state["epoch"] == 4
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0, 0.1]
    for name, moment in expected["moments"].items():
        parameter, _, key = name.rpartition(".")
        held = optimizer.state[model.get_parameter(parameter)]
        assert_bit_equal(held[key].full_tensor(), moment, f"{path.stem}: {name}")
        assert_bit_equal(
            model.get_parameter(parameter).full_tensor(), expected["weights"][parameter]
        )
    model(torch.tensor([1, 2])).backward()
    optimizer.step()
    assert [held["step"] for held in optimizer.state.values()] == [3] * 4
    sys.stdout.write("resumed\n")
dist.destroy_process_group()
