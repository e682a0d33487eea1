"""Copies of models that the libraries' own code can be run on, with no risk to the real ones."""

from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch_internals as internals
from .._models.fsdp1 import attributes_without_fsdp1
from .._values.trees import join

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def unwrapped(module: Any) -> Any:
    """The module inside DDP, torch.compile(), activation checkpointing and the like."""
    children = internals.children_of(module)
    for name in ("module",) if isinstance(module, _PARALLEL) else internals.WRAPPED_CHILDREN:
        if name in children:
            return unwrapped(children[name])
    return module


def outermost(module: Any, kind: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The modules of a class that lie in no other such, each with its path without wrappers."""
    module = unwrapped(module)
    if isinstance(module, kind):
        yield path, module
        return
    for name, child in internals.children_of(module).items():
        if child is not None:
            yield from outermost(child, kind, join(path, name))


def own_class(module: Any) -> Any:
    """fully_shard() and replicate() give a module a new class, which has their own as a base."""
    kind = type(module)
    while len(kind.__bases__) == 2 and kind.__bases__[0].__module__.startswith("torch.distributed"):
        kind = kind.__bases__[1]
    return kind


class Skeleton:
    """A model as it was before it was wrapped and sharded, with its tensors on the meta device.

    Attributes:
        model: The copy. Its modules share their other attributes with the real ones.
        copies: Each real module, with its copy.
    """

    def __init__(self, model: Any) -> None:
        self.copies: dict[Any, Any] = {}
        self._tensors: dict[int, Any] = {}
        self.model = self._copy(model)

    def _copy(self, module: Any) -> Any:
        if module is None or isinstance(module, torch.jit.ScriptModule):
            return module
        module = unwrapped(module)
        if module not in self.copies:
            self.copies[module] = copy = object.__new__(own_class(module))
            vars(copy).update(own := attributes_without_fsdp1(module))
            for members, make in (
                (internals.CHILDREN, self._copy),
                (internals.PARAMETERS, self._placeholder),
                (internals.BUFFERS, self._placeholder),
            ):
                vars(copy)[members] = {k: make(v) for k, v in own[members].items()}
        return self.copies[module]

    def _placeholder(self, tensor: Any) -> Any:
        if tensor is None or torch.nn.parameter.is_lazy(tensor):
            return tensor
        if id(tensor) not in self._tensors:
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            if isinstance(tensor, torch.nn.Parameter):
                made = torch.nn.Parameter(made, tensor.requires_grad and made.is_floating_point())
            self._tensors[id(tensor)] = made
        return self._tensors[id(tensor)]


def tensors_of(model: Any) -> dict[str, Any]:
    """The parameters and persistent buffers, under all their names. No hook is run."""
    return {
        join(path, key): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for key, tensor in (
            *internals.own_parameters(module).items(),
            *internals.own_buffers(module).items(),
        )
        if tensor is not None and key not in internals.unsaved_buffer_names(module)
    }
