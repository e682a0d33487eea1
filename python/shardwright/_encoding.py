"""Describes a state to the engine, in the form that _core.pyi gives."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

from . import _core
from ._errors import UsageError
from ._foreign import KINDS, record_of
from ._optimizers import NamedOptimizer, is_optimizer
from ._tensors import BUFFER, Tensors, Unsupported
from ._types import Foreign, PerRank

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_DEEPEST = 100


def join(prefix: str, key: Any) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def stages_of(value: Any) -> list[Any] | None:
    """The modules that make one model, if `value` is a module or a list of them."""
    module_type = getattr(sys.modules.get("torch.nn"), "Module", ())
    stages = value if isinstance(value, list | tuple) else [value]
    return list(stages) if stages and all(isinstance(s, module_type) for s in stages) else None


def _is_stateful(value: Any) -> bool:
    methods = [getattr(type(value), name, None) for name in ("state_dict", "load_state_dict")]
    return all(map(callable, methods))


class Encoder:
    """Walks one state. What it learns of the objects in it lets a load hand them their values."""

    def __init__(self, tensors: Tensors, host: Any = None) -> None:
        """`host(stages, state_dict, name)` makes the loader of a model that is loaded into."""
        self._tensors = tensors
        self._host = host
        self._depth = 0
        self._tensor_count = 0
        self._buffers: set[int] = set()
        # By the id of a parameter: its model's name, and its own there.
        self._owners: dict[int, tuple[str, str]] = {}
        self._waiting: list[tuple[Any, str, Any]] = []
        # By the id of an object: it, what it gave for its state, and how it takes one back.
        self.borrowed: dict[int, tuple[Any, Any, Any]] = {}
        self.records: dict[int, tuple[Any, Any]] = {}

    def encode_state(self, state: Any) -> Any:
        wire = self.encode(state, "")
        # An optimizer's parameters are named by models, which may come after it.
        while self._waiting:
            self._encode_optimizer(*self._waiting.pop())
        if not (stages_of(state) or (isinstance(wire, tuple) and wire[0] == "dict")):
            raise UsageError(
                "a state is a dict, a module, a list of modules, or has state_dict() and "
                f"load_state_dict(); a {type(state).__name__} must go into a dict"
            )
        return wire

    def encode(self, value: Any, name: str) -> Any:
        if type(value) in PLAIN_TYPES:
            return value
        if self._tensors.is_tensor(value):
            self._tensor_count += 1
            self._owners.setdefault(id(value), ("", name))
            return self._tensors.describe(
                value, name, BUFFER if id(value) in self._buffers else None
            )
        if self._depth == _DEEPEST:
            raise UsageError(f"{name[:80]!r}... holds itself, or is over {_DEEPEST} levels deep")
        self._depth += 1
        wire = self._encode_branch(value, name)
        self._depth -= 1
        return wire

    def _encode_branch(self, value: Any, name: str) -> Any:
        if isinstance(value, PerRank):
            host, self._host = self._host, None
            wire = self.encode(value.value, name)
            self._host = host
            self._tensor_count += 1
            return "per_rank", wire
        if stages := stages_of(value):
            return self._encode_model(value, stages, name)
        if is_optimizer(value):
            self._tensor_count += 1
            self._waiting.append((value, name, wire := ("dict", 0, [], [])))
            return wire
        if _is_stateful(value):
            return self._encode_stateful(value, name)
        if isinstance(value, Mapping) and not isinstance(value, Counter):
            metadata = getattr(value, "_metadata", None) if type(value) is OrderedDict else None
            attributes = self._pairs({"_metadata": metadata} if metadata else {}, name)
            return "dict", int(isinstance(value, OrderedDict)), self._pairs(value, name), attributes
        if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [self.encode(item, join(name, i)) for i, item in enumerate(value)]
            return "list" if isinstance(value, list) else "tuple", items
        return self._encode_object(value, name)

    def _pairs(self, mapping: Mapping[Any, Any], name: str) -> list[tuple[Any, Any]]:
        return [(self.encode(k, name), self.encode(v, join(name, k))) for k, v in mapping.items()]

    def _encode_object(self, value: Any, name: str) -> Any:
        try:
            record = value if isinstance(value, Foreign) else record_of(value)
        except Unsupported as reason:
            raise UsageError(f"{name!r} {reason}") from None
        kind = KINDS.index(record.kind)
        wire = "object", kind, record.module, record.name, self._pairs(record.parts, name)
        self.records[id(value)] = value, wire
        return wire

    def _encode_stateful(self, value: Any, name: str) -> Any:
        state = value.state_dict()
        self.borrowed[id(value)] = value, state, value.load_state_dict
        count = self._tensor_count
        wire = self.encode(state, name)
        # Such an object judges for itself which keys it needs.
        if self._tensors.is_target and count == self._tensor_count and isinstance(state, dict):
            wire[3].append((_core.REPLACED_WHOLE, True))
        return wire

    def _encode_model(self, value: Any, stages: list[Any], name: str) -> Any:
        from ._modules import state_dict_of

        self._tensor_count += 1
        state, keys_by_stage = state_dict_of(stages, name)
        for stage in stages:
            self._buffers.update(map(id, stage.buffers()))
            for key, parameter in stage.named_parameters():
                if self._owners.get(id(parameter), ("",))[0] == "":
                    self._owners[id(parameter)] = name, key
        if self._host:
            self.borrowed[id(value)] = value, None, None
            return self._host(stages, keys_by_stage, name)
        if self._tensors.is_target:
            if len(stages) > 1:
                raise UsageError(f"{name!r}: a list of modules cannot be PerRank; mark each")
            self.borrowed[id(value)] = value, state, stages[0].load_state_dict
        return self.encode(state, name)

    def _encode_optimizer(self, optimizer: Any, name: str, wire: Any) -> None:
        named = NamedOptimizer(optimizer, self._owners)
        self.borrowed[id(optimizer)] = optimizer, named.state, named.install
        wire[2].extend(self._pairs(named.state, name))
        if self._tensors.is_target and named.parameters:
            handles = [self._tensors.describe(parameter, name) for parameter in named.parameters]
            wire[3].append((_core.OPTIMIZED_PARAMETERS, ("list", handles)))
