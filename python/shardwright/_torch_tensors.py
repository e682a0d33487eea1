"""Where the elements of PyTorch's tensors, DTensors and ShardedTensors lie."""

import itertools
import sys
from typing import Any

import torch

from . import _core
from ._errors import UsageError
from ._runs import runs_of
from ._tensors import (
    FROZEN_PARAMETER,
    PARAMETER,
    PLAIN,
    Unsupported,
    View,
    describe_boxes,
)

_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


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


def replace_data(tensor: Any, data: Any) -> Any:
    """Gives an object other contents, on any device. Returns an object with the old ones."""
    if isinstance(tensor, torch.nn.Parameter):
        data = torch.nn.Parameter(data, tensor.requires_grad)
    kind, attributes = type(tensor), vars(tensor)
    torch.utils.swap_tensors(tensor, data)
    tensor.__class__ = kind
    vars(tensor).update(attributes)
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
        kind = type(tensor)
        if kind not in _ORDINARY and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            if not hasattr(tensor, "trigger_wait"):
                raise Unsupported(f"is a {kind.__name__}, which is not supported")
            tensor = tensor.trigger_wait()  # The result of a collective that is under way.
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
        if role is None and (type(tensor) is torch.nn.Parameter or "_is_param" in vars(tensor)):
            role = PARAMETER if tensor.requires_grad else FROZEN_PARAMETER
        role = role or PLAIN
        if type(tensor) in _ORDINARY:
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
        else:
            return _core.whole_tensor(*self.view(tensor), role)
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
        key = id(spec.mesh), spec.placements
        if key not in self._shardings:
            self._shardings[key] = self._regular_sharding(spec)
        if sharding := self._shardings[key]:
            parts = [local.memory]
            return _core.sharded_tensor(spec.shape, sharding, self._rank, parts, *local[1:], role)
        return self._describe_boxes(spec.shape, _boxes_of(spec, local), local.dtype, role)

    def _regular_sharding(self, spec: Any) -> _core.Sharding | None:
        """None if only a list of boxes can describe it."""
        kinds = {type(placement).__name__ for placement in spec.placements}
        if odd := kinds - {"Shard", "Replicate", "_StridedShard"}:
            raise Unsupported(f"has a {odd.pop()} placement; redistribute it first")
        ranks = [self._rank_of.get(rank, -1) for rank in spec.mesh.mesh.flatten().tolist()]
        if "_StridedShard" in kinds or -1 in ranks or self._rank not in ranks:
            return None
        dims = [getattr(placement, "dim", None) for placement in spec.placements]
        return _core.Sharding.of_mesh(spec.mesh.shape, ranks, dims)

    def allocate(self, shape: tuple[int, ...], dtype_name: str, like: Any) -> Any:
        dtype = dtype_named(dtype_name)
        if is_sharded_tensor(like):
            raise UsageError("state cannot be made for a ShardedTensor; step the optimizer first")
        if not is_dtensor(like):
            device = "cpu" if like is None else like.device
            if like is not None and like.shape == shape:
                return torch.empty_like(like, dtype=dtype)  # Fused optimizers need equal strides.
            return torch.empty(shape, dtype=dtype, device=device)
        if like.shape == shape:
            return torch.empty_like(like, dtype=dtype)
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


def _boxes_of(spec: Any, local: View) -> list[tuple[list[int], View]]:
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return []
    address, local_shape, strides = local.memory
    runs = runs_of(spec.shape, spec.placements, spec.mesh.shape, coordinate)
    expected = [sum(run.size for run in along) for along in runs]
    if 0 in expected and 0 in local_shape:
        return []
    if expected != list(local_shape):
        raise Unsupported(f"has a local shape of {list(local_shape)}, not {expected} as it says")
    size = dtype_named(local.dtype).itemsize
    boxes = []
    for box in itertools.product(*runs):
        skipped = sum(run.local_start * stride for run, stride in zip(box, strides, strict=True))
        memory = address + skipped * size, [run.size for run in box], strides
        boxes.append(([run.start for run in box], local._replace(memory=memory)))
    return boxes
