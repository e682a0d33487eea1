"""Views of an object's tensors that keep their values when the object writes to its own."""

from collections import defaultdict
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _torch_internals as internals
from .._models.lazy import memory_of
from .._tensors.pytorch import local_tensors
from .._tensors.subclasses import is_wrapper

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_CLEARING = {"zero_", "fill_", "zeros_", "ones_", "constant_", internals.FOREACH_ZERO}


class CopyOnWrite(TorchFunctionMode):  # type: ignore[misc]
    """While active, turns the lent views into copies just before their memory is written to.

    A write through a lent view itself is the caller's business, and copies nothing.
    """

    def __init__(self, refusal: Exception) -> None:
        """`refusal` is raised if a tensor that could not be lent as a view is cleared."""
        super().__init__()
        self._refusal = refusal
        # By their memory and their ids: this rank's parts of the lent views, and views of those.
        self._views: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        # The memory of the tensors that had to be lent as they are.
        self._unguarded: set[int] = set()

    def lend(self, tensor: Any) -> Any:
        """A guarded view of the tensor, or the tensor itself where a view would not do."""
        # An optimizer knows a parameter by its identity, and a view would lose any attributes.
        if internals.is_dtensor(tensor):
            is_plain = not is_wrapper(internals.local_tensor_of(tensor))
        else:
            is_plain = type(tensor) is torch.Tensor and not vars(tensor)
        if not is_plain or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            self._unguarded.update(memory_of(tensor))
            return tensor
        view = tensor.detach()
        for memory, part in _parts(view):
            self._views[memory][id(part)] = part
        return view

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        is_in_place = name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and not (name == "copy_" and len(args) > 1 and _are_one(*args[:2])):
            self._before_writing(first, name)
        if "out" in kwargs:
            self._before_writing(kwargs["out"], name)
        result = func(*args, **kwargs)
        if isinstance(first, torch.Tensor) and not is_in_place:
            self._follow_views(first, result)
        return result

    def _before_writing(self, targets: Any, name: str) -> None:
        for memory, part in _parts(targets):
            if name in _CLEARING and memory in self._unguarded:
                raise self._refusal
            if id(part) not in self._views.get(memory, ()):
                for view in self._views.pop(memory, {}).values():
                    view.data = view.clone()

    def _follow_views(self, source: Any, result: Any) -> None:
        """A view that is taken of a lent view must be guarded too."""
        if not isinstance(result, torch.Tensor | tuple | list):
            return
        lent = {
            memory for memory, part in _parts(source) if id(part) in self._views.get(memory, ())
        }
        for memory, part in _parts(result) if lent else ():
            if memory in lent:
                self._views[memory][id(part)] = part


def _parts(tensors: Any) -> list[tuple[int, Any]]:
    """The memory that this rank holds of them, each with the plain tensor that lies in it."""
    leaves = (
        [tensors] if isinstance(tensors, torch.Tensor) else internals.leaves_of_arguments(tensors)
    )
    parts = [p for leaf in leaves if isinstance(leaf, torch.Tensor) for p in local_tensors(leaf)]
    return [(memory, part) for part in parts for memory in memory_of(part)]


def _are_one(target: Any, source: Any) -> bool:
    """Whether copying `source` into `target` would change nothing, since both are one view."""
    ours, theirs = _parts(target), _parts(source)
    return len(ours) == len(theirs) and all(
        memory == other_memory and part.dtype == other.dtype and part.is_set_to(other)
        for (memory, part), (other_memory, other) in zip(ours, theirs, strict=True)
    )
