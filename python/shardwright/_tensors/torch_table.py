"""The table of one call's tensors, extended to PyTorch's tensors, DTensors and ShardedTensors."""

from typing import Any

import torch

from .. import _core
from .. import _torch_internals as internals
from .._errors import Unsupported, UsageError
from .._ranks.groups import Call
from .._torch_internals import is_dtensor, is_sharded_tensor
from . import layouts, subclasses
from .flat import FlatShard
from .parts import parts_of
from .pytorch import (
    ORDINARY,
    dtype_named,
    empty_like,
    replace_data,
    require_only_elements,
)
from .table import (
    BUFFER,
    FROZEN_PARAMETER,
    PARAMETER,
    PLAIN,
    Parts,
    Tensors,
    View,
    refuse_own_layout,
)

_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_PARAMETER = torch.nn.Parameter
# Attributes with which an ordinary tensor says that it is only a part, to DCP or to DeepSpeed.
_MARKS_OF_A_PART = frozenset({"global_shape", "ds_numel"})


class TorchTensors(Tensors):
    """Takes arrays too. A new tensor is PyTorch's, unless it is to be like an array."""

    def __init__(self, call: Call, is_target: bool) -> None:
        super().__init__(call, is_target)
        self._rank_of = call.rank_of
        self._dtensor_class = internals.dtensor_class()
        self._viewed: list[Any] = []
        # By a DTensor's mesh and placements, which most of a model's tensors share.
        self._shardings: dict[Any, _core.Sharding | None] = {}
        # The last key and its sharding. Comparing placements is quicker than hashing them.
        self._last: tuple[Any, _core.Sharding | None] = None, None
        # By a tensor's id and address. The engine knows sharded tensors as tied only if they are
        # one handle.
        self._sharded: dict[tuple[int, int], _core.Handle] = {}
        # The identities of the new tensors that the target had nothing like.
        self._new: set[int] = set()
        # By the id of a subclass that is stored as its parts: it, and those. That keeps ties.
        self._parts: dict[int, tuple[Any, Parts]] = {}
        # The subclasses that are stored as their elements.
        self._wrappers: list[Any] = []

    def is_tensor(self, value: Any) -> bool:
        if issubclass(type(value), torch.Tensor):
            self.torch_classes.add(type(value))
            return True
        return isinstance(value, torch.Tensor) or super().is_tensor(value)

    def view(self, tensor: Any) -> View:
        if type(tensor) not in ORDINARY:
            if not isinstance(tensor, torch.Tensor):
                return super().view(tensor)
            if subclasses.is_wrapper(tensor):
                return self.view(self._elements_of(tensor))
            tensor = _plain(tensor)
        if not ((is_on_host := tensor.is_cpu) or tensor.is_cuda):
            advice = "; pass its module to have it materialised" if tensor.is_meta else ""
            raise Unsupported(f"is on the {tensor.device.type} device{advice * self.is_target}")
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unsupported("is sparse, quantised or nested, which is not supported")
        if tensor.is_conj() or tensor.is_neg():
            if self.is_target:
                raise Unsupported("is a conjugate or negated view, and cannot be loaded into")
            tensor = tensor.resolve_conj().resolve_neg()
        address = tensor.data_ptr()
        if address == 0 and tensor.numel() > 0:
            raise Unsupported("has had its storage freed")
        if _storage_needed(tensor) > tensor.untyped_storage().nbytes():
            raise Unsupported("has had its storage shrunk, and reaches beyond it")
        self._viewed.append(tensor)
        memory = address, tensor.shape, tensor.stride()
        return memory, _DTYPE_NAMES[tensor.dtype], -1 if is_on_host else tensor.get_device()

    def _elements_of(self, wrapper: Any) -> Any:
        if (elements := subclasses.elements_of(wrapper)) is None:
            raise Unsupported(
                f"is a {type(wrapper).__name__}, which is stored as its parts; only sw.save and "
                "sw.load take one, as it is or inside a DTensor"
            )
        self._wrappers.append(wrapper)
        return elements

    def describe_parts(self, tensor: Any, name: str, role: int | None = None) -> Parts | None:
        # This runs for each tensor of a state, so the usual ones leave at once.
        kind = type(tensor)
        if kind in ORDINARY or (
            kind is self._dtensor_class and type(internals.local_tensor_of(tensor)) in ORDINARY
        ):
            return None
        if id(tensor) not in self._parts:
            try:
                if not subclasses.has_parts(tensor):
                    return None
                parts = parts_of(tensor, self.is_target)
            except Unsupported as reason:
                raise UsageError(f"{name!r} {reason}") from None
            self._parts[id(tensor)] = tensor, self.describe_each(parts, name, role)
        self.sharded_count += is_dtensor(tensor)
        return self._parts[id(tensor)][1]

    def describe_each(self, parts: Parts, name: str, role: int | None = None) -> Parts:
        """What parts_of() gave, with handles for tensors. No part is a parameter by itself."""
        described: Parts = {}
        for key, part in parts.items():
            if isinstance(part, dict):
                part = self.describe_each(part, f"{name}.{key}", role)
            elif not isinstance(part, str):
                part = self.describe(part, f"{name}.{key}", BUFFER if role == BUFFER else PLAIN)
            described[key] = part
        return described

    def _describe(self, tensor: Any, role: int | None) -> _core.Handle:
        kind = type(tensor)
        if kind not in self.torch_classes and not isinstance(tensor, torch.Tensor):
            return super()._describe(tensor, role)
        attributes = tensor.__dict__
        if role is None and (kind is _PARAMETER or internals.PARAMETER_MARK in attributes):
            role = PARAMETER if tensor.requires_grad else FROZEN_PARAMETER
        role = role or PLAIN
        if kind in ORDINARY and _MARKS_OF_A_PART.isdisjoint(attributes):
            return _core.whole_tensor(*self.view(tensor), role)
        if kind is self._dtensor_class or is_dtensor(tensor):
            local = self.view(internals.local_tensor_of(tensor))
            if (handle := self._sharded.get(key := (id(tensor), local[0][0]))) is None:
                handle = self._describe_dtensor(internals.spec_of(tensor), local, role)
                self._sharded[key] = handle
            self.sharded_count += 1
            return handle
        if subclasses.is_wrapper(tensor):
            return self._describe(self._elements_of(tensor), role)
        if kind is FlatShard:
            if (key := (id(tensor), 0)) not in self._sharded:
                boxes = [(offset, self.view(box)) for offset, box in tensor.boxes()]
                dtype = _DTYPE_NAMES[tensor.dtype]
                self._sharded[key] = self.describe_boxes(tensor.shape, boxes, dtype, role)
        elif is_sharded_tensor(tensor):
            if (key := (id(tensor), 0)) not in self._sharded:
                self._sharded[key] = self._describe_shards(tensor, role)
        elif layouts.lists_parts(tensor):
            (address, _, _), dtype, _ = local = self.view(tensor)
            if (key := (id(tensor), address)) not in self._sharded:
                shape, boxes = tensor.global_shape, _boxes_of(layouts.listed_parts(tensor), local)
                self._sharded[key] = self.describe_boxes(shape, boxes, dtype, role)
        else:
            view = self.view(tensor)
            if not hasattr(tensor, "trigger_wait"):
                require_only_elements(tensor, role)
            return _core.whole_tensor(*view, role)
        self.sharded_count += 1
        return self._sharded[key]

    def _describe_shards(self, tensor: Any, role: int) -> _core.Handle:
        boxes = [(s.metadata.shard_offsets, self.view(s.tensor)) for s in tensor.local_shards()]
        dtype = _DTYPE_NAMES[tensor.metadata().tensor_properties.dtype]
        return self.describe_boxes(tensor.metadata().size, boxes, dtype, role)

    def _describe_dtensor(self, spec: Any, local: View, role: int) -> _core.Handle:
        memory, dtype, gpu = local
        key = id(spec.mesh), spec.placements, getattr(spec, "shard_order", None)
        if key != self._last[0]:
            if key not in self._shardings:
                self._shardings[key] = self._regular_sharding(spec)
            self._last = key, self._shardings[key]
        if (sharding := self._last[1]) is not None:
            return _core.one_shard(spec.shape, sharding, self._rank, memory, dtype, gpu, role)
        boxes = _boxes_of(layouts.dtensor_parts(spec, memory[1]), local)
        return self.describe_boxes(spec.shape, boxes, dtype, role)

    def _regular_sharding(self, spec: Any) -> _core.Sharding | None:
        """A DTensor's sharding as a mesh with placements, or None if it takes a list of boxes."""
        layouts.require_known_placements(spec)
        is_irregular = layouts.is_strided(spec) or layouts.has_own_order(spec)
        ranks = [self._rank_of.get(rank, -1) for rank in spec.mesh.mesh.flatten().tolist()]
        if is_irregular or -1 in ranks or self._rank not in ranks:
            return None
        dims = [getattr(placement, "dim", None) for placement in spec.placements]
        return _core.Sharding.of_mesh(spec.mesh.shape, ranks, dims)

    def allocate(self, shape: tuple[int, ...], dtype: str, like: Any) -> _core.Handle:
        if like is not None:
            return self._allocate_twin(shape, dtype, like) or super().allocate(shape, dtype, like)
        tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
        handle = _core.whole_tensor((tensor.data_ptr(), shape, ()), dtype, -1, PLAIN)
        self.held[identity := handle.identity] = handle, tensor, "a new tensor"
        self._new.add(identity)
        return handle

    def _allocate_twin(self, shape: Any, dtype: str, like: _core.Handle) -> _core.Handle | None:
        """The quick way for a DTensor that differs from `like` only in its address."""
        model = self.object_of(like)
        if type(model) is not self._dtensor_class or (shape, dtype) != (like.shape, like.dtype):
            return None
        own = internals.local_tensor_of(model)
        if type(own) is not torch.Tensor or not own.is_contiguous():
            return None
        local = torch.empty_like(own)
        if (handle := like.at_address(local.data_ptr())) is None:
            return None
        tensor = internals.make_dtensor(type(model), local, internals.spec_of(model))
        self.held[handle.identity] = handle, tensor, "a new tensor"
        return handle

    def _empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return super()._empty(shape, dtype, like)
        element = dtype_named(dtype)
        if is_sharded_tensor(like):
            raise UsageError("state cannot be made for a ShardedTensor; step the optimizer first")
        if subclasses.unwrapped(like) is not like:
            raise UsageError("a tensor subclass cannot be resized")
        # empty_like() keeps the shards, and also the strides, which fused optimizers need.
        if tuple(like.global_shape if layouts.lists_parts(like) else like.shape) == shape:
            return empty_like(like, dtype=element)
        if not is_dtensor(like):
            return torch.empty(shape, dtype=element, device=like.device)
        return internals.dtensor_module().empty(
            shape, dtype=element, device_mesh=like.device_mesh, placements=like.placements
        )

    def object_of(self, handle: _core.Handle) -> Any:
        """A new tensor becomes a Parameter if the engine has given it that role meanwhile."""
        tensor = super().object_of(handle)
        is_new = self._new and handle.identity in self._new
        if is_new and handle.role in (PARAMETER, FROZEN_PARAMETER):
            self._new.remove(handle.identity)
            can_learn = tensor.is_floating_point() or tensor.is_complex()
            tensor = torch.nn.Parameter(tensor, handle.role == PARAMETER and can_learn)
            self.held[handle.identity] = handle, tensor, "a new parameter"
        return tensor

    def install(self, target: _core.Handle, resized: _core.Handle) -> None:
        """The object stays the same, since a module or an optimizer may hold it."""
        old, new = self.object_of(target), self.object_of(resized)
        if is_dtensor(old):
            replace_data(old, new.detach())
        elif isinstance(old, torch.Tensor):
            old.data = new
        else:
            super().install(target, resized)

    def mark_changed(self) -> None:
        """Tells autograd, and caches that go by a tensor's version."""
        for wrapper in self._wrappers:
            # Such as a scale that was computed ahead, from the old elements.
            for name in subclasses.caches_of(wrapper):
                setattr(wrapper, name, None)
        internals.mark_changed(self._viewed)


