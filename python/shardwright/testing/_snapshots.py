"""Compares states by PyTorch's means alone, so that a fault of the engine's cannot hide itself."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._optimizers.recognition import is_optimizer
from .._state.encoder import stages_of
from .._tensors.layouts import lists_parts
from .._tensors.pytorch import local_tensors
from .._torch_internals import is_dtensor, is_sharded_tensor
from .._types import PerRank, Sharded
from .._values.trees import join


def _leaves(value: Any, name: str, names: dict[int, str]) -> Iterator[tuple[str, Any]]:
    """The state's tensors and plain values, with their names.

    `names` gathers the parameters' names by id. Optimizers are walked last, so they can use them.
    """
    if stages := stages_of(value):
        for stage in stages:
            yield from _leaves(stage.state_dict(), name, names)
            names.update((id(p), join(name, key)) for key, p in stage.named_parameters())
    elif is_optimizer(value):
        grouped = [(p, group) for group in value.param_groups for p in group["params"]]
        for position, (parameter, group) in enumerate(grouped):
            settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            held = {"group": settings, "state": value.state.get(parameter, {})}
            yield from _leaves(held, f"{name}[{names.get(id(parameter), position)}]", names)
    elif hasattr(type(value), "state_dict"):
        yield from _leaves(value.state_dict(), name, names)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=lambda k: is_optimizer(value[k])):
            yield from _leaves(value[key], join(name, key), names)
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _leaves(item, join(name, position), names)
    else:
        yield name, value


def scramble(state: Any) -> None:
    """Overwrites every tensor, so that one which is not loaded cannot be right by its seed."""
    for _, leaf in _leaves(state, "", {}):
        tensor = leaf.local if isinstance(leaf, Sharded) else leaf
        for local in local_tensors(tensor) if isinstance(tensor, torch.Tensor) else ():
            local.detach().fill_(77)


def snapshot(state: Any, with_per_rank: bool) -> dict[str, Any]:
    """Collective. By name, the text of a value, or a shape and this rank's boxes of it."""
    held: dict[str, Any] = {}
    for name, leaf in _leaves(state, "", {}):
        if isinstance(leaf, PerRank):
            own = {f"{name} of rank {torch.distributed.get_rank()}": leaf.value}
            held |= snapshot(own, False) if with_per_rank else {}
        elif isinstance(leaf, Sharded):
            held[name] = list(leaf.global_shape), [(list(leaf.offset), _copy(leaf.local))]
        elif is_sharded_tensor(leaf):
            boxes = [(s.metadata.shard_offsets, _copy(s.tensor)) for s in leaf.local_shards()]
            held[name] = list(leaf.size()), boxes
        elif lists_parts(leaf):
            listed = zip(leaf.global_offsets, leaf.local_offsets, leaf.local_sizes, strict=True)
            boxes = [(at, _copy(leaf[_box(start, shape)])) for at, start, shape in listed]
            held[name] = list(leaf.global_shape), boxes
        elif isinstance(leaf, torch.Tensor) or getattr(leaf, "ndim", 0) > 0:
            whole = _copy(leaf.full_tensor() if is_dtensor(leaf) else leaf)
            held[name] = list(whole.shape), [([0] * whole.dim(), whole)]
        else:
            has_text = repr(leaf) != object.__repr__(leaf)
            held[name] = repr(leaf if has_text else getattr(leaf, "__dict__", None))
    return held


def _box(offset: Any, shape: Any) -> tuple[slice, ...]:
    return tuple(slice(at, at + n) for at, n in zip(offset, shape, strict=True))


def _copy(tensor: Any) -> Any:
    return torch.as_tensor(tensor).detach().to("cpu", copy=True)


def _form(parts: list[Any]) -> Any:
    """Joins the ranks' parts of one value. Where their boxes overlap, the first rank counts."""
    if isinstance(parts[0], str):
        return parts[0]
    boxes = [box for _, own in parts for box in own]
    whole = torch.zeros(parts[0][0], dtype=boxes[0][1].dtype if boxes else None)
    for offset, local in reversed(boxes):
        whole[_box(offset, local.shape)] = local
    return whole.dtype, whole.shape, whole.reshape(-1).view(torch.uint8)


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return bool(first == second)
    return bool(first[:2] == second[:2] and torch.equal(first[2], second[2]))


def differences(saved: list[dict[str, Any]], loaded: list[dict[str, Any]]) -> list[str]:
    """A line for each name that differs. Both sides have a snapshot for each of their ranks."""
    found = []
    for name in dict.fromkeys(name for rank in (*saved, *loaded) for name in rank):
        before, after = ([rank[name] for rank in side if name in rank] for side in (saved, loaded))
        if not before or not after:
            found.append(f"{name}: only {'before the save' if before else 'after the load'}")
        # In both orders, so that the last rank's replica is looked at too.
        elif not all(_are_equal(_form(before), _form(ranks)) for ranks in (after, after[::-1])):
            is_text = isinstance(before[0], str)
            found.append(
                f"{name}: was {before[0]}, is {after[0]}" if is_text else f"{name}: differs"
            )
    return found
