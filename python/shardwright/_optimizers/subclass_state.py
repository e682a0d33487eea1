"""Optimizer state that is a tensor subclass, as the 8-bit moments of torchao's Adam are.

A class must never come from a checkpoint, and a fresh optimizer has no state to take it from. So a
copy of the optimizer *rehearses* one step on the meta device, which shows what state it would make.
"""

import contextlib
import copy
import inspect
from collections import defaultdict
from typing import Any

import torch

from .. import _torch_internals as internals
from .._tensors import layouts
from .._tensors.parts import parts_of, shard_by_shard, shard_of
from .._tensors.pytorch import empty_like, plain_stand_in
from .._tensors.subclasses import has_parts, is_wrapper_class
from .._tensors.table import SUBCLASS

_PLAIN = "this optimizer has a plain tensor there; use one of the kind that saved it"
_MISALIGNED = "this rank's shard of its parameter does not end between two of its blocks"


class SubclassState:
    """Serves one save or load of `optimizer`. `parameters` has its parameters by their keys."""

    def __init__(self, optimizer: Any, parameters: dict[Any, Any]) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._rehearsed: dict[Any, dict[str, Any]] = {}
        self._groups: dict[int, dict[str, Any]] = {}
        # By a parameter's key and one of its state's: the tensor that a dict of parts stands for.
        self._tensors: dict[tuple[Any, str], Any] = {}

    def even_out(self, by_key: dict[Any, Any]) -> dict[Any, Any]:
        """The parameters' states, in a form on which all ranks agree.

        An optimizer may choose the class by the size of a rank's shard. Where shards are uneven,
        one tensor can so be a subclass on some ranks and plain on others.
        """
        states = {key: state for key, state in by_key.items() if type(state) is dict}
        values = (value for state in states.values() for value in state.values())
        locals_ = (internals.local_tensor_of(v) for v in values if internals.is_dtensor(v))
        if not any(map(is_wrapper_class, set(map(type, locals_)))):
            return by_key
        evened = dict(by_key)
        for key in states.keys() & self._parameters.keys():
            evened[key] = state = dict(states[key])
            for part, value in states[key].items():
                if not internals.is_dtensor(value):
                    continue
                if internals.local_tensor_of(value).numel() == 0 < value.numel():
                    del state[part]  # A load makes it anew.
                elif self._is_mixed(self._parameters[key], part, internals.spec_of(value)):
                    state[part] = shard_by_shard(value)
                else:
                    continue
                self._tensors[key, part] = value
        return evened

    def _is_mixed(self, parameter: Any, part: str, spec: Any) -> bool:
        shapes = layouts.shard_shapes(spec)
        if len(shapes) < 2:
            return False
        return len({has_parts(self._rehearse(parameter, one).get(part)) for one in shapes}) > 1

    def make(self, key: Any, part: str, saved_text: str) -> dict[str, Any] | str:
        """The parts of new state for a parameter, or else a clause that says why there are none."""
        parameter = plain_stand_in(original := self._parameters[key])
        is_sharded = internals.is_dtensor(parameter)
        local = internals.local_tensor_of(parameter) if is_sharded else parameter
        whole = self._rehearse(original, parameter.shape).get(part)
        if type(local) not in (torch.Tensor, torch.nn.Parameter):
            return "its parameter is flattened, or sharded in another way than as a DTensor"
        if not is_sharded:
            if not has_parts(whole):
                return _PLAIN
            self._tensors[key, part] = tensor = empty_like(whole, device=local.device)
            return parts_of(tensor, is_target=True)

        spec = internals.spec_of(parameter)
        if local.numel() == 0:
            self._tensors[key, part] = empty_like(parameter)
            return {SUBCLASS: saved_text}  # The ranks that hold something of it check that.
        own = self._rehearse(original, local.shape).get(part)
        # Where the optimizer would not bother with a small shard, it can still use one.
        cut = shard_of(whole, spec, local.shape) if has_parts(whole) else None
        nearest: dict[str, Any] | str = _MISALIGNED if has_parts(whole) else _PLAIN
        for model in (one for one in (own, cut) if isinstance(one, torch.Tensor)):
            shard = empty_like(model, device=local.device)
            tensor = internals.make_dtensor(type(parameter), shard, spec)
            forms = [parts_of(tensor, is_target=True)] if has_parts(tensor) else []
            for form in (*forms, shard_by_shard(tensor)):
                if saved_text in form[SUBCLASS].split("\n"):
                    self._tensors[key, part] = tensor
                    return form
            if forms:
                self._tensors[key, part], nearest = tensor, forms[0]
        return nearest

    def restore(self, by_key: dict[Any, Any]) -> dict[Any, Any]:
        """Undoes even_out() and make(), in the loaded states."""
        restored = dict(by_key)
        for (key, part), tensor in self._tensors.items():
            if key in restored and not isinstance(restored[key].get(part), torch.Tensor):
                restored[key] = restored[key] | {part: tensor}
        return restored

    def _rehearse(self, parameter: Any, shape: Any) -> dict[str, Any]:
        """The state, on the meta device, that a plain parameter of that shape would get."""
        if not self._groups:
            groups = self._optimizer.param_groups
            self._groups = {id(one): group for group in groups for one in group["params"]}
        if (group := self._groups.get(id(parameter))) is None:
            return {}
        if (key := (id(group), tuple(shape), parameter.dtype)) not in self._rehearsed:
            self._rehearsed[key] = _first_state(self._optimizer, group, shape, parameter.dtype)
        return self._rehearsed[key]


def _first_state(optimizer: Any, group: dict[str, Any], shape: Any, dtype: Any) -> dict[str, Any]:
    parameter = torch.nn.Parameter(torch.empty(tuple(shape), dtype=dtype, device="meta"))
    parameter.grad = torch.empty_like(parameter)
    settings = {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
    double = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        vars(double)[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    double.state, double.param_groups = defaultdict(dict), [settings | {"params": [parameter]}]
    # Without its decorators, step() runs no hooks. State is made before the arithmetic, which
    # may well fail for tensors without data.
    with torch.no_grad(), internals.without_compiler(), contextlib.suppress(Exception):
        inspect.unwrap(type(optimizer).step)(double)
    return dict(double.state[parameter])
