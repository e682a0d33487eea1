"""The steps that every save takes around the engine's work."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .. import _core
from .._collector import collector_paused
from .._errors import MismatchError
from .._optional import is_instance
from .._ranks.groups import Call
from .._reports import SaveReport, log_warnings
from .._tensors import tensors_for
from .._tensors.table import PLAIN, Tensors
from .._values.wire import OBJECT_KINDS, PLAIN_DICT
from .encoder import Encoder, stages_of

T = TypeVar("T")

# The attribute of a state's root under which the engine finds files to write beside the weights.
_OWN_ASSETS = "shardwright.assets"
# Part of the engine's refusal of replicas that differ, which comes before anything is written. A
# save can also raise the MismatchError of an earlier, asynchronous one, which no retry may hide.
_REPLICAS_DIFFER = "these tensors differ between"
# The least len() at which a value is worth packing. A dict is worth it only for its own items.
_LEAST_PACKED: dict[Any, int] = {
    str: 1024,
    bytes: 4096,
    bytearray: 4096,
    dict: 1024,
    list: 1,
    tuple: 1,
}


class SavingEncoder(Encoder):
    """Hands large plain values over packed, so that a save holds one compact copy of each."""

    def __init__(self, tensors: Tensors, format: str) -> None:
        # No extension implies either of these formats, so an empty `format` is neither.
        super().__init__(tensors, drops_wrappers=format in ("dcp", "hf"))
        # DCP stores each value of a dict as an item of its own, and so must see them.
        self._packs_dicts = format != "dcp"

    def encode(self, value: Any, name: str) -> Any:
        least = _LEAST_PACKED.get(type(value))
        if least is None:
            return Encoder.encode(self, value, name)  # Quicker than super(), for each tensor.
        if name and len(value) >= least:
            packed = _core.pack(value, self._packs_dicts)
            if packed is not None and type(value) is bytearray:
                parts = [("args", ("tuple", [packed]))]
                return "object", OBJECT_KINDS.index("call"), "builtins", "bytearray", parts
            if packed is not None:
                return packed
        return value if type(value) is str else super().encode(value, name)


@collector_paused()
def start_saving(call: Call, state: Any, options: dict[str, Any], start: Callable[[Any], T]) -> T:
    """save_state() for an asynchronous save, during all of which the training stands still."""
    return save_state(call, state, options, start, reuses=True)


def save_state(
    call: Call, state: Any, options: dict[str, Any], save: Callable[[Any], T], reuses: bool = False
) -> T:
    """Collective. Describes the state as its format needs, and calls `save(wire)`."""

    def encode(tensors: Tensors) -> Any:
        encoder = SavingEncoder(tensors, options.get("format", ""))
        if options.get("format") != "hf" or options.get("whole_snapshot"):
            return encoder.encode_state(state)
        return _encode_for_hf(encoder, state, options)

    return save_encoded(call, encode, save, guesses_buffers=False, reuses=reuses)


def _encode_for_hf(encoder: Encoder, state: Any, options: dict[str, Any]) -> Any:
    """A Transformers or PEFT model also gets its own files, and `options` a way to its rules."""
    if not (sys.modules.get("torch") and "transformers.modeling_utils" in sys.modules):
        return encoder.encode_state(state)
    from .._models.pretrained import assets_of
    from .._transformers import finishing, saving

    path, stages = options["path"], stages_of(state)
    if stages and (adapter := saving.adapter_of(stages, path)):
        wire, assets = encoder.encode_state(adapter[0]), adapter[1]
        options["translate"] = saving.keep_names
    else:
        wire = encoder.encode_state(state)
        keys = {key for key, _ in wire[2] if isinstance(key, str)}
        model, assets = assets_of(encoder.models, keys, path, bool(options["assets"]))
        if model is not None:
            options["translate"] = partial(saving.policy_for, model, path)
            # The assets' file is better than the one that a constructor has derived.
            if options["assets"] and finishing.has_default_generation(model):
                del assets[finishing.GENERATION_CONFIG]
    if assets:
        wire[3].append((_OWN_ASSETS, ("dict", PLAIN_DICT, list(assets.items()), [])))
    return wire


def save_encoded(
    call: Call,
    encode: Callable[[Tensors], Any],
    save: Callable[[Any], T],
    guesses_buffers: bool,
    reuses: bool = False,
) -> T:
    """Collective. Calls `save(encode(tensors))`, and tries once more if replicas differ.

    Buffers may differ between ranks, but a state dict does not say which of its tensors those are.
    Finding out takes time, so that is done only after the engine has refused a difference. All
    ranks get that refusal, and so all come to the second try.
    """
    tensors = tensors_for(call, is_target=False, reuses=reuses)
    with collector_paused():
        wire = call.together("reading the state", lambda: encode(tensors))
    try:
        return _logged(save(wire), call)
    except MismatchError as error:
        if _REPLICAS_DIFFER not in str(error):
            raise
    call.together("finding buffers", lambda: _mark_buffers(tensors, guesses_buffers))
    return _logged(save(wire), call)


def _logged(result: T, call: Call) -> T:
    """An asynchronous save has no report yet. The binding logs its warnings when it ends."""
    if isinstance(result, SaveReport):
        log_warnings(result, call.rank)
    return result


def _mark_buffers(tensors: Tensors, guesses: bool) -> None:
    """Gives the role of a buffer to the tensors that are such in a module of this process."""
    if not sys.modules.get("torch"):
        return
    from .._models.live import LiveBuffers

    live = LiveBuffers(name for _, _, name in tensors.held.values())
    for handle, tensor, name in tensors.held.values():
        is_unknown = handle.role == PLAIN and is_instance(tensor, "torch", "Tensor")
        if is_unknown and live.has(name, tensor, guesses):
            tensors.mark_as_buffer(handle)
