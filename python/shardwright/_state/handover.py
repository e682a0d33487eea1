"""Calls load_state_dict() with tensors that are the object's own, since they were filled in place.

Code such as `self.total.zero_(); self.total += state["total"]` would wipe what it is about to read,
and copies of everything would double the memory. So the object gets views, which become copies
only if it writes to the tensors behind them.
"""

import sys
import zlib
from collections.abc import Callable
from typing import Any

from .._errors import UsageError
from .._optional import is_instance
from .._values.trees import leaves, replaced


def hand_over(load: Callable[[Any], None], declared: Any, name: str, state: Any) -> None:
    """Calls `load(state)` on the object called `name`, whose state_dict() gave `declared`."""
    own = list(leaves(declared))
    tensors = [leaf for leaf in own if is_instance(leaf, "torch", "Tensor")]
    # NumPy does not say when an array is written, so a change can only be found afterwards.
    arrays = [a for a in own if is_instance(a, "numpy", "ndarray") and not a.dtype.hasobject]
    before = list(map(_checksum, arrays))
    refusal = UsageError(
        f"{name!r} has a load_state_dict() that overwrites the memory into which its saved values "
        "were loaded; have its state_dict() return copies"
    )
    if tensors:
        from .copy_on_write import CopyOnWrite

        guard = CopyOnWrite(refusal)
        state = replaced(state, {id(tensor): guard.lend(tensor) for tensor in tensors})
        with guard:
            load(state)
    else:
        load(state)
    if before != list(map(_checksum, arrays)):
        raise refusal


def _checksum(array: Any) -> int:
    flags = ["external_loop", "buffered", "zerosize_ok"]
    checksum = 0
    for chunk in sys.modules["numpy"].nditer(array, flags, buffersize=1 << 16):
        checksum = zlib.crc32(chunk.tobytes(), checksum)
    return checksum
