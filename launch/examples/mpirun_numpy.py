"""Each rank holds some rows of a NumPy array. No PyTorch is needed.

mpirun -n 4 python mpirun_numpy.py runs/b
mpirun -n 3 python mpirun_numpy.py runs/b
"""

import sys
from typing import Any

import numpy as np
from mpi4py import MPI

import shardwright as sw

SHAPE = 10, 4

world = MPI.COMM_WORLD
start, stop = (SHAPE[0] * rank // world.size for rank in (world.rank, world.rank + 1))
rows = np.zeros((stop - start, SHAPE[1]))
state: dict[str, Any] = {"field": sw.Sharded(rows, SHAPE, offset=(start, 0)), "step": 0}

checkpoints = sw.Checkpointer(sys.argv[1], keep=1)
checkpoints.resume(state)
rows += np.arange(start, stop)[:, None]
state["step"] += 1
checkpoints.save(state["step"], state)

total = world.allreduce(rows.sum())
if world.rank == 0:
    print(f"step {state['step']} on {world.size} ranks: the sum is {total:g}")
