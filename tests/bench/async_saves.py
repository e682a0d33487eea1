"""What a repeated asynchronous save costs a training in Python: the stall, and slower steps."""

import shutil
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import saves
from programs import program, run
from runs import Run, slowest, spread, take_turns
from summary import Result, compare
from workloads import Workload

ASYNC_RANK = Path(__file__).with_name("async_rank.py")
OURS, THREAD, PROCESS = "sw.async_save", "dcp.async_save", "dcp.async_save, process"


@dataclass(frozen=True)
class Row:
    job: str
    workload: str
    trains: bool = False


ROWS = {
    "user-many-stall": Row("*many*, stall of `async_save`", "many"),
    "user-dense-training": Row("*dense*, training lost while it is written", "dense", trains=True),
}


def time_savers(
    row: Row, savers: list[str], workload: Workload, rounds: int
) -> dict[str, list[Run]]:
    source, folder = workload.checkpoint("safetensors"), workload.folder / "saved-behind"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    outs = {who: folder / str(number) for number, who in enumerate(savers)}
    request = {"manifest": workload.manifest, "source": source, "outs": outs, "trains": row.trains}
    runs = take_turns(ASYNC_RANK, {}, rounds=rounds, scale=workload.scale, **request)
    for out in outs.values():
        run(program("shardwright"), "diff", out, source)
    shutil.rmtree(folder)
    return runs


def lost_seconds(runs: list[Run]) -> list[float]:
    """How much longer the steps took, from the end of the stall to the commit, than quiet ones."""
    return [max(r["writing"] - r["steps"] * r["quiet"] for r in ranks) for ranks in runs]


def training_cells(name: str, who: str, runs: list[Run]) -> dict[str, str]:
    slowed = [ranks[0]["writing"] / ranks[0]["steps"] / ranks[0]["quiet"] for ranks in runs]
    return {
        "Row": name,
        "Contender": f"`{who}`",
        "Stall, s": spread(slowest(runs)),
        "Writing, s": spread([ranks[0]["writing"] for ranks in runs]),
        "Step / quiet step": f"{statistics.median(slowed):.2f}",
        "Lost while writing, s": spread(lost_seconds(runs)),
    }


def measure(name: str, workload: Workload, rounds: int, peers: bool) -> Result:
    row = ROWS[name]
    print(f"{name}: {rounds} rounds", file=sys.stderr)
    others = ([THREAD, PROCESS] if row.trains else [THREAD]) if peers else []
    runs = time_savers(row, [OURS, *others], workload, rounds)
    of_peers = {who: runs[who] for who in others}
    if row.trains:
        lost = {who: lost_seconds(results) for who, results in runs.items()}
        comparison = replace(compare(row.job, runs[OURS], {}, []), ours=lost.pop(OURS), peers=lost)
        return Result([comparison], [training_cells(name, *item) for item in runs.items()])
    stall = saves.ROWS[f"{row.workload}-async-stall"]
    copies, cpp = (
        [saves.time_one(stall, how, workload) for _ in range(rounds)]
        for how in (stall.limit, stall.ours)
    )
    return Result(
        [
            compare(row.job, runs[OURS], of_peers, [copies]),
            compare(f"{row.job}, from C++", cpp, of_peers, [copies]),
        ],
        [],
    )
