"""Shows an optimizer whose state is spread over the ranks as an ordinary one.

Each class here translates between an optimizer's own state dict and the one that an ordinary
optimizer over the model's parameters would have, of which this rank holds a part.
"""

from collections.abc import Iterable
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import MismatchError, UsageError
from .._models.fsdp1 import Flattened
from .._optional import is_instance
from .._tensors.flat import FlatShard
from .._tensors.subclasses import is_wrapper
from .recognition import innermost, is_optimizer_state, parameters_of

State = dict[str, Any]
# The keys of a group that list its parameters.
_LISTS = ("params", "param_names")


class Ordinary:
    """Needs no translation."""

    def __init__(self, optimizer: Any) -> None:
        # The one that has this rank's state.
        self.optimizer = optimizer
        # The model's parameters, in the order of state_dict().
        self.parameters = parameters_of(optimizer)
        # The positions of those whose state only other ranks hold.
        self.elsewhere: list[int] = []

    def state_dict(self) -> Any:
        return self.optimizer.state_dict()

    def own_form(self, state: State) -> State:
        """Turns what state_dict() gave, once loaded, into what `optimizer` can load."""
        return state

    def finish(self) -> None:
        """Called once `optimizer` has loaded that."""


def as_ordinary(
    optimizer: Any, name: str, flattened: dict[int, Flattened], in_order: Iterable[int]
) -> Ordinary:
    """`flattened` is what the models know of FSDP1. `in_order` has their parameters' ids."""
    worker = innermost(optimizer)
    is_zero = is_instance(worker, "torch.distributed.optim", "ZeroRedundancyOptimizer")
    flat = list(filter(internals.is_flattened_by_fsdp1, parameters_of(optimizer)))
    if is_zero and (flat or internals.overlaps_with_ddp(worker)):
        raise UsageError(
            f"{name!r} is a ZeroRedundancyOptimizer with overlap_with_ddp or over FSDP1, which is "
            "not supported; pass the state dict that it consolidates"
        )
    if not flattened.keys() >= set(map(id, flat)):
        raise UsageError(
            f"{name!r} has parameters that FSDP1 has flattened, and only their model knows what "
            "they hold; put it into the state too, where `keep` can leave its weights as they are"
        )
    if flat:
        return _OverFsdp1(optimizer, name, flattened, {one: i for i, one in enumerate(in_order)})
    return _ZeroRedundancy(worker) if is_zero else Ordinary(optimizer)


def _settings(group: State) -> State:
    return {key: value for key, value in group.items() if key not in _LISTS}


def _without_names(group: State) -> State:
    return {key: value for key, value in group.items() if key != "param_names"}


def _with_settings(own_groups: list[State], loaded: list[State]) -> list[State]:
    return [
        _without_names(group) | {key: own[key] for key in _LISTS if key in own}
        for own, group in zip(own_groups, loaded, strict=True)
    ]


class _ZeroRedundancy(Ordinary):
    """It lists all parameters, and has an inner optimizer for the whole ones that a rank owns."""

    def __init__(self, zero: Any) -> None:
        super().__init__(zero)
        self._zero, self.optimizer = zero, zero.optim
        positions = {id(parameter): i for i, parameter in enumerate(self.parameters)}
        self._owned = [positions[id(parameter)] for parameter in parameters_of(zero.optim)]
        self.elsewhere = sorted(set(positions.values()).difference(self._owned))

    def state_dict(self) -> State:
        own = self.optimizer.state_dict()
        self._own_groups = own["param_groups"]
        keys = [key for group in self._own_groups for key in group["params"]]
        self._keys = dict(zip(self._owned, keys, strict=True))
        positions = dict(zip(keys, self._owned, strict=True))
        numbers = iter(range(len(self.parameters)))
        # A scheduler sets the outer groups, which reach the inner ones only with the next step.
        groups = [
            group | {"params": [next(numbers) for _ in group["params"]]}
            for group in self._zero.param_groups
        ]
        by_position = {positions.get(key, key): item for key, item in own["state"].items()}
        return dict(own, state=by_position, param_groups=groups)

    def own_form(self, state: State) -> State:
        by_key = {self._keys.get(key, key): item for key, item in state["state"].items()}
        groups = _with_settings(self._own_groups, state["param_groups"])
        return state | {"state": by_key, "param_groups": groups}

    def finish(self) -> None:
        for outer, inner in zip(self._zero.param_groups, self.optimizer.param_groups, strict=True):
            outer.update(_settings(inner))
        internals.forget_consolidated_state(self._zero)


