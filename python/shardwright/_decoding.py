"""Turns what the engine gives back into Python values, and puts them in their places."""

import copy
import enum
import itertools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

from . import _core
from ._aliases import Aliases
from ._encoding import PLAIN_TYPES, Encoder, join
from ._errors import FormatError
from ._foreign import KINDS, Builder
from ._handover import hand_over
from ._kinds import ARRAY, GENERATORS, kind_in, read_marks
from ._optimizers import is_optimizer
from ._records import holds_tensor, is_same_wire, require_no_record
from ._reports import logger
from ._schedules import is_under
from ._types import Foreign, PerRank

_PLAIN_DICTS = (dict, OrderedDict, defaultdict)
_PER_RANK = 2  # Dict::Kind::per_rank


class Decoder:
    def __init__(self, builder: Builder, tensor_of: Callable[[_core.Handle], Any]) -> None:
        self.builder = builder
        self.tensor_of = tensor_of
        # By the identity of a handle, so that tied names get one array.
        self._arrays: dict[int, Any] = {}

    def decode_checkpoint(self, wire: Any, makes_arrays: bool) -> Any:
        kinds = read_marks(wire, self.decode_key)
        self.builder.kinds = {n: k for n, k in kinds.items() if makes_arrays or k != ARRAY}
        return self.decode(wire, "")

    def decode(self, wire: Any, name: str | None = None) -> Any:
        """With a name, values that were stored as simpler ones get their classes back."""
        if type(wire) in PLAIN_TYPES:
            return wire
        kinds = self.builder.kinds
        if name is None or name not in kinds:
            return self._decode_stored(wire, name if kinds else None)
        if kinds[name] == ARRAY and isinstance(wire, _core.Handle):
            if wire.identity not in self._arrays:
                self._arrays[wire.identity] = self.builder.restore(self.tensor_of(wire), name)
            return self._arrays[wire.identity]
        value = self._decode_stored(wire, name)
        is_by_rank = isinstance(wire, tuple) and wire[:2] == ("dict", _PER_RANK)
        return value if is_by_rank else self.builder.restore(value, name)

    def _decode_child(self, wire: Any, parent: str | None, key: Any) -> Any:
        if type(wire) in PLAIN_TYPES:
            return wire
        return self.decode(wire, None if parent is None else join(parent, key))

    def _decode_stored(self, wire: Any, name: str | None) -> Any:
        if isinstance(wire, _core.Handle):
            return self.tensor_of(wire)
        if wire[0] in ("list", "tuple"):
            items = [self._decode_child(item, name, i) for i, item in enumerate(wire[1])]
            return items if wire[0] == "list" else tuple(items)
        if wire[0] == "per_rank":
            return PerRank(self.decode(wire[1]))
        if wire[0] == "object":
            _, kind, module, qualname, parts = wire
            kind_name: Any = KINDS[kind]
            return self.builder.build(
                Foreign(kind_name, module, qualname, self._items(parts, name))
            )
        if wire[1] == _PER_RANK:
            return {self.decode_key(rank): self.decode(own, name) for rank, own in wire[2]}
        mapping: Any = self._items(wire[2], name)
        mapping = OrderedDict(mapping) if wire[1] == 1 else mapping
        for key, attribute in wire[3]:
            if key == "_metadata" and wire[1] == 1:
                mapping._metadata = self.decode(attribute)
        return mapping

    def _items(self, pairs: Any, name: str | None) -> dict[Any, Any]:
        keyed = ((self.decode_key(key), value) for key, value in pairs)
        return {key: self._decode_child(value, name, key) for key, value in keyed}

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
        self._aliases = Aliases(decoder.tensor_of)
        self._installs: list[tuple[Any, Any]] = []

    def check(self, records: list[tuple[str, Any]], builder: Builder) -> None:
        """Before the target changes, raises if run() would have to refuse one of these records."""
        # Among the records are the kinds of the values that the target has nothing to fill for.
        saved = {name: kind_in(wire) for name, wire in records if wire[0] != "object"}
        for one in (builder, self._decoder.builder):
            one.kinds = self._encoder.kinds | saved
            one.namedtuples = self._encoder.namedtuples
        trial = Decoder(builder, lambda _: None)
        for name, wire in records:
            old = self._encoder.foreign.get(name)
            is_borrowed = any(is_under(name, top) for top, _ in self._encoder.objects)
            if wire[0] != "object":
                is_declared = name in self._encoder.tuples or saved[name] in builder.namedtuples
                if is_borrowed and not is_declared:
                    require_no_record(builder.restore((), name), name)
            elif (is_borrowed or self._has_tensors(old)) and self._member_for(old, wire) is None:
                require_no_record(trial.decode(wire, name), name)

    def run(self, target: Any, wire: Any) -> None:
        self.merge(target, wire)
        for install, state in self._installs:
            install(state)

    def _has_tensors(self, old: Any) -> bool:
        """An object whose tensors are filled must not keep the rest of its old state."""
        _, wire = self._encoder.records.get(id(old), (None, None))
        return type(old) is not Foreign and holds_tensor(wire)

    def _member_for(self, old: Any, wire: Any) -> Any:
        """The member of the target's own enum that a record stands for, or None."""
        members = type(old) if isinstance(old, enum.Enum) else ()
        return next((m for m in members if self._encoder.encode(m, "") == wire), None)

    def merge(self, old: Any, wire: Any, name: str = "", is_borrowed: bool = False) -> Any:
        """Returns the new value. The caller's dicts change in place, but not an object's own."""
        if id(old) in self._encoder.borrowed:
            _, state, install = self._encoder.borrowed[id(old)]
            kinds = self._decoder.builder.kinds
            if any(part in GENERATORS for part in kinds.get(name, ())):
                del kinds[name]  # The target's own generator takes the state.
            if install:
                self._aliases.require_one_value(old, wire, name)
                if not is_optimizer(old):
                    install = partial(hand_over, install, state, name)
                self._installs.append((install, self.merge(state, wire, name, True)))
            return old
        tag = wire[0] if isinstance(wire, tuple) else None
        if tag == "per_rank" and isinstance(old, PerRank):
            old = self._aliases.place_for(old, wire, name)
            old.value = self.merge(old.value, wire[1], name, is_borrowed)
            return old
        if tag == "dict" and isinstance(old, MutableMapping):
            if not is_borrowed:
                old = self._aliases.place_for(old, wire, name)
            return self._merge_dict(old, wire, name, is_borrowed)
        if tag in ("list", "tuple") and isinstance(old, list | tuple):
            # The saved list may be longer or shorter than the target's.
            pairs = enumerate(
                zip(itertools.chain(old, itertools.repeat(None)), wire[1], strict=False)
            )
            items = [self.merge(was, now, join(name, i), is_borrowed) for i, (was, now) in pairs]
            make = getattr(old, "_make", tuple) if len(old) == len(items) else tuple
            return items if tag == "list" else make(items)
        if tag == "object":
            if is_same_wire(wire, self._encoder.records.get(id(old), (None, None))[1]):
                # An object may empty its own container before it reads the one that it is given.
                is_container = type(old) in (set, deque, Counter, bytearray)
                return copy.copy(old) if is_borrowed and is_container else old
            if (member := self._member_for(old, wire)) is not None:
                return member
        new = self._decoder.decode(wire, name)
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
        saved = {self._decoder.decode_key(key): value for key, value in wire[2]}
        for key, value in saved.items():
            is_number = isinstance(key, str) and key.isdecimal()
            if has_numbers and is_number and key not in old and int(key) not in saved:
                key = int(key)
            items[key] = self.merge(old.get(key), value, join(name, key), is_borrowed)
        new = copy.copy(old) if is_borrowed or not old else old
        # An object gets the saved order too, on which a cache or a queue depends.
        for key in list(new) if is_borrowed and type(new) in _PLAIN_DICTS else new.keys() - items:
            del new[key]
        for key, item in items.items():
            new[key] = item
        return new
