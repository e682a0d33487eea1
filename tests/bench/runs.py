"""One timed run of a contender, and how results are printed."""

import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from programs import program, run, run_on_gloo
from targets import VARIANTS
from workloads import LOAD_RANKS, Workload

# What each rank measured in one run.
Run = list[dict[str, float]]


def parse_run(output: str, ranks: int) -> Run:
    result: Run = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    if len(result) != ranks:
        raise RuntimeError(f"expected a line from each of {ranks} ranks, found:\n{output}")
    return sorted(result, key=lambda rank: rank["rank"])


def run_native(ranks: int, **request: object) -> Run:
    argument = json.dumps(request, default=str)
    return parse_run(run(program("bench_rank"), argument, ranks=ranks, timeout=1800).stdout, ranks)


def take_turns(script: Path, env: dict[str, str], **request: object) -> dict[str, list[Run]]:
    return take_turns_on(LOAD_RANKS, script, env, request)


def take_turns_on(
    ranks: int, script: Path, env: dict[str, str], request: Mapping[str, object]
) -> dict[str, list[Run]]:
    """Runs a script on gloo ranks, and returns each contender's rounds."""
    # The ranks import the same helpers, wherever this process has found those.
    env = {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    said = run_on_gloo(script, json.dumps(request, default=str), ranks=ranks, env=env).stdout
    told: dict[str, Run] = defaultdict(list)
    for line in said.splitlines():
        if line.startswith("{"):
            figures = json.loads(line)
            told[figures.pop("who")].append(figures)
    by_rank = {
        who: [[one for one in lines if one["rank"] == rank] for rank in range(ranks)]
        for who, lines in told.items()
    }
    return {who: list(map(list, zip(*each, strict=True))) for who, each in by_rank.items()}


def checked(result: Run, who: str, workload: Workload, by: str) -> Run:
    sums = json.loads(workload.manifest.read_text())["crc"]
    expected = sums["rows/1"] * len(result) if by == "replicated" else sums[f"{by}/{len(result)}"]
    if [rank["crc"] for rank in result] != expected:
        raise RuntimeError(f"{workload.name} by {by}: {who} loaded the wrong bytes")
    return result


def time_load(
    workload: Workload, format: str, by: str, ranks: int, read: str = "auto", **more: object
) -> Run:
    request = {"path": workload.checkpoint(format), "manifest": workload.manifest, "by": by}
    policy = VARIANTS[workload.variant].policy
    result = run_native(ranks, operation="load", read=read, policy=policy, **request, **more)
    return checked(result, "Shardwright", workload, by)


def files_of(path: Path) -> dict[Path, int]:
    """With their sizes."""
    return {file: file.stat().st_size for file in ([path] if path.is_file() else path.iterdir())}


def warm_up(checkpoints: Iterable[Path]) -> None:
    """Puts them in the page cache."""
    for file in (file for checkpoint in checkpoints for file in files_of(checkpoint)):
        with file.open("rb", buffering=0) as opened:
            while opened.read(1 << 22):
                pass
    os.sync()  # Writing a new checkpoint back to the disk would take from the timed runs.


def slowest(runs: list[Run]) -> list[float]:
    return [max(rank["seconds"] for rank in ranks) for ranks in runs]


def each_round(name: str, rounds: int) -> Iterator[None]:
    """Shows a row's progress on standard error."""
    for turn in range(rounds):
        print(f"{name}: round {turn + 1} of {rounds}", file=sys.stderr)
        yield


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"


def print_table(rows: list[dict[str, str]]) -> None:
    if rows:
        lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
        print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")
