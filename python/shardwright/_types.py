"""What users put into a state or find in one, and the types of common arguments."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

if sys.version_info >= (3, 11):
    from typing import Unpack as Unpack
elif TYPE_CHECKING:
    from typing_extensions import Unpack as Unpack
else:
    Unpack = list  # Only annotations use it, and anything that takes [] will do.

Path = str | os.PathLike[str]
Policy = Path | Mapping[str, Any] | None
Timeout = float | timedelta | None
Progress = Literal["auto", "bar", "lines", "none"]


@dataclass(eq=False)
class PerRank:
    """Marks a value that differs between ranks, such as a random generator or a data loader.

    A save stores every rank's value, and a load gives each rank its own. On another number of
    ranks, random generators go on, and new ranks get distinct ones. Any other value then has no
    owner, which is an error unless it has `redistribute`, or the policy has `per_rank: keep`.

    Attributes:
        value: This rank's value: anything that a state may hold. A load fills or replaces it.
        mesh_dim: A device mesh such as `mesh["dp"]`, or a pair of this rank's position and the
            number of positions. There is then one value for each position, whatever the mesh's
            other dimensions become. Ranks at one position must hold equal values.
        redistribute: Called as `redistribute(saved, position, positions)` if the number of ranks,
            or of positions, has changed. `saved` lists all the saved values, and for an object
            those are its states. It returns this rank's.
    """

    value: Any
    mesh_dim: Any = None
    redistribute: Callable[[list[Any], int, int], Any] | None = None


@dataclass(eq=False)
class Sharded:
    """This rank's box of a larger tensor, for parallelism that is written by hand.

    Attributes:
        local: The PyTorch tensor or NumPy array that holds the box. A load fills it in place.
        global_shape: The shape of the whole tensor.
        offset: The index in the whole tensor at which `local` starts.
    """

    local: Any
    global_shape: Sequence[int]
    offset: Sequence[int]


@dataclass
class Foreign:
    """An inert record of how a pickle would have built an object, had it been run.

    It stands in for a saved object whose class is not in `allow`. Saving the record stores the
    object again.

    Attributes:
        kind: `"global"` for a class or function itself, `"call"` for the result of calling
            one, `"instance"` for an object made by its class's `__new__`, and `"cycle"` for a
            reference to an object that encloses this one.
        module: The module of the class or function.
        name: Its qualified name in that module.
        parts: Those of `"callable"`, `"args"`, `"kwargs"`, `"state"`, `"items"` and
            `"entries"` that the pickle gave.
    """

    kind: Literal["global", "call", "instance", "cycle"]
    module: str
    name: str
    parts: dict[str, Any] = field(default_factory=dict)
