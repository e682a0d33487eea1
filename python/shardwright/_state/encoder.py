"""Describes a state to the engine, as a wire."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

from .. import _torch_internals as internals
from .._errors import Unsupported, UsageError
from .._models.parted import wire_of_parts
from .._optimizers.recognition import is_optimizer, parameters_of
from .._optional import is_instance
from .._tensors.table import BUFFER, Tensors
from .._types import Foreign, PerRank
from .._values.foreign import record_of
from .._values.generators import generator_accessors
from .._values.kinds import ARRAY, Kind, add_marks, kind_of
from .._values.trees import PLAIN_TYPES, accessors_of, is_namedtuple, join
from .._values.wire import OBJECT_KINDS, ORDERED_DICT, PLAIN_DICT, tag_of
from . import per_rank

_DEEPEST = 100


def stages_of(value: Any) -> list[Any] | None:
    """The modules that make one model, if `value` is a module or a list of them."""
    stages = value if isinstance(value, list | tuple) else [value]
    is_model = stages and all(is_instance(stage, "torch.nn", "Module") for stage in stages)
    return list(stages) if is_model else None


class Encoder:
    """Walks one state. Subclasses extend it for a save and for the target of a load."""

    def __init__(self, tensors: Tensors, drops_wrappers: bool = False) -> None:
        """With `drops_wrappers`, models' keys lose `module.` and the like, as dcp and hf expect."""
        self._tensors = tensors
        self._drops_wrappers = drops_wrappers
        self._depth = 0
        # The ids of the models' buffers.
        self._buffers: set[int] = set()
        # By the id of a tensor, its first name in the state, and its key in each model that has it.
        self._names: dict[int, str] = {}
        self._owners: dict[int, dict[str, str]] = {}
        # Each model as it is without FSDP1.
        self._unflattened: list[Any] = []
        # Optimizers that have been met, each with its name and its still empty wire.
        self._waiting: list[tuple[Any, str, Any]] = []
        # The name and the stages of each model that has been met.
        self.models: list[tuple[str, list[Any]]] = []
        # By the id of a wire, that wire and the kind of value that it stands for.
        self.marked: dict[int, tuple[Any, Kind]] = {}

    def encode_state(self, state: Any) -> Any:
        """The wire of a whole state."""
        wire = self.encode(state, "")
        # An optimizer's parameters are named by models, which may come after it.
        while self._waiting:
            self._encode_optimizer(*self._waiting.pop())
        add_marks(wire, self.marked)
        if not (stages_of(state) or tag_of(wire) == "dict"):
            raise UsageError(
                "a state is a dict, a module, a list of modules, or has state_dict() and "
                f"load_state_dict(); a {type(state).__name__} must go into a dict"
            )
        return wire

    def encode(self, value: Any, name: str) -> Any:
        """The wire of the value called `name`."""
        if type(value) in PLAIN_TYPES:
            return value
        if self._tensors.is_tensor(value):
            return self._encode_tensor(value, name)
        if self._depth == _DEEPEST:
            raise UsageError(f"{name[:80]!r}... holds itself, or is over {_DEEPEST} levels deep")
        self._depth += 1
        wire = self._encode_branch(value, name)
        self._depth -= 1
        if type(value) not in (dict, list, tuple) and (kind := kind_of(value)):
            self._note_kind(kind, value, name, wire)
        return wire

    def _note_kind(self, kind: Kind, value: Any, name: str, wire: Any) -> None:
        self.marked[id(wire)] = wire, kind

    def _encode_tensor(self, value: Any, name: str) -> Any:
        tensors, identity = self._tensors, id(value)
        self._names.setdefault(identity, name)
        role = BUFFER if identity in self._buffers else None
        if (parts := tensors.describe_parts(value, name, role)) is not None:
            return wire_of_parts(parts)
        handle = tensors.describe(value, name, role)
        may_be_array = not tensors.is_target and type(value) not in tensors.torch_classes
        if may_be_array and is_instance(value, "numpy", "ndarray"):
            self._note_kind(ARRAY, value, name, handle)
        return handle

    def _encode_branch(self, value: Any, name: str) -> Any:
        if isinstance(value, PerRank):
            return per_rank.wire_of(value, self.encode(value.value, name), name)
        if stages := stages_of(value):
            return self._encode_model(value, stages, name)
        if is_optimizer(value):
            wire: Any = "dict", PLAIN_DICT, [], []
            self._waiting.append((value, name, wire))
            return wire
        if accessors := accessors_of(value) or generator_accessors(value):
            return self._encode_stateful(value, name, *accessors)
        if isinstance(value, Mapping) and not isinstance(value, Counter):
            return self._encode_dict(value, name)
        if type(value) in (list, tuple) or is_namedtuple(value):
            items = [self.encode(item, join(name, i)) for i, item in enumerate(value)]
            return "list" if isinstance(value, list) else "tuple", items
        return self._encode_object(value, name)

    def _encode_dict(self, value: Mapping[Any, Any], name: str) -> Any:
        metadata = getattr(value, internals.METADATA, None) if type(value) is OrderedDict else None
        attributes = self._pairs({internals.METADATA: metadata} if metadata else {}, name)
        kind = ORDERED_DICT if isinstance(value, OrderedDict) else PLAIN_DICT
        return "dict", kind, self._pairs(value, name), attributes

    def _pairs(self, mapping: Mapping[Any, Any], name: str) -> list[tuple[Any, Any]]:
        # Most items are a tensor under a text, and a state may have a hundred thousand of them.
        known, start = self._tensors.torch_classes, f"{name}." if name else ""
        return [
            (key, self._encode_tensor(value, start + key))
            if type(key) is str and type(value) in known
            else (self.encode(key, name), self.encode(value, join(name, key)))
            for key, value in mapping.items()
        ]

    def _encode_object(self, value: Any, name: str) -> Any:
        try:
            record = value if isinstance(value, Foreign) else record_of(value)
        except Unsupported as reason:
            raise UsageError(f"{name!r} {reason}") from None
        kind = OBJECT_KINDS.index(record.kind)
        return "object", kind, record.module, record.name, self._pairs(record.parts, name)

    def _encode_stateful(self, value: Any, name: str, get: Any, put: Any) -> Any:
        return self.encode(get(), name)

    def _read_model(self, stages: list[Any], name: str) -> tuple[Any, list[list[str]]]:
        """Notes what a model owns. Returns its state dict, and the keys of each stage."""
        from .._models.fsdp1 import Unflattened
        from .._models.state_dicts import plain_state_dict_of

        self.models.append((name, stages))
        self._unflattened.append(plain := Unflattened(stages, name, self._tensors.is_target))
        with plain.applied():
            state_and_keys = plain_state_dict_of(plain.stages, name)
            for stage in plain.stages:
                self._buffers.update(map(id, stage.buffers()))
                for key, parameter in stage.named_parameters():
                    self._owners.setdefault(id(parameter), {})[name] = key
        return state_and_keys

    def _encode_model(self, value: Any, stages: list[Any], name: str) -> Any:
        from .._models.wrappers import BareNames

        state, _ = self._read_model(stages, name)
        if not (self._drops_wrappers and (bare := BareNames(stages)).has_wrappers):
            return self.encode(state, name)
        for keys in self._owners.values():
            if name in keys:
                keys[name] = bare.of_key(keys[name])
        # A wrapper's metadata gives way to that of its child, which follows it.
        by_path = internals.metadata_of(state).items()
        internals.set_metadata(state, OrderedDict((bare.of_path(p), one) for p, one in by_path))
        tag, kind, pairs, attributes = self.encode(state, name)
        return tag, kind, [(bare.of_key(key), item) for key, item in pairs], attributes

    def _encode_optimizer(self, optimizer: Any, name: str, wire: Any) -> None:
        wire[2].extend(self._pairs(self._name_parameters(optimizer, name).state, name))

    def _name_parameters(self, optimizer: Any, name: str) -> Any:
        from .._optimizers.named import NamedOptimizer

        for identity in self._names.keys() & map(id, parameters_of(optimizer)):
            self._owners.setdefault(identity, {}).setdefault("", self._names[identity])
        flattened = {k: one for model in self._unflattened for k, one in model.flattened.items()}
        return NamedOptimizer(optimizer, name, self._owners, flattened)
