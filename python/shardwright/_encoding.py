"""Describes a state to the engine, in the form that _core.pyi gives."""

import copy
import random
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

from . import _core
from ._errors import UsageError
from ._foreign import KINDS, record_of
from ._kinds import ARRAY, Kind, add_marks, is_namedtuple, kind_of, namedtuples_in
from ._kinds import join as join
from ._optimizers import NamedOptimizer, Owners, has_own_loader, innermost, is_optimizer
from ._schedules import optimizers_of
from ._tensors import BUFFER, Tensors, Unsupported
from ._types import Foreign, PerRank

PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_DEEPEST = 100


def stages_of(value: Any) -> list[Any] | None:
    """The modules that make one model, if `value` is a module or a list of them."""
    module_type = getattr(sys.modules.get("torch.nn"), "Module", ())
    stages = value if isinstance(value, list | tuple) else [value]
    return list(stages) if stages and all(isinstance(s, module_type) for s in stages) else None


def _accessors_of(value: Any) -> tuple[Any, Any] | None:
    """How to get an object's state, and to put one back. Others may hold a generator too."""
    if all(callable(getattr(type(value), m, None)) for m in ("state_dict", "load_state_dict")):
        return value.state_dict, value.load_state_dict
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
    if kind in ("torch.Generator", "numpy.RandomState"):
        return value.get_state, value.set_state
    if kind == "numpy.Generator":
        return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
    return None


