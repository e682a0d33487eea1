"""Loading, reading, saving and comparing."""

import importlib.util
import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal, TypedDict, cast

from . import _core
from ._errors import FormatError, PolicyError, UsageError
from ._pending import PendingSave
from ._ranks.groups import Call
from ._reports import Difference, LoadReport, SaveReport, log_warnings
from ._state.encoder import Encoder
from ._state.loading import load_into, with_implied_rules
from ._state.saving import save_state, start_saving
from ._tensors import tensors_for
from ._tensors.table import Tensors
from ._types import Path, Policy, Progress, Timeout, Unpack
from ._values.decoder import Decoder
from ._values.foreign import Builder


def load(
    target: Any,
    path: Path,
    policy: Policy = None,
    *,
    adapter: Path | None = None,
    device: Any = None,
    allow: Iterable[Any] = (),
    group: Any = None,
    timeout: Timeout = None,
    verify: bool = True,
    memory: int | None = None,
    threads: int = 0,
    read: Literal["auto", "direct", "shared"] = "auto",
    progress: Progress = "auto",
) -> LoadReport:
    """Loads a checkpoint of any format into `target`, in place. Collective.

    Each rank reads only the slices that it holds. Names are matched through wrappers such as
    `module.`, and a Transformers or PEFT model reads its library's files as that library does.
    Whatever else differs must be settled by the policy.

    Args:
        target: A module, a list of modules that are one model's stages, an object with
            `state_dict()` and `load_state_dict()`, or a dict of those, optimizers, tensors and
            plain values. Tensors are filled, and a plain value is replaced in its dict.
        path: A checkpoint's file or folder, as a path or a URL. A run folder stands for its newest
            step.
        policy: Rules for names, shapes and dtypes: the path of a YAML file, the name of a
            shipped policy, or a dict of the same form.
        adapter: The folder of a PEFT LoRA adapter, which is merged into the weights as they are
            read. The target is the plain model. The same on every rank.
        device: Where modules on the `meta` device get their memory. The default is the CPU, or
            the device of a DTensor's mesh.
        allow: Classes, or their dotted names, that may be built from the checkpoint. Each is
            called with whatever the file says.
        group: The ranks that take part: a process group, an mpi4py communicator or `"alone"`.
            By default, PyTorch's default group if there is one, else the ranks that `mpirun` or
            `srun` started, else this process.
        timeout: Seconds or a `timedelta`, 10 minutes by default. A rank that shows no progress
            for so long ends the job.
        verify: Whether to check every checksum that the bytes read allow.
        memory: The most bytes that a rank stages or maps at once; at least 1 MiB. The default is
            32 MiB, and 128 MiB for a URL.
        threads: Threads for each rank. With 0, a rank takes its share of the host's cores.
        read: With `"direct"`, each rank reads its own slices. With `"shared"`, one rank reads
            what several need, and passes it on. `"auto"` chooses. The same on every rank.
        progress: What rank 0 shows on the standard error: `"bar"`, `"lines"` or `"none"`.
            `"auto"` shows a bar on a terminal and lines in a log, once the call has taken a while,
            unless `SHARDWRIGHT_PROGRESS` names one of the others.

    Returns:
        What was loaded, and what was left out.

    Raises:
        MismatchError: The checkpoint does not fit the target.
        FormatError: The checkpoint is damaged, or holds something that is not supported.
        IoError: A file could not be found or read.
        PolicyError: The policy is not valid, or one of its rules does not apply.
        UsageError: An argument is wrong, or the target holds something that cannot be filled.
    """
    call = Call(group, timeout, progress)
    how = _load_options(
        call, path, policy, read, adapter, verify=verify, memory=memory, threads=threads
    )
    report, _ = load_into(call, target, device, allow, partial(_core.load, call.core, how))
    return cast(LoadReport, report)


def read(
    path: Path,
    policy: Policy = None,
    *,
    allow: Iterable[Any] = (),
    library: Literal["torch", "numpy"] | None = None,
    group: Any = "alone",
    timeout: Timeout = None,
    verify: bool = True,
    progress: Progress = "auto",
) -> Any:
    """Reads a whole checkpoint of any format into host memory, as `torch.load` would.

    Nothing in the file is run: an object whose class is not allowed comes back as a `Foreign`
    record. The call is collective only if it is given a `group`.

    Args:
        path: A checkpoint's file or folder, as a path or a URL. A run folder stands for its newest
            step.
        policy: Rules that select, rename or reshape what is read, as for `load`.
        allow: Classes, or their dotted names, that may be built from the checkpoint.
        library: Whose tensors to make, `"torch"` or `"numpy"`. By default they are PyTorch's if
            that is installed, and what was saved as a NumPy array is an array again.
        group: The ranks that read together, as for `load`. Each gets the whole checkpoint.
        timeout: As for `load`.
        verify: Whether to check the checksums.
        progress: As for `load`.

    Returns:
        The saved state, which is usually a dict.
    """
    if library not in ("torch", "numpy", None):
        raise UsageError(f'library= is "torch" or "numpy", not {library!r}')
    call = Call(group, timeout, progress)
    how = _load_options(call, path, policy, "auto", verify=verify)
    if library == "torch" or (library is None and importlib.util.find_spec("torch")):
        importlib.import_module("torch")
    tensors = (Tensors if library == "numpy" else tensors_for)(call, is_target=True)
    decoder = Decoder(Builder(allow), tensors.object_of)
    wire, report, _ = _core.load(call.core, how, None, tensors, None, None)
    if report:
        log_warnings(report, call.rank)
    try:
        return decoder.decode_checkpoint(wire, makes_arrays=library != "torch")
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise FormatError(
            f"{_core.printable(how['path'])}: holds a value that Python cannot be given: "
            f"{error!r:.200}"
        ) from error


