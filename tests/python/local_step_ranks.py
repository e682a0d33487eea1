"""One rank of FSDP2 with local steps, for test_local_steps_from_python.py."""

import hashlib
import json
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardwright as sw
from torch_names import fully_shard


def digest(state):
    moments = [value for of in state["optimizer"].state.values() for value in of.values()]
    whole = [
        tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        for tensor in [*state["model"].parameters(), *moments]
    ]
    return hashlib.sha256(b"".join(one.detach().numpy().tobytes() for one in whole)).hexdigest()


def main(folder, local, steps, preempted_at):
    preemption = sw.Preemption()
    dist.init_process_group("gloo")
    torch.manual_seed(steps)
    model = torch.nn.Sequential(torch.nn.Linear(16, 701), torch.nn.Linear(701, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "step": 0}
    checkpoints = sw.Checkpointer(folder, local=local, copies=2, durable_every=4)
    told = {"resumed": checkpoints.resume(state), "warnings": []}
    if checkpoints.report:
        told |= {"loaded": digest(state), "origins": vars(checkpoints.report.origins)}
    while state["step"] < steps and not preemption.requested():
        # In PyTorch 2.4, FSDP2's forward pass needs a GPU.
        for parameter in model.parameters():
            parameter.grad = parameter.detach() + state["step"]
        optimizer.step()
        state["step"] += 1
        if state["step"] == preempted_at and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGUSR1)
        told["warnings"] += checkpoints.async_save(state["step"], state).result().warnings
    told |= {"saved": digest(state), "steps": checkpoints.steps()}
    if dist.get_rank() == 0:
        os.write(1, json.dumps(told).encode() + b"\n")
    dist.destroy_process_group()  # The drains go on without it.


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