class Encoder:
    """Walks one state. What it learns of the objects in it lets a load hand them their values."""

    def __init__(self, tensors: Tensors, host: Any = None) -> None:
        """`host(stages, state_dict, name)` makes the loader of a model that is loaded into."""
        self._tensors = tensors
        self._host = host
        self._depth = 0
        self._in_object = False
        # How many things it has met that can only be loaded name by name.
        self._named = 0
        self._buffers: set[int] = set()
        self._owners: Owners = {}
        # The stateful object whose state is being walked.
        self._holder: Any = None
        # A target's state dicts of fresh optimizers: name, holder, groups' sizes and attributes.
        self._nameless: list[tuple[str, Any, list[int], list[Any]]] = []
        self._waiting: list[tuple[Any, str, Any]] = []
        # By the id of an object: it, what it gave for its state, and how it takes one back.
        self.borrowed: dict[int, tuple[Any, Any, Any]] = {}
        self.records: dict[int, tuple[Any, Any]] = {}
        # The optimizers and stateful objects, and the foreign objects, with their names.
        self.objects: list[tuple[str, Any]] = []
        self.foreign: dict[str, Any] = {}
        # The attributes of the objects' state dicts, for a target.
        self._attributes: list[tuple[Any, list[Any]]] = []
        # For a save: by the id of a wire, it and the kind of value that it stands for.
        self.marked: dict[int, tuple[Any, Kind]] = {}
        # For a target: the kinds that it has by name, its namedtuples' classes, and its tuples.
        self.kinds: dict[str, Kind] = {}
        self.namedtuples: dict[Kind, Any] = {}
        self.tuples: set[str] = set()

    def encode_state(self, state: Any) -> Any:
        wire = self.encode(state, "")
        # An optimizer's parameters are named by models, which may come after it.
        while self._waiting:
            self._encode_optimizer(*self._waiting.pop())
        self._link_schedulers()
        add_marks(wire, self.marked)
        if not (stages_of(state) or (isinstance(wire, tuple) and wire[0] == "dict")):
            raise UsageError(
                "a state is a dict, a module, a list of modules, or has state_dict() and "
                f"load_state_dict(); a {type(state).__name__} must go into a dict"
            )
        if self._tensors.is_target and type(state) is dict and not state:
            raise UsageError("the target is empty; sw.read() gives all that a checkpoint holds")
        for nameless in self._nameless:
            self._describe_parameters(*nameless)
        return wire

    def _describe_parameters(
        self, name: str, holder: Any, sizes: list[int], attributes: list[Any]
    ) -> None:
        """A state dict does not say how its state is sharded, but its holder's optimizer does."""
        candidates = [
            [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for optimizer in optimizers_of(holder)
            if [len(group["params"]) for group in optimizer.param_groups] == sizes
        ]
        is_sharded = any(hasattr(p, "placements") for candidate in candidates for p in candidate)
        if is_sharded and len(candidates) == 1:
            handles = [self._tensors.describe(parameter, name) for parameter in candidates[0]]
            attributes.append((_core.PARAMETERS, ("list", handles)))
        elif is_sharded or self._tensors.sharded_count:
            raise UsageError(
                f"{name!r} is a fresh optimizer's state dict, which does not say how its state is "
                "sharded; pass the optimizer and its model themselves"
            )

    def _link_schedulers(self) -> None:
        names = {id(innermost(value)): name for name, value in self.objects if is_optimizer(value)}
        for holder, attributes in self._attributes:
            if optimizers := [names.get(id(optimizer)) for optimizer in optimizers_of(holder)]:
                attributes.append((_core.SCHEDULED_OPTIMIZERS, ("list", optimizers)))

    def encode(self, value: Any, name: str) -> Any:
        if type(value) in PLAIN_TYPES:
            return value
        if self._tensors.is_tensor(value):
            if self._in_object and id(value) in self._owners and getattr(value, "ndim", 1) == 0:
                value = copy.deepcopy(value)  # Schedulers share rates that then part ways.
            self._owners.setdefault(id(value), {}).setdefault("", name)
            handle = self._tensors.describe(
                value, name, BUFFER if id(value) in self._buffers else None
            )
            if not self._tensors.is_target and self._tensors.is_array(value):
                self.marked[id(handle)] = handle, ARRAY
            return handle
        if self._depth == _DEEPEST:
            raise UsageError(f"{name[:80]!r}... holds itself, or is over {_DEEPEST} levels deep")
        self._depth += 1
        wire = self._encode_branch(value, name)
        self._depth -= 1
        if self._tensors.is_target and isinstance(value, tuple):
            self.tuples.add(name)
        if type(value) not in (dict, list, tuple) and (kind := kind_of(value)):
            self._note_kind(kind, value, name, wire)
        return wire

    def _note_kind(self, kind: Kind, value: Any, name: str, wire: Any) -> None:
        if not self._tensors.is_target:
            self.marked[id(wire)] = wire, kind
            return
        self.kinds[name] = kind
        if is_namedtuple(value):
            self.namedtuples[kind] = type(value)

    def _encode_branch(self, value: Any, name: str) -> Any:
        if isinstance(value, PerRank):
            wire = self.encode(value.value, name)
            self._named += 1
            return "per_rank", wire
        if stages := stages_of(value):
            return self._encode_model(value, stages, name)
        if is_optimizer(value):
            self._named += 1
            self._waiting.append((value, name, wire := ("dict", 0, [], [])))
            return wire
        if accessors := _accessors_of(value):
            return self._encode_stateful(value, name, *accessors)
        if isinstance(value, Mapping) and not isinstance(value, Counter):
            return self._encode_dict(value, name)
        if type(value) in (list, tuple) or is_namedtuple(value):
            items = [self.encode(item, join(name, i)) for i, item in enumerate(value)]
            return "list" if isinstance(value, list) else "tuple", items
        return self._encode_object(value, name)

    def _encode_dict(self, value: Mapping[Any, Any], name: str) -> Any:
        named = self._named + self._tensors.sharded_count
        metadata = getattr(value, "_metadata", None) if type(value) is OrderedDict else None
        attributes = self._pairs({"_metadata": metadata} if metadata else {}, name)
        pairs = self._pairs(value, name)
        is_optimizer_state = "param_groups" in value and "state" in value
        self._named += bool(metadata) or is_optimizer_state
        if self._tensors.is_target and is_optimizer_state and value["state"] == {}:
            groups = [group for group in value["param_groups"] if isinstance(group, dict)]
            if any(isinstance(key, int) for group in groups for key in group.get("params", ())):
                sizes = [len(group.get("params", ())) for group in groups]
                self._nameless.append((name, self._holder, sizes, attributes))
        # An object may have gained keys in training. Its modules and sharded tensors cannot have.
        if self._in_object and named == self._named + self._tensors.sharded_count:
            attributes.append((_core.MAY_GROW, True))
        elif self._in_object and not metadata:
            attributes.append((_core.GAINS_VALUES, True))
        return "dict", int(isinstance(value, OrderedDict)), pairs, attributes

    def _pairs(self, mapping: Mapping[Any, Any], name: str) -> list[tuple[Any, Any]]:
        return [(self.encode(k, name), self.encode(v, join(name, k))) for k, v in mapping.items()]

    def _encode_object(self, value: Any, name: str) -> Any:
        try:
            record = value if isinstance(value, Foreign) else record_of(value)
        except Unsupported as reason:
            raise UsageError(f"{name!r} {reason}") from None
        kind = KINDS.index(record.kind)
        outer, self._in_object = self._in_object, False
        wire = "object", kind, record.module, record.name, self._pairs(record.parts, name)
        self._in_object = outer
        self.records[id(value)] = value, wire
        self.foreign[name] = value
        return wire

    def _encode_stateful(self, value: Any, name: str, get: Any, put: Any) -> Any:
        state = get()
        self.borrowed[id(value)] = value, state, put
        self.objects.append((name, value))
        outer = self._in_object, self._holder
        self._in_object, self._holder = self._tensors.is_target, value
        wire = self.encode(state, name)
        self._in_object, self._holder = outer
        if self._tensors.is_target and isinstance(wire, tuple) and wire[0] == "dict":
            self._attributes.append((value, wire[3]))
        return wire

    def _encode_model(self, value: Any, stages: list[Any], name: str) -> Any:
        from ._modules import state_dict_of

        self._named += 1
        state, keys_by_stage = state_dict_of(stages, name)
        for stage in stages:
            self._buffers.update(map(id, stage.buffers()))
            for key, parameter in stage.named_parameters():
                self._owners.setdefault(id(parameter), {})[name] = key
        if self._host:
            self.borrowed[id(value)] = value, None, None
            for own in namedtuples_in([v for k, v in state.items() if k.endswith("_extra_state")]):
                self.namedtuples[kind_of(own) or ()] = type(own)
            return self._host(stages, keys_by_stage, name)
        return self.encode(state, name)

    def _encode_optimizer(self, optimizer: Any, name: str, wire: Any) -> None:
        named = NamedOptimizer(optimizer, name, self._owners)
        handles = named.prepare_for_load(self._tensors.describe) if self._tensors.is_target else []
        self.borrowed[id(optimizer)] = optimizer, named.state, named.install
        self.objects.append((name, optimizer))
        wire[2].extend(self._pairs(named.state, name))
        if self._tensors.is_target and has_own_loader(optimizer):
            wire[3].append((_core.GAINS_VALUES, True))
        if handles:
            wire[3].append((_core.PARAMETERS, ("list", handles)))
            wire[3].append((_core.REQUIRED_STATE, ("list", named.required_state())))
            if named.model is not None:
                wire[3].append((_core.MODEL, named.model))
            namings = [
                ("list", [("list", names) for names in naming]) for naming in named.other_namings()
            ]
            wire[3].append((_core.PARAMETER_NAMES, ("list", namings)))
