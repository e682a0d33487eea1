"""Loads with something added, each beside the same load without it."""

import os
import statistics
from dataclasses import dataclass, replace

from runs import Run, each_round, slowest, spread, time_load
from workloads import LOAD_RANKS, Workload


@dataclass(frozen=True)
class Row:
    workload: str
    format: str
    by: str = "rows"
    variant: str = "plain"
    baseline: str = "plain"
    # The baseline then goes through the same store, which maps nothing, with no wait.
    is_slow: bool = False


ROWS = {
    "dense-native-fused": Row("dense", "native", variant="fused"),
    "dense-dcp-fused": Row("dense", "dcp", variant="fused"),
    "dense-native-transposed": Row("dense", "native", variant="transposed"),
    "dense-dcp-transposed": Row("dense", "dcp", variant="transposed"),
    "dense-float32-as-bfloat16": Row("dense", "float32", baseline="float32"),
    "dense-native-rows-slow": Row("dense", "native", is_slow=True),
    "dense-native-columns-slow": Row("dense", "native", "columns", is_slow=True),
    "dense-dcp-rows-slow": Row("dense", "dcp", is_slow=True),
    "dense-safetensors-rows-slow": Row("dense", "safetensors", is_slow=True),
    "many-dcp-rows-slow": Row("many", "dcp", is_slow=True),
    "many-native-rows-slow": Row("many", "native", is_slow=True),
}


def time_one(row: Row, workload: Workload, is_varied: bool) -> Run:
    target = replace(workload, variant=row.variant if is_varied else row.baseline)
    latency = {"latency_us": 2000 * is_varied} if row.is_slow else {}
    return time_load(target, row.format, row.by, LOAD_RANKS, "auto", **latency)


def measure(name: str, workload: Workload, rounds: int) -> dict[str, str]:
    """The cells of one row."""
    row = ROWS[name]
    time_one(row, workload, is_varied=True)  # Makes what is missing, and warms the page cache.
    os.sync()
    plain, varied = [], []
    for _ in each_round(name, rounds):
        plain.append(time_one(row, workload, is_varied=False))
        varied.append(time_one(row, workload, is_varied=True))
    ranks = [rank for run in varied for rank in run]
    ratio = statistics.median(slowest(varied)) / statistics.median(slowest(plain))
    return {
        "Load": name,
        "With, s": spread(slowest(varied)),
        "Without, s": spread(slowest(plain)),
        "Ratio": f"{ratio:.2f}",
        "Read / needed": f"{max(rank['read'] / rank['stored'] for rank in ranks):.3f}",
        "Peak beyond the target, MiB": f"{max(r['peak'] - r['needed'] for r in ranks) / 2**20:.0f}",
    } | ({"Calls": f"{max(rank['calls'] for rank in ranks):.0f}"} if row.is_slow else {})
