"""Profiles the memory of one scope."""

import atexit
import functools
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from . import _core
from ._errors import Error, UsageError
from ._ranks.groups import torch_distributed
from ._reports import logger
from ._types import Path

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class MemoryUse:
    """What this process did with memory inside a scope. Sizes are in bytes.

    Attributes:
        peak: The most that was allocated, not yet freed, and touched.
        peak_allocated: The same with the pages that were never touched. Assert on this for a
            bound.
        peak_resident: The kernel's count of anonymous and shared memory, above its level at the
            start.
        peak_file_mapped: The kernel's count of mapped files, above its level at the start.
        peak_children: What child processes had written and did not share.
        peak_device: Shardwright's own tensors and buffers on GPUs.
        growth_per_step: What each step leaves behind after the warm-up. It is 0 unless the
            growth is steady.
        steps: How many steps there were.
    """

    peak: int
    peak_allocated: int
    peak_resident: int
    peak_file_mapped: int
    peak_children: int
    peak_device: int
    growth_per_step: int
    steps: int


class MemoryProfile:
    """A memory profile of one scope: a context manager, and also a decorator.

    `profile_memory` makes one. A process may have one open at a time. No method is collective.

    Args:
        folder: As for `profile_memory`.
        limit: As for `profile_memory`.
    """

    def __init__(self, folder: Path, *, limit: int | None = None) -> None:
        if limit is not None and not (isinstance(limit, int) and 0 < limit < 2**63):
            raise UsageError(f"limit= takes a positive number of bytes, not {limit!r}")
        if not isinstance(folder, str | bytes | os.PathLike):
            raise UsageError(f"a memory profile needs a folder for its report, not {folder!r}")
        self._folder = os.fsdecode(folder)
        self._limit = limit or 0
        self._scope: _core.MemoryScope | None = None
        self._result: MemoryUse | None = None
        self._steps = 0
        self._is_paused = False

    @property
    def result(self) -> MemoryUse:
        """This rank's numbers, once the scope has ended."""
        if self._result is None:
            raise UsageError("a memory profile has its result only after its scope has ended")
        return self._result

    def step(self) -> None:
        """Marks the end of one iteration, so that steady growth can be told from warm-up."""
        self._open_scope().step(_torch_cuda_totals())
        self._steps += 1

    def iterate(self, loader: Iterable[T]) -> Iterator[T]:
        """Yields the loader's items, and leaves out what the body of the loop allocates.

        Each item is a step, unless the body calls `step()` itself.

        Args:
            loader: The iterable to profile, such as a `DataLoader`.
        """
        return self._iterate(loader, self._open_scope())

    def __enter__(self) -> "MemoryProfile":
        dist = torch_distributed()
        place = (dist.get_rank(), dist.get_world_size()) if dist else None
        self._scope = _core.MemoryScope(self._folder, self._limit, place, _library_folders())
        self._result = None
        self._is_paused = False
        # The hooks read Python's frames, so they must go before Python does.
        atexit.register(self._finish)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._finish(has_failed=error is not None)
        except Error as failure:
            if error is None:
                raise
            logger.warning("no memory profile: %s", failure)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(is_lazy(function) for is_lazy in lazy):
            raise UsageError(
                "a generator or coroutine returns before its body runs; "
                "put `with profile_memory(...)` inside it"
            )

        @functools.wraps(function)
        def profiled(*arguments: P.args, **keywords: P.kwargs) -> T:
            with self:
                return function(*arguments, **keywords)

        return profiled

    def _open_scope(self) -> _core.MemoryScope:
        if self._scope is None:
            raise UsageError("this memory profile is not open; use it in a `with` statement")
        return self._scope

    def _pause(self, scope: _core.MemoryScope, is_paused: bool) -> None:
        if scope is self._scope:
            self._is_paused = is_paused
            scope.set_paused(is_paused)

    def _iterate(self, loader: Iterable[T], scope: _core.MemoryScope) -> Iterator[T]:
        was_paused = self._is_paused
        try:
            self._pause(scope, False)
            for item in loader:
                self._pause(scope, True)
                steps = self._steps
                yield item
                del item
                if steps == self._steps and scope is self._scope:
                    self.step()
                self._pause(scope, False)
        finally:
            self._pause(scope, was_paused)

    def _finish(self, has_failed: bool = False) -> None:
        scope, self._scope = self._scope, None
        numbers = scope.finish(has_failed) if scope else None
        atexit.unregister(self._finish)
        self._result = MemoryUse(*numbers) if numbers else None


def profile_memory(folder: Path, *, limit: int | None = None) -> MemoryProfile:
    """Profiles what all threads allocate in a `with` block or a decorated function.

    It is not collective, but ranks that are given one shared folder appear in one report.

    Args:
        folder: Where the report is written when the scope ends, also by an exception.
        limit: If the process and its children come to hold more than so many bytes, the report
            is written at once.

    Returns:
        The profile. Its `result` has this rank's numbers once the scope has ended.
    """
    return MemoryProfile(folder, limit=limit)


def _torch_cuda_totals() -> tuple[int, int] | None:
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return None
    gpus = range(cuda.device_count())
    return sum(map(cuda.memory_allocated, gpus)), sum(map(cuda.memory_reserved, gpus))


def _library_folders() -> list[str]:
    """The folders whose frames are not the user's own code."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += map(os.path.dirname, (__file__, _core.__file__))
    # Binaries are known by their real paths, and scripts by those they were imported from.
    return [os.path.join(path, "") for path in {*folders, *map(os.path.realpath, folders)}]
