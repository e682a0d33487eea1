"""The wires of tensor subclasses that are stored as their parts, as models and optimizers have."""

import re
from collections.abc import Iterator
from typing import Any

from .._errors import MismatchError
from .._tensors.table import SUBCLASS, Parts
from .._values.wire import PLAIN_DICT, tag_of


def wire_of_parts(parts: Any) -> Any:
    """For what describe_parts() gives."""
    if not isinstance(parts, dict):
        return parts
    return "dict", PLAIN_DICT, [(key, wire_of_parts(one)) for key, one in parts.items()], []


def is_subclass(wire: Any) -> bool:
    return tag_of(wire) == "dict" and any(key == SUBCLASS for key, _ in wire[2])


def require_no_subclass(wire: Any, name: str) -> None:
    """Checks a new value on its way into an object, which would get a dict for a tensor."""
    if is_subclass(wire):
        raise MismatchError(
            f"{name!r} holds a tensor subclass, whose class only the target can give; put one in "
            "its place, in a dict or in what an object's state_dict() gives"
        )
    if (tag := tag_of(wire)) in ("list", "tuple"):
        for item in wire[1]:
            require_no_subclass(item, name)
    elif tag in ("dict", "object"):
        for _, item in wire[2 if tag == "dict" else 4]:
            require_no_subclass(item, name)


def gather_parts(saved: dict[str, Any]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Puts each subclass of a state dict under one key, as the dict of its parts' dotted names.

    The engine gives one whole if the model has its key, and else part by part. The second result
    has the keys that were gathered in that way, by the key that took their place.
    """
    ending = "." + SUBCLASS
    tops = {key.removesuffix(ending) for key in saved if key.endswith(ending)}
    whole: dict[str, Any] = {}
    gathered: dict[str, list[str]] = {}
    for key, wire in saved.items():
        starts = (key[: dot.start()] for dot in re.finditer(r"\.", key)) if tops else ()
        if (top := next((start for start in starts if start in tops), None)) is not None:
            whole.setdefault(top, {})[key[len(top) + 1 :]] = wire
            gathered.setdefault(top, []).append(key)
        elif is_subclass(wire):
            whole[key] = dict(_leaves_of_wire(wire, ""))
        else:
            whole[key] = wire
    return whole, gathered


def _leaves_of_wire(wire: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, item in wire[2]:
        if tag_of(item) == "dict":
            yield from _leaves_of_wire(item, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", item


def leaves_of(parts: Parts, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The handles and texts of a target's subclass, by their dotted names."""
    for key, item in parts.items():
        if isinstance(item, dict):
            yield from leaves_of(item, f"{prefix}{key}.")
        else:
            yield prefix + key, item


def saved_shape(parts: dict[str, Any]) -> list[int]:
    """The shape with which a saved subclass's text begins. Only hooks get to see it."""
    found = re.search(r"\[([\d, ]{0,200})\]", str(parts[SUBCLASS]))
    return [int(size) for size in re.findall(r"\d{1,12}", found[1])] if found else []
