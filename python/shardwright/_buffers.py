"""Tells which tensors of a state dict are buffers, which only their modules know."""

import gc
from collections import defaultdict
from typing import Any

import torch

from ._owner_names import BareNames

# PyTorch's own normalisation layers', which are known even where their module cannot be found.
_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})


class LiveBuffers:
    """Looks through all the modules of this process, so make one only when it is needed."""

    def __init__(self) -> None:
        modules = [
            found
            for found in gc.get_objects()
            if issubclass(type(found), torch.nn.Module) and "_modules" in vars(found)
        ]
        children = {id(child) for module in modules for child in module._modules.values()}
        # Whether each is a buffer: by its memory, and by its last name and form, with its path.
        self._by_address: dict[int, bool] = {}
        self._by_form: dict[Any, list[tuple[list[str], bool]]] = defaultdict(list)
        for root in (module for module in modules if id(module) not in children):
            bare = BareNames([root])
            for path, module in root.named_modules(remove_duplicate=False):
                parents = [part for part in bare.of_path(path).split(".") if part]
                for members, is_buffer in ((module._buffers, True), (module._parameters, False)):
                    for key, tensor in list(members.items()):
                        self._add(parents, key, tensor, is_buffer)

    def _add(self, parents: list[str], key: str, tensor: Any, is_buffer: bool) -> None:
        if tensor is None or torch.nn.parameter.is_lazy(tensor):
            return
        if address := _address_of(tensor):
            self._by_address[address] = is_buffer and self._by_address.get(address, True)
        self._by_form[key, tuple(tensor.shape)].append((_plain(parents), is_buffer))

    def has(self, name: str, tensor: Any, guesses: bool = True) -> bool:
        """Unless it `guesses`, a last name such as "running_mean" is not enough by itself."""
        if (known := self._by_address.get(_address_of(tensor))) is not None:
            return known
        # It is a copy, as dcp.async_save makes. A state's names may start above a model or within.
        *parents, key = name.split(".")
        parents = _plain(parents)
        kinds = [
            is_buffer
            for path, is_buffer in self._by_form.get((key, tuple(tensor.shape)), ())
            if all(a == b for a, b in zip(reversed(path), reversed(parents), strict=False))
            and (guesses or bool(parents) or not path)
        ]
        return all(kinds) if kinds else guesses and key in _STATISTICS


def _plain(parents: list[str]) -> list[str]:
    """A state dict may have a model's wrappers in its names, or not."""
    return [part for part in parents if part not in ("module", "_orig_mod")]


def _address_of(tensor: Any) -> int:
    """0 for a subclass that has no memory of its own."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return int(tensor.data_ptr()) if is_plain else 0
