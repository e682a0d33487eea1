"""Dequantising, merging an adapter and averaging, each beside the job that it is compared with."""

import functools
import mmap
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from computed_files import AVERAGED, check_average, check_dequantized, computed_file
from programs import program, run
from runs import Run, each_round, parse_run, run_native, slowest, spread, warm_up
from workloads import LOAD_RANKS, Workload

PEFT_MERGE = Path(__file__).with_name("peft_merge.py")


@dataclass(frozen=True)
class Row:
    workload: str
    job: str


ROWS = {
    f"{workload}-{job}": Row(workload, job)
    for workload in ("dense", "tenfold")
    for job in ("dequantize", "merge", "average")
}


@dataclass(frozen=True)
class Contest:
    sources: list[Path]
    options: dict[str, object]
    other: str
    time_other: Callable[[Path], Run]
    # Gets what the two have written.
    check: Callable[[Path, Path], None]


def time_ours(sources: list[Path], out: Path, **options: object) -> Run:
    return run_native(LOAD_RANKS, operation="compute", paths=sources, out=out, **options)


def time_bare_average(sources: list[Path], out: Path) -> Run:
    """Each rank reads its half of all files but one, the quicker way, and copies that one's."""
    share = sources[0].stat().st_size // LOAD_RANKS

    def ranges(files: list[Path]) -> list[list[tuple[Path, int, int]]]:
        return [[(file, rank * share, share) for file in files] for rank in range(LOAD_RANKS)]

    how = {"ranges": ranges(sources[1:]), "target": 0, "checksum": False, "parts": 1}
    ways = [run_native(LOAD_RANKS, operation="bare_read", mapped=m, **how) for m in (False, True)]
    copy = {"ranges": ranges(sources[:1]), "share": share, "out": out, "sync": False}
    copied = run_native(LOAD_RANKS, operation="bare_copy", **copy)
    return [rank | {"seconds": rank["seconds"] + min(slowest(ways))} for rank in copied]


def wake_pages(size: int) -> None:
    """A virtual machine is slow to back pages that have been free for a while."""
    mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def contest_of(job: str, workload: Workload) -> Contest:
    plain = workload.checkpoint("safetensors")
    if job == "dequantize":
        source = computed_file(workload, "float8")
        return Contest(
            [source],
            {"policy": "rules: [include: dequantize]"},
            "Converting the bfloat16 twin",
            functools.partial(time_ours, [plain]),
            lambda ours, _: check_dequantized(source, ours),
        )
    if job == "average":
        sources = [plain, *(computed_file(workload, name) for name in AVERAGED)]
        return Contest(
            sources,
            {},
            "Reading four, and writing one",
            functools.partial(time_bare_average, sources),
            lambda ours, _: check_average(sources, ours),
        )
    base, adapter = computed_file(workload, "model"), computed_file(workload, "adapter")

    def time_peft(out: Path) -> Run:
        return parse_run(
            run(sys.executable, PEFT_MERGE, base, adapter, out, timeout=1800).stdout, 1
        )

    def check(ours: Path, theirs: Path) -> None:
        one_rounding = "--rtol", 2**-7, "--atol", 1e-8
        run(program("shardwright"), "diff", ours, theirs, *one_rounding, timeout=1800)

    return Contest([base], {"adapter": adapter}, "PEFT's load, merge and save", time_peft, check)


def measure(name: str, workload: Workload, rounds: int, peers: bool) -> dict[str, str]:
    """The cells of one row. Nothing is synced, and each run starts with nothing to write back."""
    job = ROWS[name].job
    contest = contest_of(job, workload)
    # That workload is there for its memory.
    is_timed = workload.name != "tenfold"
    has_other = is_timed and (peers or job != "merge")
    ours, theirs = workload.folder / "ours.safetensors", workload.folder / "theirs"
    if is_timed:
        warm_up([workload.checkpoint("safetensors"), *contest.sources])
    runs: list[Run] = []
    other_runs: list[Run] = []

    def make_room() -> None:
        run("rm", "-rf", ours, theirs)
        os.sync()
        if is_timed:
            wake_pages(3 * workload.checkpoint("safetensors").stat().st_size)

    for _ in each_round(name, rounds):
        make_room()
        runs.append(time_ours(contest.sources, ours, **contest.options))
        if has_other:
            make_room()
            other_runs.append(contest.time_other(theirs))
    if has_other:
        time_ours(contest.sources, ours, **contest.options)
        contest.check(ours, theirs)
    run("rm", "-rf", ours, theirs)

    def peak(of: list[Run]) -> str:
        return f"{max(rank['peak'] for one in of for rank in one) / 2**20:.0f}" if of else ""

    medians = [statistics.median(slowest(of)) for of in (runs, other_runs) if of]
    return {
        "Job": name,
        "Ours, s": spread(slowest(runs)),
        "Beside": contest.other if has_other else "",
        "That, s": spread(slowest(other_runs)) if has_other else "",
        "Ours / that": f"{medians[0] / medians[1]:.2f}" if has_other else "",
        "Peak a rank, MiB": peak(runs),
        "That one's peak, MiB": peak(other_runs),
    }
