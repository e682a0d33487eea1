"""Objects that a target holds under several names, whose saved values may differ."""

import copy
from collections import UserDict
from collections.abc import Callable
from typing import Any

from .. import _core
from .._errors import MismatchError
from .._optional import is_instance
from .._types import PerRank, Sharded


class Aliases:
    """Remembers what a load changes in place, so that one name's value never replaces another's."""

    def __init__(self, tensor_of: Callable[[_core.Handle], Any]) -> None:
        self._tensor_of = tensor_of
        # By the id of each: it, its first name, the value loaded there, and what it held before.
        self._seen: dict[int, tuple[Any, str, Any, Any]] = {}

    def require_one_value(self, holder: Any, wire: Any, name: str) -> None:
        """Refuses a second, different value for an object that a copy could not stand in for."""
        _, first_name, first, _ = self._seen.setdefault(id(holder), (holder, name, wire, None))
        if not self._are_equal(first, wire):
            raise _refusal(holder, first_name, name)

    def place_for(self, holder: Any, wire: Any, name: str) -> Any:
        """Where to load `wire`: into the dict or PerRank `holder` itself, if possible.

        If `holder` has taken another value under another name, this gives a copy of it as it was.
        """
        if id(holder) not in self._seen:
            before = holder.value if isinstance(holder, PerRank) else dict(holder.items())
            self._seen[id(holder)] = holder, name, wire, before
            return holder
        _, first_name, first, before = self._seen[id(holder)]
        if self._are_equal(first, wire):
            return holder
        if isinstance(holder, PerRank):
            return PerRank(before, holder.mesh_dim, holder.redistribute)
        # A copy of another kind of mapping may share its items with the original.
        if not isinstance(holder, dict | UserDict):
            raise _refusal(holder, first_name, name)
        other = copy.copy(holder)
        other.clear()
        for key, item in before.items():
            other[key] = item
        return other

    def _are_equal(self, first: Any, second: Any) -> bool:
        """Compares two wires, and tensors by their bits: an object may give new ones each time."""
        if first is second:
            return True
        if type(first) is not type(second):
            return False
        if isinstance(first, _core.Handle):
            if (first.shape, first.dtype) != (second.shape, second.dtype):
                return False
            one, other = self._tensor_of(first), self._tensor_of(second)
            return one is other or _have_same_bits(one, other)
        if isinstance(first, tuple) and first[0] == "dict" == second[0]:
            first, second = first[2], second[2]  # Its attributes only tell the engine how to load.
        if isinstance(first, tuple | list):
            return len(first) == len(second) and all(map(self._are_equal, first, second))
        return bool(first == second or (first != first and second != second))


def _refusal(holder: Any, first_name: str, name: str) -> MismatchError:
    return MismatchError(
        f"{first_name!r} and {name!r} are one {type(holder).__name__} in the target, but would be "
        "loaded with different values; give each name an object of its own, or leave one out"
    )


def _have_same_bits(one: Any, other: Any) -> bool:
    """Compares this rank's parts of two tensors that have one shape and dtype."""
    one, other = (t.local if isinstance(t, Sharded) else t for t in (one, other))
    if not all(is_instance(tensor, "torch", "Tensor") for tensor in (one, other)):
        return type(one) is type(other) and bool(one.tobytes() == other.tobytes())
    from .._tensors.pytorch import have_same_bits

    return have_same_bits(one, other)
