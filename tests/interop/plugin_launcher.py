"""Starts many short jobs under torchrun, with one import of a framework for all of them.

A server imports the module with the jobs, and forks a torchrun for each, which forks its ranks.
"""

import importlib
import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

from programs import LOCAL_ONLY, ON_LOOPBACK, wait_until

TIMEOUT = 300
on_demand = pytest.mark.skipif(
    os.environ.get("SHARDWRIGHT_PLUGINS") != "all", reason="on demand: SHARDWRIGHT_PLUGINS=all"
)


@contextmanager
def launcher(module):
    """Gives `launch(job, ranks, folder, **options)`, which calls `module.job(**options)` on ranks.

    They work in `folder`. It returns what they printed, and `ends` says how they must end: "well",
    "killed", or with an error that has that text.
    """
    quiet = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(
        [sys.executable, __file__, module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, **LOCAL_ONLY, **quiet, "CUDA_VISIBLE_DEVICES": ""},
    ) as server:

        def launch(job, ranks, folder, /, *, ends="well", env=None, **options):
            Path(folder).mkdir(exist_ok=True)
            with tempfile.NamedTemporaryFile("r", errors="replace") as log:
                request = [module, job, options, ranks, str(folder), env or {}, log.name]
                print(json.dumps(request), file=server.stdin, flush=True)
                status, printed = int(server.stdout.readline()), log.read()
            wanted = {"well": "", "killed": "SIGKILL"}.get(ends, ends)
            assert (status == 0) == (ends == "well") and wanted in printed, (
                printed[:3000] + printed[-3000:]
            )
            return printed

        yield launch


def kill_once_there(path):
    """For a rank: dies as soon as a background save has committed `path`."""
    from shardwright import _core

    wait_until(lambda: _core.is_present(path), f"{path} was never committed", timeout=60)
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    """For a rank: from now on no checkpoint fits."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def note_samples(step, samples):
    with open(f"samples.{os.environ['RANK']}", "a") as file:
        print(json.dumps([step, samples]), file=file)


def samples_by_step(folder):
    """What all ranks took in each step, since this was last called for the folder."""
    steps = {}
    for file in Path(folder).glob("samples.*"):
        for step, samples in map(json.loads, file.read_text().splitlines()):
            steps[step] = sorted(steps.get(step, []) + samples)
        file.unlink()
    return dict(sorted(steps.items()))


def assert_went_on(folder, samples, *, after):
    """The steps since the last look are the ones after a checkpoint, each with its own samples."""
    assert samples_by_step(folder) == {step: samples[step] for step in samples if step > after}


def keep_outcome(model, optimizers, **more):
    """For all ranks: stores the whole weights and moments, by PyTorch's own means."""
    import torch

    tensors = dict(model.state_dict())  # It also undoes the gathering of an evaluation.
    names = {parameter: name for name, parameter in model.named_parameters()}
    for optimizer in optimizers:
        for parameter, state in optimizer.state.items():
            tensors |= {f"{names[parameter]}.{key}": value for key, value in state.items()}
    whole = {
        k: v.full_tensor() if hasattr(v, "placements") else v for k, v in sorted(tensors.items())
    }
    if os.environ["RANK"] == "0":
        torch.save({"tensors": whole, **more}, "outcome.pt")


def outcome(folder):
    import torch

    return torch.load(Path(folder) / "outcome.pt")


def assert_same_run(folder, unbroken, *, to_rounding=False):
    import torch

    found, expected = outcome(folder)["tensors"], outcome(unbroken)["tensors"]
    assert any("exp_avg" in name for name in expected)
    tolerance = {"rtol": 1e-3, "atol": 1e-5} if to_rounding else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(found, expected, **tolerance)


def _launch(module, job, options, ranks, folder, env, log):
    import torch.distributed.run

    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.chdir(folder)
    os.environ |= env
    how = "--start-method=fork", "--run-path", "--monitor-interval=0.02", *ON_LOOPBACK
    rank = __file__, module, job, json.dumps(options)
    torch.distributed.run.main([*how, f"--nproc-per-node={ranks}", *rank])


def _leave_group():
    """A process that exits while it is in a group may abort."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _serve(module):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name in (module, "torch._dynamo", "torch.distributed.run"):
        importlib.import_module(name)
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            try:
                _launch(*json.loads(line))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if not select.select([handle := os.pidfd_open(child)], [], [], TIMEOUT)[0]:
            os.kill(child, signal.SIGTERM)  # torchrun then ends its ranks.
        os.close(handle)
        print(os.waitpid(child, 0)[1], file=answers, flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        _serve(sys.argv[1])
    else:
        getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(**json.loads(sys.argv[3]))
        _leave_group()
