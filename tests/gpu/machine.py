"""Runs the built programs on this machine's GPUs, or on emulated ones."""

import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from programs import BUILD, program, run

ON_THIS_HOST = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    # Otherwise mpirun may confine a rank and its reading threads to one core.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
}
# NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
AS_SEPARATE_HOSTS = ("sh", "-c", 'NCCL_HOSTID=rank-$OMPI_COMM_WORLD_RANK exec "$@"', "sh")


def nccl_of_pytorch() -> list[Path]:
    """The folder of the nvidia-nccl package's library, if this Python has one."""
    spec = importlib.util.find_spec("nvidia")
    folders = [Path(root, "nccl/lib") for root in (spec and spec.submodule_search_locations) or []]
    return [folder for folder in folders if (folder / "libnccl.so.2").exists()]


@dataclass
class Machine:
    emulated: bool
    gpus: int = 0
    name: str = ""

    def __post_init__(self) -> None:
        description = self.ask("describe")
        self.gpus, self.name = description["count"], description["name"]

    def run(
        self,
        name: str,
        *arguments: object,
        ranks: int | None = None,
        force_nccl: bool = True,
        env: dict[str, str] | None = None,
        status: int | None = 0,
    ) -> CompletedProcess[str]:
        """With `force_nccl`, ranks use NCCL even if they have to share GPUs."""
        given = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path]
        folders = (
            [BUILD / "lib/emulation", *given] if self.emulated else [*given, *nccl_of_pytorch()]
        )
        env = {**ON_THIS_HOST, "LD_LIBRARY_PATH": ":".join(map(str, folders)), **(env or {})}
        prefix = AS_SEPARATE_HOSTS if force_nccl and ranks and ranks > self.gpus else ()
        return run(
            *prefix, program(name), *arguments, ranks=ranks, env=env, status=status, timeout=600
        )

    def ask(self, operation: str, ranks: int | None = None, **request: object) -> Any:
        """What gpu_bench answers. NCCL may print before it."""
        done = self.run("gpu_bench", json.dumps({"operation": operation, **request}), ranks=ranks)
        return json.loads([line for line in done.stdout.splitlines() if line.startswith("{")][-1])