class _OverFsdp1(Ordinary):
    """Its parameters are flat parameters, or this rank's stretches of the original ones."""

    def __init__(
        self, optimizer: Any, name: str, flattened: dict[int, Flattened], order: dict[int, int]
    ) -> None:
        super().__init__(optimizer)
        self._name = name
        self._own = self.parameters
        self._flattened = flattened
        self._groups: list[list[Any]] = []
        for group in optimizer.param_groups:
            members = [one for own in group["params"] for one in self._members_of(own)]
            # A checkpoint may have only positions, and then they follow the plain model's order.
            known = filter(None, (flattened.get(id(own)) for own in group["params"]))
            if any(one.is_flat_parameter for one in known):
                members.sort(key=lambda one: order.get(id(one), len(order)))
            self._groups.append(members)
        self.parameters = [one for members in self._groups for one in members]
        self._positions = {id(one): i for i, one in enumerate(self.parameters)}
        # An optimizer never steps what a rank has nothing of, so its count would fall behind.
        self.elsewhere = [
            self._positions[id(found.shards[0])]
            for own in self._own
            if (found := flattened.get(id(own))) and 0 in found.shape
        ]

    def _members_of(self, own: Any) -> list[Any]:
        return self._flattened[id(own)].shards if id(own) in self._flattened else [own]

    def state_dict(self) -> State:
        own = self.optimizer.state_dict()
        self._own_groups = own["param_groups"] if is_optimizer_state(own) else []
        self._keys = [key for group in self._own_groups for key in group["params"]]
        if len(self._keys) != len(self._own):
            raise UsageError(f"{self._name!r} is over FSDP1, and has a state dict of its own form")
        listed = set(self._keys)
        by_position = {key: item for key, item in own["state"].items() if key not in listed}
        elsewhere = set(self.elsewhere)
        for key, parameter in zip(self._keys, self._own, strict=True):
            found = self._flattened.get(id(parameter))
            state = own["state"].get(key)
            for member in self._members_of(parameter) if state else ():
                if (position := self._positions[id(member)]) not in elsewhere:
                    by_position[position] = self._split(state, found, member) if found else state
        groups = [
            _without_names(group) | {"params": [self._positions[id(one)] for one in members]}
            for group, members in zip(self._own_groups, self._groups, strict=True)
        ]
        return dict(own, state=by_position, param_groups=groups)

    def _split(self, state: State, found: Flattened, member: FlatShard) -> State:
        """One parameter's share of the state of what it was flattened into."""
        share = {}
        for key, value in state.items():
            if not isinstance(value, torch.Tensor | list | tuple | dict):
                share[key] = value
            elif not isinstance(value, torch.Tensor) or is_wrapper(value):
                raise UsageError(self._refusal(key))
            elif value.dim() == 0 and (key == "step" or found.shape != ()):
                share[key] = value.clone()  # Each parameter counts its steps in its own memory.
            elif value.shape == found.shape and _steps(value) == _steps_of(found):
                share[key] = member.within(value.detach().as_strided((value.numel(),), (1,)))
            else:
                raise UsageError(self._refusal(key))
        return share

    def _refusal(self, key: str) -> str:
        return (
            f"{self._name!r} is over FSDP1, and its state {key!r} is neither a scalar nor a plain "
            "value for each element, so it does not carry over between flat and original parameters"
        )

    def own_form(self, state: State) -> State:
        loaded = state["state"]
        by_key = {key: item for key, item in loaded.items() if not isinstance(key, int)}
        for key, parameter in zip(self._keys, self._own, strict=True):
            shares = [loaded.get(self._positions[id(one)]) for one in self._members_of(parameter)]
            if any(shares):
                found = self._flattened.get(id(parameter))
                by_key[key] = self._join(shares, found) if found else shares[0]
        groups = _with_settings(self._own_groups, state["param_groups"])
        return state | {"state": by_key, "param_groups": groups}

    def _join(self, shares: list[Any], found: Flattened) -> State:
        def require_alike(is_alike: bool, what: str) -> None:
            if not is_alike:
                raise MismatchError(
                    f"{self._name!r} has one state for all that FSDP1 has flattened together, but "
                    f"those parameters were saved with different {what}; use use_orig_params=True"
                )

        require_alike(all(one and one.keys() == shares[0].keys() for one in shares), "states")
        joined = {}
        for key, first in shares[0].items():
            values = [share[key] for share in shares]
            if all(isinstance(value, FlatShard) for value in values):
                require_alike(len({value.dtype for value in values}) == 1, f"dtypes of {key!r}")
                joined[key] = _base_of(values).as_strided(found.shape, found.strides)
            elif any(getattr(v, "ndim", 0) or isinstance(v, list | FlatShard) for v in values):
                raise MismatchError(self._refusal(key))
            else:
                require_alike(all(bool(value == first) for value in values), f"values of {key!r}")
                joined[key] = first
        return joined


def _steps(tensor: Any) -> list[int]:
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _steps_of(found: Flattened) -> list[int]:
    return [step for step, size in zip(found.strides, found.shape, strict=True) if size > 1]


def _base_of(shards: list[FlatShard]) -> Any:
    """One flat tensor with all of their stretches. Usually they lie in one already."""
    if len({shard.base.data_ptr() for shard in shards}) == 1:
        return shards[0].base
    base = torch.zeros_like(shards[0].base)
    for shard in shards:
        shard.within(base).local.copy_(shard.local)
    return base
