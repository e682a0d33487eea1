"""Whole resumes under FSDP2, from the meta device. Each is the first call of a new process."""

import json
import shutil
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import loads
from runs import Run, each_round, take_turns, warm_up
from summary import Result, compare, contender_cells
from workloads import Workload

RESUME_RANK = Path(__file__).with_name("resume_rank.py")
# A first call imports modules, and those of an installed package are compiled already.
KEEPS_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}


@dataclass(frozen=True)
class Row:
    job: str
    workload: str
    # DCP takes minutes over many tensors.
    most_peer_rounds: int = sys.maxsize


ROWS = {
    "user-resume-llama": Row("Resume a Llama and AdamW", "llama"),
    "user-resume-experts": Row("Resume a mixture of experts and AdamW", "many", most_peer_rounds=1),
}


def launch(who: str, workload: Workload, path: Path) -> Run:
    request = {"who": who, "workload": workload.name, "scale": workload.scale, "path": path}
    [run] = take_turns(RESUME_RANK, KEEPS_BYTECODE, **request)[who]
    return run


def saved_training(workload: Workload) -> tuple[Path, list[int]]:
    """The checkpoint, and the CRC-32 of each rank's state as it was saved."""
    path, sums = workload.folder / "training", workload.folder / "training.json"
    if not sums.exists():
        print(f"Making {path}", file=sys.stderr)
        shutil.rmtree(path, ignore_errors=True)
        sums.write_text(json.dumps([rank["crc"] for rank in launch("save", workload, path)]))
    return path, json.loads(sums.read_text())


def measure(name: str, workload: Workload, rounds: int, peers: bool) -> Result:
    row = ROWS[name]
    path, sums = saved_training(workload)
    warm_up([path])
    runs: dict[str, list[Run]] = defaultdict(list)
    limits: list[list[Run]] = [[], []]
    for _ in each_round(name, rounds):
        has_peer = peers and len(runs["sw.load"]) < row.most_peer_rounds
        for who in ("sw.load", "DCP")[: 1 + has_peer]:
            runs[who].append(launch(who, workload, path))
            if [rank["crc"] for rank in runs[who][-1]] != sums:
                raise RuntimeError(f"{name}: {who} resumed with the wrong bytes")
        for mapped, results in enumerate(limits):
            bare = loads.Row(row.workload, path.name, "rows")
            results.append(loads.time_bare_read(bare, workload, bool(mapped), is_fresh=True))
    others = {who: results for who, results in runs.items() if who != "sw.load"}
    return Result([compare(row.job, runs["sw.load"], others, limits)], contender_cells(name, runs))
