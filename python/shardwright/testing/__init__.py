"""For your own test suite: checks that a model resumes exactly on another number of ranks.

It needs PyTorch.
"""

import inspect
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from .._api import load, save
from ._snapshots import differences, scramble, snapshot

__all__ = ["assert_resumes"]


def assert_resumes(
    build: Callable[..., Any],
    save_ranks: int = 4,
    load_ranks: int = 3,
    *,
    train: Callable[[Any], object] | None = None,
    format: str = "hdf5",
    timeout: float = 300,
) -> None:
    """Saves a state on some ranks, loads it on others, and asserts that it is bit-equal.

    Call it from one process: it starts the ranks itself, on GPUs if there are any. Each rank is a
    new process in a process group, so both functions must be defined at the top of a module. The
    comparison uses PyTorch alone. `PerRank` values are compared only on equal numbers of ranks.

    Args:
        build: Returns the state on each rank. It is given the rank's device if it takes an
            argument.
        save_ranks: How many ranks save.
        load_ranks: How many ranks load.
        train: Is called with the state before the save, so that an optimizer has moments.
        format: The format to save in.
        timeout: For how many seconds to wait for a rank to end.

    Raises:
        AssertionError: The loaded state differs, or a rank failed or did not end in time.
    """
    with tempfile.TemporaryDirectory() as folder:
        sides = []
        run_rank = partial(_run_rank, build, train, format, save_ranks == load_ranks)
        for ranks, stem in (
            (save_ranks, Path(folder, "saved")),
            (load_ranks, Path(folder, "loaded")),
        ):
            _launch(partial(run_rank, stem, ranks), ranks, timeout)
            sides.append([torch.load(f"{stem}.{rank}", mmap=True) for rank in range(ranks)])
        if found := differences(*sides):
            raise AssertionError(
                f"saved on {save_ranks} ranks and loaded on {load_ranks}, the state differs in "
                f"{len(found)} places:\n  " + "\n  ".join(found[:20])
            )


def _launch(run_rank: Callable[[int], None], ranks: int, timeout: float) -> None:
    job = torch.multiprocessing.spawn(run_rank, nprocs=ranks, join=False)
    try:
        for _ in range(ranks):  # Each join() returns when a rank ends.
            if job.join(timeout):
                return
        raise AssertionError(f"the ranks were still running after {timeout} s")
    except torch.multiprocessing.ProcessRaisedException as error:
        raise AssertionError(str(error)) from None
    finally:
        for process in job.processes:
            process.kill()


def _run_rank(
    build: Any, train: Any, format: str, with_per_rank: bool, stem: Path, ranks: int, rank: int
) -> None:
    """One rank of the side that `stem` names. It leaves a snapshot of its state in `stem`.RANK."""
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    # NCCL refuses two ranks on one GPU.
    backend = "cpu:gloo,cuda:nccl" if gpus >= ranks else "gloo"
    dist.init_process_group(backend, f"file://{stem}.store", rank=rank, world_size=ranks)

    state = build(device) if inspect.signature(build).parameters else build()
    checkpoint = stem.with_name("checkpoint")
    if stem.name == "saved":
        if train:
            train(state)
        held = snapshot(state, with_per_rank)
        save(state, checkpoint, format)
    else:
        scramble(state)
        load(state, checkpoint, {"per_rank": "keep"}, device=device)
        held = snapshot(state, with_per_rank)
    torch.save(held, f"{stem}.{rank}")
    dist.barrier()
    dist.destroy_process_group()
