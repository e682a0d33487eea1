"""Loads on 2 ranks, beside the peers and beside the best bare loop that does the same work."""

import os
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from runs import (
    Run,
    checked,
    each_round,
    files_of,
    run_native,
    slowest,
    spread,
    take_turns,
    time_load,
    warm_up,
)
from workloads import LOAD_RANKS, Workload

LOAD_RANK = Path(__file__).with_name("load_rank.py")
# By our format, the peers and the formats that they read.
PEERS = {
    "native": {"dcp.load": "dcp"},
    "dcp": {"sw.load": "dcp", "dcp.load": "dcp"},
    "safetensors": {"get_slice": "safetensors"},
    "torch": {"torch.load": "torch"},
}
# These can only cut evenly, or take minutes over many tensors.
DENSE_PEERS = {"runai": "safetensors", "fastsafetensors": "safetensors", "tensorizer": "tensorizer"}


@dataclass(frozen=True)
class Row:
    workload: str
    format: str
    by: str
    is_cold: bool = False

    @property
    def name(self) -> str:
        return f"{self.workload}-{self.format}-{self.by}" + "-cold" * self.is_cold

    @property
    def peers(self) -> dict[str, str]:
        has_more = (self.workload, self.format) == ("dense", "safetensors")
        return {} if self.is_cold else PEERS[self.format] | (DENSE_PEERS if has_more else {})


ROWS = [
    *(Row("dense", format, by) for format in PEERS for by in ("rows", "columns")),
    *(Row("dense", format, "rows", is_cold=True) for format in ("native", "dcp", "safetensors")),
    Row("many", "dcp", "rows"),
    Row("many", "safetensors", "rows"),
    Row("gpt2", "safetensors", "rows"),
]
Results = dict[str, list[Run]]


def evict(row: Row, workload: Workload) -> None:
    for file in files_of(workload.checkpoint(row.format)) if row.is_cold else ():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_bare_read(row: Row, workload: Workload, mapped: bool, is_fresh: bool = False) -> Run:
    """By rows a rank reads its share of each file. In any other case it needs every page."""
    sizes = files_of(workload.checkpoint(row.format))
    shares = LOAD_RANKS if row.by == "rows" else 1
    ranges = [
        [(file, rank % shares * (size // shares), size // shares) for file, size in sizes.items()]
        for rank in range(LOAD_RANKS)
    ]
    cuts = 1 if row.by == "replicated" else LOAD_RANKS
    how = {"mapped": mapped, "checksum": row.format != "safetensors", "parts": cuts // shares}
    how["fresh"] = is_fresh
    target = sum(sizes.values()) // cuts
    return run_native(LOAD_RANKS, operation="bare_read", ranges=ranges, target=target, **how)


def time_peers(row: Row, workload: Workload) -> dict[str, Run]:
    """All in one launch, since PyTorch is slow to start."""
    paths = {peer: workload.checkpoint(format) for peer, format in row.peers.items()}
    request = {"manifest": workload.manifest, "by": row.by, "into": "touched", "paths": paths}
    runs = take_turns(LOAD_RANK, {}, rounds=1, **request)
    return {peer: checked(runs[peer][0], peer, workload, row.by) for peer in row.peers}


def measure(row: Row, workload: Workload, rounds: int, peers: bool) -> Results:
    """Lets the contenders take turns, so that a change in the machine's speed hits them alike."""
    warm_up(map(workload.checkpoint, (row.format, *(row.peers.values() if peers else ()))))
    runs: Results = defaultdict(list)
    for _ in each_round(row.name, rounds):
        evict(row, workload)
        runs["ours"].append(time_load(workload, row.format, row.by, LOAD_RANKS))
        for loop in ("pread", "mapped"):
            evict(row, workload)
            runs[loop].append(time_bare_read(row, workload, loop == "mapped"))
        for peer, result in time_peers(row, workload).items() if peers and row.peers else ():
            runs[peer].append(result)
    return dict(runs)


@dataclass(frozen=True)
class Summary:
    """Median seconds."""

    ours: float
    limit: float
    peers: dict[str, float]


def summarise(runs: Results) -> Summary:
    median = {who: statistics.median(slowest(results)) for who, results in runs.items()}
    median.pop("sw.load", None)
    ours, limit = median.pop("ours"), min(median.pop("pread"), median.pop("mapped"))
    return Summary(ours, limit, dict(sorted(median.items(), key=lambda item: item[1])))


def time_cells(row: Row, runs: Results) -> dict[str, str]:
    summary = summarise(runs)
    return {
        "Load": row.name,
        "Shardwright, s": spread(slowest(runs["ours"])),
        "Limit, s": f"{summary.limit:.3f}",
        "Ours / limit": f"{summary.ours / summary.limit:.2f}",
        "Peers, s": ", ".join(f"`{peer}` {s:.3f}" for peer, s in summary.peers.items()),
        "Fastest peer / ours": f"{min(summary.peers.values()) / summary.ours:.2f}"
        if summary.peers
        else "",
    }


def cost_cells(row: Row, runs: Results) -> dict[str, str]:
    """Each is the worst of any rank in any round."""
    ours = [rank for ranks in runs["ours"] for rank in ranks]
    peer = [
        rank for who in list(summarise(runs).peers)[:1] for ranks in runs[who] for rank in ranks
    ]

    def peak_over(field: str, ranks: Run) -> str:
        return f"{max(rank['peak'] - rank[field] for rank in ranks) / 2**20:.0f}" if ranks else ""

    # Of what the rank needs: a merged read also takes bytes that nothing uses.
    unverified = min(1, max(rank["unverified"] / rank["needed"] for rank in ours))
    return {
        "Load": row.name,
        "Read / needed": f"{max(rank['read'] / rank['needed'] for rank in ours):.3f}",
        "Unverified": f"{unverified:.0%}",
        "Peak beyond the target, MiB": peak_over("needed", ours),
        "Growth in the load, MiB": peak_over("before", ours),
        "Fastest peer's growth, MiB": peak_over("before", peer),
    }


def python_cells(row: Row, runs: Results) -> dict[str, str]:
    summary, seconds = summarise(runs), statistics.median(slowest(runs["sw.load"]))
    return {
        "Into DTensors": row.name,
        "`sw.load`, s": spread(slowest(runs["sw.load"])),
        "Python / C++": f"{seconds / summary.ours:.2f}",
        "`dcp.load` / Python": f"{summary.peers['dcp.load'] / seconds:.2f}",
    }
