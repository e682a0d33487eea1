"""Turns a wire into new Python values."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from .. import _core
from .. import _torch_internals as internals
from .._errors import FormatError
from .._types import Foreign, PerRank
from .foreign import Builder
from .kinds import ARRAY, read_marks
from .trees import PLAIN_TYPES, join
from .wire import DICT_BY_RANK, OBJECT_KINDS, ORDERED_DICT


class Decoder:
    """`builder` makes the objects, and `tensor_of` gives the tensor for a handle."""

    def __init__(self, builder: Builder, tensor_of: Callable[[_core.Handle], Any]) -> None:
        self.builder = builder
        self.tensor_of = tensor_of
        # By the identity of a handle, so that tied names get one array.
        self._arrays: dict[int, Any] = {}

    def decode_checkpoint(self, wire: Any, makes_arrays: bool) -> Any:
        """Decodes a whole checkpoint. Unless it `makes_arrays`, saved arrays stay tensors."""
        kinds = read_marks(wire, self.decode_key)
        self.builder.kinds = {n: k for n, k in kinds.items() if makes_arrays or k != ARRAY}
        return self.decode(wire, "")

    def decode(self, wire: Any, name: str | None = None) -> Any:
        """Given the value's name, it also restores the kinds that the builder knows by name."""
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
        # In a dict by rank, the kind is that of each rank's value, and those have been restored.
        is_by_rank = isinstance(wire, tuple) and wire[:2] == ("dict", DICT_BY_RANK)
        return value if is_by_rank else self.builder.restore(value, name)

    def plain_tensor(self, wire: Any, parent: str, key: Any) -> Any:
        """The quick way to a tensor that has no kind to restore. None for anything else."""
        kinds = self.builder.kinds
        if type(wire) is not _core.Handle or (kinds and join(parent, key) in kinds):
            return None
        return self.tensor_of(wire)

    def _decode_child(self, wire: Any, parent: str | None, key: Any) -> Any:
        if type(wire) in PLAIN_TYPES:
            return wire
        if (tensor := self.plain_tensor(wire, parent or "", key)) is not None:
            return tensor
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
            kind_name: Any = OBJECT_KINDS[kind]
            return self.builder.build(
                Foreign(kind_name, module, qualname, self._items(parts, name))
            )
        if wire[1] == DICT_BY_RANK:
            return {self.decode_key(rank): self.decode(own, name) for rank, own in wire[2]}
        mapping: Any = self._items(wire[2], name)
        mapping = OrderedDict(mapping) if wire[1] == ORDERED_DICT else mapping
        for key, attribute in wire[3]:
            if key == internals.METADATA and wire[1] == ORDERED_DICT:
                internals.set_metadata(mapping, self.decode(attribute))
        return mapping

    def _items(self, pairs: Any, name: str | None) -> dict[Any, Any]:
        return {key: self._decode_child(one, name, key) for key, one in self.by_key(pairs).items()}

    def by_key(self, pairs: Any) -> dict[Any, Any]:
        """Decodes the keys only."""
        return {key if type(key) is str else self.decode_key(key): wire for key, wire in pairs}

    def decode_key(self, wire: Any) -> Any:
        key = self.decode(wire)
        try:
            hash(key)
        except TypeError:
            raise FormatError(
                f"a dict has the key {key!r:.200}; pass its class in allow="
            ) from None
        return key
