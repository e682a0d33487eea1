"""The tensors of one call. The engine gets their addresses; this keeps them alive meanwhile."""

import importlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _core
from ._errors import FormatError, UsageError
from ._groups import Team
from ._types import Sharded

PLAIN, PARAMETER, FROZEN_PARAMETER, BUFFER = range(4)


class Unsupported(Exception):
    """Why a value cannot be used, as the end of a sentence that its name will begin."""


class View(NamedTuple):
    memory: tuple[int, Sequence[int], Sequence[int]]  # Address, shape, and strides in elements.
    dtype: str
    gpu: int


def has_own_layout(kind: type) -> bool:
    return hasattr(kind, "__create_write_items__") or hasattr(kind, "__create_chunk_list__")


def own_layout_refusal(kind: type) -> Unsupported:
    return Unsupported(
        f"is a {kind.__name__}, which has a layout of its own for torch.distributed.checkpoint; "
        "pass its parts as sw.Sharded, or use dcp with sw.StorageWriter and sw.StorageReader"
    )


def attributes_of(tensor: Any) -> set[str]:
    """The names of what an instance holds, in its __dict__ or its slots."""
    state: Any = object.__getstate__(tensor)
    return {name for part in (state if type(state) is tuple else [state]) for name in part or ()}


def attributes_refusal(tensor: Any, names: set[str]) -> Unsupported:
    return Unsupported(
        f"is a {type(tensor).__name__}, which holds more than its elements "
        f"({', '.join(sorted(names))}); give the plain elements and the rest names of their own"
    )


def _require_only_elements(array: Any) -> None:
    """Of a subclass of ndarray."""
    numpy = sys.modules["numpy"]
    if type(array) is numpy.ma.MaskedArray:
        if numpy.ma.is_masked(array):
            raise Unsupported("has masked elements; give its data and its mask names of their own")
    elif type(array) not in (numpy.memmap, numpy.matrix) and (names := attributes_of(array)):
        raise attributes_refusal(array, names)


