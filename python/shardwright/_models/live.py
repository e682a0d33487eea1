"""Finds the modules that hold a tensor, when a state has the tensor but not its module.

A tensor does not know its module, so only the garbage collector's list of objects can tell. That
takes time, and so callers ask only when they must.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from .. import _torch_internals as internals
from .wrappers import BareNames, without_likely_wrappers

# The buffers of PyTorch's normalisation layers, which are known even without their module.
_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})


def _live_modules() -> list[Any]:
    # Unlike isinstance(), this asks nothing of a proxy object.
    found = [one for one in gc.get_objects() if issubclass(type(one), torch.nn.Module)]
    return [module for module in found if internals.CHILDREN in vars(module)]


def parameter_namings(parameters: list[Any]) -> list[tuple[list[str], list[str]]]:
    """How each module of this process that holds all of `parameters` names them.

    A naming is two lists of the same names: in the order of `parameters`, and in the module's.
    """
    wanted = [id(parameter) for parameter in parameters]
    namings: list[dict[int, str]] = []
    longest: dict[int, str] = {}
    for module in _live_modules():
        try:
            names = {id(p): name for name, p in torch.nn.Module.named_parameters(module)}
        except (AttributeError, ValueError):  # It is half built, or lives in another process.
            continue
        if len(names) >= len(wanted) and all(key in names for key in wanted):
            namings.append(names)
        longest.update(
            (k, name) for k, name in names.items() if len(name) > len(longest.get(k, ""))
        )
    if not namings:  # They may belong to several models.
        names_in_order = [longest[key] for key in wanted if key in longest]
        return [(names_in_order, names_in_order)] if len(names_in_order) == len(wanted) else []
    own = set(wanted)
    return [
        ([names[key] for key in wanted], [name for key, name in names.items() if key in own])
        for names in namings
    ]


class LiveBuffers:
    """Tells which tensors of a state are buffers, which only their modules know.

    `names` are those of all tensors in the state.
    """

    def __init__(self, names: Iterable[str]) -> None:
        # By the parts that begin a name, those that follow them.
        self._members: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for parts in (name.split(".") for name in names):
            for depth, part in enumerate(parts):
                self._members[tuple(parts[:depth])].add(part)
        modules = _live_modules()
        children = {
            id(child) for module in modules for child in internals.children_of(module).values()
        }
        # Whether a tensor is a buffer: by its address, and for copies by its last name and shape.
        # The latter has an answer, with the module and its path, for each tensor that matches.
        self._by_address: dict[int, bool] = {}
        self._by_form: dict[Any, list[tuple[Any, list[str], bool]]] = defaultdict(list)
        for root in (module for module in modules if id(module) not in children):
            bare = BareNames([root])
            for path, module in root.named_modules(remove_duplicate=False):
                parents = [part for part in bare.of_path(path).split(".") if part]
                own = (
                    (internals.own_buffers(module), True),
                    (internals.own_parameters(module), False),
                )
                for members, is_buffer in own:
                    for key, tensor in list(members.items()):
                        self._add(module, parents, key, tensor, is_buffer)

    def _add(self, module: Any, parents: list[str], key: str, tensor: Any, is_buffer: bool) -> None:
        if tensor is None or torch.nn.parameter.is_lazy(tensor):
            return
        if address := _address_of(tensor):
            self._by_address[address] = is_buffer and self._by_address.get(address, True)
        self._by_form[key, tuple(tensor.shape)].append(
            (module, without_likely_wrappers(parents), is_buffer)
        )

    def has(self, name: str, tensor: Any, guesses: bool) -> bool:
        """Whether it is a buffer. Only if it `guesses` is a name such as "running_mean" enough."""
        if (known := self._by_address.get(_address_of(tensor))) is not None:
            return known
        # It is a copy, as dcp.async_save makes. A state's names may start above a model or within
        # it, so paths are compared from their ends.
        *parents, key = name.split(".")
        beside = self._members[tuple(parents)]
        parents = without_likely_wrappers(parents)
        kinds = [
            is_buffer
            for module, path, is_buffer in self._by_form.get((key, tuple(tensor.shape)), ())
            if all(a == b for a, b in zip(reversed(path), reversed(parents), strict=False))
            and (guesses or bool(parents) or not path)
            and (guesses or not is_buffer or _is_state_of(module, beside))
        ]
        return all(kinds) if kinds else guesses and key in _STATISTICS


def _is_state_of(module: Any, keys: set[str]) -> bool:
    """Whether these keys could be those of a module's state, and not just share a buffer's name."""
    members = {**internals.own_parameters(module), **internals.own_buffers(module)}
    own = {key for key, tensor in members.items() if tensor is not None}
    # One child is enough, since a tied parameter is known under only one of its names.
    children = {name.partition(".")[0] for name, _ in module.named_parameters()} - own
    has_child = not children or not keys.isdisjoint(children)
    return has_child and keys >= own - internals.unsaved_buffer_names(module)


def _address_of(tensor: Any) -> int:
    """0 for a subclass that has no memory of its own."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return int(tensor.data_ptr()) if is_plain else 0
