"""Describes the target of a load, and remembers how its objects take their values back."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from .. import _core
from .._errors import UsageError
from .._optimizers.recognition import (
    is_optimizer,
    is_optimizer_state,
    optimizer_names,
    optimizers_of,
    parameters_of,
)
from .._optimizers.splitting import GroupSplitter
from .._tensors.table import Tensors
from .._types import PerRank
from .._values.kinds import Kind, kind_of
from .._values.process_generators import ProcessGenerators
from .._values.trees import is_extra_state, is_namedtuple, namedtuples_in
from .._values.wire import tag_of
from .encoder import Encoder


class TargetEncoder(Encoder):
    """Adds the attributes that tell the engine how to load each dict. A Merger reads its notes."""

    def __init__(self, tensors: Tensors, loader_for: Callable[..., _core.Handle]) -> None:
        """`loader_for(name, stages, keys_by_stage)` gives the handle that stands for a model."""
        super().__init__(tensors)
        self._loader_for = loader_for
        # The stateful object whose state is being walked, or None.
        self._holder: Any = None
        # How many things have been met that can only be loaded name by name.
        self._named = 0
        # Each stateful object whose state is a dict, with that dict's attributes.
        self._attributes: list[tuple[Any, list[Any]]] = []
        # The state dicts of fresh optimizers: name, holder, sizes of the groups, and attributes.
        self._fresh: list[tuple[str, Any, list[int], list[Any]]] = []
        # By the id of an optimizer with one group: what would split that, and its attributes.
        self.splitters: dict[int, tuple[GroupSplitter, list[Any]]] = {}
        # By the id of a model, optimizer or stateful object: the object, the state that it gave,
        # and the function that takes one back. A model has neither, since its loader does that.
        self.stateful: dict[int, tuple[Any, Any, Any]] = {}
        # The optimizers and stateful objects, with their names.
        self.objects: list[tuple[str, Any]] = []
        # The foreign objects: by their ids with their wires, and by their names.
        self.records: dict[int, tuple[Any, Any]] = {}
        self.foreign: dict[str, Any] = {}
        # The kinds of the values by name, the classes of the namedtuples, and the tuples' names.
        self.kinds: dict[str, Kind] = {}
        self.namedtuples: dict[Kind, Any] = {}
        self.tuples: set[str] = set()

    def encode_state(self, state: Any) -> Any:
        if type(state) is dict and not state:
            raise UsageError("the target is empty; sw.read() gives all that a checkpoint holds")
        wire = super().encode_state(state)
        # A scheduler's lists must follow its optimizer's groups, if those come in another order.
        names = optimizer_names(self.objects)
        for holder, attributes in self._attributes:
            if optimizers := [names.get(id(optimizer)) for optimizer in optimizers_of(holder)]:
                attributes.append((_core.SCHEDULED_OPTIMIZERS, ("list", optimizers)))
        for splitter, attributes in self.splitters.values():
            if splitter.is_possible_among(holder for holder, _ in self._attributes):
                attributes.append((_core.MAY_SPLIT_GROUP, True))
        for fresh in self._fresh:
            self._describe_parameters(*fresh)
        return wire

    def _describe_parameters(
        self, name: str, holder: Any, sizes: list[int], attributes: list[Any]
    ) -> None:
        """A state dict does not say how its state is sharded, but its holder's optimizer does."""
        candidates = [
            parameters_of(optimizer)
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

    def _note_kind(self, kind: Kind, value: Any, name: str, wire: Any) -> None:
        self.kinds[name] = kind
        if is_namedtuple(value):
            self.namedtuples[kind] = type(value)

    def _encode_tensor(self, value: Any, name: str) -> Any:
        # A new scheduler may hold one scalar under several names, whose saved values differ.
        if (
            self._holder is not None
            and (id(value) in self._names or id(value) in self._owners)
            and getattr(value, "ndim", 1) == 0
        ):
            value = copy.deepcopy(value)
        return super()._encode_tensor(value, name)

    def _encode_branch(self, value: Any, name: str) -> Any:
        self._named += isinstance(value, PerRank) or is_optimizer(value)
        if isinstance(value, tuple):
            self.tuples.add(name)
        return super()._encode_branch(value, name)

    def _encode_dict(self, value: Mapping[Any, Any], name: str) -> Any:
        named = self._named + self._tensors.sharded_count
        wire = super()._encode_dict(value, name)
        attributes = wire[3]
        has_metadata = bool(attributes)
        self._named += has_metadata or is_optimizer_state(value)
        if is_optimizer_state(value) and value["state"] == {}:
            groups = [g.get("params", ()) for g in value["param_groups"] if isinstance(g, dict)]
            if any(isinstance(key, int) for keys in groups for key in keys):
                self._fresh.append((name, self._holder, list(map(len, groups)), attributes))
        # An object may have gained keys in training, and so its dict takes whatever was saved. If
        # the dict holds a module, an optimizer or a sharded tensor, it gains only plain values.
        if self._holder is not None and not has_metadata:
            is_loose = named == self._named + self._tensors.sharded_count
            attributes.append((_core.MAY_GROW if is_loose else _core.GAINS_VALUES, True))
        return wire

    def _encode_object(self, value: Any, name: str) -> Any:
        outer, self._holder = self._holder, None
        wire = super()._encode_object(value, name)
        self._holder = outer
        self.records[id(value)] = value, wire
        self.foreign[name] = value
        return wire

    def _encode_stateful(self, value: Any, name: str, get: Any, put: Any) -> Any:
        # Which generators were saved depends on the saving process, so it takes whatever there is.
        state = {} if isinstance(value, ProcessGenerators) else get()
        self.stateful[id(value)] = value, state, put
        self.objects.append((name, value))
        outer, self._holder = self._holder, value
        wire = self.encode(state, name)
        self._holder = outer
        if tag_of(wire) == "dict":
            self._attributes.append((value, wire[3]))
        return wire

    def _encode_model(self, value: Any, stages: list[Any], name: str) -> Any:
        self._named += 1
        state, keys_by_stage = self._read_model(stages, name)
        self.stateful[id(value)] = value, None, None
        for own in namedtuples_in([item for key, item in state.items() if is_extra_state(key)]):
            self.namedtuples[kind_of(own) or ()] = type(own)
        return self._loader_for(name, stages, keys_by_stage)

    def _encode_optimizer(self, optimizer: Any, name: str, wire: Any) -> None:
        named = self._name_parameters(optimizer, name)
        wire[3].extend(named.prepare_for_load(self._tensors))
        if splitter := named.splitter():
            self.splitters[id(optimizer)] = splitter, wire[3]
        wire[2].extend(self._pairs(named.state, name))
        self.stateful[id(optimizer)] = optimizer, named.state, named.install
        self.objects.append((name, optimizer))
