"""Saves by rows and loads by columns, and prints how many sockets that left open on this rank."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardwright as sw


def count_sockets():
    with os.scandir("/proc/self/fd") as descriptors:
        return sum(os.readlink(one).startswith("socket:") for one in descriptors)


dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (ranks,))
whole = torch.arange(64.0 * ranks * ranks).reshape(8 * ranks, 8 * ranks)
dist.barrier()
of_pytorch = count_sockets()

rows = DTensor.from_local(whole.chunk(ranks)[rank], mesh, [Shard(0)])
sw.async_save({"weight": rows}, sys.argv[1]).result()
for read in ("direct", "shared"):
    columns = torch.zeros(8 * ranks, 8)
    sw.load({"weight": DTensor.from_local(columns, mesh, [Shard(1)])}, sys.argv[1], read=read)
    assert torch.equal(columns, whole.chunk(ranks, 1)[rank])

os.write(1, f"{count_sockets() - of_pytorch}\n".encode())
dist.barrier()
dist.destroy_process_group()
