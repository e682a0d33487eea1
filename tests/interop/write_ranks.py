"""Run on 4 gloo ranks: saves checkpoints in which each rank writes files of its own."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from write_dcp import VALUES, distribute, make_tensors

MESHES = {
    "rows": ((4,), (0,)),
    "blocks": ((2, 2), (0, 1)),
    "replicated_rows": ((2, 2), (None, 0)),
    "rows_of_rows": ((2, 2), (0, 0)),
}


def as_sharded_tensor(name, tensor):
    """As FSDP does it: surplus ranks have no shard."""
    if name.startswith("plain.") or tensor.numel() == 0:
        return tensor
    dim = 1 if name == "uneven" else 0
    shards, offset = [], [0] * tensor.dim()
    for rank, part in enumerate(tensor.chunk(4, dim)):
        if rank == dist.get_rank():
            own = part.contiguous().clone()
            shards.append(sharded_tensor.Shard.from_tensor_and_offsets(own, list(offset), rank))
        offset[dim] += part.shape[dim]
    return sharded_tensor.init_from_local_shards(shards, *tensor.shape)


def as_strided(name, tensor, mesh):
    """As FSDP2 over tensor parallelism does it. PyTorch's own placements cut the tensor."""
    if name.startswith("plain."):
        return tensor
    placements = [_StridedShard(0, split_factor=2 if name != "large" else 5), Shard(0)]
    local = tensor
    for placement, index in zip(placements, mesh.get_coordinate(), strict=True):
        local = placement._split_tensor(local, 2, with_padding=False)[0][index].clone()
    stride = tensor.contiguous().stride()
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=stride)


def write(out, tensors):
    rank = dist.get_rank()

    def save(folder, state, name="rank_{}.pt", **options):
        (out / folder).mkdir(exist_ok=True)
        torch.save(state, out / folder / name.format(rank), **options)

    def state_of(make, *arguments):
        return {"model": {name: make(name, t, *arguments) for name, t in tensors.items()}, **VALUES}

    meshes = {shape: init_device_mesh("cpu", shape) for shape in [(4,), (2, 2)]}
    line, grid = meshes.values()
    for folder, (shape, dims) in MESHES.items():
        save(folder, state_of(distribute, meshes[shape], dims))
    save("strided", state_of(as_strided, grid), "model_world_size_4_rank_{}.pt")
    save("strided", {"step": 1}, "extra_world_size_4_rank_{}.pt")
    sharded = state_of(as_sharded_tensor)
    save("sharded_tensors", sharded, "part-{:03}.bin")
    plain = {name: t for name, t in sharded["model"].items() if "float8" not in name}
    save("legacy", {"model": plain}, pickle_protocol=4, _use_new_zipfile_serialization=False)

    named = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    w = distribute_tensor(tensors["even"], line, [Shard(0)], src_data_rank=None)
    own = torch.full([2], float(rank))
    save(
        "mixed",
        {
            "embed": w,
            "head": w.detach(),
            "listed": [torch.nn.Parameter(w * 0), 1],
            f"stage{rank // 2}": distribute_tensor(tensors["vector"], named["data"], [Shard(0)]),
            "generator": own,
            "position": rank,
        },
    )
    save("partial", {"sum": DTensor.from_local(own, line, [Partial()]), "w": w})
    save("drifted", {"w": DTensor.from_local(own, grid, [Replicate(), Shard(0)])})

    state = state_of(distribute, grid, (None, 0))
    dcp.save(state, checkpoint_id=out / "dcp_ranks", use_collectives=False)
    dcp.save({"generator": own}, checkpoint_id=out / "dcp_own", use_collectives=False)
    state = state_of(distribute, grid, (0, 1))
    dcp.save(
        state, storage_writer=dcp.FileSystemWriter(out / "dcp_zstd", _extensions=[ZStandard()])
    )
    dense = {
        f"model.{name}": distribute(name, t.contiguous(), grid, (0, 1))
        for name, t in tensors.items()
        if name != "transposed"
    }
    writer = dcp.HuggingFaceStorageWriter(str(out / "dcp_safetensors"), save_distributed=True)
    dcp.save(dense, storage_writer=writer)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    write(Path(sys.argv[1]), make_tensors())
    dist.destroy_process_group()
