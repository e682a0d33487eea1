"""The table of an asynchronous save, which takes its handles from the last one where it can.

A handle only says where elements lie and how they are arranged. It is used again if all that it was
made from is equal, so it is never stale. No tensor and no mesh is kept from one save to the next.
"""

import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch

from .. import _core
from .. import _torch_internals as internals
from .._ranks.groups import Call
from .pytorch import ORDINARY
from .torch_table import TorchTensors

_PARAMETER = torch.nn.Parameter


@dataclass(slots=True)
class _Known:
    facts: tuple[Any, ...]
    handle: _core.Handle
    identity: int
    # The last save that used the handle, and the id of the tensor for which it stood there.
    save: int
    tensor: int


class _Memory(threading.local):
    def __init__(self) -> None:
        self.by_address: dict[int, _Known] = {}
        self.saves = 0
        # How many were left when the unused ones were last dropped.
        self.kept = 0


_memory = _Memory()


class ReusedTensors(TorchTensors):
    """For use on the thread that made it."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, is_target=False)
        # Tensors that are new in each save would pile up.
        if len(_memory.by_address) > 2 * _memory.kept:
            last = _memory.saves
            _memory.by_address = {a: k for a, k in _memory.by_address.items() if k.save == last}
            _memory.kept = len(_memory.by_address)
        _memory.saves += 1
        self._save = _memory.saves
        self._known = _memory.by_address
        # By the id of a mesh, a text that tells its ranks in this call's group.
        self._meshes: dict[int, str] = {}

    def describe(self, tensor: Any, name: str, role: int | None = None) -> _core.Handle:
        # This runs for each tensor while the training stands still, so it makes few calls.
        kind, local, layout = type(tensor), tensor, None
        if kind is self._dtensor_class:
            local, spec = internals.local_and_spec_of(tensor)
            mesh = self._meshes.get(id(spec.mesh)) or self._name_mesh(spec.mesh)
            layout = mesh, spec.tensor_meta, spec.placements, getattr(spec, "shard_order", None)
        # On a plain tensor, an attribute may say that it is a part of another.
        if type(local) not in ORDINARY or (layout is None and tensor.__dict__):
            return super().describe(tensor, name, role)
        is_parameter = kind is _PARAMETER or internals.PARAMETER_MARK in tensor.__dict__
        try:
            address = local.data_ptr()
            facts = (
                local.shape,
                local.stride(),
                local.dtype,
                local.untyped_storage().nbytes(),
                local.get_device(),
                local.is_neg(),
                local.is_conj(),
                layout,
                role,
                tensor.requires_grad if is_parameter else None,
            )
        except RuntimeError:  # It is sparse, say, and is about to be refused.
            return super().describe(tensor, name, role)

        known = self._known.get(address)
        if known is not None and known.save == self._save:
            # The engine knows sharded tensors as tied if, and only if, they are one handle.
            is_tied = layout is not None and known.tensor == id(tensor)
            return known.handle if is_tied else super().describe(tensor, name, role)
        if known is not None and known.facts == facts:
            known.save, known.tensor = self._save, id(tensor)
            self.held[known.identity] = known.handle, tensor, name
            return known.handle
        handle = super().describe(tensor, name, role)
        # The handle of a conjugate or negated view is that of a copy.
        if address and not (local.is_neg() or local.is_conj()):
            self._known[address] = _Known(facts, handle, handle.identity, self._save, id(tensor))
        return handle

    def mark_as_buffer(self, handle: _core.Handle) -> None:
        self._known.clear()
        super().mark_as_buffer(handle)

    def _name_mesh(self, mesh: Any) -> str:
        ranks = [self._rank_of.get(rank, -1) for rank in mesh.mesh.flatten().tolist()]
        place = self._rank, mesh.get_coordinate(), tuple(mesh.shape), ranks
        # Equal texts are then one object, and compare at once however many ranks there are.
        return self._meshes.setdefault(id(mesh), sys.intern(repr(place)))
