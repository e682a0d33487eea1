"""Trains under FSDP2, and goes on where it stopped, on any number of ranks.

torchrun --nproc-per-node 4 torchrun_fsdp.py runs/a 20
torchrun --nproc-per-node 3 torchrun_fsdp.py runs/a 40

It needs PyTorch 2.6, in which FSDP2 became public.
"""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw


def main(folder: str, steps: int) -> None:
    preemption = sw.Preemption()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "step": 0}
    checkpoints = sw.Checkpointer(folder, keep=3)
    checkpoints.resume(state)

    while state["step"] < steps and not preemption.requested():
        state["step"] += 1
        torch.manual_seed(state["step"])
        inputs = torch.randn(32, 16, device=device)
        loss = (model(inputs) - inputs[:, :1].abs()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if state["step"] % 10 == 0:
            checkpoints.async_save(state["step"], state)
            if dist.get_rank() == 0:
                print(f"step {state['step']}: loss {loss.item():.4f}")
    checkpoints.save(state["step"], state)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
