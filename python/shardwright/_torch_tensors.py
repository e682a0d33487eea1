"""Where the elements of PyTorch's tensors, DTensors and ShardedTensors lie."""

import copy
import sys
from typing import Any

import torch

from . import _core
from ._errors import UsageError
from ._layouts import (
    Part,
    copy_layout,
    dtensor_parts,
    has_own_order,
    listed_parts,
    lists_parts,
    require_known_placements,
)
from ._tensors import (
    BUFFER,
    FROZEN_PARAMETER,
    PARAMETER,
    PLAIN,
    Unsupported,
    View,
    attributes_of,
    attributes_refusal,
    describe_boxes,
    has_own_layout,
    own_layout_refusal,
)

_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
# Attributes with which an ordinary tensor says that it is only a part.
_TELLING = frozenset({"global_shape", "ds_numel"})


def _is_a(tensor: Any, module: str, name: str) -> bool:
    # Importing these modules takes a second, and no such tensor exists until someone has.
    return isinstance(tensor, getattr(sys.modules.get(module), name, ()))


def is_dtensor(tensor: Any) -> bool:
    return _is_a(tensor, "torch.distributed.tensor", "DTensor")


def is_sharded_tensor(tensor: Any) -> bool:
    return _is_a(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def local_tensors(tensor: Any) -> list[Any]:
    if is_sharded_tensor(tensor):
        return [shard.tensor for shard in tensor.local_shards()]
    return [tensor._local_tensor if is_dtensor(tensor) else tensor]


def dtype_named(name: str) -> Any:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"PyTorch {torch.__version__} has no dtype {name}")
    return dtype


def empty_like(tensor: Any, **how: Any) -> Any:
    """torch.empty_like(), which keeps the part of the whole tensor that this rank holds."""
    if is_dtensor(tensor) and has_own_order(tensor._spec):
        local, spec = torch.empty_like(tensor._local_tensor, **how), copy.copy(tensor._spec)
        spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
        return type(tensor)(local, spec, requires_grad=False)
    if lists_parts(tensor):  # No load fills its padding.
        return copy_layout(tensor, torch.zeros_like(tensor, **how))
    return torch.empty_like(tensor, **how)


def require_only_elements(tensor: Any, role: int | None = None) -> None:
    """Refuses a tensor whose elements alone are not its value."""
    attributes = vars(tensor)
    if "ds_numel" in attributes and attributes["ds_numel"] != tensor.numel():
        raise Unsupported(
            "is partitioned by DeepSpeed's ZeRO stage 3; use deepspeed.zero.GatheredParameters"
        )
    # PyTorch's own state_dict() keeps only the elements of a parameter or a buffer.
    if type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter) or role == BUFFER:
        return
    if not isinstance(tensor, torch.nn.Buffer) and (names := attributes_of(tensor)):
        raise attributes_refusal(tensor, names)


def replace_data(tensor: Any, data: Any) -> Any:
    """Gives an object other contents, on any device. Returns an object with the old ones."""
    if isinstance(tensor, torch.nn.Parameter):
        data = torch.nn.Parameter(data, tensor.requires_grad)
    kind, attributes = type(tensor), vars(tensor)
    torch.utils.swap_tensors(tensor, data)
    tensor.__class__ = kind
    vars(tensor).update(attributes)
    # The object still lists its gradient hooks, but the new contents know them only once assigned.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)
    return data