class SaveOptions(TypedDict, total=False):
    """The keyword options of `save`, `async_save` and `StorageWriter`.

    Attributes:
        overwrite: Whether an existing checkpoint may be replaced. It stays whole until the new
            one is. False by default, except for `StorageWriter`.
        sync: Whether to wait until the data is on the disk. True by default.
        memory: The most bytes that a rank stages at once.
        threads: Threads for each rank. By default, a rank takes its share of the host's cores.
        max_shard_size: For `hf`, the most bytes of tensors in one file, unless a single tensor
            has more. 5 GB by default.
        assets: For `hf`, the folder with `config.json` and the tokenizer's files.
        whole_snapshot: For `hf`, whether to write a training snapshot as it is, rather than ask
            for its weights to be selected.
    """

    overwrite: bool
    sync: bool
    memory: int
    threads: int
    max_shard_size: int
    assets: Path
    whole_snapshot: bool


def save(
    state: Any,
    path: Path,
    format: str | None = None,
    *,
    policy: Policy = None,
    group: Any = None,
    timeout: Timeout = None,
    progress: Progress = "auto",
    **options: Unpack[SaveOptions],
) -> SaveReport:
    """Saves the union of what the ranks hold. Collective.

    The checkpoint appears whole or not at all. A tensor that several ranks hold is written once,
    after its replicas have been compared. Wrap what should differ between ranks in `PerRank`.

    Args:
        state: Anything that `load` takes as a target.
        path: The file or folder to write, as a path or an `s3://` URL.
        format: The name of a format, such as `"hdf5"` (the native directory), `"torch"`,
            `"dcp"`, `"safetensors"` or `"hf"`. By default the path's extension decides. As
            `"hf"`, a Transformers or PEFT model is written as its `save_pretrained` would.
        policy: Rules that select, rename, rearrange or cast what is written, in the forms that
            `load` takes. The state stays as it is. The same on every rank.
        group: The ranks that take part, as for `load`.
        timeout: As for `load`.
        progress: As for `load`.
        **options: `overwrite`, `sync`, `memory`, `threads`, and for `hf` also `max_shard_size`,
            `assets` and `whole_snapshot`. `SaveOptions` describes them.

    Returns:
        What was written.

    Raises:
        MismatchError: Ranks hold different values under one name.
        IoError: The checkpoint could not be written.
        PolicyError: The policy is not valid, or one of its rules does not apply.
        UsageError: An argument is wrong, or the state holds something that cannot be saved.
    """
    call, how = Call(group, timeout, progress), save_options(path, format, options)
    _add_policy(call, how, policy)
    return save_state(call, state, how, partial(_core.save, call.core, how))


def async_save(
    state: Any,
    path: Path,
    format: str | None = None,
    *,
    policy: Policy = None,
    group: Any = None,
    timeout: Timeout = None,
    **options: Unpack[SaveOptions],
) -> PendingSave:
    """Saves as `save` does, but returns once the state has been copied. Collective.

    The caller may then change the state, while a thread writes and commits the checkpoint. Each
    rank needs host memory for a copy of its part. The group's next save waits for this one, and
    so does the end of the process.

    Args:
        state: As for `save`.
        path: As for `save`.
        format: As for `save`.
        policy: As for `save`.
        group: As for `load`.
        timeout: As for `load`.
        **options: As for `save`.

    Returns:
        The save that is under way. Its `result()` waits for the commit.
    """
    call, how = Call(group, timeout), save_options(path, format, options)
    _add_policy(call, how, policy)
    pending = start_saving(call, state, how, partial(_core.async_save, call.core, how))
    return PendingSave(pending, call)


