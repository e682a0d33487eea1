"""One gloo rank on which asynchronous saves take turns. Its argument is a JSON object."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import shardwright as sw
from rank_meter import measure, return_free_memory, tell
from torch_rank import State, allocate, load_safetensors

# How long the steps run with no save, before and after each one.
QUIET_SECONDS = 1.0


def savers_of(state: State) -> dict[str, Callable[[Path], Any]]:
    # DCP's thread may not share a group with the training's collectives.
    group = dist.new_group(backend="gloo")

    def with_dcp(kind: AsyncCheckpointerType, path: Path) -> Any:
        return dcp.async_save(
            state, checkpoint_id=path, process_group=group, async_checkpointer_type=kind
        )

    return {
        "sw.async_save": lambda path: sw.async_save(state, path, overwrite=True),
        "dcp.async_save": partial(with_dcp, AsyncCheckpointerType.THREAD),
        "dcp.async_save, process": partial(with_dcp, AsyncCheckpointerType.PROCESS),
    }


class Training:
    """A small model that keeps a core and the interpreter busy. The ranks meet in every step."""

    def __init__(self) -> None:
        self.model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)
        self.batch = torch.randn(256, 256)

    def run_until(self, is_over: Callable[[], bool]) -> tuple[int, float]:
        """Collective. Returns the steps that were made, and the seconds."""
        start, steps, all_over = time.perf_counter(), 0, torch.zeros(1)
        while not all_over:
            self.optimizer.zero_grad()
            self.model(self.batch).square().mean().backward()
            self.optimizer.step()
            dist.all_reduce(all_over.fill_(is_over()), dist.ReduceOp.MIN)
            steps += 1
        return steps, time.perf_counter() - start

    def quiet_step(self, seconds: float) -> float:
        end = time.perf_counter() + seconds
        steps, seconds = self.run_until(lambda: time.perf_counter() > end)
        return seconds / steps


def main(
    manifest: str, source: str, outs: dict[str, str], rounds: int, trains: bool, scale: int
) -> None:
    dist.init_process_group("gloo")
    state, slices = allocate(Path(manifest), "rows")
    savers, training = savers_of(state), Training()
    # The first save is not timed. It has other values, so a stale copy would be found.
    for who, out in outs.items():
        savers[who](Path(out)).result()
    load_safetensors(source, state, slices)
    return_free_memory()
    # A save takes new memory for the page cache, and DCP as much again for its copy.
    new = 2 * sum(local.nbytes for local, _ in slices.values())
    for who, out in list(outs.items()) * rounds:
        before = training.quiet_step(QUIET_SECONDS / scale) if trains else 0
        pending, figures = measure(partial(savers[who], Path(out)), meets_after=False, new=new)
        if trains:
            steps, seconds = training.run_until(pending.done)
            quiet = (before + training.quiet_step(QUIET_SECONDS / scale)) / 2
            figures |= {"writing": seconds, "steps": steps, "quiet": quiet}
        pending.result()
        tell(who, figures)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
