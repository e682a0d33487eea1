"""Gives memory to a model that was built on the meta device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import UsageError
from .._tensors.pytorch import empty_like, replace_data
from .._torch_internals import is_dtensor, is_sharded_tensor
from .._values.trees import join
from .lazy import memory_of


def run_fsdp_hooks(model: Any) -> None:
    for module in model.modules():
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
        # The name, the object and the new memory of each tensor that the load must fill.
        self._needing_data: list[tuple[str, Any, list[int]]] = []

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
        if unsaved := [name for name, _, is_unsaved in found if is_unsaved]:
            raise UsageError(
                f"on the meta device, and in no checkpoint since not persistent: {_some(unsaved)}; "
                "give such buffers their values before loading"
            )
        if not found:
            return
        self._modules += modules
        with _released(modules):
            for name, tensor, _ in found:
                if tensor.is_meta:  # Unless it was tied to an earlier one.
                    self._materialise(name, tensor, device)
        run_fsdp_hooks(model)
        # FSDP has just moved some to padded memory.
        self._needing_data = [(n, tensor, memory_of(tensor)) for n, tensor, _ in self._needing_data]

    def _materialise(self, name: str, tensor: Any, device: Any) -> None:
        if device is None:
            device = tensor.device_mesh.device_type if is_dtensor(tensor) else "cpu"
        with torch.no_grad():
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
        in_use = {id(t) for model in models for t in (*model.parameters(), *model.buffers())}
        names = [
            name
            for name, tensor, memory in self._needing_data
            if id(tensor) in in_use and memory == memory_of(tensor) and set(memory) - written
        ]
        names += [
            join(path, key)
            for path, module in self._modules
            for key, value in vars(module).items()
            if key not in (internals.PARAMETERS, internals.BUFFERS)
            and _holds_meta(value)
            and not _is_recomputed(module, key)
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
        for key in [key for key in vars(module) if _is_recomputed(module, key)]:
            vars(module)[key] = vars(module)[key].detach()
    try:
        yield
    finally:
        for module in recurrent:
            internals.renew_flat_weights(module)


def _is_recomputed(module: Any, key: str) -> bool:
    return internals.sets_before_forward(module, key) and isinstance(
        vars(module)[key], torch.Tensor
    )


def _holds_meta(value: Any) -> bool:
    items = value.values() if type(value) is dict else value
    return any(
        type(item) is torch.Tensor and item.is_meta and item.numel() > 0
        for item in (items if type(value) in (dict, list, tuple) else [value])
    )


def _is_offloaded(module: Any) -> bool:
    hook = vars(module).get("_hf_hook")
    return any(getattr(one, "offload", None) is True for one in getattr(hook, "hooks", [hook]))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more
