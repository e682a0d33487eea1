"""Recognises the objects of libraries that this process may never have imported.

PyTorch and NumPy are optional, and slow to import. No object of theirs exists until the caller has
imported them, so a look at `sys.modules` is enough.
"""

import sys
from typing import Any


def is_instance(value: Any, module: str, name: str) -> bool:
    """isinstance() with the class `name` of `module`, which it does not import."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
