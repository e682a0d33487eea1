"""Loading, reading, saving and comparing. docs/python.md has the options."""

import importlib.util
import os
from collections.abc import Iterable
from typing import Any, Literal, TypedDict, Unpack

from . import _core
from ._decoding import Decoder
from ._errors import FormatError, UsageError
from ._foreign import Builder
from ._groups import Call, Timeout, team_for
from ._jobs import Path, Policy, encode, load_into, load_options, policy_of
from ._pending import PendingSave as PendingSave
from ._reports import Difference, LoadReport, SaveReport, load_report, save_report
from ._saving import encode_for_saving, save_with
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
    call = Call(team_for(group, timeout), timeout)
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

    The tensors are PyTorch's if that is installed, and else NumPy's. What was saved as a NumPy
    array is one again, unless `library` is "torch".
    """
    if library not in ("torch", "numpy", None):
        raise UsageError(f'library= is "torch" or "numpy", not {library!r}')
    call = Call(team_for(group, timeout), timeout)
    options = call.together(
        "reading the policy", lambda: load_options(policy, verify, None, 0, "auto")
    )
    default = "torch" if importlib.util.find_spec("torch") else "numpy"
    tensors = Tensors(call.team, is_target=True, library=library or default)
    builder = Builder(allow)
    wire, _ = _core.load(call.core, None, os.fsdecode(path), tensors, options)
    try:
        return Decoder(builder, tensors.object_of).decode_checkpoint(wire, library != "torch")
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise FormatError(
            f"{os.fsdecode(path)!r} holds a value that Python cannot be given: {error!r:.200}"
        ) from error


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
    call = Call(team_for(group, timeout), timeout)
    how = save_options(format, options)
    saved = save_with(
        lambda wire: _core.save(call.core, wire, os.fsdecode(path), how), call, state, path, how
    )
    return save_report(saved, call.rank)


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
    call = Call(team_for(group, timeout), timeout)
    how = save_options(format, options)
    pending = save_with(
        lambda wire: _core.async_save(call.core, wire, os.fsdecode(path), how),
        call,
        state,
        path,
        how,
    )
    return PendingSave(pending, call)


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
    call = Call(team_for(group, timeout), timeout)
    rules = call.together("reading the policy", lambda: policy_of(policy))
    paths = [os.fsdecode(side) for side in (first, second) if isinstance(side, str | os.PathLike)]
    if len(paths) == 2:
        found = _core.diff_paths(call.core, paths[0], paths[1], rules, atol, rtol)
    elif atol or rtol or (policy is not None and not paths):
        raise UsageError("tolerances need two checkpoints, and a policy needs one")
    else:
        live = [encode(call, s) for s in (first, second) if not isinstance(s, str | os.PathLike)]
        found = _core.diff_state(call.core, live[0][0], paths[0] if paths else live[1][0], rules)
        # A model's wrappers are not in the names that dcp and hf have for it.
        if paths and any("module." in name or "_orig_mod." in name for name, _ in found):
            state = second if isinstance(first, str | os.PathLike) else first
            wire, _tensors = encode_for_saving(call, state, options={"format": "dcp"})
            found = min(found, _core.diff_state(call.core, wire, paths[0], rules), key=len)
    return [Difference(*difference) for difference in found]
