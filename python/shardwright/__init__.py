"""Loads any checkpoint into any sharding.

Start with `load` and `save`, or with `Checkpointer` for a training run. Importing the package
loads none of PyTorch, NumPy, MPI and CUDA.
"""

# The modules beside this file define the public names. Pickles and tracebacks refer to those by
# module, so they stay where they are. The subpackages do the work, and each uses only those before
# it: _ranks, _tensors, _values, _models, _optimizers, _state. _core is the compiled binding.

import importlib
from typing import TYPE_CHECKING, Any

# It must see the start of every worker process, even before the rest is in use.
from ._ranks import workers as _workers  # noqa: F401
from ._torch_internals import require_supported_version

if TYPE_CHECKING:
    from . import testing as testing
    from ._api import async_save, average, diff, load, read, save
    from ._checkpointer import Checkpointer, Preemption
    from ._core import VERSION as __version__
    from ._errors import Error, FormatError, IoError, MismatchError, PolicyError, UsageError
    from ._generators import GlobalGenerators
    from ._hooks import register_sharded_hooks as register_sharded_hooks
    from ._pending import PendingSave
    from ._profile import MemoryProfile, MemoryUse, profile_memory
    from ._reports import Difference, LoadReport, SaveReport
    from ._storage_reader import StorageReader as StorageReader
    from ._storage_writer import StorageWriter as StorageWriter
    from ._types import Foreign, PerRank, Sharded

__all__ = [
    "Checkpointer",
    "Difference",
    "Error",
    "Foreign",
    "FormatError",
    "GlobalGenerators",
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
    "average",
    "diff",
    "load",
    "profile_memory",
    "read",
    "save",
]

# A module is imported when one of its names is first used, so that importing the package is quick.
_NAMES_IN = {
    "._api": "async_save average diff load read save",
    "._checkpointer": "Checkpointer Preemption",
    "._errors": "Error FormatError IoError MismatchError PolicyError UsageError",
    "._generators": "GlobalGenerators",
    "._pending": "PendingSave",
    "._profile": "MemoryProfile MemoryUse profile_memory",
    "._reports": "Difference LoadReport SaveReport",
    "._types": "Foreign PerRank Sharded",
}
# These need PyTorch, which the rest does without.
_NEEDING_PYTORCH = {
    "._hooks": "register_sharded_hooks",
    "._storage_reader": "StorageReader",
    "._storage_writer": "StorageWriter",
}
_MODULE_OF = {
    name: module
    for module, names in (_NAMES_IN | _NEEDING_PYTORCH).items()
    for name in names.split()
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("._core", __name__).VERSION
    if name == "testing":
        return importlib.import_module(".testing", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULE_OF[name] in _NEEDING_PYTORCH:
        importlib.import_module("torch")
        require_supported_version()
    globals()[name] = getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
