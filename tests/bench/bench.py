"""Times Shardwright beside its peers and beside bare reads and writes. Prints Markdown tables."""

import argparse
import fnmatch
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import conversions
import profiling
import read_modes
import saves
from programs import program, run, run_on_gloo
from runs import Run, checked, parse_run, print_table, run_native, slowest, spread, time_load
from workloads import LOAD_RANKS, TORCH_RANK, Workload


@dataclass(frozen=True)
class Row:
    workload: str
    format: str
    by: str
    peer: str | None

    @property
    def name(self) -> str:
        return f"{self.workload}-{self.format}-{self.by}"


ROWS = [
    Row("dense", "dcp", "rows", "dcp.load"),
    Row("dense", "dcp", "columns", "dcp.load"),
    Row("dense", "safetensors", "rows", "get_slice"),
    Row("dense", "safetensors", "columns", "get_slice"),
    Row("dense", "native", "rows", None),
    Row("dense", "native", "columns", None),
    Row("many", "dcp", "rows", "dcp.load"),
]


def time_ours(row: Row, workload: Workload) -> Run:
    return time_load(workload, row.format, row.by, LOAD_RANKS)


def time_python(row: Row, workload: Workload, loader: str) -> Run:
    path = workload.checkpoint(row.format)
    result = run_on_gloo(TORCH_RANK, loader, workload.manifest, row.by, path, ranks=LOAD_RANKS)
    return checked(parse_run(result.stdout, LOAD_RANKS), loader, workload, row.by)


