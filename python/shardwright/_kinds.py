"""Values that are stored as simpler ones, and the marks by which they get their classes back.

An array is stored as a tensor, a namedtuple as a tuple, a defaultdict as a dict and a random
generator as its state, so that every tool can read them. formats/common/annex/kind_marks.h describes the marks.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _core
from ._errors import FormatError
from ._reports import logger
from ._types import Foreign

# The name of a kind, and then whatever else is needed to build one.
Kind = tuple[str, ...]

ARRAY: Kind = ("array",)
GENERATORS = ("random.Random", "torch.Generator", "numpy.RandomState", "numpy.Generator")
_MARK = "shardwright.kind"
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def join(prefix: str, key: Any) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def _name_of(definition: Any) -> tuple[str, str]:
    module = getattr(definition, "__module__", None)
    return str(module), getattr(definition, "__qualname__", "<unnamed>")


def kind_of(value: Any) -> Kind | None:
    """Of anything but a tensor or an array."""
    if is_namedtuple(value):
        return "namedtuple", *_name_of(type(value))
    if type(value) is defaultdict and value.default_factory is not None:
        return "defaultdict", *_name_of(value.default_factory)
    name = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
    if name == "torch.Generator":
        return name, value.device.type
    return (name,) if name in GENERATORS else None


def namedtuples_in(value: Any, depth: int = 8) -> Iterator[Any]:
    if is_namedtuple(value):
        yield value
    if depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from namedtuples_in(item, depth - 1)


def _is_plain_key(wire: Any) -> bool:
    if isinstance(wire, tuple):
        return wire[0] == "tuple" and all(map(_is_plain_key, wire[1]))
    return not isinstance(wire, _core.Handle)


def _children(wire: Any) -> Any:
    if wire[0] in ("list", "tuple"):
        return enumerate(wire[1])
    return [pair for pair in wire[2 if wire[0] == "dict" else 4] if _is_plain_key(pair[0])]


def add_marks(root: Any, kinds: dict[int, tuple[Any, Kind]]) -> None:
    """`kinds` has, by the id of a part of `root`, that part and its kind.

    A dict within a list or an object gets no marks, since those are compared as whole values.
    """

    def mark(wire: Any, path: tuple[Any, ...], marks: list[Any]) -> None:
        if id(wire) in kinds:
            kind = "tuple", list(kinds[id(wire)][1])
            marks.append((("tuple", [_MARK, kind, *path]), True))

    def visit_whole(wire: Any, path: tuple[Any, ...], marks: list[Any]) -> None:
        mark(wire, path, marks)
        if isinstance(wire, tuple) and wire[0] == "per_rank":
            visit_whole(wire[1], path, marks)
        elif isinstance(wire, tuple):
            for key, child in _children(wire):
                visit_whole(child, (*path, key), marks)

    def visit_dict(wire: Any) -> None:
        for key, child in _children(wire):
            if isinstance(child, tuple) and child[0] == "dict":
                mark(child, (key,), wire[3])
                visit_dict(child)
            else:
                visit_whole(child, (key,), wire[3])

    if kinds and isinstance(root, tuple) and root[0] == "dict":
        visit_dict(root)


def kind_in(wire: Any) -> Kind:
    """Empty if the wire is no kind, as in a damaged file."""
    is_kind = isinstance(wire, tuple) and wire[0] == "tuple"
    return tuple(wire[1]) if is_kind and all(type(part) is str for part in wire[1]) else ()


def read_marks(wire: Any, key_of: Callable[[Any], Any], name: str = "") -> dict[str, Kind]:
    """The kinds of a whole checkpoint's values, by their names."""
    kinds: dict[str, Kind] = {}
    if not (isinstance(wire, tuple) and wire[0] == "dict"):
        return kinds
    for key, _ in wire[3]:
        if isinstance(key, tuple) and key[0] == "tuple" and len(key[1]) > 2 and key[1][0] == _MARK:
            marked = name
            for step in key[1][2:]:
                marked = join(marked, key_of(step))
            kinds[marked] = kind_in(key[1][1])
    for key, child in wire[2]:
        if isinstance(child, tuple) and child[0] == "dict":
            kinds.update(read_marks(child, key_of, join(name, key_of(key))))
    return kinds


def restore(kind: Kind, value: Any, name: str, build: Callable[[Foreign], Any]) -> Any:
    """`value` as what it was. One that does not fit its kind has been changed since, and stays."""
    match kind:
        case ("array",) if _is_torch_tensor(value):
            return _as_array(value)
        case ("namedtuple", module, qualname) if type(value) is tuple:
            return build(Foreign("instance", module, qualname, {"args": value}))
        case ("defaultdict", module, qualname) if type(value) is dict:
            factory = build(Foreign("global", module, qualname))
            if not isinstance(factory, Foreign):
                return defaultdict(factory, value)
            # A lambda cannot be allowed, so a refusal would leave no way to load the items.
            logger.warning(
                "shardwright: %r is now a plain dict; allow= lacks its default_factory, %r",
                *(name, f"{module}.{qualname}"),
            )
        case (generator, *more) if generator in GENERATORS and value is not None:
            try:
                return _make_generator(generator, more, value)
            except (TypeError, ValueError, LookupError, RuntimeError, OverflowError) as error:
                raise FormatError(
                    f"{name!r} is a {generator} that cannot be built here ({error!r:.200}); "
                    "put one of your own in its place in the target"
                ) from error
    return value


def _is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _as_array(tensor: Any) -> Any:
    """Shares the memory. A tensor stays one if NumPy is absent or lacks its dtype."""
    try:
        import numpy

        dtype = numpy.dtype(str(tensor.dtype).removeprefix("torch."))
    except (ImportError, TypeError):
        return tensor
    if tensor.numel() == 0:
        return numpy.empty(tuple(tensor.shape), dtype)
    data = tensor.detach().cpu().reshape(-1).view(sys.modules["torch"].uint8)
    return data.numpy().view(dtype).reshape(tuple(tensor.shape))


def _make_generator(name: str, more: list[str], state: Any) -> Any:
    made: Any
    if name == "random.Random":
        (made := random.Random()).setstate(state)
        return made
    if name == "torch.Generator":
        if not _is_torch_tensor(state):  # The caller asked for NumPy's arrays.
            return state
        return sys.modules["torch"].Generator(more[0]).set_state(state.cpu())
    import numpy

    algorithm = state["bit_generator"] if isinstance(state, dict) else state[0]
    if algorithm not in _BIT_GENERATORS:
        raise ValueError(f"NumPy has no {algorithm}")
    bits = getattr(numpy.random, algorithm)()
    if name == "numpy.RandomState":
        (made := numpy.random.RandomState(bits)).set_state(state)
        return made
    bits.state = state
    return numpy.random.Generator(bits)
