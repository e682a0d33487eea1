"""The form in which a tensor subclass with several inner tensors is stored: a dict of its parts.

Beside the parts, the key SUBCLASS holds a text that says how they are to be read. They are loaded
only into a target whose text is the same. The C++ side is shard/subclasses.h.

Within a DTensor, each part must be placed in that of the whole tensor. Shapes alone cannot tell
how: a scale for each of 256 blocks looks like a table of 256 values. So each guess is put to the
class, by having it slice a whole tensor on the meta device. If the class confirms none, each shard
is stored on its own, and loads only where the tensor is cut in the same way.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import Unsupported
from .._types import Sharded
from . import layouts
from .subclasses import (
    ContextText,
    class_name,
    flatten,
    has_parts,
    inner_tensors,
    is_wrapper,
    map_context,
    unflatten,
)
from .table import SUBCLASS

_MOST_GUESSES = 256

# How a part is cut: for each of its dimensions that is, the tensor's dimension that it follows.
_Cut = dict[int, int]
# What _find_cuts() has found, by all that it depends on.
_found: dict[Any, dict[str, _Cut] | None] = {}


def parts_of(tensor: Any, is_target: bool = False) -> dict[str, Any]:
    """For a tensor that has_parts(). The values are tensors, Shardeds, texts and such dicts.

    A target's text has a second line, for the same tensor as torch.save would have pickled it.
    """
    if not internals.is_dtensor(tensor):
        inner = inner_tensors(tensor)
        parts = {name: parts_of(one) if has_parts(one) else one for name, one in inner.items()}
        return parts | {SUBCLASS: _text(tensor, tensor.shape, _shapes(inner), is_target)}
    local, spec = internals.local_and_spec_of(tensor)
    layouts.require_known_placements(spec)
    boxes = layouts.dtensor_parts(spec, local.shape)
    if not boxes:
        raise Unsupported(f"is a {type(local).__name__} of which this rank's shard is empty")
    if local.shape == spec.shape:
        return parts_of(local, is_target)
    if (cuts := _cuts_of(local, spec)) is None:
        return shard_by_shard(tensor)
    parts, shapes = {}, {}
    for name, one in inner_tensors(local).items():
        shapes[name] = _scaled(one, cuts[name], local.shape, spec.shape, one.shape)
        offset = _scaled(one, cuts[name], local.shape, boxes[0].offset, [0] * one.dim())
        parts[name] = Sharded(one, shapes[name], offset) if cuts[name] else one
    return parts | {SUBCLASS: _text(local, spec.shape, shapes, is_target)}


def shard_by_shard(tensor: Any) -> dict[str, Any]:
    """A DTensor as a dict with an item for each shard, whether that is a subclass or not."""
    local, spec = internals.local_and_spec_of(tensor)
    start = layouts.dtensor_parts(spec, local.shape)[0].offset
    cuts = [
        f"{size} ways along dimension {placement.dim}"
        + (f" in {pieces} pieces" if (pieces := getattr(placement, "split_factor", 1)) > 1 else "")
        for size, placement in zip(spec.mesh.shape, spec.placements, strict=True)
        if hasattr(placement, "dim") and size > 1
    ]
    order = " in an order of its own" * layouts.has_own_order(spec)
    return {
        "shard_at_" + "_".join(map(str, start)): parts_of(local) if has_parts(local) else local,
        SUBCLASS: f"{list(spec.shape)} in shards that cannot be joined, cut "
        + " and ".join(cuts)
        + order,
    }


def shard_of(whole: Any, spec: Any, local_shape: Sequence[int]) -> Any:
    """This rank's shard of a wrapper, by the class's own slicing. None if the class refuses."""
    boxes = layouts.dtensor_parts(spec, local_shape)
    if len(boxes) != 1:
        return None
    ends = [at + size for at, size in zip(boxes[0].offset, local_shape, strict=True)]
    return _sliced(whole, boxes[0].offset, ends)


def _sliced(whole: Any, starts: Sequence[int], ends: Sequence[int]) -> Any:
    shard = whole
    try:
        for dim, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if end - start != whole.shape[dim]:
                shard = torch.ops.aten.slice.Tensor(shard, dim, start, end)
    except Exception:  # Classes refuse in many ways.
        return None
    shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
    return shard if type(shard) is type(whole) and shard.shape == shape else None


def _shapes(inner: dict[str, Any]) -> dict[str, list[int]]:
    return {name: list(one.shape) for name, one in inner.items()}


def _context_for(local: Any, context: Any, shape: Sequence[int]) -> Any:
    """What the settings of `local` would be, were it of that shape."""
    if any(one.shape == local.shape for one in inner_tensors(local).values()):
        return context

    # No part tells the shape, so the context must.
    def change(value: Any) -> Any:
        is_numbers = isinstance(value, list | tuple) and all(type(one) is int for one in value)
        return type(value)(shape) if is_numbers and tuple(value) == local.shape else value

    return context if tuple(shape) == local.shape else map_context(context, change)


def _text(local: Any, shape: Sequence[int], shapes: dict[str, list[int]], is_target: bool) -> str:
    parts = ", ".join(
        f"{name} {str(one.dtype).removeprefix('torch.')} {shapes[name]}"
        for name, one in sorted(inner_tensors(local).items())
    )

    def text_with(settings: Any, as_pickled: bool) -> str:
        spelled = ContextText(_context_for(local, settings, shape), local.dtype, as_pickled)
        return f"{class_name(type(local))} {list(shape)} with {spelled} of {parts}"

    text = text_with(flatten(local)[1], as_pickled=False)
    if is_target:
        skipped = {*shapes, internals.PARAMETER_MARK}
        attributes = {k: v for k, v in vars(local).items() if k not in skipped and v is not None}
        with contextlib.suppress(Unsupported):
            text += "\npickled " + text_with(attributes, as_pickled=True)
    return text


def _scaled(
    part: Any, cut: _Cut, local_shape: Sequence[int], indices: Sequence[int], rest: Sequence[int]
) -> list[int]:
    """Turns indices of the tensor into those of a part. Its uncut dimensions get `rest`."""
    return [
        indices[cut[dim]] * size // local_shape[cut[dim]] if dim in cut else rest[dim]
        for dim, size in enumerate(part.shape)
    ]


def _cuts_of(local: Any, spec: Any) -> dict[str, _Cut] | None:
    inner = inner_tensors(local)
    bounds = layouts.shard_bounds(spec)
    if bounds is None or any(is_wrapper(one) for one in inner.values()):
        return None
    key = type(local), _text(local, local.shape, _shapes(inner), False), bounds
    if key not in _found:
        _found[key] = _find_cuts(local, bounds)
    return _found[key]


def _find_cuts(local: Any, bounds: Sequence[Sequence[int]]) -> dict[str, _Cut] | None:
    inner = inner_tensors(local)
    guesses = [list(_guesses(one, local.shape, bounds)) for one in inner.values()]
    for guess in itertools.islice(itertools.product(*guesses), _MOST_GUESSES):
        cuts = dict(zip(inner, guess, strict=True))
        if any(guess) and _is_confirmed(local, cuts, bounds):
            return cuts
    return None


def _guesses(part: Any, shape: Sequence[int], bounds: Sequence[Sequence[int]]) -> Iterator[_Cut]:
    """The ways to cut a part such that each shard of the tensor gets whole elements of it."""
    dims = [dim for dim, own in enumerate(bounds) if len(own) > 2]
    is_grid = part.dim() == len(shape)
    cuts = [{dim: dim for dim in dims}] if is_grid else []
    if not is_grid and len(dims) == 1:
        cuts = [{own: dims[0]} for own in range(part.dim())]
    for cut in cuts:
        ratios = {dim: Fraction(part.shape[own], shape[dim]) for own, dim in cut.items()}
        if all((at * ratio).denominator == 1 for d, ratio in ratios.items() for at in bounds[d]):
            yield cut
    # A grid of scales may have been computed for each shard, so it is never taken for a table.
    if not is_grid or part.dim() == 1:
        yield {}


def _is_confirmed(local: Any, cuts: dict[str, _Cut], bounds: Sequence[Sequence[int]]) -> bool:
    """Whether the class, asked for a shard of the whole, takes the guessed view of each part."""
    shape = [own[-1] for own in bounds]
    # Every rank asks for the same shard, so that all come to one answer. The first would not show
    # a wrong offset.
    starts = [own[1] if len(own) > 2 else 0 for own in bounds]
    ends = [own[2] if len(own) > 2 else own[-1] for own in bounds]
    inner, (wholes, context) = inner_tensors(local), flatten(local)
    for name, one in inner.items():
        size = _scaled(one, cuts[name], local.shape, shape, one.shape)
        wholes[name] = torch.empty(size, dtype=one.dtype, device="meta")
    try:
        whole = unflatten(local, dict(wholes), _context_for(local, context, shape), shape)
    except Exception:
        return False
    if whole.shape != tuple(shape) or (shard := _sliced(whole, starts, ends)) is None:
        return False
    for name, one in inner.items():
        first = _scaled(one, cuts[name], local.shape, starts, [0] * one.dim())
        last = _scaled(one, cuts[name], local.shape, ends, one.shape)
        wanted, found = wholes[name][tuple(map(slice, first, last))], getattr(shard, name, None)
        if found is None or _place_of(found) != _place_of(wanted):
            return False
    return True


def _place_of(view: Any) -> tuple[Any, ...]:
    strides = [step for step, size in zip(view.stride(), view.shape, strict=True) if size > 1]
    return view.shape, view.storage_offset(), strides
