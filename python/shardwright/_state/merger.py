"""Puts the values that a load has given into their places in the target."""

import copy
import enum
import itertools
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import MutableMapping
from functools import partial
from typing import Any

from .._models.parted import is_subclass, require_no_subclass
from .._optimizers.recognition import is_optimizer
from .._optional import is_instance
from .._reports import logger
from .._types import Foreign, PerRank
from .._values.decoder import Decoder
from .._values.foreign import TrialBuilder, require_no_record
from .._values.generators import GENERATORS
from .._values.kinds import kind_in
from .._values.trees import is_under, join
from .._values.wire import holds_tensor, is_same_wire, tag_of
from .aliases import Aliases
from .handover import hand_over
from .per_rank import redistribute
from .target import TargetEncoder

_PLAIN_DICTS = (dict, OrderedDict, defaultdict)


def _is_generator_to_redistribute(name: str, wire: Any) -> bool:
    """A hook gets those as states. The engine calls the values to redistribute "name[0]" and on."""
    return not set(kind_in(wire)).isdisjoint(GENERATORS) and bool(re.search(r"\[\d+\]", name))


class Merger:
    """Lays a loaded wire over the target that a TargetEncoder has walked.

    The engine has filled the tensors in place by then. This replaces the other values, and has
    optimizers and stateful objects take their states.
    """

    def __init__(self, encoder: TargetEncoder, decoder: Decoder) -> None:
        self._encoder = encoder
        self._decoder = decoder
        self._aliases = Aliases(decoder.tensor_of)
        # Each load_state_dict() or the like that is due, with the state that it is to get.
        self._installs: list[tuple[Any, Any]] = []
        # An optimizer has made its own subclasses, and knows their parts again.
        self._is_in_optimizer = False

    def check(self, records: list[tuple[str, Any]]) -> None:
        """Raises, before the target changes, if run() would have to refuse one of these records.

        `records` are by name the saved foreign objects, and also the kinds of the saved values for
        which the target has nothing to fill. The decoder learns those kinds here.
        """
        records = [record for record in records if not _is_generator_to_redistribute(*record)]
        saved = {name: kind_in(wire) for name, wire in records if wire[0] != "object"}
        builder = TrialBuilder(self._decoder.builder.allowed.values())
        for one in (builder, self._decoder.builder):
            one.kinds = self._encoder.kinds | saved
            one.namedtuples = self._encoder.namedtuples
        trial = Decoder(builder, lambda _: None)
        for name, wire in records:
            old = self._encoder.foreign.get(name)
            in_object = any(is_under(name, top) for top, _ in self._encoder.objects)
            if wire[0] != "object":
                is_declared = name in self._encoder.tuples or saved[name] in builder.namedtuples
                if in_object and not is_declared:
                    require_no_record(builder.restore((), name), name)
                continue
            # An object whose tensors are filled must not keep the rest of its old state.
            must_be_built = in_object or holds_tensor(self._wire_of_live_object(old))
            if must_be_built and self._member_for(old, wire) is None:
                require_no_record(trial.decode(wire, name), name)

    def run(self, target: Any, wire: Any) -> None:
        """Merges all values first, and then calls the objects' loaders, the innermost first."""
        self._merge(target, wire)
        for install, state in self._installs:
            install(state)

    def _wire_of_live_object(self, old: Any) -> Any:
        """The wire of a foreign object of the target. None for a record, or any other value."""
        _, wire = self._encoder.records.get(id(old), (None, None))
        return None if type(old) is Foreign else wire

    def _member_for(self, old: Any, wire: Any) -> Any:
        """The member of the target's own enum that a record stands for, or None."""
        members = type(old) if isinstance(old, enum.Enum) else ()
        return next((m for m in members if self._encoder.encode(m, "") == wire), None)

    def _merge(self, old: Any, wire: Any, name: str = "", in_object: bool = False) -> Any:
        """Returns the value that takes the place of `old`.

        The caller's dicts change in place. `in_object` says that `old` is part of what an object's
        state_dict() gave, which is copied instead: it may be that object's live container.
        """
        if id(old) in self._encoder.stateful:
            _, state, install = self._encoder.stateful[id(old)]
            kinds = self._decoder.builder.kinds
            if any(part in GENERATORS for part in kinds.get(name, ())):
                del kinds[name]  # The target's own generator takes the state.
            if install:
                self._aliases.require_one_value(old, wire, name)
                if not is_optimizer(old):
                    install = partial(hand_over, install, state, name)
                outer, self._is_in_optimizer = self._is_in_optimizer, is_optimizer(old)
                loaded = self._merge(state, wire, name, True)
                self._is_in_optimizer = outer
                if id(old) in self._encoder.splitters:
                    self._encoder.splitters[id(old)][0].fit_to(loaded)
                # torchtitan saves a schedule's step alone, and LambdaLR insists on its other keys.
                if is_instance(old, "torch.optim.lr_scheduler", "LambdaLR"):
                    loaded.setdefault("lr_lambdas", [])
                self._installs.append((install, loaded))
            return old
        tag = tag_of(wire)
        if is_subclass(wire) and is_instance(old, "torch", "Tensor"):
            return old  # Its parts have been filled.
        if tag == "per_rank" and isinstance(old, PerRank):
            old = self._aliases.place_for(old, wire, name)
            old.value = self._merge(old.value, wire[1], name, in_object)
            return old
        if tag == "redistribute":
            old = self._aliases.place_for(old, wire, name)
            values = [self._decoder.decode(one, f"{name}[{i}]") for i, one in enumerate(wire[1][1])]
            require_no_record(values, name)
            self._installs.append((partial(redistribute, old, *wire[2:4]), values))
            return old
        if tag == "dict" and isinstance(old, MutableMapping):
            if not in_object:
                old = self._aliases.place_for(old, wire, name)
            return self._merge_dict(old, wire, name, in_object)
        if tag in ("list", "tuple") and isinstance(old, list | tuple):
            # The saved list may be longer or shorter than the target's.
            pairs = enumerate(
                zip(itertools.chain(old, itertools.repeat(None)), wire[1], strict=False)
            )
            items = [self._merge(was, now, join(name, i), in_object) for i, (was, now) in pairs]
            make = getattr(old, "_make", tuple) if len(old) == len(items) else tuple
            return items if tag == "list" else make(items)
        if tag == "object":
            if is_same_wire(wire, self._encoder.records.get(id(old), (None, None))[1]):
                # An object may empty its own container before it reads the one that it is given.
                is_container = type(old) in (set, deque, Counter, bytearray)
                return copy.copy(old) if in_object and is_container else old
            if (member := self._member_for(old, wire)) is not None:
                return member
        if (in_object and not self._is_in_optimizer) or tag == "object":
            require_no_subclass(wire, name)
        new = self._decoder.decode(wire, name)
        if in_object:
            require_no_record(new, name)
        elif isinstance(new, Foreign) and self._wire_of_live_object(old):
            logger.warning(
                "shardwright: %r is now an inert record; allow=[%r] would build the object",
                *(name, f"{new.module}.{new.name}"),
            )
        return new

    def _merge_dict(self, old: Any, wire: Any, name: str, in_object: bool) -> Any:
        # DCP turns keys into text. Unless numbers become numbers again, a schedule's milestones
        # would never be reached.
        has_numbers = isinstance(old, Counter) or (old and all(type(key) is int for key in old))
        items = {}
        saved = self._decoder.by_key(wire[2])
        stateful, plain_tensor = self._encoder.stateful, self._decoder.plain_tensor
        for key, value in saved.items():
            is_number = has_numbers and isinstance(key, str) and key.isdecimal()
            if is_number and key not in old and int(key) not in saved:
                key = int(key)
            was = old.get(key)
            # Most items are tensors, which have been filled. A model's wire is a handle too.
            tensor = None if id(was) in stateful else plain_tensor(value, name, key)
            items[key] = (
                self._merge(was, value, join(name, key), in_object) if tensor is None else tensor
            )
        new = copy.copy(old) if in_object or not old else old
        # An object gets the saved order too, on which a cache or a queue depends.
        for key in list(new) if in_object and type(new) in _PLAIN_DICTS else new.keys() - items:
            del new[key]
        for key, item in items.items():
            new[key] = item
        return new
