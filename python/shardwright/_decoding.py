"""Turns what the engine gives back into Python values, and puts them in their places."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, MutableMapping
from typing import Any

from . import _core
from ._encoding import PLAIN_TYPES, Encoder, join
from ._errors import FormatError, UsageError
from ._foreign import KINDS, Builder
from ._optimizers import in_group_order, innermost, is_optimizer
from ._reports import logger
from ._types import Foreign, PerRank


class Decoder:
    def __init__(self, builder: Builder, tensor_of: Callable[[_core.Handle], Any]) -> None:
        self._builder = builder
        self._tensor_of = tensor_of

    def decode(self, wire: Any) -> Any:
        if type(wire) in PLAIN_TYPES:
            return wire
        if isinstance(wire, _core.Handle):
            return self._tensor_of(wire)
        if wire[0] in ("list", "tuple"):
            return (list if wire[0] == "list" else tuple)(map(self.decode, wire[1]))
        if wire[0] == "per_rank":
            return PerRank(self.decode(wire[1]))
        if wire[0] == "object":
            _, kind, module, name, parts = wire
            kind_name: Any = KINDS[kind]
            return self._builder.build(Foreign(kind_name, module, name, self._items(parts)))
        mapping: Any = OrderedDict(self._items(wire[2])) if wire[1] == 1 else self._items(wire[2])
        for key, attribute in wire[3]:
            if key == "_metadata" and wire[1] == 1:
                mapping._metadata = self.decode(attribute)
        return mapping

    def _items(self, pairs: Any) -> dict[Any, Any]:
        return {self.decode_key(key): self.decode(value) for key, value in pairs}

    def decode_key(self, wire: Any) -> Any:
        key = self.decode(wire)
        try:
            hash(key)
        except TypeError:
            raise FormatError(
                f"a dict has the key {key!r:.200}; pass its class in allow="
            ) from None
        return key


class Merger:
    """Lays a loaded state over the target that an Encoder has walked."""

    def __init__(self, encoder: Encoder, decoder: Decoder) -> None:
        self._encoder = encoder
        self._decoder = decoder
        self._installs: list[tuple[Any, Any, Any]] = []
        self._saved_groups: dict[int, Any] = {}

    def run(self, target: Any, wire: Any) -> None:
        self.merge(target, wire)
        for owner, install, state in self._installs:
            optimizer = None if is_optimizer(owner) else getattr(owner, "optimizer", None)
            groups = self._saved_groups.get(id(innermost(optimizer)))
            install(in_group_order(state, *groups) if groups else state)

    def merge(self, old: Any, wire: Any, name: str = "", is_borrowed: bool = False) -> Any:
        """Returns the new value. The caller's dicts change in place, but not an object's own."""
        if id(old) in self._encoder.borrowed:
            _, state, install = self._encoder.borrowed[id(old)]
            if install:
                self._installs.append((old, install, self.merge(state, wire, name, True)))
            if is_optimizer(old) and (groups := dict(wire[3]).get(_core.SAVED_GROUPS)):
                self._saved_groups[id(innermost(old))] = self._decoder.decode(groups)
            return old
        tag = wire[0] if isinstance(wire, tuple) else None
        if tag == "per_rank" and isinstance(old, PerRank):
            old.value = self.merge(old.value, wire[1], name, is_borrowed)
            return old
        if tag == "dict" and isinstance(old, MutableMapping):
            return self._merge_dict(old, wire, name, is_borrowed)
        if tag in ("list", "tuple") and isinstance(old, list | tuple) and len(old) == len(wire[1]):
            pairs = enumerate(zip(old, wire[1], strict=True))
            items = [self.merge(was, now, join(name, i), is_borrowed) for i, (was, now) in pairs]
            return items if tag == "list" else getattr(old, "_make", tuple)(items)
        # Equal records hold no tensor, since handles are never equal.
        if tag == "object" and wire == self._encoder.records.get(id(old), (None, None))[1]:
            return old
        new = self._decoder.decode(wire)
        if is_borrowed:
            require_no_record(new, name)
        elif (
            isinstance(new, Foreign)
            and id(old) in self._encoder.records
            and type(old) is not Foreign
        ):
            logger.warning(
                "shardwright: %r is now an inert record; allow=[%r] would build the object",
                *(name, f"{new.module}.{new.name}"),
            )
        return new

    def _merge_dict(self, old: Any, wire: Any, name: str, is_borrowed: bool) -> Any:
        # DCP turns keys into text, and a schedule's milestones would never be reached.
        has_numbers = isinstance(old, Counter) or (old and all(type(key) is int for key in old))
        items = {}
        for encoded_key, value in wire[2]:
            key = self._decoder.decode_key(encoded_key)
            if has_numbers and isinstance(key, str) and key.isdecimal() and key not in old:
                key = int(key)
            items[key] = self.merge(old.get(key), value, join(name, key), is_borrowed)
        new = copy.copy(old) if is_borrowed or not old else old
        for key in new.keys() - items.keys():
            del new[key]
        for key, item in items.items():
            new[key] = item
        return new


def require_no_record(value: Any, name: str) -> None:
    """For a value on its way into an object, which would take a record for the real thing."""
    if isinstance(value, Foreign):
        kind = f"{value.module}.{value.name}"
        raise UsageError(f"{name!r} holds a {kind}; if you trust it, pass allow=[{kind!r}]")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            require_no_record(item, name)
