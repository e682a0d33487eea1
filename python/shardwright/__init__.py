"""Loads any checkpoint into any sharding.

Start with `load` and `save`, or with `Checkpointer` for a training run. Importing the package
imports neither PyTorch nor NumPy.
"""

# The modules beside this file define the public names. Pickles and tracebacks refer to those by
# module, so they stay where they are. The subpackages do the work, and each uses only those before
# it: _ranks, _tensors, _values, _models, _optimizers, _state. _core is the compiled binding.

import importlib
from typing import TYPE_CHECKING, Any

from ._api import async_save, diff, load, read, save
from ._checkpointer import Checkpointer, Preemption
from ._core import VERSION as __version__
from ._errors import Error, FormatError, IoError, MismatchError, PolicyError, UsageError
from ._pending import PendingSave
from ._profile import MemoryProfile, MemoryUse, profile_memory
from ._reports import Difference, LoadReport, SaveReport
from ._types import Foreign, PerRank, Sharded

if TYPE_CHECKING:
    from . import testing as testing
    from ._hooks import register_sharded_hooks as register_sharded_hooks
    from ._storage_reader import StorageReader as StorageReader
    from ._storage_writer import StorageWriter as StorageWriter

__all__ = [
    "Checkpointer",
    "Difference",
    "Error",
    "Foreign",
    "FormatError",
    "IoError",
    "LoadReport",
    "MemoryProfile",
    "MemoryUse",
    "MismatchError",
    "PendingSave",
    "PerRank",
    "PolicyError",
    "Preemption",
    "SaveReport",
    "Sharded",
    "UsageError",
    "__version__",
    "async_save",
    "diff",
    "load",
    "profile_memory",
    "read",
    "save",
]

# These need PyTorch, which the rest does without.
_MODULE_OF = {
    "StorageReader": "._storage_reader",
    "StorageWriter": "._storage_writer",
    "register_sharded_hooks": "._hooks",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module(".testing", __name__)
    if name in _MODULE_OF:
        return getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
