"""What the plug-ins share: saves that are under way, and what must wait for their commit."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch.distributed as dist

from .._generators import GlobalGenerators
from .._pending import PendingSave

T = TypeVar("T")

logger = logging.getLogger("shardwright")


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def is_root() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def group() -> Any:
    """The framework's ranks. Tasks of `srun` that it has not joined are runs of their own."""
    return None if is_distributed() else "alone"


def warn(text: str) -> None:
    if is_root():
        logger.warning("shardwright: %s", text)


def on_root(work: Callable[[], T]) -> T:
    """Collective. Runs `work` on rank 0, and gives all ranks its result or its error."""
    if not is_distributed():
        return work()
    outcome: list[Any] = [None, None]
    if is_root():
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return cast(T, outcome[0])


def generator_states() -> dict[str, Any]:
    """The process's generators as they are now, in types that `torch.load` reads by default."""
    states: dict[str, Any] = GlobalGenerators().value.state_dict()
    if isinstance(states.get("numpy"), tuple):
        kind, key, *rest = states["numpy"]
        states["numpy"] = kind, key.tolist(), *rest
    return states


def set_generators(states: dict[str, Any]) -> None:
    GlobalGenerators().value.load_state_dict(states)


class Saves:
    """The saves of a run that are under way. All ranks make the same calls."""

    def __init__(self) -> None:
        self.pending: dict[str, PendingSave] = {}
        self._chores: list[Callable[[], None]] = []
        self._tidying: threading.Thread | None = None

    def then(self, chore: Callable[[], None], *, is_first: bool = False) -> None:
        """Has rank 0 run `chore` once the pending saves are committed, and never if one fails."""
        if is_root():
            self._chores.insert(0 if is_first else len(self._chores), chore)

    def poll(self) -> None:
        """Called at each step, so that a save's error comes soon. It waits for no writing."""
        if all(save.done() for save in self.pending.values()):
            self._settle()

    def wait(self) -> None:
        """Waits for the saves and their chores, and raises a save's error."""
        self._settle()
        self._join()

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Waits at the end of a block. A save's error does not hide the block's own."""
        try:
            yield
        except BaseException:
            try:
                self.wait()
            except Exception as error:
                logger.error("shardwright: a save failed too: %s", error)
            raise
        self.wait()

    def _settle(self) -> None:
        chores, self._chores = self._chores, []
        while self.pending:
            self.pending.pop(next(iter(self.pending))).result()
        if chores:
            self._join()
            self._tidying = threading.Thread(target=_run, args=(chores,))
            self._tidying.start()

    def _join(self) -> None:
        if self._tidying is not None:
            self._tidying.join()
            self._tidying = None


def _run(chores: list[Callable[[], None]]) -> None:
    """A chore may count on those before it, so the first failure ends them."""
    try:
        for chore in chores:
            chore()
    except Exception as error:
        warn(f"the checkpoint is saved, but older ones stay as they were: {error!r}")
