"""Runs python_ranks.py under torchrun, with the Python package of this build or bundle."""

import os
import sys
import tempfile
import time
from pathlib import Path
from subprocess import CompletedProcess

from machine import ON_THIS_HOST, Machine
from programs import BUILD, ON_LOOPBACK, run


def run_python(*arguments: object, status: int | None = 0) -> CompletedProcess[str]:
    """With the package of this build or bundle."""
    path = os.pathsep.join([str(BUILD / "python"), os.environ.get("PYTHONPATH", "")])
    env = {**ON_THIS_HOST, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    return run(sys.executable, "-B", *arguments, env=env, status=status, timeout=180)


def run_python_tests(machine: Machine) -> bool:
    device = "cpu" if machine.emulated else "cuda"
    script = Path(__file__).with_name("python_ranks.py")
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        for ranks in (1, 2):
            print(f"\n== PyTorch's tensors on {device}, on {ranks} rank(s)", flush=True)
            start = time.monotonic()
            launcher = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *ON_LOOPBACK
            done = run_python(*launcher, script, folder, device, status=None)
            if done.returncode == 0:
                lines = done.stderr.splitlines()
                summary = dict.fromkeys(line for line in lines if line.startswith("OK"))
                print(*summary, f"{time.monotonic() - start:.0f} s", sep="\n")
            else:
                print(done.stdout, done.stderr, f"FAILED with status {done.returncode}", sep="\n")
                passed = False
    return passed
