"""A deadline for the ranks of a process group to meet, which PyTorch's collectives do not take."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

_TICK = 0.1
_STORE_PATIENCE = 5.0
_FATAL_STATUS = 2
_MOST_NAMED = 8


@contextlib.contextmanager
def arrival_deadline(store: Any, rank: int, size: int, timeout: float) -> Iterator[None]:
    """Ends the process if the block lasts too long, and names the ranks that have not entered it.

    Ranks note their arrival in the group's key-value store.
    """
    has_left = threading.Event()

    def watch() -> None:
        # Rank 0 can name every absent rank, so the others give it time to report first. Counting
        # ticks leaves out the time for which the job is suspended.
        for _ in range(int(timeout * (1 if rank == 0 else 1.5) / _TICK) + 1):
            if has_left.wait(_TICK):
                return
        who = _absent(store, range(1, size) if rank == 0 else range(1))
        if has_left.is_set():
            return
        message = f"{who} showed no progress for {timeout:g} s while joining the group"
        os.write(2, f"shardwright: error: {message}; ending the job\n".encode())
        os._exit(_FATAL_STATUS)

    threading.Thread(target=watch, daemon=True).start()
    try:
        _note(store, rank, is_present=True)
        yield
        # Clears the note, since a later group may be given the same keys.
        _note(store, rank, is_present=False)
    finally:
        has_left.set()


def _key(rank: int) -> str:
    return f"shardwright/present/{rank}"


def _note(store: Any, rank: int, is_present: bool) -> None:
    # A group with the MPI backend has no working store. Only the names in a message depend on it.
    with contextlib.suppress(RuntimeError):
        store.set(_key(rank), str(int(is_present)))


def _absent(store: Any, ranks: range) -> str:
    """Words for those of `ranks` that have not noted their arrival, such as "ranks 2, 5"."""
    absent: list[str] = []

    def ask() -> None:
        with contextlib.suppress(RuntimeError):
            # Unlike get(), add() does not wait for a key that nobody has set.
            absent.extend(str(rank) for rank in ranks if store.add(_key(rank), 0) == 0)

    # The silent rank may be the one that serves the store.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_STORE_PATIENCE)
    if asking.is_alive() and 0 in ranks:
        return "rank 0, or the store that it serves,"
    if not absent:
        return "another rank"
    more = f" and {len(absent) - _MOST_NAMED} more" if len(absent) > _MOST_NAMED else ""
    return f"rank{'s' if len(absent) > 1 else ''} {', '.join(absent[:_MOST_NAMED])}{more}"
