"""Operations that treat PyTorch's plain tensors, DTensors and ShardedTensors alike."""

import copy
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import Unsupported, UsageError
from .._torch_internals import is_dtensor, is_sharded_tensor
from .flat import FlatShard
from .layouts import copy_layout, lists_parts
from .subclasses import has_parts, inner_tensors, is_wrapper, unwrapped, with_new_parts
from .table import BUFFER, refuse_attributes

ORDINARY = (torch.Tensor, torch.nn.Parameter)


def local_tensors(tensor: Any) -> list[Any]:
    """The plain tensors that hold this rank's elements."""
    if is_sharded_tensor(tensor):
        return [shard.tensor for shard in tensor.local_shards()]
    if is_dtensor(tensor):
        tensor = internals.local_tensor_of(tensor)
    if type(tensor) in ORDINARY:
        return [tensor]
    if is_wrapper(tensor):
        return [one for inner in inner_tensors(tensor).values() for one in local_tensors(inner)]
    return [tensor.local if isinstance(tensor, FlatShard) else tensor]


def plain_stand_in(parameter: Any) -> Any:
    """A tensor that is shaped and placed as the parameter is, but has no wrapper subclass in it.

    An optimizer's state is like that. Where the parameter has parts, the result has no elements.
    """
    if not has_parts(parameter):
        return unwrapped(parameter)
    if is_dtensor(parameter):
        local, spec = internals.local_and_spec_of(parameter)
        return internals.make_dtensor(type(parameter), plain_stand_in(local), spec)
    if sharded := [one for one in inner_tensors(parameter).values() if is_dtensor(one)]:
        raise Unsupported(f"is a subclass around {len(sharded)} DTensors; put it inside a DTensor")
    return torch.empty((), dtype=parameter.dtype, device=parameter.device).expand(parameter.shape)


def dtype_named(name: str) -> Any:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"PyTorch {torch.__version__} has no dtype {name}")
    return dtype


def empty_like(tensor: Any, **how: Any) -> Any:
    """torch.empty_like(), which keeps the part of the whole tensor that this rank holds."""
    if is_dtensor(tensor):  # PyTorch's own way takes ten times as long, and loses a shard_order.
        local, spec = (
            empty_like(internals.local_tensor_of(tensor), **how),
            internals.spec_of(tensor),
        )
        if local.dtype != tensor.dtype:
            spec = copy.copy(spec)
            spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
        return internals.make_dtensor(type(tensor), local, spec)
    if is_wrapper(tensor):
        return with_new_parts(tensor, lambda inner: empty_like(inner, **how))
    if isinstance(tensor, FlatShard):
        return tensor.empty_like(how.get("dtype", tensor.dtype))
    if lists_parts(tensor):  # No load fills its padding.
        return copy_layout(tensor, torch.zeros_like(tensor, **how))
    is_ordinary = type(tensor) in ORDINARY and tensor.layout is torch.strided
    if is_ordinary and tensor.is_meta and tensor.is_contiguous():
        # For the meta device, empty_like() is written in Python, and imports much on first use.
        how = {"dtype": tensor.dtype, "device": tensor.device} | how
        return torch.empty_strided(tensor.shape, tensor.stride(), **how)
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
    if not internals.is_buffer_object(tensor) and not is_wrapper(tensor):
        refuse_attributes(tensor)


def replace_data(tensor: Any, data: Any) -> Any:
    """Gives an object the contents of a new one, on any device. Returns one with the old."""
    # What makes a subclass a parameter is among its attributes.
    if is_dtensor(tensor) or is_wrapper(tensor):
        data.requires_grad = tensor.requires_grad and isinstance(tensor, torch.nn.Parameter)
    elif isinstance(tensor, torch.nn.Parameter):
        data = torch.nn.Parameter(data, tensor.requires_grad)
    kind, attributes = type(tensor), vars(tensor)
    if is_wrapper(tensor):  # So are its inner tensors, and those are to be the new ones.
        attributes = {key: one for key, one in attributes.items() if key not in vars(data)}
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
