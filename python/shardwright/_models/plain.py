"""Recognises a model that has no loading code of its own.

For such a model PyTorch's loader only pairs each tensor with its key. That takes it some 200 µs a
tensor, and time that grows with the square of a module's children, so the loader goes without it.
"""

from typing import Any

import torch

from .. import _torch_internals as internals

_METHODS = ("load_state_dict", internals.OWN_LOADER, "set_extra_state")


def are_plain(modules: list[Any]) -> bool:
    """Whether these modules load as torch.nn.Module does, with no hooks but FSDP's."""
    return all(map(_is_plain_class, set(map(type, modules)))) and all(map(_adds_nothing, modules))


def _is_plain_class(kind: type) -> bool:
    # A library may also have replaced a method of Module itself.
    home = vars(torch.nn.modules.module)
    return all(getattr(getattr(kind, name), "__globals__", None) is home for name in _METHODS)


def _adds_nothing(module: Any) -> bool:
    own = vars(module)
    hooks = (*own[internals.PRE_HOOKS].values(), *own[internals.POST_HOOKS].values())
    return own.keys().isdisjoint(_METHODS) and all(map(internals.is_fsdp_hook, hooks))


def has_users_loading_code(module: Any) -> bool:
    """Whether code from outside PyTorch gets to see the state that the module is loaded from."""
    hooks = (getattr(hook, "hook", hook) for hook in vars(module)[internals.PRE_HOOKS].values())
    methods = (getattr(module, name) for name in ("load_state_dict", internals.OWN_LOADER))
    homes = (getattr(code, "__module__", None) or "" for code in (*hooks, *methods))
    return not all(home.startswith("torch.") for home in homes)
