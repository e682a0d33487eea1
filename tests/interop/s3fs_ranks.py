"""Under mpirun: saves sharded arrays into a folder in every format, and then over that."""

import sys
from pathlib import Path

import numpy as np

import shardwright as sw

FORMATS = ["hdf5", "h5", "torch", "torch-legacy", "torch-sharded", "dcp", "safetensors", "hf"]
LARGEST_SHARD = 1_000_000


def make_state(seed):
    """One array is over the 10 MB from which s3fs uploads a file in parts."""
    random = np.random.default_rng(seed)
    shapes = {"rows": (3001, 1000), "columns": (300, 501), "replica": (1000, 300)}
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def own_part(state, rank, ranks):
    def cut(array, dim):
        start, stop = (array.shape[dim] * r // ranks for r in (rank, rank + 1))
        offset = (0, start) if dim else (start, 0)
        return sw.Sharded(array.take(range(start, stop), dim), array.shape, offset=offset)

    return state | {"rows": cut(state["rows"], 0), "columns": cut(state["columns"], 1)}


def main(folder):
    from mpi4py import MPI

    old, new = (own_part(make_state(n), MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size) for n in (1, 2))
    for kind in FORMATS:
        options = {"max_shard_size": LARGEST_SHARD}
        sw.save(new, folder / f"saved-{kind}", kind, **options)
        sw.save(old, folder / f"replaced-{kind}", kind, **options)
        sw.async_save(new, folder / f"replaced-{kind}", kind, overwrite=True, **options).result()
    checkpoints = sw.Checkpointer(folder / "run", keep=1)
    checkpoints.save(1, old)
    checkpoints.save(2, new)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
