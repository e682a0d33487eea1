"""Keeps Python's garbage collector out of work that makes many objects, and no cycles.

A state of many tensors would set off several passes over all objects of the process, each of which
takes a tenth of a second or more. Most of our objects are gone again before the pause ends.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Pause(threading.local):
    # Whether it is this thread that has switched the collector off.
    is_ours = False


_pause = _Pause()


@contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        _pause.is_ours = True
        yield
    finally:
        if _pause.is_ours:
            gc.enable()
        _pause.is_ours = False


@contextmanager
def collector_resumed() -> Iterator[None]:
    """Within a pause, for a user's code that may leave large tensors in cycles."""
    if not _pause.is_ours:
        yield
        return
    try:
        _pause.is_ours = False
        gc.enable()
        yield
    finally:
        # If that code has switched the collector off, it is to stay off.
        _pause.is_ours = gc.isenabled()
        gc.disable()
