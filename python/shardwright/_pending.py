"""Asynchronous saves, and waiting for them when the process ends."""

import atexit
import functools
import multiprocessing.util
import os

from . import _core
from ._ranks.groups import Call
from ._reports import SaveReport

# After Ctrl-C, Python ends by the signal, and so never reaches the library's own exit handler.
atexit.register(_core.await_saves)


@functools.cache
def finish_saves_at_exit(process: int) -> None:
    """Needed in a child of multiprocessing's, which leaves without running exit handlers."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _core.await_saves, exitpriority=1)
        multiprocessing.util.Finalize(None, _core.finish_saves, exitpriority=0)


class PendingSave:
    """An asynchronous save that is under way. It commits with no further call."""

    def __init__(self, pending: _core.PendingSave, call: Call) -> None:
        self._pending = pending
        self._call = call
        finish_saves_at_exit(os.getpid())

    def done(self) -> bool:
        """Whether `result()` would return or raise at once. Collective."""
        return self._pending.done(self._call.core)

    def result(self) -> SaveReport:
        """Waits until the checkpoint is committed, or raises the error that prevented that.

        Every rank calls it, on any thread.

        Returns:
            What was written.
        """
        # The binding logs the warnings, since other calls wait for the save too.
        return self._pending.wait()