class Tensors:
    def __init__(self, team: Team, is_target: bool, library: str | None = None) -> None:
        """`library` makes the tensors that have no model in the target."""
        self.rank = team.group.rank
        self.rank_of = team.rank_of
        self.is_target = is_target
        if library == "torch":
            importlib.import_module("torch")
        self.torch: Any = None
        if sys.modules.get("torch"):
            from ._torch_tensors import TorchTensors

            self.torch = TorchTensors(self.rank, self.rank_of, is_target)
        self._makes_numpy = library == "numpy" or not self.torch
        self._boxed = 0
        self._held: dict[int, tuple[_core.Handle, Any]] = {}
        self._made: set[int] = set()
        # By the id of a tensor, each model that is loaded into and has it, with its key there.
        self.names_in_models: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)

    @property
    def sharded_count(self) -> int:
        return self._boxed + (self.torch.sharded_count if self.torch else 0)

    def is_tensor(self, value: Any) -> bool:
        if self.torch and isinstance(value, self.torch.tensor_type):
            return True
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray):
            return value.dtype.kind not in "OSUMm" and value.dtype.names is None
        # What lays itself out for DCP must be refused as a tensor, not pickled as an object.
        return isinstance(value, Sharded) or has_own_layout(type(value))

    def is_array(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))

    def describe(self, tensor: Any, name: str, role: int | None = None) -> _core.Handle:
        try:
            if isinstance(tensor, Sharded):
                self._boxed += 1
                handle = self._describe_boxes(tensor.global_shape, [(tensor.offset, tensor.local)])
            elif self.torch and isinstance(tensor, self.torch.tensor_type):
                handle = self.torch.describe(tensor, role)
            else:
                handle = _core.whole_tensor(*self._view(tensor), role or PLAIN)
        except Unsupported as reason:
            raise UsageError(f"{name!r} {reason}") from None
        except UsageError as error:
            raise UsageError(f"{name!r}: {error}") from None
        self._held[handle.identity] = handle, tensor
        return handle

    def _describe_boxes(self, shape: Sequence[int], boxes: list[tuple[Any, Any]]) -> _core.Handle:
        return describe_boxes(shape, [(at, self._view(local)) for at, local in boxes], self.rank)

    def _view(self, tensor: Any) -> View:
        if self.torch and isinstance(tensor, self.torch.tensor_type):
            view: View = self.torch.view(tensor)
            return view
        if has_own_layout(type(tensor)):
            raise own_layout_refusal(type(tensor))
        if not self.is_tensor(tensor) or isinstance(tensor, Sharded):
            raise Unsupported(f"holds a {type(tensor).__name__} in place of a tensor")
        if type(tensor) is not sys.modules["numpy"].ndarray:
            _require_only_elements(tensor)
        size = tensor.itemsize
        is_plain = tensor.dtype.isnative and all(s >= 0 and s % size == 0 for s in tensor.strides)
        if self.is_target and not (is_plain and tensor.flags.writeable):
            raise Unsupported("is read-only, reversed or byte-swapped, and cannot be loaded into")
        if not is_plain:
            tensor = tensor.astype(tensor.dtype.newbyteorder("="), order="C")
            self.describe(tensor, "a copy")
        strides = [stride // size for stride in tensor.strides]
        return View((tensor.ctypes.data, tensor.shape, strides), tensor.dtype.name, -1)

    def object_of(self, handle: _core.Handle) -> Any:
        if handle.identity not in self._held:
            raise FormatError(
                "the checkpoint has a tensor in a dict's attribute, where it has no name and "
                "cannot be read"
            )
        tensor = self._held[handle.identity][1]
        is_parameter = handle.identity in self._made and handle.role in (
            PARAMETER,
            FROZEN_PARAMETER,
        )
        if is_parameter and not self._makes_numpy:
            self._made.remove(handle.identity)
            tensor = self.torch.as_parameter(tensor, handle.role == PARAMETER)
            self._held[handle.identity] = handle, tensor
        return tensor

    # The engine calls these two.

    def allocate(self, shape: tuple[int, ...], dtype: str, like: Any) -> _core.Handle:
        model = None if like is None else self._held[like.identity][1]
        if isinstance(model, Sharded):
            raise UsageError(
                "a Sharded value cannot be resized, or be a fresh optimizer's parameter"
            )
        is_torch = self.torch and isinstance(model, self.torch.tensor_type)
        if is_torch or (model is None and not self._makes_numpy):
            tensor = self.torch.allocate(shape, dtype, model)
        else:
            tensor = _allocate_array(shape, dtype)
        handle = self.describe(tensor, "a new tensor")
        if like is None:
            self._made.add(handle.identity)
        return handle

    def install(self, target: _core.Handle, resized: _core.Handle) -> None:
        old, new = self.object_of(target), self.object_of(resized)
        if self.torch and isinstance(old, self.torch.tensor_type):
            self.torch.install(old, new)
        else:
            self._held[target.identity] = target, new


def describe_boxes(
    shape: Sequence[int], boxes: list[tuple[Sequence[int], View]], rank: int, role: int = PLAIN
) -> _core.Handle:
    """`boxes` has an offset and a view for each; there is at least one."""
    sharding = _core.Sharding.of_boxes(rank, [(tuple(at), view.memory[1]) for at, view in boxes])
    parts = [view.memory for _, view in boxes]
    _, dtype, gpu = boxes[0][1]
    return _core.sharded_tensor(tuple(shape), sharding, rank, parts, dtype, gpu, role)


def _allocate_array(shape: tuple[int, ...], dtype: str) -> Any:
    import numpy

    try:
        return numpy.empty(shape, dtype)
    except TypeError:
        raise UsageError(
            f"NumPy has no {dtype}; import ml_dtypes or torch first, or use a `cast` rule"
        ) from None
