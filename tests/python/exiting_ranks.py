"""A rank that ends while a thread of gloo's frees a tensor. Usage: exiting_ranks.py PATH"""

import sys
import threading
import time

import torch
import torch.distributed as dist

import shardwright as sw

is_being_freed = threading.Event()


class SlowToFree:
    """Holds up the thread that frees it, as a busy machine may."""

    def __del__(self):
        is_being_freed.set()
        time.sleep(0.01)


dist.init_process_group("gloo")
sw.save({"step": 1}, sys.argv[1])
if dist.get_rank() == 0:
    tensor = torch.ones(1)
    tensor.attachment = SlowToFree()
    dist.all_reduce(tensor, async_op=True)
    del tensor
    assert is_being_freed.wait(60)
else:
    time.sleep(0.2)  # So that rank 0 lets go of its tensor first.
    dist.all_reduce(torch.ones(1))
