"""Under torchrun: a load on one process group, and then rank 1 stays away from another."""

import sys
import time

import torch
import torch.distributed as dist

import shardwright as sw

dist.init_process_group("gloo")
folder, group = sys.argv[1], dist.new_group()
sw.save({"w": torch.ones(1000)}, f"{folder}/a", group=group)
report = sw.load({"w": torch.zeros(1000)}, f"{folder}/a", group=group, read="shared")
print(f"carried by {report.transports}", flush=True)
dist.barrier()
if dist.get_rank() == 1:
    time.sleep(100)
sw.save({}, f"{folder}/b", timeout=1)
