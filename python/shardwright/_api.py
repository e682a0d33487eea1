"""Loading, reading, saving and comparing. docs/python.md has the options."""

import functools
import importlib.util
import multiprocessing.util
import os
from collections.abc import Iterable
from typing import Any, Literal, TypedDict, Unpack

from . import _core
from ._decoding import Decoder
from ._errors import UsageError
from ._foreign import Builder
from ._groups import Call, Timeout, team_for
from ._jobs import Path, Policy, encode, load_into, load_options, policy_of
from ._reports import Difference, LoadReport, SaveReport, load_report, save_report
from ._tensors import Tensors


def load(
    target: Any,
    path: Path,
    policy: Policy = None,
    *,
    device: Any = None,
    allow: Iterable[Any] = (),
    group: Any = None,
    timeout: Timeout = None,
    verify: bool = True,
    memory: int | None = None,
    threads: int = 0,
    read: Literal["auto", "direct", "shared"] = "auto",
) -> LoadReport:
    """Collective. Loads a checkpoint of any format into `target`, in place.

    The target is a module, a state dict, or a dict of modules, optimizers, tensors and plain
    values. Each rank reads only its slices. Modules on the meta device get memory on `device`.
    """
    call = Call(team_for(group), timeout)
    source, options = call.together(
        "reading the policy",
        lambda: (os.fsdecode(path), load_options(policy, verify, memory, threads, read)),
    )

    def run(wire: Any, tensors: Tensors) -> Any:
        return _core.load(call.core, wire, source, tensors, options)

    return load_report(load_into(call, target, device, allow, run), call.rank)


def read(
    path: Path,
    policy: Policy = None,
    *,
    allow: Iterable[Any] = (),
    library: Literal["torch", "numpy"] | None = None,
    group: Any = "alone",
    timeout: Timeout = None,
    verify: bool = True,
) -> Any:
    """A whole checkpoint of any format, in host memory. Nothing in the file is run.

    The tensors are PyTorch's if that is installed, and else NumPy's.
    """
    if library not in ("torch", "numpy", None):
        raise UsageError(f'library= is "torch" or "numpy", not {library!r}')
    call = Call(team_for(group), timeout)
    options = call.together(
        "reading the policy", lambda: load_options(policy, verify, None, 0, "auto")
    )
    default = "torch" if importlib.util.find_spec("torch") else "numpy"
    tensors = Tensors(call.team, is_target=True, library=library or default)
    wire, _ = _core.load(call.core, None, os.fsdecode(path), tensors, options)
    return Decoder(Builder(allow), tensors.object_of).decode(wire)


class SaveOptions(TypedDict, total=False):
    overwrite: bool
    sync: bool
    memory: int
    threads: int
    max_shard_size: int
    assets: Path
    whole_snapshot: bool


def save_options(format: str | None, given: SaveOptions) -> dict[str, Any]:
    defaults = {
        "overwrite": False,
        "sync": True,
        "memory": _core.DEFAULT_MEMORY,
        "threads": 0,
        "max_shard_size": 5_000_000_000,
        "assets": "",
        "whole_snapshot": False,
    }
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"a save has no option {unknown.pop()!r}")
    assets = os.fsdecode(given.get("assets", ""))
    return {**defaults, **given, "format": format or "", "assets": assets}


def save(
    state: Any,
    path: Path,
    format: str | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    **options: Unpack[SaveOptions],
) -> SaveReport:
    """Collective. Saves the union of what the ranks hold; it appears whole or not at all."""
    call = Call(team_for(group), timeout)
    wire, _tensors = encode(call, state)
    fields = _core.save(call.core, wire, os.fsdecode(path), save_options(format, options))
    return save_report(fields, call.rank)


@functools.cache
def _finish_saves_at_exit(process: int) -> None:
    """A forked child of multiprocessing's leaves without running exit handlers."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _core.finish_saves, exitpriority=0)


class PendingSave:
    """A save that goes on behind its caller. Both methods are collective."""

    def __init__(self, pending: _core.PendingSave, call: Call) -> None:
        self._pending = pending
        self._call = call
        _finish_saves_at_exit(os.getpid())

    def done(self) -> bool:
        """Whether result() would return or raise at once."""
        return self._pending.done(self._call.core)

    def result(self) -> SaveReport:
        """Waits until the checkpoint is committed, or raises why it is not."""
        return save_report(self._pending.wait(self._call.core), self._call.rank)


def async_save(
    state: Any,
    path: Path,
    format: str | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    **options: Unpack[SaveOptions],
) -> PendingSave:
    """Collective. save(), which returns once it has copied the state."""
    call = Call(team_for(group), timeout)
    wire, _tensors = encode(call, state)
    how = save_options(format, options)
    return PendingSave(_core.async_save(call.core, wire, os.fsdecode(path), how), call)


def diff(
    first: Any,
    second: Any,
    policy: Policy = None,
    *,
    atol: float = 0,
    rtol: float = 0,
    group: Any = None,
    timeout: Timeout = None,
) -> list[Difference]:
    """Collective. How two states or checkpoints differ; empty if they are bit-equal.

    The policy applies to the first that is a path. Tolerances need two paths.
    """
    call = Call(team_for(group), timeout)
    rules = call.together("reading the policy", lambda: policy_of(policy))
    paths = [os.fsdecode(side) for side in (first, second) if isinstance(side, str | os.PathLike)]
    if len(paths) == 2:
        found = _core.diff_paths(call.core, paths[0], paths[1], rules, atol, rtol)
    elif atol or rtol or (policy is not None and not paths):
        raise UsageError("tolerances need two checkpoints, and a policy needs one")
    else:
        live = [encode(call, s) for s in (first, second) if not isinstance(s, str | os.PathLike)]
        found = _core.diff_state(call.core, live[0][0], paths[0] if paths else live[1][0], rules)
    return [Difference(*difference) for difference in found]
