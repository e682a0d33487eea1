"""Python objects as inert records, and back where that is safe or the caller has allowed it."""

import collections
import copyreg
import importlib.util
import pkgutil
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from .._errors import FormatError, Unsupported, UsageError
from .._types import Foreign
from .kinds import Kind, name_of, restore
from .trees import leaves


def record_of(value: Any) -> Foreign:
    """What pickle would write for `value`, one level deep."""
    if isinstance(value, type | types.FunctionType):
        return Foreign("global", *_importable_name(value))
    if type(value) in (set, frozenset):  # In one order on every rank.
        return Foreign("call", *_importable_name(type(value)), {"args": (sorted(value, key=repr),)})
    if type(value) is bytearray:  # As pickle has it, and not as its __reduce_ex__(2) does.
        return Foreign("call", "builtins", "bytearray", {"args": (bytes(value),)})
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        reduced = reduce(value) if reduce else value.__reduce_ex__(2)
    except TypeError as error:
        raise Unsupported(f"cannot be saved: {error}") from None
    if isinstance(reduced, str):
        return Foreign("global", getattr(value, "__module__", None) or "builtins", reduced)
    padded: list[Any] = [*reduced, None, None, None]
    maker, args, state, items, entries = padded[:5]
    record, kwargs = Foreign("call", "", ""), None
    if getattr(maker, "__name__", "") == "__newobj__":
        record.kind, maker, args = "instance", args[0], args[1:]
    elif getattr(maker, "__name__", "") == "__newobj_ex__":
        record.kind, (maker, args, kwargs) = "instance", args
    record.module, record.name = _importable_name(maker)
    parts = {
        "args": args or None,
        "kwargs": kwargs,
        "state": state,
        "items": list(items or ()) or None,
        "entries": dict(entries or ()) or None,
    }
    record.parts = {key: part for key, part in parts.items() if part is not None}
    return record


def _importable_name(definition: Any) -> tuple[str, str]:
    module, name = name_of(definition)
    if "<" in name or module == "None":
        raise Unsupported(f"cannot be saved: {name} is not defined at the top of a module")
    return module, name


def require_no_record(value: Any, name: str) -> None:
    """Checks a value on its way into an object, which would take a record for the real thing."""
    for leaf in leaves(value):
        if isinstance(leaf, Foreign):
            kind = f"{leaf.module}.{leaf.name}"
            raise UsageError(f"{name!r} holds a {kind}; if you trust it, pass allow=[{kind!r}]")


class Builder:
    """Turns records into objects. It runs only our own code, and what `allow` names."""

    def __init__(self, allow: Iterable[Any]) -> None:
        names = [allow] if isinstance(allow, str | type) else allow
        # By its dotted name, each class that is allowed, or that name again.
        self.allowed = {
            one if isinstance(one, str) else ".".join(_importable_name(one)): one for one in names
        }
        # What the values with these names were before they were stored.
        self.kinds: dict[str, Kind] = {}
        # The classes of the target's own namedtuples, which need no `allow`.
        self.namedtuples: dict[Kind, Any] = {}

    def restore(self, value: Any, name: str) -> Any:
        """Gives the stored value called `name` its kind back. The name must be in `kinds`."""
        kind = self.kinds[name]
        own = self.namedtuples.get(kind)
        if own and type(value) is tuple and len(value) == len(own._fields):
            return own._make(value)
        return restore(kind, value, name, self.build)

    def build(self, record: Foreign) -> Any:
        """The object that a record stands for, or the record itself if it must stay one."""
        name = f"{record.module}.{record.name}"
        if record.kind == "cycle" or "callable" in record.parts:
            return record
        if name in self.allowed:
            return self._build_allowed(name, record)
        if record.kind == "global":
            return _known_global(record)
        build = _KNOWN_CALLS.get(name.replace("numpy.core.", "numpy._core."))
        if build is None or not _is_available(record.module.partition(".")[0]):
            return record
        others = {key: part for key, part in record.parts.items() if key != "args"}
        try:
            return build(*record.parts.get("args", ()), **others)
        except (TypeError, ValueError, ArithmeticError, LookupError, RuntimeError, AttributeError):
            return record

    def _build_allowed(self, name: str, record: Foreign) -> Any:
        allowed = self.allowed[name]
        try:
            return _unpickle(pkgutil.resolve_name(name) if allowed == name else allowed, record)
        except Exception as error:
            raise FormatError(f"an allowed {name} could not be built: {error!r:.200}") from error


