"""Finds the ranks of a call: a torch.distributed group, an MPI communicator, or one process."""

import ipaddress
import os
import socket
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from . import _core
from ._deadline import arrival_deadline
from ._errors import UsageError

T = TypeVar("T")
Timeout = float | timedelta | None


@dataclass(frozen=True)
class Team:
    group: _core.Group
    # For each of torch.distributed's ranks that is in the group, its rank there.
    rank_of: dict[int, int]


class Call:
    """One collective call on a team."""

    def __init__(self, team: Team, timeout: Timeout = None) -> None:
        self.team = team
        self.rank = team.group.rank
        self.core = _core.Caller(team.group, _seconds(timeout))

    def together(self, phase: str, work: Callable[[], T]) -> T:
        """Runs `work` on every rank. If it fails on one, it fails on all."""
        results = []
        self.core.together(phase, lambda: results.append(work()))
        return results.pop()


_torch_teams: weakref.WeakKeyDictionary[Any, Team] = weakref.WeakKeyDictionary()
_mpi_teams: list[tuple[Any, Team]] = []


def torch_distributed() -> Any:
    """The module, if this process has started it, or else None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _seconds(timeout: Timeout) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def team_for(group: Any, timeout: Timeout = None) -> Team:
    """Collective the first time that a group is used. The ranks must then come within `timeout`."""
    seconds = _seconds(timeout)
    # The call itself refuses a timeout that makes no sense.
    team = _find_team(group, seconds if seconds and 0 < seconds < 1e9 else _core.DEFAULT_TIMEOUT)
    # A group serves one thread at a time, and a process that is alone need not share one.
    return team if team.group.size > 1 else Team(_core.Group(), team.rank_of)


def _find_team(group: Any, timeout: float) -> Team:
    dist = torch_distributed()
    if group == "alone":
        return Team(_core.Group(), {})
    if hasattr(group, "py2f"):
        return _mpi_team(group, timeout)
    if dist and (group is None or isinstance(group, dist.ProcessGroup)):
        group = group or dist.group.WORLD
        if group not in _torch_teams:
            _torch_teams[group] = _connect(dist, group, timeout)
        return _torch_teams[group]
    if group is not None:
        raise UsageError(
            "group= takes a process group that this rank is in, an mpi4py communicator or "
            f'"alone", not {group!r}'
        )
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            "under torchrun, call torch.distributed.init_process_group() first, or pass "
            'group="alone" for this process to act by itself'
        )
    return Team(_core.Group.world(timeout), {})


def _mpi_team(communicator: Any, timeout: float) -> Team:
    # By the object, since MPI gives a freed communicator's number to the next one.
    for known, team in _mpi_teams:
        if known is communicator:
            return team
    _mpi_teams.append((communicator, Team(_core.Group.of_mpi(communicator.py2f(), timeout), {})))
    return _mpi_teams[-1][1]


def _connect(dist: Any, group: Any, timeout: float) -> Team:
    """The ranks meet through the group, and then talk over sockets of their own.

    A collective of PyTorch's could not name a silent rank, or run beside training.
    """
    rank_of = {rank: i for i, rank in enumerate(dist.get_process_group_ranks(group))}
    if len(rank_of) == 1:
        return Team(_core.Group(), rank_of)

    def gather(own: T) -> list[T]:
        everyone = [own] * len(rank_of)
        dist.all_gather_object(everyone, own, group=group)
        return everyone

    network = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")
    store = dist.distributed_c10d._get_process_group_store(group)
    rank = dist.get_rank(group)
    with arrival_deadline(store, rank, len(rank_of), timeout):
        meeting, address = open_doors(is_local=len(set(gather(network))) == 1)
        addresses = gather(address)
    return Team(meeting.join(rank, addresses), rank_of)


def open_doors(is_local: bool) -> tuple[_core.Meeting, Any]:
    """Starts listening. Returns the address too, which every other rank must be told."""
    meeting = _core.Meeting(is_local)
    return meeting, ("127.0.0.1" if is_local else _own_host(), meeting.doors())


def _own_host() -> str:
    if "SHARDWRIGHT_HOST" in os.environ:
        return os.environ["SHARDWRIGHT_HOST"]
    master = os.environ.get("MASTER_ADDR")
    if master is None:
        return socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # Sends nothing; it only picks the interface that leads there.
        own: str = probe.getsockname()[0]
    # A host's own name often stands for loopback there, and for its real address elsewhere.
    return master if ipaddress.ip_address(own).is_loopback else own
