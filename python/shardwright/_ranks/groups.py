"""Finds the ranks of a call: a torch.distributed group, an MPI communicator, or one process."""

import atexit
import functools
import ipaddress
import os
import socket
import sys
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from .. import _core
from .. import _torch_internals as internals
from .._errors import UsageError
from .._types import Progress, Timeout
from .deadline import arrival_deadline

T = TypeVar("T")

# Joining a group is collective and slow, so each is joined once. MPI's are known by the object,
# since MPI gives a freed communicator's number to the next one.
_torch_groups: weakref.WeakKeyDictionary[Any, tuple[_core.Group, dict[int, int]]] = (
    weakref.WeakKeyDictionary()
)
_mpi_groups: dict[int, tuple[Any, _core.Group]] = {}


@functools.cache
def _let_gloo_finish_at_exit() -> None:
    """Keeps a job that has succeeded from ending with SIGABRT.

    A thread of gloo's frees a collective's tensors just after the collective has returned, and
    needs the GIL for that. If Python has begun to shut down by then, the process aborts. DTensor
    keeps a group and its threads alive after destroy_process_group(), and nothing can join them.
    """
    atexit.register(time.sleep, 0.1)


class Call:
    """The ranks that take part in a collective call, its timeout, and how it shows progress."""

    def __init__(self, group: Any, timeout: Timeout = None, progress: Progress = "auto") -> None:
        """Collective the first time that a group is used: its ranks must come within `timeout`."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        # A timeout that makes no sense is refused later, by the call itself.
        patience = seconds if seconds and 0 < seconds < 1e9 else _core.DEFAULT_TIMEOUT
        # `rank_of` maps each of torch.distributed's ranks that is in the group to its rank there.
        found, self.rank_of = _find_group(group, patience)
        # A group serves one thread at a time, and a process that is alone need not share one.
        self.group = found if found.size > 1 else _core.Group()
        self.rank = self.group.rank
        self.core = _core.Caller(self.group, seconds, str(progress))

    def together(self, phase: str, work: Callable[[], T]) -> T:
        """Collective. Runs `work` on every rank. If it fails on one, it fails on all."""
        results = []
        self.core.together(phase, lambda: results.append(work()))
        return results.pop()


def torch_distributed() -> Any:
    """The module torch.distributed if this process has initialised it, or else None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _find_group(group: Any, timeout: float) -> tuple[_core.Group, dict[int, int]]:
    dist = torch_distributed()
    if isinstance(group, _core.Group):
        return group, {}
    if group == "alone":
        return _core.Group(), {}
    if hasattr(group, "py2f"):
        if id(group) not in _mpi_groups:
            _mpi_groups[id(group)] = group, _core.Group.of_mpi(group.py2f(), timeout)
        return _mpi_groups[id(group)][1], {}
    if dist and (group is None or isinstance(group, dist.ProcessGroup)):
        group = group or dist.group.WORLD
        if group not in _torch_groups:
            rank_of = {rank: i for i, rank in enumerate(dist.get_process_group_ranks(group))}
            _torch_groups[group] = _connect(dist, group, len(rank_of), timeout), rank_of
        return _torch_groups[group]
    if group is not None:
        raise UsageError(
            "group= takes a process group that this rank is in, an mpi4py communicator or "
            f'"alone", not {group!r}'
        )
    return _core.Group.world(timeout), {}


def _connect(dist: Any, group: Any, size: int, timeout: float) -> _core.Group:
    """Collective. Joins the ranks of a process group by TCP sockets of their own.

    A collective of PyTorch's could not name a silent rank, or run beside training. So the process
    group serves only for two gathers. The first tells whether all ranks share one host's network,
    in which case they listen on loopback only. The second passes their addresses round.
    """
    if size == 1:
        return _core.Group()
    _let_gloo_finish_at_exit()

    def gather(own: T) -> list[T]:
        everyone = [own] * size
        dist.all_gather_object(everyone, own, group=group)
        return everyone

    network = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")
    store = internals.store_of(group)
    rank = dist.get_rank(group)
    with arrival_deadline(store, rank, size, timeout):
        rendezvous, address = listen(is_local=len(set(gather(network))) == 1)
        addresses = gather(address)
    return rendezvous.join(rank, addresses)


def listen(is_local: bool) -> tuple[_core.Rendezvous, Any]:
    """Opens this rank's sockets. Also returns their address, which every rank must be told."""
    rendezvous = _core.Rendezvous(is_local)
    return rendezvous, ("127.0.0.1" if is_local else _own_host(), rendezvous.endpoints())


def _own_host() -> str:
    """The name or address under which ranks on other hosts can reach this one."""
    if "SHARDWRIGHT_HOST" in os.environ:
        return os.environ["SHARDWRIGHT_HOST"]
    master = os.environ.get("MASTER_ADDR")
    if master is None:
        return socket.gethostname()
    master = master.strip("[]")  # As an IPv6 address is written before a port.
    family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # Sends nothing; it only picks the interface that leads there.
        own: str = probe.getsockname()[0]
    # A host's own name often stands for loopback there, and for its real address elsewhere.
    return master if ipaddress.ip_address(own).is_loopback else own
