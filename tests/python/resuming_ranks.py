"""Saves or resumes a model and its optimizer, in each of PyTorch's ways of spreading them.

Usage, under torchrun: resuming_ranks.py FOLDER save|resume

It runs on every supported PyTorch. Gradients are set by hand, since FSDP2 could not compute them
on the CPU at first. The reference is the same training in one plain model.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from torch_names import DTensor, Shard, distribute_tensor, fully_shard


def by_columns(model):
    for layer in model:
        layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), MESH, [Shard(1)]))
        layer.bias = nn.Parameter(distribute_tensor(layer.bias.detach(), MESH, [Shard(0)]))
    return model


def with_fsdp2(model):
    for module in (model[0], model):
        fully_shard(module, mesh=MESH)
    return model


SPREADS = {"ddp": DistributedDataParallel, "columns": by_columns, "fsdp2": with_fsdp2}


def build(spread, seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(7, 11), nn.Linear(11, 5))
    model = spread(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    for step in steps:
        for parameter in state["model"].parameters():
            gradient = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(step))
            if isinstance(parameter, DTensor):
                gradient = distribute_tensor(gradient, MESH, parameter.placements)
            parameter.grad = gradient
        state["optimizer"].step()
        state["scheduler"].step()
    return state


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trained_like(state, reference):
    pairs = zip(state["model"].parameters(), reference["model"].parameters(), strict=True)
    for own, expected in pairs:
        torch.testing.assert_close(whole(own), expected)
        for key, moment in reference["optimizer"].state[expected].items():
            torch.testing.assert_close(whole(state["optimizer"].state[own][key]), moment)


def with_sharded_tensor(rows):
    module = nn.Module()
    module.rows = rows
    sw.register_sharded_hooks(module)
    return module


def save(folder):
    for name, spread in SPREADS.items():
        state = train(build(spread, seed=0), range(2))
        sw.Checkpointer(folder / name).async_save(2, state).result()
    sw.save(state, folder / "dcp", "dcp")
    dcp.save(state["model"].state_dict(), storage_writer=sw.StorageWriter(folder / "written"))
    dcp.save(state["model"].state_dict(), checkpoint_id=folder / "theirs")
    sw.save({"rows": torch.arange(12.0).view(6, 2)}, folder / "rows")


def resume(folder):
    reference = train(build(lambda model: model, seed=0), range(2))
    weights = {key: tensor.clone() for key, tensor in reference["model"].state_dict().items()}
    train(reference, range(2, 4))
    for saved in [*SPREADS, "dcp"]:
        for spread, device in [*((one, "cpu") for one in SPREADS.values()), (with_fsdp2, "meta")]:
            state = build(spread, seed=1, device=device)
            sw.load(state, folder / saved)
            assert_trained_like(train(state, range(2, 4)), reference)

    # PyTorch's own loader reads what we write, and reads through us.
    for how, prefix in (
        ({"checkpoint_id": folder / "dcp"}, "model."),
        ({"storage_reader": sw.StorageReader(folder / "written")}, ""),
    ):
        target = {prefix + k: t for k, t in build(by_columns, 1)["model"].state_dict().items()}
        dcp.load(target, **how)
        assert all(torch.allclose(whole(target[prefix + k]), t) for k, t in weights.items())

    model = build(by_columns, 1)["model"]
    sw.load(model, folder / "theirs")
    assert all(torch.allclose(whole(t), weights[k]) for k, t in model.state_dict().items())

    module = with_sharded_tensor(None)
    sw.load(module, folder / "rows")
    sw.save(module, folder / "rows-again", overwrite=True)
    assert torch.equal(sw.read(folder / "rows-again")["rows"], torch.arange(12.0).view(6, 2))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    MESH = init_device_mesh("cpu", (dist.get_world_size(),))
    {"save": save, "resume": resume}[sys.argv[2]](Path(sys.argv[1]))
    print(f"{sys.argv[2]} passed on PyTorch {torch.__version__}")
    dist.barrier()
    dist.destroy_process_group()
