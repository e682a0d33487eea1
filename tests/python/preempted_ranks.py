"""The pre-emption loop, fed by loaders of several kinds. Usage: FOLDER BEFORE AFTER

Rank 0 starts workers by the method BEFORE ahead of its Preemption, and by AFTER once it has one.
"""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def batches(method):
    return iter(
        torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context=method)
    )


def main(folder, before, after):
    import shardwright as sw

    if "TORCHELASTIC_RUN_ID" in os.environ:
        dist.init_process_group("gloo")
    is_first = (os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]) == "0"
    loaders = [batches("fork")] + ([batches(before)] if is_first else [])
    preemption = sw.Preemption()
    loaders.append(batches("fork"))
    pool = multiprocessing.get_context("fork").Pool(1)
    checkpoints = sw.Checkpointer(folder / "run")
    step = 0

    def train():
        assert [int(next(loader)) for loader in loaders] == [step] * len(loaders)
        assert pool.apply(abs, (-step,)) == step
        return step + 1

    step = train()
    preemption.requested()
    if is_first:
        late = batches(after)  # It is still starting when the signal comes.
        (folder / "training").touch()
    while not preemption.requested():
        step = train()
        time.sleep(0.05)
    for _ in range(5):  # More batches than were fetched ahead.
        step = train()
    if is_first:
        assert [int(next(late)) for _ in range(5)] == list(range(5))
    checkpoints.save(step, {"step": step})

    pool.terminate()
    sleeper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
    sleeper.start()
    sleeper.terminate()
    sleeper.join()
    assert sleeper.exitcode == -signal.SIGTERM
    print(f"saved step {step}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
