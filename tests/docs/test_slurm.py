"""What the Slurm guide's examples do not reach: a job that is signalled before it has finished.

The scripts in slurm/ stand in for Slurm, so nothing here checks the #SBATCH lines.
test_real_slurm.py does.
"""

import os
import signal
import subprocess
import time
from pathlib import Path

from programs import BUILD, LOCAL_ONLY, ROOT, TIMEOUT

STAND_INS = Path(__file__).with_name("slurm")


def test_a_signalled_job_saves_a_step_and_requeues_itself(tmp_path):
    path = os.pathsep.join([str(STAND_INS), str(BUILD / "bin"), os.environ["PATH"]])
    command = [STAND_INS / "sbatch", ROOT / "launch/train.sbatch", "run", str(10**9)]
    log = tmp_path / "slurm-1.out"
    log.touch()
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | LOCAL_ONLY | {"PATH": path}
    ) as job:
        deadline = time.monotonic() + TIMEOUT
        while "loss" not in log.read_text() and job.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        os.kill(int((tmp_path / "srun.pid").read_text()), signal.SIGUSR1)
        assert job.wait(TIMEOUT) == 0, log.read_text()

    *_, stopped, requeued = log.read_text().splitlines()
    assert requeued == "scontrol requeue 1"
    step = stopped.removeprefix("pre-empted at step ").removesuffix(", saved from 2 ranks")
    assert (tmp_path / f"run/step_{step}/index.h5").exists()
