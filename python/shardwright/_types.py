"""What users put into a state, or find in one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(eq=False)
class PerRank:
    """State that differs between ranks and returns to its own rank. A load sets `value`."""

    value: Any


@dataclass(eq=False)
class Sharded:
    """This rank's box of a larger tensor: `local`, which starts at `offset` in `global_shape`."""

    local: Any
    global_shape: Sequence[int]
    offset: Sequence[int]


@dataclass
class Foreign:
    """How a pickle would have built an object, had it been run. Saving one keeps the object.

    `parts` has those present of "callable", "args", "kwargs", "state", "items" and "entries".
    """

    kind: Literal["global", "call", "instance", "cycle"]
    module: str
    name: str
    parts: dict[str, Any] = field(default_factory=dict)
