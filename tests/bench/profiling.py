"""What a memory profile adds to a load."""

import json
import os
import statistics
from pathlib import Path

from runs import Run, each_round, slowest, spread, time_load
from workloads import LOAD_RANKS, Workload

# Each row's format.
ROWS = {"dense-dcp-profiled": "dcp"}


def time_one(workload: Workload, format: str, **profile: Path) -> Run:
    return time_load(workload, format, "rows", LOAD_RANKS, "auto", **profile)


def measure(name: str, workload: Workload, rounds: int) -> dict[str, str]:
    """The cells of one row. The profiled time runs from opening the scope to the written report."""
    folder = workload.folder / "profile"
    workload.checkpoint(ROWS[name])
    os.sync()
    time_one(workload, ROWS[name])  # Warms the page cache.
    plain, profiled = [], []
    for _ in each_round(name, rounds):
        plain.append(time_one(workload, ROWS[name]))
        profiled.append(time_one(workload, ROWS[name], profile=folder))
    peaks = [rank["peak"] for rank in json.loads((folder / "summary.json").read_text())["ranks"]]
    if len(peaks) != LOAD_RANKS or min(peaks) == 0:
        raise RuntimeError(f"the profile missed a rank's load: its peaks are {peaks}")

    def in_load(runs: list[Run]) -> float:
        return statistics.median(max(rank["load_seconds"] for rank in run) for run in runs)

    whole = statistics.median(slowest(profiled)) / statistics.median(slowest(plain))
    return {
        "Memory profile of": name,
        "Without, s": spread(slowest(plain)),
        "With, and its report, s": spread(slowest(profiled)),
        "Added": f"{whole - 1:.1%}",
        "Added to the load itself": f"{in_load(profiled) / in_load(plain) - 1:.1%}",
        "Peak that it found, MiB": f"{max(peaks) / 2**20:.1f}",
    }
