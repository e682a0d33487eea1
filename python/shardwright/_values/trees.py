"""Nested dicts, lists and tuples, and the dotted names of what they hold."""

import copy
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _torch_internals as internals
from .._types import Sharded

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_DICTS = (dict, UserDict)
_CONTAINERS = (dict, list, tuple, deque, UserDict)


def join(prefix: str, key: Any) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def is_under(name: str, top: str) -> bool:
    """Whether `name` is `top` or lies inside it. The root's name is empty."""
    return not top or name == top or name.startswith(f"{top}.")


def is_extra_state(key: str) -> bool:
    """Whether a key of a state dict is where PyTorch puts what get_extra_state() returns."""
    return key.endswith(internals.EXTRA_STATE)


def accessors_of(value: Any) -> tuple[Any, Any] | None:
    """For a stateful object, the functions that get and set its state."""
    if all(callable(getattr(type(value), m, None)) for m in ("state_dict", "load_state_dict")):
        return value.state_dict, value.load_state_dict
    return None


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def namedtuples_in(value: Any, depth: int = 8) -> Iterator[Any]:
    if is_namedtuple(value):
        yield value
    if depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from namedtuples_in(item, depth - 1)


def leaves(value: Any) -> Iterator[Any]:
    """What the containers hold, apart from plain values. A Sharded gives its local tensor."""
    if isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, _DICTS) else value:
            if type(item) not in PLAIN_TYPES:
                yield from leaves(item)
    else:
        yield value.local if isinstance(value, Sharded) else value


def replaced(value: Any, by_id: dict[int, Any]) -> Any:
    """A copy of the containers, with the leaves whose ids are in `by_id` replaced."""
    if type(value) in PLAIN_TYPES:
        return value
    if id(value) in by_id:
        return by_id[id(value)]
    if isinstance(value, Sharded):
        return Sharded(replaced(value.local, by_id), value.global_shape, value.offset)
    if isinstance(value, dict | UserDict):
        new = copy.copy(value)
        for key, item in value.items():
            new[key] = replaced(item, by_id)
        return new
    if type(value) in (list, tuple, deque) or is_namedtuple(value):
        items = [replaced(item, by_id) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return getattr(value, "_make", type(value))(items)
    return value
