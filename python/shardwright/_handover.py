"""Calls load_state_dict() with tensors that are the object's own, since they were filled in place.

Code such as `self.total.zero_(); self.total += state["total"]` then wipes what it is about to read.
Copies of everything would double the memory, so only small tensors are copied, and large ones are
sampled.
"""

import copy
import math
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from ._aliases import have_same_bits
from ._encoding import PLAIN_TYPES
from ._errors import UsageError
from ._kinds import is_namedtuple
from ._types import Sharded

_MOST_COPIED_BYTES = 16 << 20
_SAMPLE_SIZE = 256
_DICTS = (dict, OrderedDict, defaultdict)


def hand_over(load: Callable[[Any], None], declared: Any, name: str, state: Any) -> None:
    """`declared` is what the object's state_dict() gave, and `state` is what it is to get."""
    own = {id(part): part for part in _tensors_in(declared) if math.prod(part.shape) > 0}
    small, room = set(), _MOST_COPIED_BYTES
    for tensor in sorted(own.values(), key=lambda tensor: tensor.nbytes):
        if (room := room - tensor.nbytes) >= 0:
            small.add(id(tensor))
    copies: dict[int, Any] = {}
    spare = _with_copies(state, small, copies) if small else None
    sampled = [(t, _sample_of(t)) for key, t in own.items() if key not in copies]

    # The originals come first: an object that keeps them stays tied to whatever else has them.
    load(state)
    for tensor, before in sampled:
        after = _sample_of(tensor)
        if not have_same_bits(before, after) and have_same_bits(after[1:], after[:-1]):
            raise UsageError(
                f"{name!r} cleared a tensor in load_state_dict(), but that was the memory into "
                "which the saved values had been loaded; have state_dict() return a copy of it"
            )
    if not all(have_same_bits(own[key], before) for key, before in copies.items()):
        load(spare)


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _items_of(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple | deque) else ()


def _tensors_in(value: Any) -> Iterator[Any]:
    """Those of a sharded tensor are this rank's parts."""
    if isinstance(value, Sharded):
        yield from _tensors_in(value.local)
    elif _is_torch(value):
        from ._torch_tensors import local_tensors

        yield from local_tensors(value)
    elif isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
        if not value.dtype.hasobject:
            yield value
    else:
        for item in _items_of(value):
            if type(item) not in PLAIN_TYPES:
                yield from _tensors_in(item)


def _copy_of(tensor: Any) -> Any:
    return tensor.detach().clone() if _is_torch(tensor) else tensor.copy()


def _sample_of(tensor: Any) -> Any:
    """A flat copy of elements that are spread over the whole tensor."""
    along_each = _SAMPLE_SIZE ** (1 / max(tensor.ndim, 1))
    steps = (slice(None, None, math.ceil(size / along_each)) for size in tensor.shape)
    return _copy_of(tensor[(..., *steps)]).reshape(-1)


def _with_copies(value: Any, wanted: set[int], copies: dict[int, Any]) -> Any:
    """The containers are new too, since an object may take apart those that it is given."""
    if type(value) in PLAIN_TYPES:
        return value
    if id(value) in wanted:
        if id(value) not in copies:
            copies[id(value)] = _copy_of(value)
        return copies[id(value)]
    if type(value) in _DICTS:
        new = copy.copy(value)
        new.update((key, _with_copies(item, wanted, copies)) for key, item in value.items())
        return new
    if type(value) in (list, tuple, deque) or is_namedtuple(value):
        items = [_with_copies(item, wanted, copies) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return getattr(value, "_make", type(value))(items)
    return value
