"""The `shardwright` command that pip puts on the path."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

from ._torch_internals import refusal_of


def _name_nccl_of_pytorch() -> None:
    """PyTorch's wheels bring NCCL in a package of its own, where no loader looks for it."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (library := Path(folder, "nccl/lib/libnccl.so.2")).exists():
            os.environ.setdefault("SHARDWRIGHT_NCCL_LIBRARY", str(library))


def _describe_environment() -> None:
    """For `shardwright doctor`, which knows nothing of Python."""
    from importlib import metadata  # It is slow to import.

    torch = next((found.version for found in metadata.distributions(name="torch")), "")
    os.environ["SHARDWRIGHT_PYTHON_VERSION"] = f"{sys.version.split()[0]} ({sys.executable})"
    os.environ["SHARDWRIGHT_PYTORCH_VERSION"] = torch
    os.environ["SHARDWRIGHT_PYTORCH_REFUSAL"] = (torch and refusal_of(torch)) or ""


def main() -> None:
    _name_nccl_of_pytorch()
    if "doctor" in sys.argv:
        _describe_environment()
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).with_name("bin") / "shardwright", ["shardwright", *sys.argv[1:]])
