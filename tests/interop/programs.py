"""Runs the built programs, alone or under a real mpirun that keeps to this machine."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SHARDWRIGHT_BUILD", ROOT / "build")).resolve()
TIMEOUT = 120.0

# Open MPI 4 reads the OMPI_ names; 5 reads the PRTE_ ones for its launcher. "^tcp,..." leaves the
# shared-memory transport, which the two versions name differently.
LOCAL_ONLY = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,openib,ofi,uct,usnic",
    "OMPI_MCA_mtl": "^ofi,psm,psm2",
    "OMPI_MCA_osc": "^ucx",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_prte_if_include": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


def program(name: str) -> Path:
    """The path of a built program."""
    path = BUILD / "bin" / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is not built; run tests/run, or set SHARDWRIGHT_BUILD")
    return path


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
        words = ["mpirun", "--oversubscribe", "-n", str(ranks), *words]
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
