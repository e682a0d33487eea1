"""One gloo rank of a training under FSDP2 with AdamW. Its argument is a JSON object.

It either saves a checkpoint with DCP, or resumes from that once.
"""

import json
import re
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from models import model_of
from rank_meter import crc_of, measure, return_free_memory, tell
from shapes import SHAPES

SAVED_RATE = 0.125
MOMENTS = "exp_avg", "exp_avg_sq"


def build(workload: str, scale: int) -> tuple[Any, Any]:
    """A float32 model on the meta device with each layer sharded, and its new optimizer."""
    shapes = SHAPES[workload](scale)
    model = model_of((name, torch.empty(shape, device="meta")) for name, shape in shapes.items())
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for path, module in list(model.named_modules()):
        if re.search(r"layers\.\d+$", path):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def tensors_of(model: Any, optimizer: Any) -> list[torch.Tensor]:
    """This rank's part of the whole state."""
    tensors = [torch.tensor(optimizer.param_groups[0]["lr"])]
    for parameter in model.parameters():
        state = optimizer.state[parameter]
        sharded = parameter.detach(), *(state[key] for key in MOMENTS)
        tensors += [state["step"], *(tensor.to_local() for tensor in sharded)]
    return tensors


def save(model: Any, optimizer: Any, path: str) -> None:
    model.to_empty(device="cpu")
    optimizer.param_groups[0]["lr"] = SAVED_RATE
    torch.manual_seed(dist.get_rank())
    for number, parameter in enumerate(model.parameters()):
        moments = {key: torch.empty_like(parameter) for key in MOMENTS}
        optimizer.state[parameter] = {"step": torch.tensor(100.0 + number), **moments}
        for tensor in (parameter.detach(), *moments.values()):
            tensor.to_local().uniform_()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=path)


def resume_with_ours(model: Any, optimizer: Any, path: str) -> None:
    sw.load({"model": model, "optimizer": optimizer}, path)


def resume_with_dcp(model: Any, optimizer: Any, path: str) -> None:
    model.to_empty(device="cpu")
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


ACTIONS = {"save": save, "sw.load": resume_with_ours, "DCP": resume_with_dcp}


def main(who: str, workload: str, scale: int, path: str) -> None:
    dist.init_process_group("gloo")
    model, optimizer = build(workload, scale)
    return_free_memory()
    size = sum(parameter.nbytes for parameter in model.parameters()) // dist.get_world_size()
    new = size * (1 + len(MOMENTS))
    _, figures = measure(lambda: ACTIONS[who](model, optimizer, path), new=new)
    tensors = tensors_of(model, optimizer)
    tell(who, figures | {"crc": crc_of(tensors), "new": sum(tensor.nbytes for tensor in tensors)})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
