"""Lazy tensors, which a module's hooks get in place of the checkpoint's.

Most hooks only move tensors from key to key, which needs no elements. A lazy tensor is read only
when something computes on it. Otherwise the engine fills the model's own tensor from the file.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _core
from .. import _torch_internals as internals
from .._tensors.pytorch import local_tensors

_PROPERTIES = "shape dtype device ndim layout requires_grad is_meta is_cpu is_cuda is_sparse"
_METHODS = "size dim numel nelement element_size is_floating_point is_complex __len__"
_NEED_NO_ELEMENTS = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    internals.grad_mode_setter(),
}


@dataclass(eq=False)
class Source:
    """A tensor that a module has been given under `key`.

    It is `stored` in the checkpoint, from where `loader` can read it, or it is a `tensor` already.
    Or it is a subclass, of which the checkpoint has the `parts`.
    """

    key: str
    stored: _core.Handle | None
    loader: Any
    tensor: Any = None
    parts: dict[str, Any] | None = None
    # Ids of the tensors that the engine has been asked to fill from it.
    awaited_by: set[int] = field(default_factory=set)

    def read(self) -> Any:
        if self.tensor is None:
            self.tensor = self.loader.read(self)
        return self.tensor


class Lazy(torch.Tensor):  # type: ignore[misc]
    """Has a shape and a dtype, but no memory. Computing on it reads all of it, on this rank."""

    source: Source

    @staticmethod
    def __new__(cls: Any, source: Source, shape: Any, dtype: Any) -> Any:
        lazy = internals.make_tensor_without_memory(cls, shape, dtype)
        lazy.source = source
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    __torch_dispatch__ = __torch_function__


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function of PyTorch's, and reads the lazy tensors whose elements it needs."""
    if args and isinstance(lazy := args[0], Lazy):
        with internals.without_overrides():
            # nn.Parameter() insists that these two keep the type.
            if func is torch.Tensor.detach:
                like = lazy if lazy.source.tensor is None else lazy.source.tensor
                return Lazy(lazy.source, like.shape, like.dtype)
            if func is torch.Tensor.requires_grad_ or func == torch.Tensor.requires_grad.__get__:
                return func(*args, **kwargs)
            if func in _NEED_NO_ELEMENTS and lazy.source.tensor is None:
                return func(*args, **kwargs)
    args, kwargs = internals.map_arguments(Lazy, lambda lazy: lazy.source.read(), (args, kwargs))
    return func(*args, **kwargs)


def _storages_of(tensor: Any) -> list[Any]:
    if isinstance(tensor, Lazy) or torch.nn.parameter.is_lazy(tensor):
        return []
    return [t.untyped_storage() for t in local_tensors(tensor) if internals.has_storage(t)]


def memory_of(tensor: Any) -> list[int]:
    """Numbers that identify the storages of this rank's elements. Views share them."""
    return [internals.identity_of_storage(storage) for storage in _storages_of(tensor)]


class Watch(TorchFunctionMode):  # type: ignore[misc]
    """Sees every call to PyTorch while a model's loader runs.

    It skips the loader's copies into tensors that the engine will fill, and notes which memory
    other calls write. If a call touches a tensor that is still to be filled, it fills that first.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pending: defaultdict[int, list[Callable[[], None]]] = defaultdict(list)
        self.written: set[int] = set()
        # A hook may give a tensor other memory. The engine knows tensors by their addresses, so
        # the old one must not be used again during the load.
        self._storages: list[Any] = []

    def expect(self, target: Any, fill: Callable[[], None] | None) -> None:
        """Notes that `target` is still to be filled. `fill` would do so at once, if code asks."""
        for storage in _storages_of(target):
            self._storages.append(storage)
            self.written.add(memory := internals.identity_of_storage(storage))
            if fill:
                self._pending[memory].append(fill)

    def expect_nothing(self) -> None:
        self._pending.clear()

    def settle(self, tensor: Any) -> None:
        """Fills the tensor now, if it is still to be filled."""
        for memory in memory_of(tensor):
            for fill in self._pending.pop(memory, ()):
                fill()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEED_NO_ELEMENTS:
            return func(*args, **kwargs)
        if func is torch.Tensor.copy_ and len(args) > 1 and isinstance(args[1], Lazy):
            awaited_by = args[1].source.awaited_by
            if id(args[0]) in awaited_by:
                awaited_by.remove(id(args[0]))
                return args[0]
        tensors = [
            leaf
            for leaf in internals.leaves_of_arguments((args, kwargs))
            if isinstance(leaf, torch.Tensor)
        ]
        with internals.without_overrides():
            for tensor in tensors:
                self.settle(tensor)
            name = getattr(func, "__name__", "")
            if tensors and (name == "__setitem__" or (name.endswith("_") and name[0] != "_")):
                self.written.update(memory_of(tensors[0]))
        return _call(func, args, kwargs)
