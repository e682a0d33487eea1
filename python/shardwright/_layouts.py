"""Which parts of a whole tensor a rank's local tensor holds, for the layouts that are known."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._runs import runs_of
from ._tensors import Unsupported

_PLACEMENTS = ("Shard", "Replicate", "_StridedShard")
# The attributes of torch.distributed.checkpoint's CheckpointableTensor.
_LISTS = ("global_offsets", "local_offsets", "local_sizes")
_CHECKPOINTABLE = (*_LISTS, "global_shape")


class Part(NamedTuple):
    """A box that has elements."""

    offset: list[int]  # In the whole tensor.
    local_offset: list[int]
    shape: list[int]


def require_known_placements(spec: Any) -> None:
    for kind in map(type, spec.placements):
        if kind.__name__ not in _PLACEMENTS or not kind.__module__.startswith("torch."):
            raise Unsupported(f"has a {kind.__name__} placement; redistribute it first")


def has_own_order(spec: Any) -> bool:
    """Whether a DTensor's dimension is cut along the mesh in another order than left to right."""
    entries = getattr(spec, "shard_order", None) or ()
    return any(list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in entries)


def _cutting_order(spec: Any) -> list[int]:
    if not has_own_order(spec):
        return list(range(len(spec.placements)))
    if any(hasattr(placement, "split_factor") for placement in spec.placements):
        raise Unsupported("has both strided shards and its own shard_order; redistribute it first")
    return [mesh_dim for entry in spec.shard_order for mesh_dim in entry.mesh_dims]


def dtensor_parts(spec: Any, local_shape: Sequence[int]) -> list[Part]:
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return []
    steps = [(spec.placements[d], spec.mesh.size(d), coordinate[d]) for d in _cutting_order(spec)]
    runs = runs_of(spec.shape, steps)
    expected = [sum(run.size for run in along) for along in runs]
    if 0 in expected and 0 in local_shape:
        return []
    if expected != list(local_shape):
        raise Unsupported(f"has a local shape of {list(local_shape)}, not {expected} as it says")
    return [
        Part([r.start for r in box], [r.local_start for r in box], [r.size for r in box])
        for box in itertools.product(*runs)
    ]


def lists_parts(tensor: Any) -> bool:
    """Whether it is a CheckpointableTensor: a local tensor that says which shards it holds."""
    return all(hasattr(tensor, name) for name in _CHECKPOINTABLE)


def listed_parts(tensor: Any) -> list[Part]:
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
