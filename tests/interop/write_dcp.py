"""Run on 4 gloo ranks: saves one state as DCP checkpoints, under several shardings."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

# The mesh's shape, and the tensor dimension that each of its dimensions cuts.
SHARDINGS = {
    "rows": ((4,), (0,)),
    "columns": ((4,), (1,)),
    "blocks": ((2, 2), (0, 1)),
    "replicated_rows": ((2, 2), (None, 0)),
    "rows_of_rows": ((2, 2), (0, 0)),
}
VALUES = {"step": 1200, "lr": 3e-4, "run": "naïve", "betas": (0.9, 0.95), "best": None}


def make_tensors():
    """The same on every call. Random bits, so that NaNs with payloads are among them."""
    generator = torch.Generator().manual_seed(0)

    def noise(dtype, *shape):
        count = torch.Size(shape).numel() * dtype.itemsize
        limit = 2 if dtype == torch.bool else 256
        raw = torch.randint(limit, [count], dtype=torch.uint8, generator=generator)
        return raw.view(dtype).reshape(shape)

    return {
        "even": noise(torch.float32, 16, 8),
        "uneven": noise(torch.bfloat16, 13, 7),
        "empty_last_shard": noise(torch.float16, 6, 5),
        "one_row": noise(torch.float64, 1, 9),
        "vector": noise(torch.int64, 6),
        "kernel": noise(torch.float32, 5, 6, 3, 3),
        "mask": noise(torch.bool, 9, 10),
        "short": noise(torch.int16, 10, 3),
        "byte": noise(torch.uint8, 7, 11),
        "complex": noise(torch.complex64, 5, 5),
        "float8": noise(torch.float8_e4m3fn, 11, 6),
        "large": noise(torch.float32, 1031, 1027),
        "transposed": noise(torch.float32, 10, 14),
        "no_elements": noise(torch.float32, 0, 4),
        "plain.scalar": noise(torch.float32),
        "plain.replica": noise(torch.int32, 4, 5),
        "plain.transposed": noise(torch.float32, 6, 9).t(),
    }


def distribute(name, tensor, mesh, dims):
    if name.startswith("plain."):
        return tensor
    placements = [Replicate() if dim is None else Shard(min(dim, tensor.dim() - 1)) for dim in dims]
    sharded = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    if name != "transposed":
        return sharded
    column_major = sharded.to_local().t().contiguous().t()
    return DTensor.from_local(
        column_major, mesh, placements, shape=tensor.shape, stride=tensor.stride()
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for folder, (shape, dims) in SHARDINGS.items():
        mesh = init_device_mesh("cpu", shape)
        model = {name: distribute(name, t, mesh, dims) for name, t in make_tensors().items()}
        dcp.save({"model": model, **VALUES}, checkpoint_id=Path(sys.argv[1]) / folder)
    dist.destroy_process_group()
