"""Tells the engine where the elements of PyTorch's tensors and NumPy's arrays lie.

It knows single tensors, and nothing of the state around them. It may use `_ranks`. Start with
table.py, which serves NumPy and never imports PyTorch. torch_table.py extends that to PyTorch's
tensors, with the helpers in pytorch.py and the arithmetic of shards in layouts.py.
subclasses.py and parts.py look into tensor subclasses, and flat.py describes FSDP1's stretches.
reused_table.py makes that quicker for a state that is saved again and again.
"""

import sys

from .. import _torch_internals as internals
from .._ranks.groups import Call
from .table import Tensors


def tensors_for(call: Call, is_target: bool, reuses: bool = False) -> Tensors:
    """An empty table, which takes PyTorch's tensors too if the process has imported that.

    One that `reuses` is for a save that is likely to be repeated.
    """
    if not sys.modules.get("torch"):
        return Tensors(call, is_target)
    internals.require_supported_version()
    if reuses:
        from .reused_table import ReusedTensors

        return ReusedTensors(call)
    from .torch_table import TorchTensors

    return TorchTensors(call, is_target)


def free_cached_device_memory() -> None:
    """The engine calls this when it needs room on a GPU, all of which PyTorch's cache may hold."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        cuda.empty_cache()
