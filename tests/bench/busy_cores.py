"""What other programs that keep the cores busy do to a job of many small collective calls."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from programs import program, run
from runs import each_round, spread

# Each row's ranks.
ROWS = {"busy-2": 2, "busy-4": 4}
STEPS = 200


@contextmanager
def every_core_busy() -> Iterator[None]:
    with ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(loop.kill)
            os.sched_setaffinity(loop.pid, {core})
        yield


def time_trainer(ranks: int, steps: int, scratch: Path) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        arguments = ["--checkpoint", folder, "--steps", steps]
        start = time.perf_counter()
        run(program("shardwright-train"), *arguments, ranks=ranks, timeout=1800)
        return time.perf_counter() - start


def measure(name: str, scratch: Path, scale: int, rounds: int) -> dict[str, str]:
    """The cells of one row."""
    scratch.mkdir(parents=True, exist_ok=True)
    quiet, busy = [], []
    for _ in each_round(name, rounds):
        quiet.append(time_trainer(ROWS[name], STEPS // scale, scratch))
        with every_core_busy():
            busy.append(time_trainer(ROWS[name], STEPS // scale, scratch))
    return {
        "Trainer": name,
        "Ranks": str(ROWS[name]),
        "Quiet cores, s": spread(quiet),
        "Busy cores, s": spread(busy),
        "Busy / quiet": f"{statistics.median(busy) / statistics.median(quiet):.2f}",
    }
