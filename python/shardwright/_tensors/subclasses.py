"""Looks into tensor subclasses, through the protocol that torch.compile() uses for that.

`__tensor_flatten__()` gives the names of a subclass's inner tensors, and a *context* of its other
settings. `__tensor_unflatten__()` builds one from those. No class is known here by name.

Some subclasses only change how ordinary elements are used, as a weight in float8 training does.
Those are stored as their elements. Any other is stored as its parts, for which see parts.py.
"""

import copy
import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import Unsupported
from .table import has_own_layout

_DEEPEST = 20
# By a class and the text of a context, whether its value is that of its one inner tensor.
_transparent: dict[tuple[type, str], bool] = {}


@functools.lru_cache(maxsize=256)
def is_wrapper_class(kind: type) -> bool:
    """Leaves out what has the protocol, but is described in a way of its own."""
    return (
        issubclass(kind, torch.Tensor)
        and hasattr(kind, "__tensor_flatten__")
        and hasattr(kind, "__tensor_unflatten__")
        and getattr(kind, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__
        and not hasattr(kind, "trigger_wait")
        and not has_own_layout(kind)
    )


def is_wrapper(tensor: Any) -> bool:
    kind: Any = type(tensor)
    return is_wrapper_class(kind) and not internals.is_dtensor(tensor) and not tensor.is_nested


def flatten(tensor: Any) -> tuple[dict[str, Any], Any]:
    """A wrapper's inner tensors by their names, and its context."""
    try:
        names, context = tensor.__tensor_flatten__()
    except NotImplementedError:
        raise Unsupported(f"is a {type(tensor).__name__}, which cannot be flattened") from None
    inner = {name: getattr(tensor, name) for name in names}
    if not all(one is None or isinstance(one, torch.Tensor) for one in inner.values()):
        raise Unsupported(f"is a {type(tensor).__name__}, which has a part that is no tensor")
    return inner, context


def inner_tensors(tensor: Any) -> dict[str, Any]:
    return {name: one for name, one in flatten(tensor)[0].items() if one is not None}


def unflatten(like: Any, inner: dict[str, Any], context: Any, shape: Sequence[int]) -> Any:
    """A new wrapper of the class of `like`."""
    strides = like.stride()
    if tuple(shape) != like.shape:
        strides = torch.empty(shape, device="meta").stride()
    return type(like).__tensor_unflatten__(inner, context, torch.Size(shape), strides)


def with_new_parts(tensor: Any, make: Callable[[Any], Any]) -> Any:
    """A wrapper like this one, around what `make` gives for each inner tensor."""
    inner, context = flatten(tensor)
    made = {name: None if one is None else make(one) for name, one in inner.items()}
    device = next((one.device for one in made.values() if one is not None), tensor.device)
    context = map_context(context, lambda one: device if isinstance(one, torch.device) else one)
    return unflatten(tensor, made, context, tensor.shape)


def caches_of(tensor: Any) -> list[str]:
    """The inner tensors that detach() drops, and that are therefore in no state dict."""
    inner = inner_tensors(tensor)
    if len(inner) < 2:
        return []
    try:
        detached = tensor.detach()
    except (NotImplementedError, RuntimeError):
        return []
    return [*(inner.keys() - inner_tensors(detached))] if type(detached) is type(tensor) else []


def elements_of(tensor: Any) -> Any:
    """The inner tensor that is a wrapper's value, or None if it has no such one."""
    inner, context = flatten(tensor)
    form = tensor.shape, tensor.dtype
    alike = [n for n, one in inner.items() if one is not None and (one.shape, one.dtype) == form]
    if len(alike) != 1 or inner_tensors(tensor).keys() - caches_of(tensor) != {alike[0]}:
        return None
    text = ContextText(context)
    if text.has_number:  # It may be a scale, or a block size.
        return None
    if (key := (type(tensor), str(text))) not in _transparent:
        others = {name: None for name, one in inner.items() if one is None}
        _transparent[key] = _equals_its_elements(tensor, alike[0], others, context)
    return inner[alike[0]] if _transparent[key] else None


def _equals_its_elements(like: Any, name: str, others: dict[str, None], context: Any) -> bool:
    """Asks the class, on a small tensor. One that cannot answer is stored as its parts."""
    try:
        known = torch.arange(-2, 4, device="cpu").reshape(2, 3).to(like.dtype)
        probe = unflatten(like, {**others, name: known.clone()}, context, known.shape)
        return torch.equal(probe, known) is True
    except Exception:
        return False


def unwrapped(tensor: Any) -> Any:
    """The tensor without the wrappers whose value is their elements, also within a DTensor."""
    if internals.is_dtensor(tensor):
        local, spec = internals.local_and_spec_of(tensor)
        inner = unwrapped(local)
        return tensor if inner is local else internals.make_dtensor(type(tensor), inner, spec)
    inner = elements_of(tensor) if is_wrapper(tensor) else None
    return tensor if inner is None else unwrapped(inner)


def has_parts(value: Any) -> bool:
    """Whether it is stored as its parts. It may be any value."""
    if internals.is_dtensor(value):
        value = internals.local_tensor_of(value)
    return is_wrapper(value) and ((inner := elements_of(value)) is None or has_parts(inner))


def map_context(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a context, in which `change` has had the chance to replace each value."""
    if (changed := change(value)) is not value:
        return changed
    if type(value) is dict:
        return {key: map_context(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_context(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, map_context(getattr(value, field.name), change))
    return value


def class_name(kind: Any) -> str:
    """With its package but not its module, since libraries move their classes around."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__qualname__}"


class ContextText:
    """Spells a context out, so that equal ones give one text in any process."""

    def __init__(self, context: Any, own_dtype: Any = None, as_pickled: bool = False) -> None:
        """`own_dtype` is spelled "own", since a tensor only appears to have it.

        A text `as_pickled` is the one that formats/torch/pickled_subclasses.cpp makes of a pickle.
        """
        self._as_pickled = as_pickled
        self.has_number = False
        self._own_dtype = own_dtype
        self._text = self._spell(context, 0)

    def __str__(self) -> str:
        return self._text

    def _spell(self, value: Any, depth: int) -> str:
        if depth > _DEEPEST or isinstance(value, torch.Tensor):
            raise Unsupported("is a tensor subclass whose context holds itself, or a tensor")
        spell = functools.partial(self._spell, depth=depth + 1)
        if isinstance(value, enum.Enum) and not self._as_pickled:
            return f"{type(value).__name__}.{value.name}"
        is_object = self._as_pickled and (isinstance(value, enum.Enum) or hasattr(value, "_make"))
        if is_object:
            return self._spell_object(value, spell)
        if value is None or isinstance(value, bool | str | bytes):
            return repr(value)
        if isinstance(value, int | float | complex):
            self.has_number = True
            return str(value)
        if isinstance(value, torch.device):
            return "device"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return "own" if value == self._own_dtype else str(value).removeprefix("torch.")
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return value.__qualname__
        if isinstance(value, Mapping):
            pairs = (
                f"{k if isinstance(k, str) else spell(k)}={spell(v)}" for k, v in value.items()
            )
            return f"{{{', '.join(sorted(pairs))}}}"
        if isinstance(value, set | frozenset):
            return f"{{{', '.join(sorted(map(spell, value)))}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spell, value))}]"
        return self._spell_object(value, spell)

    def _spell_object(self, value: Any, spell: Callable[[Any], str]) -> str:
        try:
            reduced = value.__reduce_ex__(2)
        except TypeError as error:
            raise Unsupported(f"is a tensor subclass whose context is opaque: {error}") from None
        if isinstance(reduced, str):
            return reduced
        maker, arguments = reduced[0].__name__, list(reduced[1])
        if maker == "__newobj__":
            maker = arguments.pop(0).__qualname__
        rest = [list(one) if i else one for i, one in enumerate(reduced[2:5]) if one is not None]
        return str(maker) + "".join(f"({spell(one)})" for one in (*arguments, *rest))
