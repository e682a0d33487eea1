"""PyTorch's names that have moved, so that the tests also run on its oldest supported version."""

import io

import torch

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:
    from torch.distributed._composable.fsdp import fully_shard
try:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
except ImportError:
    from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

__all__ = ["DTensor", "Partial", "Replicate", "Shard", "distribute_tensor", "fully_shard"]


def add_pre_hook(module, hook):
    """register_load_state_dict_pre_hook()"""
    if torch.__version__ >= "2.5":
        return module.register_load_state_dict_pre_hook(hook)
    return module._register_load_state_dict_pre_hook(hook, with_module=True)


def known_dtypes(names):
    """Of the names in a text, those that this PyTorch can save. The newest must take them all."""

    def can_save(name):
        try:
            torch.save(torch.empty(1, dtype=getattr(torch, name)), io.BytesIO())
        except (AttributeError, KeyError):
            return False
        return True

    return [name for name in names.split() if torch.__version__ >= "2.16" or can_save(name)]


def needs_pytorch(version, for_what):
    """Marks a test whose own use of PyTorch is newer than what the package needs."""
    import pytest  # The scripts for ranks do without it.

    reason = f"PyTorch before {version} has no {for_what}"
    return pytest.mark.skipif(torch.__version__ < version, reason=reason)
