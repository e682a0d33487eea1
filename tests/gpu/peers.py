"""The Python package beside safetensors and PyTorch, in the GPU benchmark.

Usage: peers.py REQUEST, a JSON object. For each peer it prints, as JSON, the seconds of its runs
and of ours on the same files.
"""

import json
import sys
import time
import warnings
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import shardwright as sw

State = dict[str, torch.Tensor]


def time_runs(request: dict[str, Any], load: Callable[[State], State]) -> list[float]:
    device = request["device"]
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    seconds = []
    for _ in range(request["runs"]):
        target = {
            name: torch.zeros(shape, dtype=torch.bfloat16, device=device)
            for name, shape in request["tensors"]
        }
        finish()
        start = time.perf_counter()
        state = load(target)
        finish()
        seconds.append(time.perf_counter() - start)
        crc = 0
        for name, _ in request["tensors"]:
            crc = zlib.crc32(state[name].view(torch.int16).cpu().numpy(), crc)
        if crc != request["crc"]:
            raise SystemExit("a load gave wrong bytes")
        # PyTorch keeps the memory, so that later runs of load_file() do not pay for allocating.
        del state, target
    return seconds


def main(request: dict[str, Any]) -> None:
    warnings.simplefilter("ignore")  # That DCP runs in a single process.
    dcp.save(load_file(request["safetensors"]), checkpoint_id=request["dcp"])

    def by_safetensors(target: State) -> State:
        loaded: State = load_file(request["safetensors"], device=request["device"])
        return loaded

    def by_dcp(target: State) -> State:
        dcp.load(target, checkpoint_id=request["dcp"])
        return target

    def by_us(files: str, target: State) -> State:
        sw.load(target, request[files])
        return target

    loads = {
        "safetensors": (by_safetensors, partial(by_us, "safetensors")),
        "dcp.load": (by_dcp, partial(by_us, "dcp")),
    }
    print(
        json.dumps({peer: [time_runs(request, one) for one in two] for peer, two in loads.items()})
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
