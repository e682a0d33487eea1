"""Calls load_state_dict() with tensors that are the object's own, since they were filled in place.

Code such as `self.total.zero_(); self.total += state["total"]` would wipe what it is about to read,
and copies of everything would double the memory.
"""

import copy
import sys
import zlib
from collections import UserDict, deque
from collections.abc import Callable, Iterator
from typing import Any

from ._encoding import PLAIN_TYPES
from ._errors import UsageError
from ._kinds import is_namedtuple
from ._types import Sharded


def hand_over(load: Callable[[Any], None], declared: Any, name: str, state: Any) -> None:
    """`declared` is what the object's state_dict() gave, and `state` is what it is to get."""
    own = list(_leaves(declared))
    tensors = [leaf for leaf in own if _is_a(leaf, "torch", "Tensor")]
    # NumPy does not say when an array is written, so a change can only be found afterwards.
    arrays = [leaf for leaf in own if _is_a(leaf, "numpy", "ndarray") and not leaf.dtype.hasobject]
    before = list(map(_checksum, arrays))
    refusal = UsageError(
        f"{name!r} has a load_state_dict() that overwrites the memory into which its saved values "
        "were loaded; have its state_dict() return copies"
    )
    if tensors:
        from ._copy_on_write import CopyOnWrite

        guard = CopyOnWrite(refusal)
        state = _replaced(state, {id(tensor): guard.lend(tensor) for tensor in tensors})
        with guard:
            load(state)
    else:
        load(state)
    if before != list(map(_checksum, arrays)):
        raise refusal


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | UserDict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict | UserDict) else value:
            if type(item) not in PLAIN_TYPES:
                yield from _leaves(item)
    else:
        yield value.local if isinstance(value, Sharded) else value


def _checksum(array: Any) -> int:
    flags = ["external_loop", "buffered", "zerosize_ok"]
    checksum = 0
    for chunk in sys.modules["numpy"].nditer(array, flags, buffersize=1 << 16):
        checksum = zlib.crc32(chunk.tobytes(), checksum)
    return checksum


def _replaced(value: Any, by_id: dict[int, Any]) -> Any:
    if type(value) in PLAIN_TYPES:
        return value
    if id(value) in by_id:
        return by_id[id(value)]
    if isinstance(value, Sharded):
        return Sharded(_replaced(value.local, by_id), value.global_shape, value.offset)
    if isinstance(value, dict | UserDict):
        new = copy.copy(value)
        for key, item in value.items():
            new[key] = _replaced(item, by_id)
        return new
    if type(value) in (list, tuple, deque) or is_namedtuple(value):
        items = [_replaced(item, by_id) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return getattr(value, "_make", type(value))(items)
    return value
