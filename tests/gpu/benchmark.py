"""A warm load of the dense workload into device memory, beside its peers and the bus's limit."""

import json
import math
import statistics
from pathlib import Path

from machine import Machine
from python_suite import run_python
from shapes import dense_shapes

# The first run of each starts CUDA and NCCL, and is reported apart.
RUNS = 4
TARGETS = {"safetensors": 2, "dcp.load": 5}


def benchmark(machine: Machine, scale: int, scratch: Path) -> None:
    tensors = list(dense_shapes(scale).items())
    size = sum(2 * math.prod(shape) for _, shape in tensors)
    native, safetensors = str(scratch / "native"), str(scratch / "dense.safetensors")
    crc = machine.ask("write", tensors=tensors, paths=[native, safetensors])["crc"]
    common = {"tensors": tensors, "crc": crc, "runs": RUNS}

    print(f"dense, {size / 1e9:.3f} GB, warm; every load's bytes are checked")
    if machine.emulated:
        print("Emulated, with the peers on the CPU: these times say nothing of a GPU.")
    print(f"{'':56}{'first':>9}{'median':>9}{'GB/s':>8}")

    def report(title: str, seconds: list[float]) -> float:
        median = statistics.median(seconds[1:])
        print(f"{title:56}{seconds[0]:7.3f} s{median:7.3f} s{size / median / 1e9:8.2f}", flush=True)
        return median

    def load(title: str, path: str, read: str = "direct", ranks: int | None = None) -> float:
        answer = machine.ask("load", ranks, path=path, read=read, **common)
        return report(f"Shardwright, {title}", answer["seconds"])

    report("Pinned-copy limit", machine.ask("pinned", bytes=size, runs=RUNS)["seconds"])
    load("native, checksums verified", native)
    load("the safetensors file", safetensors)

    dcp = str(scratch / "dcp")
    device = "cpu" if machine.emulated else "cuda"
    request = {"safetensors": safetensors, "dcp": dcp, "device": device, **common}
    done = run_python(Path(__file__).with_name("peers.py"), json.dumps(request))
    for peer, (theirs, ours) in json.loads(done.stdout.splitlines()[-1]).items():
        ratio = report(f'{peer}, device="{device}"', theirs) / report(
            "sw.load, the same files", ours
        )
        print(f"  {ratio:.2f} times as fast; the target is {TARGETS[peer]}")

    ranks = min(max(machine.gpus, 2), 8)
    sharing = " sharing a GPU" if ranks > machine.gpus else ""
    for read in ("direct", "shared"):
        load(f"native, {ranks} replicas{sharing}, {read}", native, read, ranks)
