"""Operations that treat PyTorch's plain tensors, DTensors and ShardedTensors alike."""

import copy
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import Unsupported, UsageError
from .._torch_internals import is_dtensor, is_sharded_tensor
from .layouts import copy_layout, has_own_order, lists_parts
from .table import BUFFER, refuse_attributes


def local_tensors(tensor: Any) -> list[Any]:
    """The plain tensors that hold this rank's elements."""
    if is_sharded_tensor(tensor):
        return [shard.tensor for shard in tensor.local_shards()]
    return [internals.local_tensor_of(tensor) if is_dtensor(tensor) else tensor]


def dtype_named(name: str) -> Any:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"PyTorch {torch.__version__} has no dtype {name}")
    return dtype


def empty_like(tensor: Any, **how: Any) -> Any:
    """torch.empty_like(), which keeps the part of the whole tensor that this rank holds."""
    if is_dtensor(tensor) and has_own_order(internals.spec_of(tensor)):
        local = torch.empty_like(internals.local_tensor_of(tensor), **how)
        spec = copy.copy(internals.spec_of(tensor))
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
    if not internals.is_buffer_object(tensor):
        refuse_attributes(tensor)


def replace_data(tensor: Any, data: Any) -> Any:
    """Gives an object other contents, on any device. Returns an object with the old ones."""
    if isinstance(tensor, torch.nn.Parameter):
        data = torch.nn.Parameter(data, tensor.requires_grad)
    kind, attributes = type(tensor), vars(tensor)
    torch.utils.swap_tensors(tensor, data)
    tensor.__class__ = kind
    vars(tensor).update(attributes)
    # The object still lists its gradient hooks, but the new contents know them only once assigned.
    for name in internals.GRADIENT_HOOKS:
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)
    return data


def have_same_bits(one: Any, other: Any) -> bool:
    """Compares this rank's parts of two tensors that have one shape and dtype."""

    def bits(tensor: Any) -> Any:
        flat = tensor.detach().flatten()
        return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    parts, others = local_tensors(one), local_tensors(other)
    return len(parts) == len(others) and all(
        a.is_set_to(b) or torch.equal(bits(a), bits(b)) for a, b in zip(parts, others, strict=True)
    )
