"""Conversions from DCP to one torch.save file, beside PyTorch's own and beside a plain copy."""

import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from programs import program, run
from runs import Run, each_round, parse_run, run_native, slowest, spread
from workloads import LOAD_RANKS, TORCH_RANK, Workload

WORKLOADS = {f"{name}-dcp-to-torch": name for name in ("dense", "many", "tenfold")}


def time_ours(workload: Workload, out: Path, sync: bool) -> Run:
    source = workload.checkpoint("dcp")
    result = run_native(LOAD_RANKS, operation="convert", path=source, out=out, sync=sync)
    run(program("shardwright"), "diff", out, workload.checkpoint("safetensors"), timeout=1800)
    return result


def time_copy(workload: Workload, out: Path) -> Run:
    """Each rank copies its half of every file into its part of one new file, and syncs."""
    sizes = {file: file.stat().st_size for file in workload.checkpoint("dcp").iterdir()}
    ranges = [
        [(file, rank * (size // LOAD_RANKS), size // LOAD_RANKS) for file, size in sizes.items()]
        for rank in range(LOAD_RANKS)
    ]
    share = sum(size for _, _, size in ranges[0])
    return run_native(LOAD_RANKS, operation="bare_copy", ranges=ranges, share=share, out=out)


def time_peer(workload: Workload, out: Path) -> Run:
    peer = run(
        sys.executable, TORCH_RANK, "dcp_to_torch", workload.checkpoint("dcp"), out, timeout=1800
    )
    return parse_run(peer.stdout, 1)


def measure(name: str, workload: Workload, rounds: int, peers: bool) -> dict[str, str]:
    """The cells of one row. Each run starts with nothing left to write back to the disk."""
    out = workload.folder / "converted.pt"
    contenders: dict[str, Callable[[], Run]] = {
        "unsynced": lambda: time_ours(workload, out, sync=False)
    }
    # That workload is there for its memory, and PyTorch would need 27 GB for it.
    if workload.name != "tenfold":
        contenders["synced"] = lambda: time_ours(workload, out, sync=True)
        contenders["copy"] = lambda: time_copy(workload, out)
        if peers:
            contenders["peer"] = lambda: time_peer(workload, out)
    run(program("shardwright"), "verify", workload.checkpoint("dcp"), timeout=1800)  # Warms it.
    runs: dict[str, list[Run]] = {who: [] for who in contenders}
    for _ in each_round(name, rounds):
        for who, contender in contenders.items():
            out.unlink(missing_ok=True)
            os.sync()
            runs[who].append(contender())
    out.unlink()

    def seconds(who: str) -> str:
        return spread(slowest(runs[who])) if who in runs else ""

    def ratio(above: str, below: str) -> str:
        if above not in runs:
            return ""
        medians = [statistics.median(slowest(runs[who])) for who in (above, below)]
        return f"{medians[0] / medians[1]:.2f}"

    def peak(*contenders: str) -> str:
        peaks = [
            rank["peak"] for who in contenders for ranks in runs.get(who, []) for rank in ranks
        ]
        return f"{max(peaks) / 2**20:.0f}" if peaks else ""

    return {
        "Conversion": name,
        "Unsynced, s": seconds("unsynced"),
        "`dcp_to_torch`, s": seconds("peer"),
        "Peer / ours": ratio("peer", "unsynced"),
        "Synced, s": seconds("synced"),
        "Synced copy, s": seconds("copy"),
        "Ours / copy": ratio("synced", "copy"),
        "Peak a rank, MiB": peak("unsynced", "synced"),
        "Peer's peak, MiB": peak("peer"),
    }
