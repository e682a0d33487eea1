"""Keeps a rank's worker processes alive through a pre-emption.

torchrun, mpirun and Slurm signal a rank's workers together with the rank. If those of a DataLoader
die, PyTorch raises in the middle of the training step, and the last step is never saved.

Only a process itself can change what a signal does to it, and multiprocessing has no hook that
runs under every start method. So importing this wraps Process.start(). A guarded process ignores
the signals only while its rank has a Preemption, which may be made later than the process.
"""

import functools
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from .. import _torch_internals as internals

_SIGNALS = {signal.SIGUSR1, signal.SIGTERM}
_plain_start = BaseProcess.start


class _Rank:
    """What a process knows of itself as the parent of workers."""

    def __init__(self) -> None:
        self.is_catching = False
        # A fork server keeps the signals blocked if it was started for a guarded process. All its
        # children inherit that, and only their guard unblocks them.
        self.has_blocked_fork_server = False
        # `is_catching` in shared memory, where the workers' signal handlers read it.
        self.shared_flag: Any = None

    def share_flag(self) -> Any:
        if self.shared_flag is None:
            self.shared_flag = multiprocessing.RawValue("i", self.is_catching)
        return self.shared_flag


@functools.cache
def _rank_of(process: int) -> _Rank:
    """One for each process id, so that a forked child does not take over its parent's."""
    return _Rank()


def set_catching(is_catching: bool) -> None:
    """Tells this process's workers, present and future, whether it has a Preemption."""
    rank = _rank_of(os.getpid())
    rank.is_catching = is_catching
    if rank.shared_flag is not None:
        rank.shared_flag.value = is_catching


@functools.wraps(_plain_start)
def _start(process: Any) -> None:
    """Replaces Process.start(). A worker begins with the signals blocked, until it is guarded."""
    rank = _rank_of(os.getpid())
    is_loader_worker = internals.is_loader_loop(getattr(process, "_target", None))
    needs_guard = is_loader_worker or rank.is_catching or rank.has_blocked_fork_server
    if not needs_guard or "run" in vars(process):
        return _plain_start(process)
    method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
    rank.has_blocked_fork_server |= method == "forkserver"
    if method != "fork":
        resource_tracker.ensure_running()  # Starting it would unblock the signals.
    flag = rank.share_flag()
    # A new interpreter takes seconds to reach its guard, and inherits the mask until then.
    blocked = _SIGNALS - signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    process.run = functools.partial(_run_guarded, process, os.getpid(), flag)
    try:
        return _plain_start(process)
    finally:
        del process.run
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)


def _run_guarded(process: Any, rank_process: int, flag: Any) -> None:
    """Stands in for run() in the new process: installs the guard, and then calls the real one."""
    from .. import _core  # Not above, since importing the package imports this module.

    def guard() -> None:
        _core.leave_signals_to(rank_process, flag)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def set_handlers_and_guard(set_handlers: Callable[[], None]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        set_handlers()
        guard()

    # The first thing that a DataLoader's worker does is to set a SIGTERM handler of its own.
    internals.wrap_worker_signal_setup(set_handlers_and_guard)
    guard()
    del process.run
    process.run()


BaseProcess.start = _start  # type: ignore[method-assign, assignment]
# The process that cleans up after workers is spared SIGTERM already, but not mpirun's SIGUSR1.
if hasattr(resource_tracker, "_IGNORED_SIGNALS"):
    resource_tracker._IGNORED_SIGNALS += (signal.SIGUSR1,)