class TorchTensors:
    tensor_type = torch.Tensor

    def __init__(self, rank: int, rank_of: dict[int, int], is_target: bool) -> None:
        self._rank = rank
        self._rank_of = rank_of
        self._is_target = is_target
        self.sharded_count = 0
        self._viewed: list[Any] = []
        self._shardings: dict[Any, _core.Sharding | None] = {}
        # The engine knows sharded tensors as tied only if they are one handle.
        self._sharded: dict[tuple[int, ...], _core.Handle] = {}

    def view(self, tensor: Any) -> View:
        if type(tensor) not in _ORDINARY:
            tensor = _plain(tensor)
        if not (tensor.is_cpu or tensor.is_cuda):
            advice = "; pass its module to have it materialised" if tensor.is_meta else ""
            raise Unsupported(f"is on the {tensor.device.type} device{advice * self._is_target}")
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unsupported("is sparse, quantised or nested, which is not supported")
        if tensor.is_conj() or tensor.is_neg():
            if self._is_target:
                raise Unsupported("is a conjugate or negated view, and cannot be loaded into")
            tensor = tensor.resolve_conj().resolve_neg()
        address = tensor.data_ptr()
        if address == 0 and tensor.numel() > 0:
            raise Unsupported("has had its storage freed")
        self._viewed.append(tensor)
        memory = address, tensor.shape, tensor.stride()
        return View(memory, _DTYPE_NAMES[tensor.dtype], tensor.get_device())

    def describe(self, tensor: Any, role: int | None) -> _core.Handle:
        attributes = vars(tensor)
        if role is None and (type(tensor) is torch.nn.Parameter or "_is_param" in attributes):
            role = PARAMETER if tensor.requires_grad else FROZEN_PARAMETER
        role = role or PLAIN
        if type(tensor) in _ORDINARY and _TELLING.isdisjoint(attributes):
            return _core.whole_tensor(*self.view(tensor), role)
        if is_dtensor(tensor):
            local = self.view(tensor._local_tensor)
            key: tuple[int, ...] = id(tensor), local.memory[0]
            if key not in self._sharded:
                self._sharded[key] = self._describe_dtensor(tensor._spec, local, role)
        elif is_sharded_tensor(tensor):
            key = (id(tensor),)
            if key not in self._sharded:
                self._sharded[key] = self._describe_shards(tensor, role)
        elif lists_parts(tensor):
            local = self.view(tensor)
            key = id(tensor), local.memory[0]
            if key not in self._sharded:
                shape, boxes = tensor.global_shape, _boxes_of(listed_parts(tensor), local)
                self._sharded[key] = self._describe_boxes(tuple(shape), boxes, local.dtype, role)
        else:
            view = self.view(tensor)
            if not hasattr(tensor, "trigger_wait"):
                require_only_elements(tensor, role)
            return _core.whole_tensor(*view, role)
        self.sharded_count += 1
        return self._sharded[key]

    def _describe_shards(self, tensor: Any, role: int) -> _core.Handle:
        boxes = [(s.metadata.shard_offsets, self.view(s.tensor)) for s in tensor.local_shards()]
        shape = tensor.metadata().size
        dtype = _DTYPE_NAMES[tensor.metadata().tensor_properties.dtype]
        return self._describe_boxes(shape, boxes, dtype, role)

    def _describe_boxes(self, shape: Any, boxes: Any, dtype: str, role: int) -> _core.Handle:
        if boxes:
            return describe_boxes(shape, boxes, self._rank, role)
        nothing = _core.Sharding.of_boxes(self._rank, [])
        return _core.sharded_tensor(shape, nothing, self._rank, [], dtype, -1, role)

    def _describe_dtensor(self, spec: Any, local: View, role: int) -> _core.Handle:
        key = id(spec.mesh), spec.placements, getattr(spec, "shard_order", None)
        if key not in self._shardings:
            self._shardings[key] = self._regular_sharding(spec)
        if sharding := self._shardings[key]:
            parts = [local.memory]
            return _core.sharded_tensor(spec.shape, sharding, self._rank, parts, *local[1:], role)
        boxes = _boxes_of(dtensor_parts(spec, local.memory[1]), local)
        return self._describe_boxes(spec.shape, boxes, local.dtype, role)

    def _regular_sharding(self, spec: Any) -> _core.Sharding | None:
        """None if only a list of boxes can describe it."""
        require_known_placements(spec)
        is_strided = any(hasattr(placement, "split_factor") for placement in spec.placements)
        ranks = [self._rank_of.get(rank, -1) for rank in spec.mesh.mesh.flatten().tolist()]
        if is_strided or has_own_order(spec) or -1 in ranks or self._rank not in ranks:
            return None
        dims = [getattr(placement, "dim", None) for placement in spec.placements]
        return _core.Sharding.of_mesh(spec.mesh.shape, ranks, dims)

    def allocate(self, shape: tuple[int, ...], dtype_name: str, like: Any) -> Any:
        dtype = dtype_named(dtype_name)
        if is_sharded_tensor(like):
            raise UsageError("state cannot be made for a ShardedTensor; step the optimizer first")
        if like is not None and lists_parts(like) and tuple(like.global_shape) == shape:
            return empty_like(like, dtype=dtype)
        if not is_dtensor(like):
            device = "cpu" if like is None else like.device
            if like is not None and like.shape == shape:
                return torch.empty_like(like, dtype=dtype)  # Fused optimizers need equal strides.
            return torch.empty(shape, dtype=dtype, device=device)
        if like.shape == shape:
            return empty_like(like, dtype=dtype)
        return torch.distributed.tensor.empty(
            shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements
        )

    def install(self, target: Any, resized: Any) -> None:
        if is_dtensor(target):
            replace_data(target, resized.detach())
        else:
            target.data = resized

    @staticmethod
    def as_parameter(tensor: Any, requires_grad: bool) -> Any:
        can_learn = tensor.is_floating_point() or tensor.is_complex()
        return torch.nn.Parameter(tensor, requires_grad and can_learn)

    def mark_changed(self) -> None:
        """Tells autograd, and caches that go by a tensor's version."""
        torch.autograd.graph.increment_version(self._viewed)


def _plain(tensor: Any) -> Any:
    """For a subclass, the tensor whose memory has its elements."""
    kind = type(tensor)
    if hasattr(kind, "trigger_wait"):  # The result of a collective that is under way.
        return tensor.trigger_wait()
    if has_own_layout(kind):
        raise own_layout_refusal(kind)
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsupported("belongs to a lazy module, and has no shape until that has been run")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unsupported(f"is a {kind.__name__}, which is not supported")
    return tensor


def _boxes_of(parts: list[Part], local: View) -> list[tuple[list[int], View]]:
    address, _, strides = local.memory
    size = dtype_named(local.dtype).itemsize
    boxes = []
    for part in parts:
        skipped = sum(at * stride for at, stride in zip(part.local_offset, strides, strict=True))
        memory = address + skipped * size, part.shape, strides
        boxes.append((part.offset, local._replace(memory=memory)))
    return boxes
