"""The steps that every load and every save takes around the engine's work."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _core
from ._decoding import Decoder, Merger
from ._encoding import Encoder
from ._errors import PolicyError, UsageError
from ._foreign import Builder
from ._groups import Call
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


def load_into(
    call: Call, target: Any, device: Any, allow: Iterable[Any], load: Callable[[Any, Tensors], Any]
) -> Any:
    """Collective. `load(wire, tensors)` returns the loaded wire, or None, and then its result."""
    tensors = Tensors(call.team, is_target=True)
    builder = Builder(allow)
    loaders: list[Any] = []

    def host(stages: list[Any], keys: list[list[str]], name: str) -> _core.Handle:
        from ._module_loader import ModuleLoader

        loaders.append(loader := ModuleLoader(stages, keys, name, tensors, builder))
        for stage in stages:
            loader.materialised.add(stage, device, name)
        return loader.handle()

    def finish() -> None:
        for loader in loaders:
            loader.finish()
        Merger(encoder, Decoder(builder, tensors.object_of)).run(target, loaded)

    encoder = Encoder(tensors, host)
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
        for loader in [] if is_loaded else loaders:
            loader.materialised.undo()
    return result
