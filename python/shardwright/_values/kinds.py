"""Values that are stored as simpler ones, and the marks by which they get their classes back.

An array is stored as a tensor, a namedtuple as a tuple, a defaultdict as a dict and a random
generator as its state, so that every tool can read them. What the value was is its *kind*. A *mark*
records that as an attribute of the nearest dict above the value, whose key is the tuple
("shardwright.kind", kind, *path from the dict). The C++ side is formats/common/annex/kind_marks.h.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .. import _core
from .._errors import FormatError
from .._optional import is_instance
from .._reports import logger
from .._types import Foreign
from .generators import GENERATORS, generator_name, make_generator
from .trees import is_namedtuple, join
from .wire import tag_of

# The name of a kind, and then whatever else is needed to build one.
Kind = tuple[str, ...]

ARRAY: Kind = ("array",)
_MARK = "shardwright.kind"


def name_of(definition: Any) -> tuple[str, str]:
    """The module and the qualified name of a class or function. No module gives "None"."""
    module = getattr(definition, "__module__", None)
    return str(module), getattr(definition, "__qualname__", "<unnamed>")


def kind_of(value: Any) -> Kind | None:
    """The kind of anything but an array. None for a value that is stored as what it is."""
    if is_namedtuple(value):
        return "namedtuple", *name_of(type(value))
    if type(value) is defaultdict and value.default_factory is not None:
        return "defaultdict", *name_of(value.default_factory)
    name = generator_name(value)
    if name == "torch.Generator":
        return name, value.device.type
    return (name,) if name else None


def _is_plain_key(wire: Any) -> bool:
    if isinstance(wire, tuple):
        return wire[0] == "tuple" and all(map(_is_plain_key, wire[1]))
    return not isinstance(wire, _core.Handle)


def _children(wire: Any) -> Any:
    """The (key, wire) pairs in a list, tuple, dict or object, as far as a mark can name them."""
    if wire[0] in ("list", "tuple"):
        return enumerate(wire[1])
    return [pair for pair in wire[2 if wire[0] == "dict" else 4] if _is_plain_key(pair[0])]


def add_marks(root: Any, kinds: dict[int, tuple[Any, Kind]]) -> None:
    """Adds the marks to the dicts of the wire `root`.

    `kinds` has, by the id of a part of `root`, that part and its kind. A dict within a list or an
    object gets no marks, since those are compared as whole values. A dict above takes them.
    """

    def visit(wire: Any, path: tuple[Any, ...], marks: list[Any], is_in_whole: bool) -> None:
        if id(wire) in kinds:
            kind = "tuple", list(kinds[id(wire)][1])
            marks.append((("tuple", [_MARK, kind, *path]), True))
        if tag_of(wire) == "per_rank":
            visit(wire[1], path, marks, True)
        elif tag_of(wire) == "dict" and not is_in_whole:
            for key, child in _children(wire):
                visit(child, (key,), wire[3], False)
        elif tag_of(wire):
            for key, child in _children(wire):
                visit(child, (*path, key), marks, True)

    if kinds and tag_of(root) == "dict":
        visit(root, (), [], False)  # No dict is above the root, so its own mark is dropped.


def kind_in(wire: Any) -> Kind:
    """The kind that a mark's wire names. Empty if it names none, as in a damaged file."""
    is_kind = tag_of(wire) == "tuple" and all(type(part) is str for part in wire[1])
    return tuple(wire[1]) if is_kind else ()


def read_marks(wire: Any, key_of: Callable[[Any], Any], name: str = "") -> dict[str, Kind]:
    """The kinds of a whole checkpoint's values, by their names."""
    kinds: dict[str, Kind] = {}
    if tag_of(wire) != "dict":
        return kinds
    for key, _ in wire[3]:
        if tag_of(key) == "tuple" and len(key[1]) > 2 and key[1][0] == _MARK:
            marked = name
            for step in key[1][2:]:
                marked = join(marked, key_of(step))
            kinds[marked] = kind_in(key[1][1])
    for key, child in wire[2]:
        if tag_of(child) == "dict":
            kinds.update(read_marks(child, key_of, join(name, key_of(key))))
    return kinds


def restore(kind: Kind, value: Any, name: str, build: Callable[[Foreign], Any]) -> Any:
    """Turns a stored value back into its kind. `build` makes the classes that the kind names.

    A value that does not fit its kind has been changed since the save, and stays as it is.
    """
    match kind:
        case ("array",) if is_instance(value, "torch", "Tensor"):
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
                return make_generator(generator, more, value)
            except (TypeError, ValueError, LookupError, RuntimeError, OverflowError) as error:
                raise FormatError(
                    f"{name!r} is a {generator} that cannot be built here ({error!r:.200}); "
                    "put one of your own in its place in the target"
                ) from error
    return value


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
