"""Describes a state that is to be saved, with the names and files that its format needs."""

import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from . import _core
from ._encoding import Encoder, join
from ._errors import MismatchError
from ._foreign import KINDS
from ._groups import Call
from ._tensors import BUFFER, PLAIN, Tensors

T = TypeVar("T")

# The attribute of a state's root under which the engine finds files to write beside the weights.
_OWN_ASSETS = "shardwright.assets"
# From the engine's refusal of replicas that differ, which comes before anything is written. A save
# can also raise the MismatchError of an earlier, asynchronous one, which no retry may hide.
_REPLICAS_DIFFER = "these tensors differ between"
# Smaller ones are not worth asking the engine to pack. A dict is worth it only for its own items.
_LEAST_PACKED: dict[type, int] = {
    str: 1024,
    bytes: 4096,
    bytearray: 4096,
    dict: 1024,
    list: 1,
    tuple: 1,
}


class SavingEncoder(Encoder):
    """Hands large plain values over packed, so that a save holds one compact copy of each."""

    def __init__(self, tensors: Tensors, format: str = "hdf5") -> None:
        super().__init__(tensors)
        self._format = format
        # The name and the stages of each model that has been met.
        self.models: list[tuple[str, list[Any]]] = []

    def encode(self, value: Any, name: str) -> Any:
        least = _LEAST_PACKED.get(type(value))
        if least is None:
            return Encoder.encode(self, value, name)  # Quicker than super(), for each tensor.
        if name and len(value) >= least:
            # DCP stores each value of a dict as an item of its own, and so must see them.
            packed = _core.pack(value, self._format != "dcp")
            if packed is not None and type(value) is bytearray:
                args = "tuple", [packed]
                return "object", KINDS.index("call"), "builtins", "bytearray", [("args", args)]
            if packed is not None:
                return packed
        return value if type(value) is str else super().encode(value, name)

    def _encode_model(self, value: Any, stages: list[Any], name: str) -> Any:
        wire = super()._encode_model(value, stages, name)
        self.models.append((name, stages))
        if self._format not in ("dcp", "hf"):
            return wire
        from ._owner_names import BareNames

        bare = BareNames(stages)
        if not bare.has_wrappers:
            return wire
        for parameter in {id(p) for stage in stages for p in stage.parameters()}:
            names = self._owners[parameter]
            names[name] = bare.of_key(names[name])
        tag, kind, pairs, attributes = wire
        renamed = [(bare.of_key(key), item) for key, item in pairs]
        return tag, kind, renamed, [_with_bare_paths(pair, bare) for pair in attributes]


def _with_bare_paths(attribute: tuple[Any, Any], bare: Any) -> tuple[Any, Any]:
    """In `_metadata`, a wrapper's entry gives way to that of its child, which follows it."""
    key, wire = attribute
    if key != "_metadata":
        return attribute
    entries = OrderedDict((bare.of_path(path), entry) for path, entry in wire[2])
    return key, (wire[0], wire[1], list(entries.items()), wire[3])


def encode_for_saving(
    call: Call, state: Any, path: Any = "", options: dict[str, Any] | None = None
) -> tuple[Any, Tensors]:
    """Collective. The tensors must be kept for as long as the engine uses the description."""
    tensors = Tensors(call.team, is_target=False)
    how = options or {}
    # Neither of the formats that need more is ever implied by a path's extension.
    format = how.get("format") or "hdf5"
    is_export = format == "hf" and not how["whole_snapshot"]

    def encode() -> Any:
        encoder = SavingEncoder(tensors, format)
        wire = encoder.encode_state(state)
        if is_export and encoder.models:
            from ._owner_names import assets_of

            keys = {key for key, _ in wire[2] if isinstance(key, str)}
            if assets := assets_of(encoder.models, keys, os.fsdecode(path), bool(how["assets"])):
                wire[3].append((_OWN_ASSETS, ("dict", 0, list(assets.items()), [])))
        return wire

    return call.together("reading the state", encode), tensors


def save_with(
    save: Callable[[Any], T],
    call: Call,
    state: Any,
    path: Any = "",
    options: dict[str, Any] | None = None,
) -> T:
    """Collective. Describes the state, and calls `save(wire)`."""
    wire, tensors = encode_for_saving(call, state, path, options)
    try:
        return save(wire)
    except MismatchError as error:
        if _REPLICAS_DIFFER not in str(error):
            raise
    # Buffers may differ between ranks, but a state dict does not say which tensors those are.
    # Finding out takes time, which only a state that has a difference pays.
    buffers = Tensors(call.team, is_target=False)
    return save(call.together("finding buffers", lambda: _mark_buffers(wire, tensors, buffers)))


def _mark_buffers(root: Any, tensors: Tensors, buffers: Tensors) -> Any:
    """The wire with its live modules' buffers described again, as such, by `buffers`."""
    if not tensors.torch:
        return root
    from ._buffers import LiveBuffers

    live = LiveBuffers()

    def mark(wire: Any, name: str) -> Any:
        if isinstance(wire, _core.Handle):
            tensor = tensors.object_of(wire)
            is_unknown = wire.role == PLAIN and isinstance(tensor, tensors.torch.tensor_type)
            is_buffer = is_unknown and live.has(name, tensor, guesses=False)
            return buffers.describe(tensor, name, BUFFER) if is_buffer else wire
        tag = wire[0] if isinstance(wire, tuple) else None
        if tag == "dict":
            pairs = [(key, mark(item, join(name, key))) for key, item in wire[2]]
            return tag, wire[1], pairs, wire[3]
        if tag in ("list", "tuple"):
            return tag, [mark(item, join(name, i)) for i, item in enumerate(wire[1])]
        return wire

    return mark(root, "")