def time_bare_read(row: Row, workload: Workload, checksum: bool) -> Run:
    """By rows a rank reads its share of each file. Columns cross every block, so it reads all."""
    path = workload.checkpoint(row.format)
    sizes = {file: file.stat().st_size for file in ([path] if path.is_file() else path.iterdir())}
    parts = LOAD_RANKS if row.by == "rows" else 1
    ranges = [
        [(file, rank % parts * (size // parts), size // parts) for file, size in sizes.items()]
        for rank in range(LOAD_RANKS)
    ]
    target = math.ceil(sum(sizes.values()) / LOAD_RANKS)
    return run_native(
        LOAD_RANKS, operation="bare_read", ranges=ranges, target=target, checksum=checksum
    )


def measure(row: Row, workload: Workload, rounds: int, peers: bool) -> dict[str, list[Run]]:
    """Lets the contenders take turns, so that a change in the machine's speed hits them alike."""
    contenders: dict[str, Callable[[Row, Workload], Run]] = {
        "ours": time_ours,
        "bare": partial(time_bare_read, checksum=False),
        "bare with CRC": partial(time_bare_read, checksum=True),
    }
    if peers and row.peer:
        contenders["peer"] = partial(time_python, loader=row.peer)
    if peers and row.format == "dcp":
        contenders["python"] = partial(time_python, loader="sw.load")
    workload.checkpoint(row.format)
    os.sync()  # Writing a new checkpoint back to the disk would take from the timed runs.
    contenders["bare"](row, workload)  # Warms the page cache.
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for turn in range(rounds):
        print(f"{row.name}: round {turn + 1} of {rounds}", file=sys.stderr)
        for name, contender in contenders.items():
            runs[name].append(contender(row, workload))
    return runs


def time_cells(row: Row, runs: dict[str, list[Run]]) -> dict[str, str]:
    median = {name: statistics.median(slowest(of_one)) for name, of_one in runs.items()}
    has_peer = "peer" in runs
    return {
        "Load": row.name,
        "Shardwright, s": spread(slowest(runs["ours"])),
        "Peer, s": f"`{row.peer}` {spread(slowest(runs['peer']))}" if has_peer else "",
        "Peer / ours": f"{median['peer'] / median['ours']:.2f}" if has_peer else "",
        "Bare read, s": f"{median['bare']:.3f}",
        "With CRC, s": f"{median['bare with CRC']:.3f}",
        "Ours / with CRC": f"{median['ours'] / median['bare with CRC']:.2f}",
    }


def cost_cells(row: Row, runs: dict[str, list[Run]]) -> dict[str, str]:
    """Each is the worst of any rank in any round."""
    ours = [rank for ranks in runs["ours"] for rank in ranks]
    peer = [rank for ranks in runs.get("peer", []) for rank in ranks]

    def peak_over(field: str, ranks: Run) -> str:
        return f"{max(rank['peak'] - rank[field] for rank in ranks) / 2**20:.0f}" if ranks else ""

    return {
        "Load": row.name,
        "Read / needed": f"{max(rank['read'] / rank['needed'] for rank in ours):.3f}",
        "Unverified": f"{max(rank['unverified'] / rank['read'] for rank in ours):.0%}",
        "Peak beyond the target, MiB": peak_over("needed", ours),
        "Growth in the load, MiB": peak_over("before", ours),
        "Peer's growth, MiB": peak_over("before", peer),
    }


def python_cells(row: Row, runs: dict[str, list[Run]]) -> dict[str, str]:
    median = {name: statistics.median(slowest(of_one)) for name, of_one in runs.items()}
    return {
        "Into DTensors": row.name,
        "`sw.load`, s": spread(slowest(runs["python"])),
        "Python / C++": f"{median['python'] / median['ours']:.2f}",
        "Peer / Python": f"{median['peer'] / median['python']:.2f}",
    }


def inspect_cells(workload: Workload, format: str, rounds: int) -> dict[str, str]:
    path = workload.checkpoint(format)
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        run(program("shardwright"), "inspect", path)
        seconds.append(time.perf_counter() - start)
    return {"`inspect` of": f"{workload.name}-{format}", "Whole process, s": spread(seconds)}


def describe_machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else os.uname().machine}"


def main(arguments: Sequence[str]) -> None:
    names = [row.name for row in ROWS] + [row.name for row in read_modes.ROWS]
    names += [*conversions.WORKLOADS, *saves.ROWS, *profiling.ROWS]
    parser = argparse.ArgumentParser("tests/bench/run", description=__doc__)
    parser.add_argument("scratch", type=Path, help="where the workloads are made and kept (9 GB)")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["dense*", "many*"],
        help=f"names or shell patterns (default: all but tenfold's): {', '.join(names)}",
    )
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contender (default 5)")
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch and safetensors")
    parser.add_argument(
        "--scale", type=int, default=1, choices=[1, 2, 4, 8, 16, 32, 64], help="shrink workloads"
    )
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for pattern in options.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row matches {pattern!r}; there are {', '.join(names)}")

    def is_chosen(name: str) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in options.rows)

    def workload(name: str) -> Workload:
        return Workload(name, options.scale, options.scratch.resolve())

    rows = [row for row in ROWS if is_chosen(row.name)]
    results = {
        row: measure(row, workload(row.workload), options.rounds, not options.no_peers)
        for row in rows
    }
    modes = [
        read_modes.measure(row, workload(row.workload), options.rounds)
        for row in read_modes.ROWS
        if is_chosen(row.name)
    ]
    converted = [
        conversions.measure(name, workload(source), options.rounds, not options.no_peers)
        for name, source in conversions.WORKLOADS.items()
        if is_chosen(name)
    ]
    saved = [
        saves.measure(name, workload(row.workload), options.rounds, not options.no_peers)
        for name, row in saves.ROWS.items()
        if is_chosen(name)
    ]
    profiled = [
        profiling.measure(name, workload("dense"), options.rounds)
        for name in profiling.ROWS
        if is_chosen(name)
    ]
    checkpoints = dict.fromkeys((workload(row.workload), row.format) for row in rows)

    print(f"{describe_machine()}; scale 1/{options.scale}; medians of {options.rounds} rounds.")
    print_table([time_cells(row, runs) for row, runs in results.items()])
    print_table([cost_cells(row, runs) for row, runs in results.items()])
    print_table([python_cells(row, runs) for row, runs in results.items() if "python" in runs])
    print_table([inspect_cells(*checkpoint, options.rounds) for checkpoint in checkpoints])
    print_table(modes)
    print_table(converted)
    print_table(saved)
    print_table(profiled)


if __name__ == "__main__":
    main(sys.argv[1:])
