"""Conversions and verifications with a wait before every storage call, and without it."""

import os
import shutil
import statistics

from programs import program, run
from runs import Run, each_round, run_native, slowest, spread
from workloads import LOAD_RANKS, Workload

# The format of the source, and for a conversion the name of its destination.
ROWS = {
    "dense-convert-dcp-torch-slow": ("dcp", "out.pt"),
    "dense-convert-safetensors-native-slow": ("safetensors", "out"),
    "dense-convert-native-safetensors-slow": ("native", "out.safetensors"),
    "dense-verify-native-slow": ("native", None),
    "dense-verify-dcp-slow": ("dcp", None),
    "dense-verify-torch-slow": ("torch", None),
}
# "without" goes through the same store as "with", which maps nothing. "local" is the usual way.
STORES: dict[str, dict[str, int]] = {
    "with": {"latency_us": 2000},
    "without": {"latency_us": 0},
    "local": {},
}


def time_one(name: str, workload: Workload, store: str) -> Run:
    format, destination = ROWS[name]
    request = {"path": workload.checkpoint(format), **STORES[store]}
    if destination is None:
        return run_native(LOAD_RANKS, operation="verify", **request)
    out = workload.folder / "converted" / destination
    shutil.rmtree(out.parent, ignore_errors=True)
    os.sync()
    result = run_native(LOAD_RANKS, operation="convert", out=out, sync=False, **request)
    run(program("shardwright"), "diff", out, workload.checkpoint("safetensors"), timeout=1800)
    shutil.rmtree(out.parent)
    return result


def measure(name: str, workload: Workload, rounds: int) -> dict[str, str]:
    """The cells of one row."""
    time_one(name, workload, "local")  # Makes what is missing, and warms the page cache.
    runs: dict[str, list[Run]] = {store: [] for store in STORES}
    for _ in each_round(name, rounds):
        for store, results in runs.items():
            results.append(time_one(name, workload, store))
    medians = {store: statistics.median(slowest(runs[store])) for store in STORES}
    ranks = [rank for result in runs["with"] for rank in result]
    return {
        "Job": name,
        "With, s": spread(slowest(runs["with"])),
        "Without, s": spread(slowest(runs["without"])),
        "Ratio": f"{medians['with'] / medians['without']:.2f}",
        "Local, s": spread(slowest(runs["local"])),
        "Peak a rank, MiB": f"{max(rank['peak'] for rank in ranks) / 2**20:.0f}",
        "Calls": f"{max(rank['calls'] for rank in ranks):.0f}",
    }
