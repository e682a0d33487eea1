"""Shows a model under FSDP1 as the plain model that it was, without gathering it.

FSDP1 joins the parameters of each unit into one flat parameter, and gives each rank a stretch of
that. Its own state_dict() and load_state_dict() gather every unit. So while a model's own code
runs for a save or a load, the wrappers are taken out, and each parameter is a FlatShard.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import UsageError
from .._tensors.flat import FlatShard

# For each module that Unflattened has met, its flattened parameters, on the meta device. A module
# does not know the wrapper that has taken them.
_originals: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


@dataclass
class Flattened:
    """What an optimizer takes for one parameter: a flat parameter, or an original's stretch."""

    # The parameters in it, with positions that are relative to it.
    shards: list[FlatShard]
    # Its own form on this rank, which its state has too.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_flat_parameter: bool


class Unflattened:
    """The model called `name`, which is made of `stages`. It need not have any FSDP1 in it."""

    def __init__(self, stages: list[Any], name: str, is_target: bool) -> None:
        self._name = name
        # By the id of each parameter that an optimizer may hold.
        self.flattened: dict[int, Flattened] = {}
        # By the id of each module that has flattened parameters, those by their names.
        self._parameters: dict[int, dict[str, FlatShard]] = {}
        self._modules: list[Any] = []
        if internals.has_fsdp1():
            modules = {id(module): module for stage in stages for module in stage.modules()}
            if wrappers := list(filter(internals.is_fsdp1, modules.values())):
                self._modules = list(modules.values())
            for wrapper in wrappers:
                self._add(wrapper, is_target)
        # They have their parameters only within applied().
        self.stages = list(map(_inside, stages))

    def _add(self, wrapper: Any, is_target: bool) -> None:
        if reason := internals.why_fsdp1_is_opaque(wrapper):
            raise UsageError(f"{self._name!r} has an FSDP1 module that {reason}")
        if (unit := internals.fsdp1_unit(wrapper, is_target)) is None:
            return
        shards: list[FlatShard] = []
        made: dict[Any, Any] = {}
        for one in unit.members:
            base, stretch = unit.local, one.stretch
            if one.original is not None:
                base, stretch = base[stretch.start : stretch.stop], range(len(stretch))
            shared = made if one.original is None else None
            shard = FlatShard(one.shape, one.strides, one.start, base, stretch, shared)
            shard.requires_grad = (
                unit.flat if one.original is None else one.original
            ).requires_grad
            setattr(shard, internals.PARAMETER_MARK, True)
            shards.append(shard)
            empty = torch.empty(one.shape, dtype=shard.dtype, device="meta")
            original = torch.nn.Parameter(empty, shard.requires_grad)
            for module, key in one.places:
                self._parameters.setdefault(id(module), {})[key] = shard
                _originals.setdefault(module, {})[key] = original
            if one.original is not None:
                form = base if unit.is_sharded else shard
                self.flattened[id(one.original)] = Flattened(
                    [shard], form.shape, form.stride(), False
                )
        self.flattened[id(unit.flat)] = Flattened(shards, unit.local.shape, (1,), True)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module in self._modules:
                own = vars(module)
                shards = self._parameters.get(id(module), {})
                parameters = own[internals.PARAMETERS] | shards
                parameters.pop(internals.FLAT_PARAMETER, None)
                children = {key: _inside(one) for key, one in own[internals.CHILDREN].items()}
                # Without use_orig_params, the weights are attributes that view freed memory.
                hidden = {key: own.pop(key) for key in shards if key in own}
                before = {key: own[key] for key in (internals.PARAMETERS, internals.CHILDREN)}
                undo.callback(own.update, before | hidden)
                own.update({internals.PARAMETERS: parameters, internals.CHILDREN: children})
            yield


def attributes_without_fsdp1(module: Any) -> dict[str, Any]:
    """For a copy of a module: its vars(), with any flattened parameters on the meta device.

    Its model must have been through Unflattened, as any model of a state has.
    """
    originals = _originals.get(module, {})
    own = {key: value for key, value in vars(module).items() if key not in originals}
    parameters = own[internals.PARAMETERS] | originals
    parameters.pop(internals.FLAT_PARAMETER, None)
    return own | {internals.PARAMETERS: parameters}


def _inside(module: Any) -> Any:
    return _inside(module.module) if internals.is_fsdp1(module) else module
