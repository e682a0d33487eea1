"""Gives memory to a model that was built on the meta device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import UsageError
from .._tensors.pytorch import empty_like, replace_data
from .._torch_internals import is_dtensor, is_sharded_tensor
from .._values.trees import join
from .lazy import memory_of
from .state_dicts import accepts

# What every module has among its attributes, such as its dicts of parameters and hooks.
_STANDARD = frozenset(vars(torch.nn.Module()))


def run_fsdp_hooks(modules: Iterable[Any]) -> None:
    for module in modules:
        for hook in filter(internals.is_fsdp_hook, vars(module)[internals.POST_HOOKS].values()):
            hook(module, None)


class Materialised:
    """The tensors of one load that were moved from the meta device to uninitialised memory.

    The objects stay the same, so ties hold and an optimizer still has its parameters.
    """

    def __init__(self) -> None:
        # Each tensor that was given memory, with an object that has its old contents.
        self._old: list[tuple[Any, Any]] = []
        # The submodules, with their names, of the models that had tensors on the meta device.
        self._modules: list[tuple[str, Any]] = []
        # The ids of those models.
        self._models: set[int] = set()
        # The name, the object and the new memory of each tensor that the load must fill.
        self._needing_data: list[tuple[str, Any, list[int]]] = []
        # By the id of a tensor that no checkpoint holds, that tensor and the value that it gets.
        self._provided: dict[int, tuple[Any, Any]] = {}

    def provide(self, tensor: Any, value: Any) -> None:
        """Before add(): gives the value for a non-persistent buffer or a plain attribute."""
        self._provided[id(tensor)] = tensor, value

    def needs_data(self, tensor: Any) -> bool:
        """Whether add() has given it memory that nothing has filled."""
        return any(tensor is one for _, one, _ in self._needing_data)

    def fill(self, tensor: Any, value: Any) -> None:
        """After add(): gives a tensor its part of `value`, which is the same on every rank."""
        if is_dtensor(tensor):
            cut = internals.dtensor_module().distribute_tensor
            how = {"src_data_rank": None} if accepts(cut, "src_data_rank") else {}
            value = cut(value.detach(), tensor.device_mesh, tensor.placements, **how)
        with torch.no_grad():
            tensor.copy_(value)
        self._needing_data = [one for one in self._needing_data if one[1] is not tensor]

    def add(self, model: Any, device: Any, prefix: str) -> None:
        """Gives memory on `device` to the model's meta tensors. `prefix` is the model's name."""
        modules = list(model.named_modules(prefix=prefix))
        if offloaded := [path for path, module in modules if _is_offloaded(module)]:
            raise UsageError(
                "offloaded by Accelerate, which would put the old weights back: "
                f"{_some(offloaded)}; load the model first, and offload it afterwards"
            )
        found = [
            (join(path, key), tensor, key in internals.unsaved_buffer_names(module))
            for path, module in modules
            for key, tensor in (
                *internals.own_parameters(module).items(),
                *internals.own_buffers(module).items(),
            )
            if tensor is not None and not is_sharded_tensor(tensor) and tensor.is_meta
        ]
        if unsaved := [
            n for n, t, is_unsaved in found if is_unsaved and id(t) not in self._provided
        ]:
            raise UsageError(
                f"on the meta device, and in no checkpoint since not persistent: {_some(unsaved)}; "
                "give such buffers their values before loading"
            )
        if not found and not self._provided:
            return
        self._modules += modules
        with _released(modules), torch.no_grad():
            self._install_provided(model, device)
            for name, tensor, _ in found:
                if tensor.is_meta:  # Unless it was tied to an earlier one.
                    self._materialise(name, tensor, device)
        run_fsdp_hooks(module for _, module in modules)
        self._models.add(id(model))
        # FSDP has just moved some to padded memory.
        self._needing_data = [(n, tensor, memory_of(tensor)) for n, tensor, _ in self._needing_data]

    def has_told_fsdp(self, models: list[Any]) -> bool:
        """Whether add() has run FSDP's hooks for each of them."""
        return self._models.issuperset(map(id, models))

    def _install_provided(self, model: Any, device: Any) -> None:
        """Those values go where the parameters are, or will be."""
        first: Any = next(model.parameters(), None)
        if device is None and is_dtensor(first):
            device = first.device_mesh.device_type
        elif device is None:
            device = "cpu" if first is None or first.is_meta else first.device
        while self._provided:
            tensor, value = self._provided.popitem()[1]
            self._old.append(
                (tensor, replace_data(tensor, value.to(device, tensor.dtype, copy=True)))
            )

    def _materialise(self, name: str, tensor: Any, device: Any) -> None:
        if device is None:
            device = tensor.device_mesh.device_type if is_dtensor(tensor) else "cpu"
        data = empty_like(tensor, device=device)
        # PyTorch starts this at zero for a file that is too old to have it.
        if name.endswith("num_batches_tracked"):
            data.zero_()
        elif tensor.numel() > 0:
            self._needing_data.append((name, tensor, []))
        try:
            self._old.append((tensor, replace_data(tensor, data)))
        except RuntimeError as error:
            raise UsageError(
                f"{name!r} is on the meta device, and something else refers to it ({error}); "
                "give the model memory with to_empty() before loading"
            ) from None

    def complaint(self, written: set[int], models: list[Any]) -> str | None:
        """A message that names the tensors of `models` that would be left uninitialised, if any.

        `written` has the memory, as memory_of() gives it, that the load fills.
        """
        if not self._needing_data:
            return None
        names = []
        if unwritten := [one for one in self._needing_data if not written.issuperset(one[2])]:
            in_use = {id(t) for model in models for t in (*model.parameters(), *model.buffers())}
            names = [n for n, t, memory in unwritten if id(t) in in_use and memory == memory_of(t)]
        names += [
            join(path, key)
            for path, module in self._modules
            for key, value in vars(module).items()
            if key not in _STANDARD and _holds_meta(value) and key not in _recomputed(module)
        ]
        return f"on the meta device, and left without data: {_some(names)}" if names else None

    def undo(self) -> None:
        """Puts the tensors back on the meta device, after a load that failed or found nothing."""
        with _released(self._modules):
            for tensor, old in self._old:
                replace_data(tensor, old.detach())


@contextmanager
def _released(modules: list[tuple[str, Any]]) -> Iterator[None]:
    """Drops the weak references and graphs through which modules hold their own parameters.

    PyTorch refuses to swap the contents of a tensor that is held in such a way.
    """
    recurrent = [module for _, module in modules if isinstance(module, torch.nn.RNNBase)]
    for module in recurrent:
        internals.forget_flat_weights(module)
    for _, module in modules:
        for key in _recomputed(module):
            vars(module)[key] = vars(module)[key].detach()
    try:
        yield
    finally:
        for module in recurrent:
            internals.renew_flat_weights(module)


def _recomputed(module: Any) -> list[str]:
    keys = internals.set_before_forward(module)
    return [key for key in keys if isinstance(vars(module).get(key), torch.Tensor)] if keys else []


def _holds_meta(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return any(map(_is_meta, value.values() if type(value) is dict else value))
    return _is_meta(value)


def _is_meta(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_meta and value.numel() > 0


def _is_offloaded(module: Any) -> bool:
    hook = vars(module).get("_hf_hook")
    hooks = [] if hook is None else getattr(hook, "hooks", [hook])
    return any(getattr(one, "offload", None) is True for one in hooks)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more
