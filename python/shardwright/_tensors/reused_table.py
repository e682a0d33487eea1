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


@dataclass(slots=True)
class _Known:
    facts: tuple[Any, ...]
    handle: _core.Handle
    role: int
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

    def _describe(self, tensor: Any, role: int | None) -> _core.Handle:
        kind, local, layout = type(tensor), tensor, None
        if kind not in ORDINARY:
            if not internals.is_dtensor(tensor):
                return super()._describe(tensor, role)
            local, spec = internals.local_tensor_of(tensor), internals.spec_of(tensor)
            mesh = self._meshes.get(id(spec.mesh)) or self._name_mesh(spec.mesh)
            layout = mesh, spec.tensor_meta, spec.placements, getattr(spec, "shard_order", None)
        elif tensor.__dict__:  # An attribute may say that it is a part of another tensor.
            return super()._describe(tensor, role)
        if type(local) not in ORDINARY or not _is_addressable(local):
            return super()._describe(tensor, role)

        address = local.data_ptr()
        known = self._known.get(address)
        if known is not None and known.save == self._save:
            # The engine knows sharded tensors as tied if, and only if, they are one handle.
            is_tied = layout is not None and known.tensor == id(tensor)
            return known.handle if is_tied else super()._describe(tensor, role)
        facts = (
            local.shape,
            local.stride(),
            local.dtype,
            local.get_device(),
            layout,
            role,
            kind,
            internals.PARAMETER_MARK in tensor.__dict__,
            tensor.requires_grad,
        )
        # A save that is tried again may have changed the handle's role.
        if known is not None and known.facts == facts and known.handle.role == known.role:
            known.save, known.tensor = self._save, id(tensor)
            self._viewed.append(local)
            return known.handle
        handle = super()._describe(tensor, role)
        if address:
            self._known[address] = _Known(facts, handle, handle.role, self._save, id(tensor))
        return handle

    def _name_mesh(self, mesh: Any) -> str:
        ranks = [self._rank_of.get(rank, -1) for rank in mesh.mesh.flatten().tolist()]
        place = self._rank, mesh.get_coordinate(), tuple(mesh.shape), ranks
        # Equal texts are then one object, and compare at once however many ranks there are.
        return self._meshes.setdefault(id(mesh), sys.intern(repr(place)))


def _is_addressable(tensor: Any) -> bool:
    """Whether its memory has its values as they are."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return (tensor.is_cpu or tensor.is_cuda) and not (tensor.is_neg() or tensor.is_conj())
