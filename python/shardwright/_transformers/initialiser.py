"""Has a model's own initialiser make the tensors on the meta device that no checkpoint holds."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch_internals as internals
from . import library
from .skeleton import Skeleton

# A module, and the name of one of its tensors.
Member = tuple[Any, str]


def unsaved_members(model: Any) -> Iterator[Member]:
    """The non-persistent buffers and the plain attributes that are tensors on the meta device."""
    for module in model.modules():
        for key in internals.unsaved_buffer_names(module):
            if _is_meta(internals.own_buffers(module).get(key)):
                yield module, key
        for key, value in vars(module).items():
            if _is_meta(value) and key not in internals.set_before_forward(module):
                yield module, key


def initial_values(model: Any, members: list[Member]) -> dict[Member, Any]:
    """Whole tensors on the CPU, the same on every rank, for the members that can be given one.

    The initialiser runs twice, on memory with other contents, since it may pass a tensor over.
    """
    if not members:
        return {}
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        first, second = (_initialise(model, members, filling) for filling in (0, 1))
        values = {one: first[one] for one in members if _are_equal(first[one], second[one])}
        for module in {module for module, key in members if (module, key) not in values}:
            if (new := _built_anew(module)) is not None:
                values |= {one: getattr(new, one[1]) for one in members if one[0] is module}
    return {one: value for one, value in values.items() if value.shape == getattr(*one).shape}


def _initialise(model: Any, members: list[Member], filling: int) -> dict[Member, Any]:
    skeleton = Skeleton(model)
    for module, key in members:
        real = getattr(module, key)
        value = torch.full(real.shape, filling, dtype=real.dtype)
        is_parameter = key in internals.own_parameters(module)
        setattr(
            skeleton.copies[module],
            key,
            torch.nn.Parameter(value, False) if is_parameter else value,
        )
    for tensor in (*skeleton.model.parameters(), *skeleton.model.buffers()):
        setattr(tensor, library.INITIALISED, tensor.is_meta)
    _mark_others(skeleton.model, {skeleton.copies[module] for module, _ in members})
    torch.default_generator.manual_seed(0)
    try:
        skeleton.model.initialize_weights()
    except RuntimeError:  # It needs real weights. The load then names what is left without data.
        return dict.fromkeys(members, torch.empty(0, device="meta"))
    return {(module, key): getattr(skeleton.copies[module], key) for module, key in members}


def _mark_others(module: Any, owners: set[Any]) -> bool:
    """Leaves only `owners` to the initialiser, and the modules above, which may set their tensors.

    Returns whether `module` is one of those.
    """
    is_left = sum(_mark_others(child, owners) for child in module.children()) or module in owners
    vars(module)[library.INITIALISED] = not is_left
    return bool(is_left)


def _built_anew(module: Any) -> Any:
    """Transformers 4 makes rotary buffers only in a constructor, which takes the configuration."""
    arguments = inspect.signature(type(module).__init__).parameters.keys() - {"self", "device"}
    if arguments == {"config"} and hasattr(module, "config") and not [*module.parameters()]:
        return type(module)(config=module.config)
    return None


def _is_meta(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_meta


def _are_equal(one: Any, other: Any) -> bool:
    if one.is_meta or other.is_meta or one.shape != other.shape:
        return False
    return bool(((one == other) | ((one != one) & (other != other))).all())
