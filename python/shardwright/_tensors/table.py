"""The table of one call's tensors. The engine gets only their addresses."""

import sys
from collections.abc import Sequence
from types import MemberDescriptorType
from typing import Any

from .. import _core
from .._errors import FormatError, Unsupported, UsageError
from .._optional import is_instance
from .._ranks.groups import Call
from .._types import Sharded

# A tensor's role in its module, numbered as the C++ enum Role is.
PLAIN, PARAMETER, FROZEN_PARAMETER, BUFFER = range(4)
# The key under which a tensor subclass that is stored as its parts says what it is.
SUBCLASS = "__subclass__"


# An address, a shape, and strides in elements.
Memory = tuple[int, Sequence[int], Sequence[int]]
# Where the elements of an unsharded tensor lie: its memory, its dtype, and its GPU or -1.
View = tuple[Memory, str, int]
# The parts of a tensor subclass by their names: handles, texts, and more such dicts.
Parts = dict[str, Any]


def has_own_layout(kind: type) -> bool:
    """Whether a class tells DCP's planners itself which shards it holds."""
    return hasattr(kind, "__create_write_items__") or hasattr(kind, "__create_chunk_list__")


def refuse_own_layout(kind: type) -> None:
    if has_own_layout(kind):
        raise Unsupported(
            f"is a {kind.__name__}, which has a layout of its own for "
            "torch.distributed.checkpoint; pass its parts as sw.Sharded, or use dcp with "
            "sw.StorageWriter and sw.StorageReader"
        )


def refuse_attributes(tensor: Any) -> None:
    """Refuses an instance with anything in its __dict__ or its slots, which a save would lose."""
    slots = (
        name
        for kind in type(tensor).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(tensor, name)
    )
    if names := {*getattr(tensor, "__dict__", ()), *slots}:
        raise Unsupported(
            f"is a {type(tensor).__name__}, which holds more than its elements "
            f"({', '.join(sorted(names))}); give the plain elements and the rest names of their own"
        )


def _require_plain_subclass(array: Any) -> None:
    """Refuses an instance of a subclass of ndarray whose elements alone are not its value."""
    numpy = sys.modules["numpy"]
    if type(array) is numpy.ma.MaskedArray:
        if numpy.ma.is_masked(array):
            raise Unsupported("has masked elements; give its data and its mask names of their own")
    elif type(array) not in (numpy.memmap, numpy.matrix):
        refuse_attributes(array)


class Tensors:
    """Makes handles to NumPy's arrays and Sharded values, and keeps the objects behind them alive.

    A handle does not own its memory, so the table must outlive the engine's use of the handles.
    """

    def __init__(self, call: Call, is_target: bool) -> None:
        """`is_target` says that the tensors are to be loaded into, so that no copy will do."""
        self.is_target = is_target
        self._rank = call.rank
        # How many sharded tensors have been described so far.
        self.sharded_count = 0
        # By the identity of a handle: the handle, its tensor, and the tensor's name.
        self.held: dict[int, tuple[_core.Handle, Any, str]] = {}
        # The classes whose objects is_tensor() has found to be PyTorch's tensors. Looking a class
        # up here is quicker than asking again.
        self.torch_classes: set[type] = set()

    def is_tensor(self, value: Any) -> bool:
        if is_instance(value, "numpy", "ndarray"):
            return value.dtype.kind not in "OSUMm" and value.dtype.names is None
        # What lays itself out for DCP must be refused as a tensor, not pickled as an object.
        return isinstance(value, Sharded) or has_own_layout(type(value))

    def describe(self, tensor: Any, name: str, role: int | None = None) -> _core.Handle:
        """A handle to a tensor of any kind. Without a `role`, the tensor's own class decides."""
        try:
            handle = self._describe(tensor, role)
        except Unsupported as reason:
            raise UsageError(f"{name!r} {reason}") from None
        except UsageError as error:
            raise UsageError(f"{name!r}: {error}") from None
        self.held[handle.identity] = handle, tensor, name
        return handle

    def describe_parts(self, tensor: Any, name: str, role: int | None = None) -> Parts | None:
        """None unless the tensor is a subclass that is stored as its parts. See parts.py."""
        return None

    def _describe(self, tensor: Any, role: int | None) -> _core.Handle:
        if not isinstance(tensor, Sharded):
            return _core.whole_tensor(*self.view(tensor), role or PLAIN)
        self.sharded_count += 1
        _, dtype, _ = local = self.view(tensor.local)
        return self.describe_boxes(tensor.global_shape, [(tensor.offset, local)], dtype)

    def describe_boxes(
        self, shape: Sequence[int], boxes: list[tuple[Any, View]], dtype: str, role: int = PLAIN
    ) -> _core.Handle:
        """A handle to a tensor of which this rank holds some boxes, each an offset and a view."""
        places = [(tuple(offset), memory[1]) for offset, (memory, _, _) in boxes]
        sharding = _core.Sharding.of_boxes(self._rank, places)
        parts = [(memory, gpu) for _, (memory, _, gpu) in boxes]
        return _core.sharded_tensor(tuple(shape), sharding, self._rank, parts, dtype, role)

    def view(self, tensor: Any) -> View:
        """Raises Unsupported for elements that the engine cannot address."""
        refuse_own_layout(type(tensor))
        if not self.is_tensor(tensor) or isinstance(tensor, Sharded):
            raise Unsupported(f"holds a {type(tensor).__name__} in place of a tensor")
        if type(tensor) is not sys.modules["numpy"].ndarray:
            _require_plain_subclass(tensor)
        size = tensor.itemsize
        is_plain = tensor.dtype.isnative and all(s >= 0 and s % size == 0 for s in tensor.strides)
        if self.is_target and not (is_plain and tensor.flags.writeable):
            raise Unsupported("is read-only, reversed or byte-swapped, and cannot be loaded into")
        if not is_plain:
            tensor = tensor.astype(tensor.dtype.newbyteorder("="), order="C")
            self.describe(tensor, "a copy")  # Keeps it alive.
        strides = [stride // size for stride in tensor.strides]
        return (tensor.ctypes.data, tensor.shape, strides), tensor.dtype.name, -1

    def object_of(self, handle: _core.Handle) -> Any:
        """The tensor behind a handle that this table has made."""
        if (held := self.held.get(handle.identity)) is None:
            raise FormatError(
                "the checkpoint has a tensor in a dict's attribute, where it has no name and "
                "cannot be read"
            )
        return held[1]

    def allocate(self, shape: tuple[int, ...], dtype: str, like: Any) -> _core.Handle:
        """Called by the engine, for a new tensor that is placed as the handle `like` is, if any."""
        model = None if like is None else self.object_of(like)
        if isinstance(model, Sharded):
            raise UsageError(
                "a Sharded value cannot be resized, or be a fresh optimizer's parameter"
            )
        return self.describe(self._empty(shape, dtype, model), "a new tensor")

    def _empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        import numpy

        try:
            return numpy.empty(shape, dtype)
        except TypeError:
            raise UsageError(
                f"NumPy has no {dtype}; import ml_dtypes or torch first, or use a `cast` rule"
            ) from None

    def install(self, target: _core.Handle, resized: _core.Handle) -> None:
        """Called by the engine, to put a newly allocated tensor in the place of the target's."""
        self.held[target.identity] = target, *self.held[resized.identity][1:]

    def mark_as_buffer(self, handle: _core.Handle) -> None:
        handle.mark_as_buffer()

    def mark_changed(self) -> None:
        """Called once a load has written to the tensors. NumPy need not be told."""
