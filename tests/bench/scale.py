"""Counts on 64 real ranks; and messages and the planner's cost on thousands of simulated ones."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from programs import LOCAL_ONLY, program, run
from runs import Run, run_native, time_load
from workloads import Workload

REAL_RANKS = 64
REAL_ROWS = {"scale-64-rows": "rows", "scale-64-columns": "columns"}
# Layers, and the ranks that saved and that load. Llama 3.1 405B has 126 layers.
SIMULATED_ROWS = {
    "scale-405b-41": (126, 41, 31),
    "scale-405b-410": (126, 410, 307),
    "scale-405b-4096": (126, 4096, 3072),
    "scale-4t-4096": (1260, 4096, 3072),
    "scale-40t-4096": (12600, 4096, 3072),
}
# The ranks that save. The largest takes minutes, and 16,384 threads.
TRAFFIC_ROWS = {f"scale-traffic-{ranks}": ranks for ranks in (64, 1024, 16384)}


def with_messages(launch: Callable[[], Run]) -> tuple[Run, list[int]]:
    """Also how many messages each rank sent, by Open MPI's own count."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"enable": "1", "enable_output": "3", "filename": f"{folder}/sent"}
        variables = {f"OMPI_MCA_pml_monitoring_{key}": value for key, value in settings.items()}
        with mock.patch.dict(LOCAL_ONLY, variables, OMPI_MCA_pml="ob1,monitoring"):
            result = launch()
        logs = [Path(folder, f"sent.{rank}.prof").read_text() for rank in range(len(result))]
    lines = [[line.split() for line in log.splitlines() if line[:2] == "E\t"] for log in logs]
    return result, [sum(int(words[5]) for words in of_rank) for of_rank in lines]


def count_real(name: str, workload: Workload) -> dict[str, str]:
    print(name, file=sys.stderr)
    by = REAL_ROWS[name]
    _, idle = with_messages(lambda: run_native(REAL_RANKS, operation="nothing"))
    ranks, sent = with_messages(
        lambda: time_load(workload, "native64", by, REAL_RANKS, "direct", latency_us=0)
    )
    messages = [busy - without for busy, without in zip(sent, idle, strict=True)]
    return {
        "64 shards on 64 ranks": name,
        "Opens, rank 0": f"{ranks[0]['opens']:.0f}",
        "Opens, any other": f"{max(rank['opens'] for rank in ranks[1:]):.0f}",
        "Reads, most": f"{max(rank['reads'] for rank in ranks):.0f}",
        "Messages, rank 0": str(messages[0]),
        "Messages, any other": str(max(messages[1:])),
    }


def simulate(name: str) -> dict[str, str]:
    """The worst of the first, a middle and the last rank."""
    print(name, file=sys.stderr)
    layers, saved_on, loaded_on = SIMULATED_ROWS[name]
    job = {"layers": layers, "saved_on": saved_on, "loaded_on": loaded_on}
    samples = [
        run_native(1, operation="simulate_plan", rank=rank, **job)[0]
        for rank in (0, loaded_on // 3, loaded_on - 1)
    ]
    if any(sample["opens"] != sample["needed_files"] for sample in samples):
        raise RuntimeError(f"{name}: a rank opened other files than it reads from: {samples}")
    return {
        "Simulated": name,
        "Tensors": f"{samples[0]['tensors']:,.0f}",
        "Saved on, loaded on": f"{saved_on:,}, {loaded_on:,}",
        "Index, KiB": f"{samples[0]['index'] / 2**10:,.0f}",
        "Planning, s": f"{max(sample['seconds'] for sample in samples):.3f}",
        "Memory, MiB": f"{max(s['peak'] - s['before'] for s in samples) / 2**20:.0f}",
        "Files opened": f"{max(sample['opens'] for sample in samples):.0f}",
    }


def simulate_traffic(name: str, scratch: Path) -> dict[str, str]:
    """What the busiest rank sends and receives, with a thread for each rank."""
    print(name, file=sys.stderr)
    ranks = TRAFFIC_ROWS[name]
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        done = run(program("simulate_ranks"), ranks, Path(folder, "saved"), timeout=3600)
    cells = {
        "Simulated, busiest rank": name,
        "Saved on, loaded on": f"{ranks:,}, {ranks // 4 * 3:,}",
    }
    for call, counts in json.loads(done.stdout).items():
        cells[f"{call.capitalize()}: messages"] = f"{counts['messages']:,}"
        cells[f"{call.capitalize()}: bytes"] = f"{counts['bytes']:,}"
    return cells
