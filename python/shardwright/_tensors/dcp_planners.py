"""What StorageReader and StorageWriter share: above all, refusing what DCP would misplace."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import Unsupported, UsageError
from .._torch_internals import is_dtensor, is_sharded_tensor
from .layouts import dtensor_parts, is_strided, lists_parts, require_known_placements
from .pytorch import require_only_elements
from .table import has_own_layout


def require_planned_right(planner: Any) -> None:
    """Checks the state that `planner` has been set up with, if it has a `state_dict`."""
    state = getattr(planner, "state_dict", None)
    for name, value in state.items() if isinstance(state, Mapping) else ():
        try:
            if is_dtensor(value):
                _require_one_box(value)
            elif isinstance(value, torch.Tensor) and not _says_where_it_lies(value):
                require_only_elements(value)
        except Unsupported as reason:
            raise UsageError(f"{name!r} {reason}") from None


def _says_where_it_lies(tensor: Any) -> bool:
    return is_sharded_tensor(tensor) or lists_parts(tensor) or has_own_layout(type(tensor))


def _require_one_box(tensor: Any) -> None:
    """DCP assumes that a DTensor's local tensor is one box, which the mesh cut left to right."""
    spec, local = internals.spec_of(tensor), internals.local_tensor_of(tensor)
    if has_own_layout(type(local)):
        return
    require_known_placements(spec)
    cut_dims = [placement.dim for placement in spec.placements if hasattr(placement, "dim")]
    if len(set(cut_dims)) == len(cut_dims) and not is_strided(spec):
        return
    for part in dtensor_parts(spec, local.shape):
        start = [at - skipped for at, skipped in zip(part.offset, part.local_offset, strict=True)]
        if [start] != [list(chunk.offsets) for chunk in tensor.__create_chunk_list__()]:
            raise Unsupported(
                "has strided shards or its own shard_order, which DCP's planner would put in the "
                "wrong place; use sw.save and sw.load, or redistribute it first"
            )


def finished_future(result: Any) -> Any:
    """DCP expects a future from a storage, also for work that is done."""
    future = torch.futures.Future()
    future.set_result(result)
    return future
