"""PEFT's adapter folders, which hold a part of the model under shorter names."""

import copy
import json
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from .. import _core
from .._errors import MismatchError, UsageError
from . import library
from .finishing import settings_in
from .skeleton import own_class, tensors_of

CONFIG = "adapter_config.json"
# What a PeftModel puts before its model's names, and Transformers does in files to match.
_PREFIX = "base_model.model."
# These settings change what the same weights compute.
_MEANING = {
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "init_lora_weights",
    "trainable_token_indices",
}


def model_class() -> Any:
    """PeftModel, or None if nothing has imported it."""
    return getattr(sys.modules.get("peft.peft_model"), "PeftModel", None)


def has_adapter(model: Any) -> bool:
    return isinstance(model, model_class() or ()) or library.has_adapters(model)


def active_adapter(model: Any) -> str | None:
    """The adapter that a folder is loaded into. None if several are active."""
    names = model.active_adapters if _is_peft(model) else model.active_adapters()
    return names[0] if len(names) == 1 else None


def places_of(model: Any, names: Iterable[str], folder: str) -> dict[str, str]:
    """The adapters that a checkpoint with these names fills, each with the prefix of its names.

    A step of Trainer's has each adapter under its own name, but for "default". Any other
    checkpoint has one, which goes into the active adapter.
    """
    tops = {name.partition(".")[0] for name in names}
    if named := {name: f"{name}." for name in model.peft_config if name in tops}:
        return named | ({"default": ""} if "default" in model.peft_config else {})
    active = active_adapter(model)
    if active is not None and settings_in(f"{folder}/{active}/{CONFIG}"):
        raise MismatchError(
            f"the active adapter {active!r} is in a folder of its own; give the path "
            f"{_core.printable(f'{folder}/{active}')}"
        )
    return {} if active is None else {active: ""}


def keys_saved_by_peft(model: Any, with_embeddings: Any) -> set[str]:
    """Those of all the adapters of a skeleton."""
    found = (saved_names(model, name, with_embeddings).values() for name in model.peft_config)
    return {key for keys in found for key in keys if key is not None}


def without_prefix(name: str) -> str:
    return name.removeprefix(_PREFIX)


def _is_peft(model: Any) -> bool:
    return isinstance(model, model_class() or ())


def saved_names(model: Any, adapter: str, with_embeddings: Any) -> dict[str, str | None]:
    """For each name in the adapter's file, the skeleton's key. None where PEFT computes the tensor.

    `with_embeddings` is PEFT's save_embedding_layers.
    """
    from peft import get_peft_model_state_dict

    if model.peft_config[adapter].is_prompt_learning:
        return {"prompt_embeddings": None}
    # A tensor of its own for each key, so that tied names can be told apart.
    state = {key: tensor.detach() for key, tensor in tensors_of(model).items()}
    keys = {id(tensor): key for key, tensor in state.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
        saved = get_peft_model_state_dict(
            model, dict(state), adapter, save_embedding_layers=with_embeddings
        )
    prefix = "" if _is_peft(model) else _PREFIX
    return {prefix + name: keys.get(id(tensor)) for name, tensor in saved.items()}


def require_same_meaning(model: Any, adapter: str, folder: str) -> None:
    """Compares with the folder's configuration, where this rank can read one."""
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise MismatchError(
            "an adapter is merged into the model's weights, where a load cannot replace it. Call "
            "unmerge_adapter() first"
        )
    saved = settings_in(path := f"{folder}/{CONFIG}")
    own = json.loads(json.dumps(model.peft_config[adapter].to_dict(), default=sorted))
    for key in saved.keys() & own.keys() & _MEANING:
        if _meaning_of(key, saved[key]) != _meaning_of(key, own[key]):
            raise MismatchError(
                f"{_core.printable(path)} has {key}={saved[key]!r}, and the model's adapter has "
                f"{own[key]!r}, so the same weights would compute something else. "
                "Build the adapter from that configuration"
            )


def _meaning_of(key: str, value: Any) -> Any:
    """Of the ways to initialise an adapter, only those matter that change the base's weights."""
    if key != "init_lora_weights":
        return value or None
    kinds = "pissa", "olora", "corda", "loftq", "lora_ga"
    return next(filter(str(value).lower().startswith, kinds), None)


def config_text(model: Any, adapter: str) -> str:
    """What save_pretrained() would write. Unlike that, it leaves the model as it is."""
    config = copy.copy(model.peft_config[adapter])
    more = {}
    if _is_peft(model):
        base = model.get_base_model()
        config.inference_mode = True
        if config.base_model_name_or_path is None:
            config.base_model_name_or_path = vars(base).get("name_or_path") or None
        if config.task_type is None:
            kind = own_class(base)
            more["auto_mapping"] = {
                "base_model_class": kind.__name__,
                "parent_library": kind.__module__,
            }
    # A set's order differs from rank to rank.
    return json.dumps(config.to_dict() | more, indent=2, sort_keys=True, default=sorted)


def export(model: Any, path: str) -> tuple[dict[str, str], dict[str, str]]:
    """For the skeleton of a model with an adapter: the keys by their saved names, and the files."""
    if len(model.peft_config) > 1:
        raise UsageError(
            f"{path}: a folder holds one adapter, and the model has {sorted(model.peft_config)}. "
            "Delete the others, or choose another format, which holds the model as it is"
        )
    (adapter,) = model.peft_config
    names = saved_names(model, adapter, "auto")
    if computed := [name for name, key in names.items() if key is None]:
        raise UsageError(
            f"{path}: PEFT computes {computed[0]!r} as it saves, which no rule can do. Use "
            "save_pretrained(), or choose another format, which holds the model as it is"
        )
    return {name: str(key) for name, key in names.items()}, {CONFIG: config_text(model, adapter)}
