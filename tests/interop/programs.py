"""Runs the built programs, alone or under a real mpirun that keeps to this machine."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SHARDWRIGHT_BUILD", ROOT / "build")).resolve()
TIMEOUT = 120.0
# These keep torchrun on this machine, and on a free port.
ON_LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"

_SETTINGS = (ROOT / "launch/local-mpi.env").read_text().splitlines()
LOCAL_ONLY = dict(line.split("=", 1) for line in _SETTINGS if line and not line.startswith("#"))
LOCAL_ONLY["GLOO_SOCKET_IFNAME"] = "lo"
# Open MPI 4's launchers race to make and remove the folder that they share by default.
_MPI_FOLDER = tempfile.TemporaryDirectory(prefix="mpi-")
LOCAL_ONLY["OMPI_MCA_orte_tmpdir_base"] = _MPI_FOLDER.name


def program(name: str) -> Path:
    """The path of a built program."""
    path = BUILD / "bin" / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is not built; run tests/run, or set SHARDWRIGHT_BUILD")
    return path


def wait_until(
    condition: Callable[[], object], failure: str, timeout: float = TIMEOUT, pause: float = 0.01
) -> None:
    """Polls `condition`. Raises AssertionError(failure) unless it holds within `timeout` s."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            raise AssertionError(failure)
        time.sleep(pause)


def run(
    *command: object,
    ranks: int | None = None,
    status: int | None = 0,
    timeout: float = TIMEOUT,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs a command, under `mpirun -n ranks` if that is given, and captures its output.

    Raises AssertionError unless it exits with `status` (None accepts any) within `timeout` seconds.
    """
    words = [str(word) for word in command]
    if ranks is not None:
        words = ["mpirun", "-n", str(ranks), *words]
    with subprocess.Popen(
        words,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        env={**os.environ, **LOCAL_ONLY, **(env or {})},
        cwd=cwd,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # A launcher takes its ranks with it on SIGTERM, but not on SIGKILL.
            process.terminate()
            try:
                process.communicate(timeout=10)
            finally:
                process.kill()
            raise AssertionError(f"still running after {timeout} s: {words}") from None
    if status is not None and process.returncode != status:
        raise AssertionError(
            f"exit status {process.returncode}, expected {status}: {words}\n{stdout}\n{stderr}"
        )
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def run_on_gloo(
    script: Path,
    *arguments: object,
    ranks: int,
    forked: bool = False,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs a Python script on several ranks; it calls init_process_group("gloo") itself.

    `forked` ranks share one import of PyTorch, which saves seconds each. They neither start nor
    end as a user's do, so this is for scripts that make or check files, and are not measured.
    """
    launcher = ["-m", "torch.distributed.run"]
    if forked:
        preload = "import torch._dynamo, torch.distributed.checkpoint, torch.distributed.run as r"
        main = f"{preload}; import sys; sys.path[0] = {str(script.parent)!r}; r.main()"
        launcher = ["-c", main, "--start-method=fork", "--run-path"]
    command = (
        sys.executable,
        *launcher,
        f"--nproc-per-node={ranks}",
        *ON_LOOPBACK,
        script,
        *arguments,
    )
    return run(*command, env={"OMP_NUM_THREADS": "1", **(env or {})}, timeout=1800)
