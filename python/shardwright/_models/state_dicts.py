"""Calls a module's own state_dict() and load_state_dict(), through its wrappers."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import UsageError
from .fsdp1 import Unflattened
from .pacing import Pacer
from .wrappers import wrapped_child


@dataclass
class Outcome:
    """The three lists that PyTorch's load_state_dict() fills."""

    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def add(self, other: "Outcome", prefix: str) -> None:
        self.missing_keys += [prefix + key for key in other.missing_keys]
        self.unexpected_keys += [prefix + key for key in other.unexpected_keys]
        self.errors += other.errors


def accepts(method: Any, keyword: str) -> bool:
    parameters = inspect.signature(method).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def state_dict_of(stages: list[Any], name: str) -> tuple[Any, list[list[str]]]:
    """The stages' state dicts as one, and the keys of each."""
    plain = Unflattened(stages, name, is_target=False)
    with plain.applied():
        return plain_state_dict_of(plain.stages, name)


def plain_state_dict_of(stages: list[Any], name: str) -> tuple[Any, list[list[str]]]:
    """The same, for stages without FSDP1."""
    whole: Any = OrderedDict()
    internals.set_metadata(whole, metadata := OrderedDict[str, Any]())
    keys = []
    for stage in stages:
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in stage.modules()):
            raise UsageError(
                f"{name!r} has a FullyShardedDataParallel that is not PyTorch's, which is not "
                "supported; pass its gathered state dict"
            )
        # The objects themselves show what is tied, and what is a parameter.
        how = {"keep_vars": True} if accepts(stage.state_dict, "keep_vars") else {}
        with torch.no_grad():
            state = stage.state_dict(**how)
        for key, value in state.items():
            if whole.setdefault(key, value) is not value:
                raise UsageError(
                    f"two modules in the list {name!r} have a {key!r}. A list is one model, whose "
                    "stages need distinct names; separate models go in a dict"
                )
        metadata.update(getattr(state, internals.METADATA, {}))
        keys.append(list(state))
    return whole, keys


def load_through_wrappers(
    module: Any, state: Any, prefix: str, load: Callable[[Any, Any, str], Outcome], pacer: Pacer
) -> Outcome:
    """Calls `load(model, state, prefix)` with the model inside the wrappers, and runs their hooks.

    PyTorch's loader walks into a wrapped model as into any child, and so would skip that model's
    own load_state_dict().
    """
    child = wrapped_child(module)
    if child is None:
        return load(module, state, prefix)
    outcome = Outcome()
    lists = outcome.missing_keys, outcome.unexpected_keys, outcome.errors
    for hook in list(vars(module)[internals.PRE_HOOKS].values()):
        pacer.run_pre_hook(hook, state, "", internals.metadata_of(state).get("", {}), True, *lists)

    start = child + "."
    inner: Any = OrderedDict((k[len(start) :], v) for k, v in state.items() if k.startswith(start))
    inner_metadata = {
        path[len(start) :]: metadata
        for path, metadata in internals.metadata_of(state).items()
        if f"{path}.".startswith(start)
    }
    internals.set_metadata(inner, inner_metadata)
    outcome.unexpected_keys += [key for key in state if not key.startswith(start)]
    loaded = load_through_wrappers(
        internals.children_of(module)[child], inner, prefix + start, load, pacer
    )
    outcome.add(loaded, start)
    for hook in list(vars(module)[internals.POST_HOOKS].values()):
        pacer.run_post_hook(hook, module, internals.incompatible_keys(*lists[:2]))
    return outcome