class TrialBuilder(Builder):
    """Shows which records would stay inert, without calling the classes that are allowed."""

    def _build_allowed(self, name: str, record: Foreign) -> Any:
        return object

    def restore(self, value: Any, name: str) -> Any:
        """Only a namedtuple can end up as a record, so the other kinds are skipped."""
        return super().restore(value, name) if self.kinds[name][:1] == ("namedtuple",) else value


def _is_available(package: str) -> bool:
    """NumPy is imported for a value that needs it. PyTorch is too slow to import for that."""
    is_imported = bool(sys.modules.get(package))
    return is_imported or (package == "numpy" and bool(importlib.util.find_spec(package)))


def _unpickle(maker: Any, record: Foreign) -> Any:
    """Does what pickle would do with the record, whose class or function is `maker`."""
    if record.kind == "global":
        return maker
    args, parts = record.parts.get("args", ()), record.parts
    if record.kind == "call":
        made = maker(*args)
    else:
        made = maker.__new__(maker, *args, **parts.get("kwargs", {}))
    for item in parts.get("items", ()):
        made.append(item)
    for key, item in parts.get("entries", {}).items():
        made[key] = item
    if "state" in parts and hasattr(made, "__setstate__"):
        made.__setstate__(parts["state"])
    elif "state" in parts:
        state = parts["state"]
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if attributes:
            vars(made).update(attributes)
        for key, item in (slots or {}).items():
            setattr(made, key, item)
    return made


def _known_global(record: Foreign) -> Any:
    if record.module == "builtins":
        return {k.__name__: k for k in (dict, float, int, list, set, str)}.get(record.name, record)
    torch = sys.modules.get("torch")
    if record.module == "torch" and torch and isinstance(vars(torch).get(record.name), torch.dtype):
        return vars(torch)[record.name]
    return record


def _require(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError
    return value


# NumPy's own unpickling trusts what a file says. These three use its checked constructors instead.


def _dtype(code: str, *_: Any, state: Any) -> Any:
    import numpy

    if not re.fullmatch(r"[<>|=][biufcSU]\d{1,6}", text := _require(str, state[1]) + code):
        raise ValueError
    return numpy.dtype(text)


def _scalar(dtype: Any, data: bytes) -> Any:
    import numpy

    return numpy.frombuffer(_require(bytes, data), _require(numpy.dtype, dtype))[0]


def _array(*_: Any, state: Any) -> Any:
    import numpy

    shape, dtype, is_fortran, data = _require(tuple, state)[-4:]
    flat = numpy.frombuffer(bytearray(_require(bytes, data)), _require(numpy.dtype, dtype))
    return flat.reshape(shape, order="F" if is_fortran else "C")


# The calls that are safe to replay, by the name that a pickle gives. Each takes a record's "args",
# and its other parts as keywords.
_KNOWN_CALLS: dict[str, Callable[..., Any]] = {
    # The engine gives a dict this form if it has tensors as keys.
    "builtins.dict": lambda pairs: dict(_require(list, pairs)),
    "collections.OrderedDict": lambda pairs: collections.OrderedDict(_require(list, pairs)),
    "builtins.set": lambda items=[]: set(_require(list, items)),
    "builtins.frozenset": lambda items=[]: frozenset(_require(list, items)),
    "builtins.bytearray": lambda data=b"": bytearray(_require(bytes, data)),
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
    "builtins.range": range,
    "builtins.slice": slice,
    "collections.Counter": lambda counts: collections.Counter(_require(dict, counts)),
    "collections.deque": lambda _=(), most=None, items=(): collections.deque(items, most),
    "collections.defaultdict": lambda make=None, entries=(): collections.defaultdict(make, entries),
    "torch.Size": lambda sizes: sys.modules["torch"].Size(_require(tuple, sizes)),
    "torch.device": lambda *args: sys.modules["torch"].device(*args),
    "numpy.dtype": _dtype,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.multiarray._reconstruct": _array,
}
