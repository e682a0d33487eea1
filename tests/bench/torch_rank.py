"""The loads of the peers, and one gloo rank of what else PyTorch does in the benchmark.

Usage: torch_rank.py save MANIFEST BY SAFETENSORS DESTINATION
       torch_rank.py SAVER MANIFEST BY SAFETENSORS DESTINATION      prints a line of JSON
       torch_rank.py dcp_to_torch SOURCE DESTINATION  the same, in one process without gloo
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardwright as sw
from rank_meter import memory_status, tell
from targets import cut_dimension, part_of

# A rank's slice of a tensor, and where that lies in the whole.
Slices = dict[str, tuple[torch.Tensor, tuple[slice, ...]]]
State = dict[str, DTensor]


def allocate(
    manifest: Path, by: str, make: Callable[..., torch.Tensor] = torch.ones
) -> tuple[State, Slices]:
    """DTensors over what `make(shape, dtype=...)` gives, and the same memory as plain tensors."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    state: State = {}
    slices: Slices = {}
    target = json.loads(manifest.read_text())
    for name, shape in target["tensors"]:
        dim = cut_dimension(by, len(shape))
        whole = torch.empty(shape, device="meta")
        rows = slice(None) if by == "replicated" else part_of(shape[dim], ranks, rank)
        where = (slice(None),) * dim + (rows,)
        local = make(whole[where].shape, dtype=getattr(torch, target["dtype"]))
        slices[name] = local, where
        placement = Replicate() if by == "replicated" else Shard(dim)
        state[name] = DTensor.from_local(
            local, mesh, [placement], shape=whole.shape, stride=whole.stride()
        )
    return state, slices


def load_dcp(path: str, state: State, slices: Slices) -> None:
    dcp.load(state, checkpoint_id=path)


def load_safetensors(path: str, state: State, slices: Slices) -> None:
    with safe_open(path, "pt") as file:
        for name, (local, where) in slices.items():
            local.copy_(file.get_slice(name)[where])


def load_ours(path: str, state: State, slices: Slices) -> None:
    sw.load(state, path, {"unexpected": "ignore"})


def take_slices(tensors: Iterable[tuple[str, torch.Tensor]], slices: Slices) -> None:
    for name, tensor in tensors:
        if name in slices:
            slices[name][0].copy_(tensor[slices[name][1]])


def load_mapped(path: str, state: State, slices: Slices) -> None:
    take_slices(torch.load(path, mmap=True).items(), slices)


def load_streamed(path: str, state: State, slices: Slices) -> None:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        take_slices(streamer.get_tensors(), slices)


def load_fast(path: str, state: State, slices: Slices) -> None:
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(dist.group.WORLD, "cpu", nogds=True)
    loader.add_filenames({rank: [path] * (rank == 0) for rank in range(dist.get_world_size())})
    buffer = loader.copy_files_to_device()
    for name, (local, where) in slices.items():
        local.copy_(buffer.get_sharded(name, dim=len(where) - 1))
    buffer.close()
    loader.close()


def load_tensorized(path: str, state: State, slices: Slices) -> None:
    from tensorizer import TensorDeserializer

    with TensorDeserializer(path, device="cpu", filter_func=slices.__contains__) as tensors:
        take_slices(tensors.items(), slices)


PEERS: dict[str, Callable[[str, State, Slices], None]] = {
    "sw.load": load_ours,
    "dcp.load": load_dcp,
    "get_slice": load_safetensors,
    "torch.load": load_mapped,
    "runai": load_streamed,
    "fastsafetensors": load_fast,
    "tensorizer": load_tensorized,
}


def time_save(saver: str, state: State, destination: str) -> dict[str, float]:
    """The time for which the second of two saves keeps its caller."""
    last = next(reversed(state))
    for is_timed in (False, True):
        dist.barrier()
        start = time.perf_counter()
        if saver == "dcp.save":
            dcp.save(state if is_timed else {last: state[last]}, checkpoint_id=destination)
            seconds = time.perf_counter() - start
        else:
            pending = dcp.async_save(state, checkpoint_id=destination)
            seconds = time.perf_counter() - start
            assert isinstance(pending, Future)
            pending.result()
    return {"seconds": seconds}


def time_conversion(source: str, destination: str) -> None:
    start = time.perf_counter()
    dcp_to_torch_save(source, destination)
    seconds = time.perf_counter() - start
    print(json.dumps({"rank": 0, "seconds": seconds, "peak": memory_status("VmHWM")}))


def main(operation: str, manifest: str, by: str, source: str, destination: str) -> None:
    dist.init_process_group("gloo")
    state, slices = allocate(Path(manifest), by)
    load_safetensors(source, state, slices)
    if operation == "save":
        dcp.save(state, checkpoint_id=destination)
    else:
        tell(operation, time_save(operation, state, destination))
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "dcp_to_torch":
        time_conversion(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
