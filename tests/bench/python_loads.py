"""Loads from Python, into touched and untouched memory. The contenders share one process."""

import statistics
import sys
from dataclasses import dataclass, field

import loads
from runs import checked, slowest, take_turns, time_load, warm_up
from summary import Result, compare, contender_cells
from workloads import LOAD_RANKS, Workload

# glibc starts with this threshold, and raises it as large blocks are freed. Fixing it gives each
# round new pages, as a new process would get.
NEW_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}
# With these it gives nothing back, so that only the first round has page faults.
KEPT_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
TOUCHED = "sw.load, touched"


@dataclass(frozen=True)
class Row:
    # Its name in the summary, if it is to be there.
    job: str
    workload: str
    format: str
    by: str
    # By each peer's name, the format that it reads.
    peers: dict[str, str]
    # "touched" or "empty" tensors, a "meta" model, or "nothing" for a read of the whole.
    into: str = "touched"
    # The summary's name for the same load from C++, if it is to have that too.
    cpp_job: str = ""
    allocator: dict[str, str] = field(default_factory=dict)


SLICES, MAPPED, DCP = {"get_slice": "safetensors"}, {"torch.load": "torch"}, {"dcp.load": "dcp"}
ROWS = {
    "user-dense-empty": Row(
        "*dense* into `torch.empty`", "dense", "safetensors", "rows", SLICES | MAPPED, "empty"
    ),
    "user-dense-meta": Row(
        "*dense* into a `meta` model", "dense", "safetensors", "rows", SLICES | MAPPED, "meta"
    ),
    "user-dense-read": Row(
        "*dense*, whole, by `sw.read`",
        *("dense", "safetensors", "replicated"),
        {"load_file": "safetensors"} | MAPPED,
        "nothing",
    ),
    **{
        f"user-dense-{format}-{by}": Row(f"*dense* {title}, by {by}", "dense", format, by, peers)
        for format, title, peers in (
            ("dcp", "DCP", DCP),
            ("safetensors", "safetensors", SLICES),
            ("torch", "torch file", MAPPED),
        )
        for by in ("rows", "columns")
    },
    "user-many-safetensors": Row("*many* safetensors", "many", "safetensors", "rows", SLICES),
    "user-many-dcp": Row("*many* DCP", "many", "dcp", "rows", DCP, cpp_job="*many* DCP, from C++"),
    # dcp.load reads through temporary tensors, so its time depends on what the allocator keeps.
    "pages-new": Row("", "dense", "dcp", "rows", DCP, allocator=NEW_PAGES),
    "pages-kept": Row("", "dense", "dcp", "rows", DCP, allocator=KEPT_PAGES),
}


def measure(name: str, workload: Workload, rounds: int, peers: bool) -> Result:
    row = ROWS[name]
    ours = "sw.read" if row.into == "nothing" else "sw.load"
    formats = {ours: row.format} | (row.peers if peers else {})
    paths = {who: workload.checkpoint(format) for who, format in formats.items()}
    warm_up(paths.values())
    print(f"{name}: {rounds} rounds", file=sys.stderr)
    is_fresh = row.into != "touched"
    request = {"manifest": workload.manifest, "by": row.by, "into": row.into, "paths": paths}
    runs = take_turns(
        loads.LOAD_RANK, NEW_PAGES if is_fresh else row.allocator, rounds=rounds, **request
    )
    for who, results in runs.items():
        for result in results:
            checked(result, who, workload, row.by)

    bare = loads.Row(row.workload, row.format, row.by)
    limits = [
        [loads.time_bare_read(bare, workload, mapped, is_fresh) for _ in range(rounds)]
        for mapped in (False, True)
    ]
    others = {peer: runs[peer] for peer in row.peers if peers}
    comparisons = [compare(row.job, runs[ours], others, limits)] if row.job else []
    if row.cpp_job:
        cpp = [time_load(workload, row.format, row.by, LOAD_RANKS) for _ in range(rounds)]
        comparisons.append(compare(row.cpp_job, cpp, others, limits))
    details = contender_cells(name, runs)
    baseline = statistics.median(slowest(runs[TOUCHED if is_fresh else ours]))
    for cells, results in zip(details, runs.values(), strict=True):
        cells["Over ours into touched memory"] = (
            f"{statistics.median(slowest(results)) / baseline:.2f}"
        )
    return Result(comparisons, details)
