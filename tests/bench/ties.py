"""A tied embedding that the file holds twice, so that the load must compare the two copies."""

import statistics

from runs import Run, each_round, slowest, spread, time_load, warm_up
from workloads import LOAD_RANKS, Workload

# By name, the format.
ROWS = {f"tied-{format}": format for format in ("safetensors", "dcp", "native")}


def measure(name: str, workload: Workload, rounds: int) -> dict[str, str]:
    """Beside a load of both copies into two tensors, and of the first alone."""
    warm_up([workload.checkpoint(ROWS[name])])
    runs: dict[str, list[Run]] = {"tied": [], "apart": [], "ignored": []}
    for _ in each_round(name, rounds):
        for second, results in runs.items():
            results.append(time_load(workload, ROWS[name], "rows", LOAD_RANKS, second=second))
    median = {second: statistics.median(slowest(results)) for second, results in runs.items()}
    growth = max(rank["peak"] - rank["before"] for run in runs["tied"] for rank in run)
    return {
        "Load": name,
        "Tied, s": spread(slowest(runs["tied"])),
        "Untied, s": spread(slowest(runs["apart"])),
        "One copy, s": spread(slowest(runs["ignored"])),
        "Tied / untied": f"{median['tied'] / median['apart']:.2f}",
        "Tied / one copy": f"{median['tied'] / median['ignored']:.2f}",
        "Growth in the load, MiB": f"{growth / 2**20:.0f}",
    }
