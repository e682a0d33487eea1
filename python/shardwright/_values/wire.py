"""The *wire*: the form in which a state tree crosses between Python and the engine.

A wire is None, a bool, int, float, str or bytes, a `_core.Handle`, or a tuple with a tag first:

    ("list", items)
    ("tuple", items)
    ("per_rank", wire, position, positions, redistributes)
    ("redistribute", list_wire, position, positions)
    ("dict", dict_kind, pairs, attribute_pairs)
    ("object", object_kind, module, name, part_pairs)

Items, and both halves of a pair, are wires. A handle stands for a tensor, a model's loader or a
packed value. A dict's attributes are PyTorch's `_metadata`, the marks of kinds.py, and hints on how
to load the dict. A loaded PerRank has only its wire, or else is a "redistribute" with all the saved
values. binding/wire.cpp is the other side.
"""

from typing import Any

from .. import _core

# Numbered as the C++ enums Dict::Kind and Object::Kind are. A dict by rank is how a checkpoint
# holds a PerRank value.
PLAIN_DICT, ORDERED_DICT, DICT_BY_RANK = range(3)
OBJECT_KINDS = ("global", "call", "instance", "cycle")


def tag_of(wire: Any) -> str | None:
    """None for a plain value or a handle."""
    return wire[0] if isinstance(wire, tuple) else None


def is_same_wire(first: Any, second: Any) -> bool:
    """Whether two wires have equal plain values and the very same tensors."""
    if isinstance(first, _core.Handle) and isinstance(second, _core.Handle):
        return first.identity == second.identity
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(is_same_wire, first, second))
    return bool(first == second)


def holds_tensor(wire: Any) -> bool:
    return isinstance(wire, _core.Handle) or (
        isinstance(wire, tuple | list) and any(map(holds_tensor, wire))
    )
