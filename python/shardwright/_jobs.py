"""The steps that every load and every save takes around the engine's work."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _core
from ._decoding import Decoder, Merger
from ._encoding import Encoder
from ._errors import MismatchError, PolicyError, UsageError
from ._foreign import Builder
from ._groups import Call
from ._records import TrialBuilder
from ._schedules import NewRates, find_new_rates, is_under
from ._tensors import Tensors

Path = str | os.PathLike[str]
Policy = Path | Mapping[str, Any] | None


def policy_of(policy: Policy) -> _core.Policy:
    if policy is None:
        return _core.Policy()
    if not isinstance(policy, Mapping):
        return _core.Policy.open(os.fsdecode(policy))
    try:
        # JSON is YAML. Messages give lines, so each setting gets its own.
        return _core.Policy.parse(json.dumps(dict(policy), indent=1, ensure_ascii=False))
    except TypeError as error:
        raise PolicyError(f"a policy holds only text, numbers, lists and dicts: {error}") from None


def load_options(
    policy: Policy, verify: bool, memory: int | None, threads: int, read: str
) -> dict[str, Any]:
    modes = ("auto", "direct", "shared")
    if read not in modes:
        raise UsageError(f"read= is one of {', '.join(modes)}, not {read!r}")
    return {
        "policy": policy_of(policy),
        "verify": verify,
        "memory": _core.DEFAULT_MEMORY if memory is None else memory,
        "threads": threads,
        "read": modes.index(read),
    }


def encode(call: Call, state: Any) -> tuple[Any, Tensors]:
    """Collective. The tensors must be kept for as long as the engine uses the description."""
    tensors = Tensors(call.team, is_target=False)
    return call.together("reading the state", lambda: Encoder(tensors).encode_state(state)), tensors


class _TargetTensors(Tensors):
    # The engine calls this before it changes the target, with the saved foreign objects by name,
    # and the names that the policy keeps.
    check: Callable[[list[tuple[str, Any]], list[str]], None]


def load_into(
    call: Call, target: Any, device: Any, allow: Iterable[Any], load: Callable[[Any, Tensors], Any]
) -> Any:
    """Collective. `load(wire, tensors)` returns the loaded wire, or None, and then its result."""
    tensors = _TargetTensors(call.team, is_target=True)
    allow = [allow] if isinstance(allow, str | type) else list(allow)
    builder = Builder(allow)
    loaders: list[Any] = []
    models: list[tuple[str, list[Any]]] = []
    new_rates: list[NewRates] = []

    def host(stages: list[Any], keys: list[list[str]], name: str) -> _core.Handle:
        from ._module_loader import ModuleLoader

        loaders.append(loader := ModuleLoader(stages, keys, name, tensors, builder))
        models.append((name, stages))
        for stage in stages:
            loader.materialised.add(stage, device, name)
        return loader.handle()

    def check(records: list[tuple[str, Any]], kept: list[str]) -> None:
        merger.check(records, TrialBuilder(allow))
        # The loader of a model that is kept as a whole never runs, and so cannot complain itself.
        for loader, (name, stages) in zip(loaders, models, strict=True):
            is_kept = any(is_under(name, top) for top in kept)
            if is_kept and (complaint := loader.materialised.complaint(set(), stages)):
                raise MismatchError(complaint)
        new_rates[:] = find_new_rates(encoder.objects, kept) if kept else []

    def finish() -> None:
        try:
            for loader in loaders:
                loader.finish()
            merger.run(target, loaded)
            for rates in new_rates:
                rates.catch_up()
        except Exception as error:
            error.add_note("The target is partly overwritten.")
            raise

    encoder = Encoder(tensors, host)
    merger = Merger(encoder, Decoder(builder, tensors.object_of))
    tensors.check = check
    is_loaded = False
    try:
        wire = call.together("reading the target", lambda: encoder.encode_state(target))
        loaded, result = load(wire, tensors)
        if loaded is not None:
            if tensors.torch:
                tensors.torch.mark_changed()
            call.together("handing out the state", finish)
            is_loaded = True
    finally:
        del tensors.check  # It refers back to the tensors, which must be freed on return.
        for loader in [] if is_loaded else loaders:
            loader.materialised.undo()
    return result