def average(
    sources: Path | Iterable[Path],
    path: Path,
    format: str | None = None,
    *,
    weights: Iterable[float] | None = None,
    last: int = 0,
    policy: Policy = None,
    dtype: Any = None,
    group: Any = None,
    timeout: Timeout = None,
    progress: Progress = "auto",
    **options: Unpack[SaveOptions],
) -> SaveReport:
    """Writes the weighted mean of checkpoints of any formats and shardings. Collective.

    Floating-point tensors are summed in a wider type, and rounded once. Plain values, counters,
    generators and optimizers are the last checkpoint's. Any other tensor must be the same in all.

    Args:
        sources: The checkpoints' paths or URLs. With `last`, one run folder.
        path: As for `save`.
        format: As for `save`.
        weights: One for each checkpoint. They are divided by their sum. By default all are equal.
        last: How many of the run's newest steps to take. Weights go with them oldest first.
        policy: Rules that are applied to each checkpoint, such as `{"select": "model"}`.
        dtype: What the means are rounded to, such as `torch.float32` or `"bfloat16"`. By default
            each keeps its sources' dtype, or one that holds them all.
        group: The ranks that take part, as for `load`.
        timeout: As for `load`.
        progress: As for `load`.
        **options: As for `save`.

    Returns:
        What was written.

    Raises:
        MismatchError: The checkpoints differ in names, shapes, or tensors that have no mean.
    """
    call, how = Call(group, timeout, progress), save_options(path, format, options)
    _add_policy(call, how, policy)
    paths = [sources] if isinstance(sources, str | bytes | os.PathLike) else sources
    how["last"] = last
    if weights is not None:
        how["weights"] = [float(weight) for weight in weights]
    if dtype is not None:
        how["dtype"] = str(dtype).removeprefix("torch.")
    report = _core.average(call.core, how, [os.fsdecode(one) for one in paths])
    log_warnings(report, call.rank)
    return report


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
    """Compares two states or checkpoints, whatever their formats and shardings. Collective.

    Args:
        first: The path of a checkpoint, or anything that `save` takes as a state.
        second: Likewise.
        policy: Rules for the first of the two that is a path, as for `load`.
        atol: The absolute tolerance for elements.
        rtol: The relative tolerance. With both at 0, elements must have equal bits.
        group: The ranks that take part, as for `load`.
        timeout: As for `load`.

    Returns:
        One item for each name that differs, the same on every rank. Empty if the two are equal.
    """
    call = Call(group, timeout)
    rules = call.together("reading the policy", lambda: policy_of(policy))
    tensors = tensors_for(call, is_target=False)
    models: list[tuple[str, list[Any]]] = []

    def encode(state: Any, drops_wrappers: bool = False) -> Any:
        encoder = Encoder(tensors, drops_wrappers)
        wire = call.together("reading the state", lambda: encoder.encode_state(state))
        models[:] = encoder.models
        return wire

    has_path = any(isinstance(side, str | os.PathLike) for side in (first, second))
    if policy is not None and not has_path:
        raise UsageError("a policy needs a checkpoint to apply to")

    def side_of(side: Any) -> Any:
        if isinstance(side, str | os.PathLike):
            return os.fsdecode(side)
        # A model's wrappers are not in the names that some formats have for it.
        return (encode(side), encode(side, drops_wrappers=True)) if has_path else (encode(side),)

    sides = side_of(first), side_of(second)
    paths = [side for side in sides if isinstance(side, str)]
    if len(paths) == 1:
        rules = with_implied_rules(call, models, paths[0], rules)
    return _core.diff(call.core, *sides, rules, atol, rtol)


# The binding takes options as a dict. One that is absent or None keeps the library's default.


def policy_of(policy: Policy) -> _core.Policy:
    if policy is None:
        return _core.Policy()
    if not isinstance(policy, Mapping):
        return _core.Policy.open(os.fsdecode(policy))
    try:
        # JSON is YAML. Messages give line numbers, so each setting gets a line of its own.
        return _core.Policy.parse(json.dumps(dict(policy), indent=1, ensure_ascii=False))
    except TypeError as error:
        raise PolicyError(f"a policy holds only text, numbers, lists and dicts: {error}") from None


def _load_options(
    call: Call, path: Path, policy: Policy, read: str, adapter: Path | None = None, **more: Any
) -> dict[str, Any]:
    """Collective, since a policy may differ between ranks and be wrong on only one."""
    modes = ("auto", "direct", "shared")  # In the order of the C++ enum ReadMode.

    def convert() -> dict[str, Any]:
        if read not in modes:
            raise UsageError(f"read= is one of {', '.join(modes)}, not {read!r}")
        if adapter is not None and not os.fsdecode(adapter):
            raise UsageError("adapter= is empty")
        return {
            "path": os.fsdecode(path),
            "policy": policy_of(policy),
            "read": modes.index(read),
            "adapter": os.fsdecode(adapter or ""),
        }

    return call.together("reading the policy", convert) | more


def _add_policy(call: Call, options: dict[str, Any], policy: Policy) -> None:
    """Collective if there is a policy, since one rank may fail to read it."""
    if policy is not None:
        options["policy"] = call.together("reading the policy", lambda: policy_of(policy))


def save_options(path: Path, format: str | None, given: SaveOptions) -> dict[str, Any]:
    if unknown := given.keys() - SaveOptions.__optional_keys__:
        raise TypeError(f"a save has no option {unknown.pop()!r}")
    assets = os.fsdecode(given.get("assets", ""))
    return {**given, "path": os.fsdecode(path), "format": format or "", "assets": assets}
