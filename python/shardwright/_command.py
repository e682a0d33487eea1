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
    import subprocess  # It is slow to import.

    version, refusal = "", None
    if importlib.util.find_spec("torch"):
        # In another process, since a broken one may crash.
        script = f"import sys; sys.path = {sys.path!r}; import torch; print(torch.__version__)"
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, errors="replace")
        if done.returncode == 0:
            version = done.stdout.split()[-1]
            refusal = refusal_of(version)
        else:
            cause = done.stderr.strip().rpartition("\n")[2]
            version, refusal = f"it cannot be imported: {cause}", "Install it again"
    os.environ["SHARDWRIGHT_PYTHON_VERSION"] = f"{sys.version.split()[0]} ({sys.executable})"
    os.environ["SHARDWRIGHT_PYTORCH_VERSION"] = version
    os.environ["SHARDWRIGHT_PYTORCH_REFUSAL"] = refusal or ""


def main() -> None:
    if sys.argv[1:2] == ["policy"]:
        from ._transformers import command

        sys.exit(command.main(sys.argv[2:]))
    _name_nccl_of_pytorch()
    if "doctor" in sys.argv:
        _describe_environment()
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).with_name("bin") / "shardwright", ["shardwright", *sys.argv[1:]])
