"""Which boxes of a whole tensor a rank's local tensor holds.

Two layouts are known: a DTensor's, given by its spec, and that of DCP's CheckpointableTensor,
which lists its shards in attributes. This is arithmetic only, and does not import PyTorch.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _torch_internals as internals
from .._errors import Unsupported

_PLACEMENTS = ("Shard", "Replicate", internals.STRIDED_SHARD)
# The attributes of torch.distributed.checkpoint's CheckpointableTensor.
_LISTS = ("global_offsets", "local_offsets", "local_sizes")
_CHECKPOINTABLE = (*_LISTS, "global_shape")
# What _all_held() has found. A model has few different shapes, but a mesh may have many ranks.
_shards: dict[Any, tuple[tuple[tuple[range, ...], ...], ...]] = {}


class Part(NamedTuple):
    """A box, not empty, that lies both in the whole tensor and in the local one."""

    offset: list[int]  # In the whole tensor.
    local_offset: list[int]
    shape: list[int]


def require_known_placements(spec: Any) -> None:
    for kind in map(type, spec.placements):
        if kind.__name__ not in _PLACEMENTS or not kind.__module__.startswith("torch."):
            raise Unsupported(f"has a {kind.__name__} placement; redistribute it first")


def is_strided(spec: Any) -> bool:
    """Whether a DTensor has a strided shard, as FSDP makes on top of tensor parallelism."""
    return any(hasattr(placement, "split_factor") for placement in spec.placements)


def has_own_order(spec: Any) -> bool:
    """Whether a DTensor's dimension is cut along the mesh in another order than left to right."""
    entries = getattr(spec, "shard_order", None) or ()
    return any(list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in entries)


def _cutting_order(spec: Any) -> list[int]:
    """The mesh's dimensions, in the order in which they cut the tensor."""
    if not has_own_order(spec):
        return list(range(len(spec.placements)))
    if is_strided(spec):
        raise Unsupported("has both strided shards and its own shard_order; redistribute it first")
    return [mesh_dim for entry in spec.shard_order for mesh_dim in entry.mesh_dims]


def _chunk(ranges: list[range], parts: int, index: int) -> list[range]:
    """What torch.chunk(parts)[index] would keep of the ranges, laid end to end."""
    size = -(-sum(map(len, ranges)) // parts)
    start, kept = index * size, []
    for indices in ranges:
        kept.append(indices[max(start, 0) : max(start + size, 0)])
        start -= len(indices)
    return [indices for indices in kept if indices]


def _held_indices(spec: Any, coordinate: Sequence[int]) -> list[list[range]]:
    """For each dimension of a DTensor, the indices that its placements leave to one rank."""
    held = [[range(size)] for size in spec.shape]
    for mesh_dim in _cutting_order(spec):
        placement = spec.placements[mesh_dim]
        if hasattr(placement, "dim"):
            # A strided shard takes its chunk of each of several chunks.
            pieces = int(getattr(placement, "split_factor", 1))
            chunks = [_chunk(held[placement.dim], pieces, piece) for piece in range(pieces)]
            parts, index = spec.mesh.size(mesh_dim), coordinate[mesh_dim]
            held[placement.dim] = [kept for one in chunks for kept in _chunk(one, parts, index)]
    return held


def dtensor_parts(spec: Any, local_shape: Sequence[int]) -> list[Part]:
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:  # This rank is not in the mesh.
        return []
    held = _held_indices(spec, coordinate)
    expected = [sum(map(len, ranges)) for ranges in held]
    if 0 in expected and 0 in local_shape:
        return []
    if expected != list(local_shape):
        raise Unsupported(f"has a local shape of {list(local_shape)}, not {expected} as it says")
    # In the local tensor, the ranges of a dimension lie end to end.
    starts = [list(itertools.accumulate(map(len, ranges), initial=0))[:-1] for ranges in held]
    return [
        Part([indices.start for indices in box], list(local_offset), list(map(len, box)))
        for box, local_offset in zip(
            itertools.product(*held), itertools.product(*starts), strict=True
        )
    ]


def _all_held(spec: Any) -> tuple[tuple[tuple[range, ...], ...], ...]:
    """What _held_indices() gives for each shard that is not empty, on any rank."""
    order = getattr(spec, "shard_order", None)
    if (key := (spec.shape, spec.placements, spec.mesh.shape, order)) not in _shards:
        sizes = zip(spec.mesh.shape, spec.placements, strict=True)
        places = itertools.product(*(range(n if hasattr(p, "dim") else 1) for n, p in sizes))
        every = (tuple(map(tuple, _held_indices(spec, place))) for place in places)
        _shards[key] = tuple(held for held in every if all(held))
    return _shards[key]


def shard_shapes(spec: Any) -> set[tuple[int, ...]]:
    """The shapes that a DTensor's shards have, apart from empty ones."""
    return {tuple(sum(map(len, ranges)) for ranges in held) for held in _all_held(spec)}


def shard_bounds(spec: Any) -> tuple[tuple[int, ...], ...] | None:
    """For each dimension, where a DTensor's shards start and end. None unless each is one box."""
    bounds: list[set[int]] = [{0, size} for size in spec.shape]
    for held in _all_held(spec):
        if any(len(ranges) > 1 for ranges in held):
            return None
        for own, (indices,) in zip(bounds, held, strict=True):
            own.add(indices.start)
    return tuple(tuple(sorted(own)) for own in bounds)


def lists_parts(tensor: Any) -> bool:
    """Whether it is a CheckpointableTensor: a local tensor that says which shards it holds."""
    # The first test is quick, and settles it for nearly every tensor.
    return hasattr(tensor, "global_shape") and all(hasattr(tensor, name) for name in _LISTS)


def listed_parts(tensor: Any) -> list[Part]:
    """The parts of a CheckpointableTensor."""
    lists = [getattr(tensor, name) for name in _LISTS]
    try:
        parts = [Part(*map(list, fields)) for fields in zip(*lists, strict=True)]
        is_inside = all(
            _fits(part.offset, part.shape, tensor.global_shape)
            and _fits(part.local_offset, part.shape, tensor.shape)
            for part in parts
        )
    except (TypeError, ValueError):
        raise Unsupported(
            f"needs one entry for each shard in each of {', '.join(_LISTS)}, with a number for "
            "each dimension of the tensor and of its global_shape"
        ) from None
    if not is_inside:
        raise Unsupported("lists a shard that lies outside it, or outside its global_shape")
    return [part for part in parts if 0 not in part.shape]


def _fits(offset: Sequence[int], shape: Sequence[int], whole: Sequence[int]) -> bool:
    return all(0 <= at <= at + n <= size for at, n, size in zip(offset, shape, whole, strict=True))


def copy_layout(source: Any, target: Any) -> Any:
    """Makes `target` list the same parts as `source`, and returns it."""
    for name in _CHECKPOINTABLE:
        setattr(target, name, getattr(source, name))
    return target
