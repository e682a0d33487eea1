"""The example trainer under mpirun, with ranks that a test can signal."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from programs import LOCAL_ONLY, TIMEOUT, program, wait_until

KILLS = int(os.environ.get("SHARDWRIGHT_KILLS", "6"))
RANKS = 3


def trainer(folder, steps, *options):
    return [program("shardwright-train"), "--checkpoint", folder, "--steps", steps, *options]


class Job:
    """A trainer that has begun to print. A folder that is a URL needs `scratch` and `env`."""

    def __init__(self, folder, steps, *options, scratch=None, env=None):
        # A killed launcher leaves its files behind.
        scratch = scratch or folder.parent
        litter = {"TMPDIR": scratch, "OMPI_MCA_btl_vader_backing_directory": scratch}
        self.launcher = subprocess.Popen(
            [str(word) for word in ["mpirun", "-n", RANKS, *trainer(folder, steps, *options)]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | LOCAL_ONLY | litter | (env or {}),
        )
        self.first_line = self.launcher.stdout.readline()
        self.ranks = {}
        for children in Path(f"/proc/{self.launcher.pid}/task").glob("*/children"):
            for pid in children.read_text().split():
                with contextlib.suppress(OSError, TypeError):  # It has ended already.
                    environment = Path(f"/proc/{pid}/environ").read_bytes()
                    rank = int(re.search(rb"OMPI_COMM_WORLD_RANK=(\d+)", environment)[1])
                    self.ranks[rank] = os.pidfd_open(int(pid))

    def signal(self, ranks, number):
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError, KeyError):
                signal.pidfd_send_signal(self.ranks[rank], number)

    def wait_for_step(self, step, newest_step, pause):
        """Polls `newest_step()` until it gives `step` or more. The job must not end before that."""

        def is_saved():
            if newest_step() >= step:
                return True
            assert self.launcher.poll() is None, self.output()
            return False

        wait_until(is_saved, f"step {step} was never saved", pause=pause)

    def output(self):
        return self.first_line + self.launcher.communicate(timeout=TIMEOUT)[0]

    def close(self):
        self.signal(range(RANKS), signal.SIGKILL)
        self.launcher.kill()
        self.launcher.communicate()
        for descriptor in self.ranks.values():
            os.close(descriptor)
