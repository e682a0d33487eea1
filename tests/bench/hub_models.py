"""A Transformers mixture of experts: from its hub folder into FSDP2, and back."""

import shutil
import statistics
import sys
from pathlib import Path

from programs import program, run
from python_loads import NEW_PAGES
from runs import Run, slowest, spread, take_turns, warm_up
from summary import growth, mebibytes
from workloads import Workload

ROWS = ["hub-experts"]
HUB_RANK = Path(__file__).with_name("hub_rank.py")
LOAD, SAVE = "sw.load", "sw.save"
PEERS = ["from_pretrained, then fully_shard", "from_pretrained(fsdp_size=2)", "DCP's reader"]


def _folder_of(workload: Workload) -> Path:
    path = workload.folder / "hub"
    if not path.exists():
        print(f"Making {path}", file=sys.stderr)
        # An interrupted run must leave nothing that looks finished.
        shutil.rmtree(partial := workload.folder / "hub.partial", ignore_errors=True)
        take_turns(HUB_RANK, {}, folder=partial, scale=workload.scale, contenders=[], rounds=0)
        partial.rename(path)
    return path


def measure(name: str, workload: Workload, rounds: int, peers: bool) -> list[dict[str, str]]:
    """A load's time includes building and sharding the model, since from_pretrained()'s must."""
    folder = _folder_of(workload)
    warm_up([folder])
    print(f"{name}: {rounds} rounds", file=sys.stderr)
    contenders = [LOAD, *(PEERS if peers else ())]
    request = {"folder": folder, "scale": workload.scale, "contenders": contenders}
    runs = take_turns(HUB_RANK, NEW_PAGES, rounds=rounds, **request)
    sums = {who: {tuple(rank["crc"] for rank in one) for one in runs[who]} for who in contenders}
    if len(set().union(*sums.values())) > 1:
        raise RuntimeError(f"{name}: the contenders loaded different bytes: {sums}")
    export = folder.with_name("export")
    run(program("shardwright"), "diff", folder / "model.safetensors", export / "model.safetensors")
    shutil.rmtree(export)
    ours = statistics.median(slowest(runs[LOAD]))

    def cells(who: str, results: list[Run]) -> dict[str, str]:
        read = max(rank.get("read", 0) for one in results for rank in one)
        median = statistics.median(slowest(results))
        return {
            "Row": name,
            "Contender": f"`{who}`",
            "Time, s": spread(slowest(results)),
            "First round, s": f"{slowest(results)[0]:.3f}",
            "Over `sw.load`": "" if who == SAVE else f"{median / ours:.1f}",
            "Read / needed": f"{read:.3f}" if read else "",
            "Extra memory, MiB": mebibytes(growth(results)),
        }

    return [cells(who, runs[who]) for who in (*contenders, SAVE)]
