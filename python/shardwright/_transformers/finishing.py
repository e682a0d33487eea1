"""What from_pretrained() does for a model besides loading its weights."""

import json
from typing import Any

import torch

from .. import _core
from .. import _torch_internals as internals
from .._errors import Error
from .._values.trees import join
from . import library
from .initialiser import initial_values

GENERATION_CONFIG = "generation_config.json"


def settings_in(path: str) -> dict[str, Any]:
    """Empty where this rank cannot read such a file of JSON."""
    try:
        settings = json.loads(_core.read_settings(path))
    except (Error, ValueError):
        return {}
    return settings if isinstance(settings, dict) else {}


def has_default_generation(model: Any) -> bool:
    """Whether it generates, by the settings that its constructor derives from the configuration."""
    own = getattr(model, "generation_config", None)
    if own is None or not model.can_generate():
        return False
    return bool(own.to_diff_dict() == type(own).from_model_config(model.config).to_diff_dict())


def take_generation_config(model: Any, folder: str) -> None:
    """A model that was built from its configuration alone lacks its stop tokens, for instance."""
    if has_default_generation(model) and (saved := settings_in(f"{folder}/{GENERATION_CONFIG}")):
        model.generation_config = type(model.generation_config).from_dict(saved)


def _was_built_on_meta(module: Any) -> bool:
    """Transformers 4 calls such a module initialised, but to_empty() leaves plain attributes."""
    attributes = vars(module)
    is_meta = (type(value) is torch.Tensor and value.is_meta for value in attributes.values())
    return not attributes.get(library.INITIALISED) or any(is_meta)


def buffers_from_to_empty(model: Any) -> list[tuple[str, Any, str]]:
    """The non-persistent buffers that may hold garbage, each as its name, its module and its key.

    Those are in a model that was built on the meta device, and so never initialised, and that has
    memory now. Nothing has written to them since.
    """
    if any(parameter.is_meta for parameter in model.parameters()):
        return []
    return [
        (join(path, key), module, key)
        for path, module in model.named_modules()
        if _was_built_on_meta(module)
        for key, buffer in internals.own_buffers(module).items()
        if key in internals.unsaved_buffer_names(module) and type(buffer) is torch.Tensor
        if not buffer.is_meta and internals.was_never_written(buffer)
    ]


def initialise_buffers(model: Any, buffers: list[tuple[str, Any, str]]) -> list[str]:
    """Returns the names of those that had other values than the model's initialiser gives."""
    values = initial_values(model, [(module, key) for _, module, key in buffers])
    changed = []
    for name, module, key in buffers:
        own, value = getattr(module, key), values.get((module, key))
        if value is not None and not torch.equal(own.cpu(), value.to(own.dtype)):
            with torch.no_grad():
                own.copy_(value)
            changed.append(name)
    return changed


def forget_quantization(model: Any) -> None:
    """After a load that has dequantised, so that save_pretrained() makes no false claim."""
    if all(parameter.element_size() > 1 for parameter in model.parameters()):
        for module in model.modules():
            if isinstance(module, library.model_class() or ()):
                vars(module.config).pop("quantization_config", None)
