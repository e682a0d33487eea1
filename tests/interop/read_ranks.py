"""Run on 3 gloo ranks: PyTorch reads what test_writers.py converted, and checks it."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from harness import assert_bit_equal, chunk, slice_of
from write_dcp import VALUES, distribute, make_tensors


def check_dcp(path, tensors, rank):
    mesh = init_device_mesh("cpu", (3,))
    model = {name: distribute(name, torch.zeros_like(t), mesh, [1]) for name, t in tensors.items()}
    state = {"model": model, **dict.fromkeys(VALUES, 0)}
    dcp.load(state, checkpoint_id=path)
    for name, found in state.pop("model").items():
        if isinstance(found, DTensor):
            assert_bit_equal(found.to_local(), slice_of(tensors[name], "columns", 3, rank), name)
        else:
            assert_bit_equal(found, tensors[name], name)
    assert state == VALUES


def check_sharded_tensors(path, tensors, rank):
    state = torch.load(path / f"rank_{rank}.pt", weights_only=False)
    model = state.pop("model")
    assert state == VALUES
    for name, whole in tensors.items():
        if name.startswith("plain.") or whole.numel() == 0:
            assert_bit_equal(model[name], whole, name)
            continue
        assert isinstance(model[name], ShardedTensor)
        expected = chunk(whole, 1 if name == "uneven" else 0, 3, rank)
        assert len(model[name].local_shards()) == min(expected.numel(), 1)
        for shard in model[name].local_shards():
            assert_bit_equal(shard.tensor, expected, name)
    gathered = torch.empty(1031, 1027) if rank == 0 else None
    model["large"].gather(0, gathered)
    if rank == 0:
        assert_bit_equal(gathered, tensors["large"])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check_dcp(Path(sys.argv[1]) / "dcp", make_tensors(), dist.get_rank())
    check_sharded_tensors(Path(sys.argv[1]) / "ranks", make_tensors(), dist.get_rank())
    sys.stdout.write("checked\n")
    dist.destroy_process_group()
