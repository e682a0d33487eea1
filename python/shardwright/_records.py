"""Whether saved foreign objects can take the places of a target's own."""

from collections import deque
from typing import Any

from . import _core
from ._errors import UsageError
from ._foreign import Builder
from ._types import Foreign


def is_same_wire(first: Any, second: Any) -> bool:
    """Whether two wires have equal plain values and the very same tensors."""
    if isinstance(first, _core.Handle) and isinstance(second, _core.Handle):
        return first.identity == second.identity
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(is_same_wire, first, second))
    return bool(first == second)


def holds_tensor(wire: Any) -> bool:
    return isinstance(wire, _core.Handle) or (
        isinstance(wire, tuple | list) and any(map(holds_tensor, wire))
    )


def require_no_record(value: Any, name: str) -> None:
    """For a value on its way into an object, which would take a record for the real thing."""
    if isinstance(value, Foreign):
        kind = f"{value.module}.{value.name}"
        raise UsageError(f"{name!r} holds a {kind}; if you trust it, pass allow=[{kind!r}]")
    if isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            require_no_record(item, name)


class TrialBuilder(Builder):
    """Shows which records would stay inert, without calling the classes that are allowed."""

    def build(self, record: Foreign) -> Any:
        is_plain = record.kind != "cycle" and "callable" not in record.parts
        if is_plain and f"{record.module}.{record.name}" in self._allowed:
            return object
        return super().build(record)

    def restore(self, value: Any, name: str) -> Any:
        """No other kind can stay a record."""
        return super().restore(value, name) if self.kinds[name][:1] == ("namedtuple",) else value
