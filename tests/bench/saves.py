"""Saves from memory, beside PyTorch's and beside what the hardware needs for the same bytes."""

import os
import shutil
import statistics
from dataclasses import dataclass

from programs import program, run, run_on_gloo
from runs import Run, each_round, parse_run, run_native, slowest, spread
from workloads import LOAD_RANKS, TORCH_RANK, Workload


@dataclass(frozen=True)
class Row:
    workload: str
    ours: str
    peer: str
    limit: str


ROWS = {
    "dense-save": Row("dense", "save", "dcp.save", "bare_write"),
    "many-save": Row("many", "save", "dcp.save", "bare_write"),
    "dense-async-stall": Row("dense", "async_save", "dcp.async_save", "memcpy"),
    "many-async-stall": Row("many", "async_save", "dcp.async_save", "memcpy"),
}


def time_one(row: Row, how: str, workload: Workload) -> Run:
    source, out = workload.checkpoint("safetensors"), workload.folder / "saved"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    os.sync()
    if how == row.peer:
        arguments = [how, workload.manifest, "rows", source, out]
        result = parse_run(run_on_gloo(TORCH_RANK, *arguments, ranks=LOAD_RANKS).stdout, LOAD_RANKS)
    else:
        request = {"manifest": workload.manifest, "by": "rows", "path": source, "out": out}
        result = run_native(LOAD_RANKS, operation="save", how=how, **request)
    if how != row.limit:
        run(program("shardwright"), "diff", out, source)
    shutil.rmtree(out)
    return result


def measure(name: str, workload: Workload, rounds: int, peers: bool) -> dict[str, str]:
    """The cells of one row."""
    row = ROWS[name]
    runs: dict[str, list[Run]] = {how: [] for how in (row.ours, row.limit, row.peer)[: 2 + peers]}
    for _ in each_round(name, rounds):
        for how, results in runs.items():
            results.append(time_one(row, how, workload))
    median = {how: statistics.median(slowest(results)) for how, results in runs.items()}
    return {
        "Save": name,
        "Shardwright, s": spread(slowest(runs[row.ours])),
        "Peer, s": f"`{row.peer}` {spread(slowest(runs[row.peer]))}" if peers else "",
        "Peer / ours": f"{median[row.peer] / median[row.ours]:.2f}" if peers else "",
        "Limit, s": f"{row.limit.replace('_', ' ')} {spread(slowest(runs[row.limit]))}",
        "Ours / limit": f"{median[row.ours] / median[row.limit]:.2f}",
    }