def _plain(tensor: Any) -> Any:
    """For a subclass, the tensor whose memory has its elements."""
    kind = type(tensor)
    if hasattr(kind, "trigger_wait"):  # The result of a collective that is under way.
        return tensor.trigger_wait()
    refuse_own_layout(kind)
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsupported("belongs to a lazy module, and has no shape until that has been run")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unsupported(
            f"is a {kind.__name__}, which is not supported: it has a dispatch of its own, and no "
            "__tensor_flatten__() that says what it holds"
        )
    return tensor


def _storage_needed(tensor: Any) -> int:
    """The bytes from the start of its storage to the end of its last element."""
    count = tensor.numel()
    if count > 0 and not tensor.is_contiguous():
        count = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return int(count and (tensor.storage_offset() + count) * tensor.itemsize)


def _boxes_of(parts: list[layouts.Part], local: View) -> list[tuple[list[int], View]]:
    """For each part, its offset in the whole tensor and a view of it within `local`."""
    (address, _, strides), dtype, gpu = local
    size = dtype_named(dtype).itemsize
    boxes: list[tuple[list[int], View]] = []
    for part in parts:
        skipped = sum(at * stride for at, stride in zip(part.local_offset, strides, strict=True))
        memory = address + skipped * size, part.shape, strides
        boxes.append((part.offset, (memory, dtype, gpu)))
    return boxes
