"""Times Shardwright beside its peers and beside bare reads and writes. Prints Markdown tables."""

import argparse
import fnmatch
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import async_saves
import buckets
import busy_cores
import chart
import computed
import conversions
import hub_models
import loads
import local_steps
import profiling
import python_loads
import read_modes
import resumes
import saves
import scale
import slow_storage
import ties
import variations
from programs import program, run
from runs import print_table, spread
from summary import Result, summary_cells
from workloads import Workload

# The rows of the summary. Each module has ROWS by name, and a measure() that gives a Result.
SUMMARISED: list[Any] = [resumes, python_loads, async_saves]
NAMES = [
    *(name for kind in SUMMARISED for name in kind.ROWS),
    *(row.name for row in loads.ROWS),
    *variations.ROWS,
    *ties.ROWS,
    *slow_storage.ROWS,
    *(row.name for row in read_modes.ROWS),
    *conversions.WORKLOADS,
    *computed.ROWS,
    *saves.ROWS,
    *local_steps.ROWS,
    *hub_models.ROWS,
    *buckets.ROWS,
    *profiling.ROWS,
    *busy_cores.ROWS,
    *scale.REAL_ROWS,
    *scale.SIMULATED_ROWS,
    *scale.TRAFFIC_ROWS,
]


def inspect_cells(workload: Workload, format: str, rounds: int) -> dict[str, str]:
    path = workload.checkpoint(format)
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        run(program("shardwright"), "inspect", path)
        seconds.append(time.perf_counter() - start)
    return {"`inspect` of": f"{workload.name}-{format}", "Whole process, s": spread(seconds)}


def print_summary(by_kind: list[list[Result]], picture: Path | None) -> None:
    """The summary first, and then a table of details for each kind of row."""
    comparisons = [one for results in by_kind for result in results for one in result.comparisons]
    print_table(list(map(summary_cells, comparisons)))
    for results in by_kind:
        print_table([cells for result in results for cells in result.details])
    if picture:
        picture.write_text(chart.draw(comparisons))


def describe_machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else os.uname().machine}"


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("tests/bench/run", description=__doc__)
    parser.add_argument("scratch", type=Path, help="where the workloads are made and kept (25 GB)")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=[name for name in NAMES if not name.startswith("tenfold")],
        help=f"names or shell patterns (default: all but tenfold's): {', '.join(NAMES)}",
    )
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contender (default 5)")
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    parser.add_argument(
        "--contenders",
        nargs="+",
        default=["*"],
        help=f"who runs in the bucket rows, by name or pattern: {', '.join(buckets.CONTENDERS)}",
    )
    parser.add_argument(
        "--scale", type=int, default=1, choices=[1, 2, 4, 8, 16, 32, 64], help="shrink workloads"
    )
    parser.add_argument("--chart", type=Path, help="where to draw the summary, as SVG")
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for pattern in options.rows:
        if not fnmatch.filter(NAMES, pattern):
            parser.error(f"no row matches {pattern!r}; there are {', '.join(NAMES)}")
    for pattern in options.contenders:
        if not fnmatch.filter(buckets.CONTENDERS, pattern):
            parser.error(f"no contender matches {pattern!r}; see --help")
    return options


def main(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    chosen = {name for pattern in options.rows for name in fnmatch.filter(NAMES, pattern)}
    rounds, peers = options.rounds, not options.no_peers

    def workload(name: str) -> Workload:
        return Workload(name, options.scale, options.scratch.resolve())

    print(f"{describe_machine()}; scale 1/{options.scale}; medians of {rounds} rounds.")
    by_kind = [
        [
            kind.measure(name, workload(row.workload), rounds, peers)
            for name, row in kind.ROWS.items()
            if name in chosen
        ]
        for kind in SUMMARISED
    ]
    print_summary(by_kind, options.chart)

    rows = [row for row in loads.ROWS if row.name in chosen]
    results = {row: loads.measure(row, workload(row.workload), rounds, peers) for row in rows}
    print_table([loads.time_cells(*item) for item in results.items()])
    print_table([loads.cost_cells(*item) for item in results.items() if not item[0].is_cold])
    print_table([loads.python_cells(*item) for item in results.items() if "sw.load" in item[1]])
    checkpoints = dict.fromkeys((workload(row.workload), row.format) for row in rows)
    print_table([inspect_cells(*checkpoint, rounds) for checkpoint in checkpoints])

    varied = [item for item in variations.ROWS.items() if item[0] in chosen]
    for is_slow in (False, True):
        some = [(name, workload(row.workload)) for name, row in varied if row.is_slow == is_slow]
        print_table([variations.measure(*item, rounds) for item in some])
    print_table([ties.measure(n, workload("tied"), rounds) for n in ties.ROWS if n in chosen])
    dense = workload("dense")
    print_table([slow_storage.measure(n, dense, rounds) for n in slow_storage.ROWS if n in chosen])
    modes = [row for row in read_modes.ROWS if row.name in chosen]
    print_table([read_modes.measure(row, workload(row.workload), rounds) for row in modes])
    converted = [item for item in conversions.WORKLOADS.items() if item[0] in chosen]
    print_table([conversions.measure(name, workload(of), rounds, peers) for name, of in converted])
    jobs = [item for item in computed.ROWS.items() if item[0] in chosen]
    print_table([computed.measure(n, workload(row.workload), rounds, peers) for n, row in jobs])
    saved = [item for item in saves.ROWS.items() if item[0] in chosen]
    print_table([saves.measure(name, workload(row.workload), rounds, peers) for name, row in saved])
    for name in (name for name in local_steps.ROWS if name in chosen):
        print_table(local_steps.measure(name, dense, rounds))
    for name in (name for name in hub_models.ROWS if name in chosen):
        print_table(hub_models.measure(name, workload("experts"), rounds, peers))
    in_buckets = [name for name in buckets.ROWS if name in chosen]
    for table in buckets.measure(in_buckets, workload, rounds, peers, options.contenders):
        print_table(table)
    print_table([profiling.measure(n, dense, rounds) for n in profiling.ROWS if n in chosen])
    busy = [name for name in busy_cores.ROWS if name in chosen]
    print_table([busy_cores.measure(name, options.scratch, options.scale, rounds) for name in busy])
    print_table([scale.count_real(name, dense) for name in scale.REAL_ROWS if name in chosen])
    print_table([scale.simulate(name) for name in scale.SIMULATED_ROWS if name in chosen])
    traffic = [name for name in scale.TRAFFIC_ROWS if name in chosen]
    print_table([scale.simulate_traffic(name, options.scratch) for name in traffic])


if __name__ == "__main__":
    main(sys.argv[1:])
