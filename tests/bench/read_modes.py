"""Direct, shared and automatic reads of bytes that several ranks need."""

import os
import statistics
from dataclasses import dataclass

from runs import Run, each_round, files_of, slowest, spread, time_load
from workloads import SHARING_RANKS, Workload

MODES = ("direct", "shared", "auto")


@dataclass(frozen=True)
class Row:
    workload: str
    format: str
    by: str

    @property
    def name(self) -> str:
        return f"{self.workload}-{self.format}-{self.by}-{SHARING_RANKS}"


ROWS = [
    Row("dense", "dcp", "replicated"),
    Row("dense", "dcp", "columns"),
    Row("dense", "native", "columns"),
    Row("dense", "safetensors", "columns"),
    Row("many", "dcp", "replicated"),
    Row("many", "dcp", "columns"),
]


def measure(row: Row, workload: Workload, rounds: int) -> dict[str, str]:
    """The cells of one row. The modes take turns, after a run that warms the page cache."""
    size = sum(files_of(workload.checkpoint(row.format)).values())
    os.sync()
    time_load(workload, row.format, "columns", SHARING_RANKS)
    runs: dict[str, list[Run]] = {mode: [] for mode in MODES}
    for _ in each_round(row.name, rounds):
        for mode in MODES:
            runs[mode].append(time_load(workload, row.format, row.by, SHARING_RANKS, mode))

    median = {mode: statistics.median(slowest(runs[mode])) for mode in MODES}
    read = {mode: max(sum(rank["read"] for rank in run) for run in runs[mode]) for mode in MODES}
    extra = max(rank["peak"] - rank["needed"] for run in runs["shared"] for rank in run)
    return {
        "Load": row.name,
        **{f"`{mode}`, s": spread(slowest(runs[mode])) for mode in MODES},
        "`auto` took": "shared" if runs["auto"][0][0]["shared"] else "direct",
        "`auto` / better": f"{median['auto'] / min(median['direct'], median['shared']):.2f}",
        "Direct: read / size": f"{read['direct'] / size:.3f}",
        "Shared: read / size": f"{read['shared'] / size:.3f}",
        "Shared: peak beyond the target, MiB": f"{extra / 2**20:.0f}",
    }
