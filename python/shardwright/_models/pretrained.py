"""What Transformers' from_pretrained() needs of a live model that is saved as `hf`."""

import copy
from typing import Any

from .._errors import UsageError
from .._optional import is_instance
from .wrappers import BareNames


def assets_of(
    models: list[tuple[str, list[Any]]], keys: set[str], path: str, has_assets: bool
) -> tuple[Any, dict[str, str]]:
    """The Transformers model that is the whole state, if one is, and its configuration files.

    `models` has the name and the stages of each model in the state, and `keys` the state's top
    keys. Refuses a model whose weights from_pretrained() would not find.
    """
    for name, stages in models:
        _refuse_adapters(stages, path)
        bare = BareNames(stages)
        found = ((p, m) for s in stages for p, m in s.named_modules() if _is_pretrained(m))
        place, model = next(found, ("", None))
        if model is None:
            continue
        place = bare.of_path(place)
        if not name and not place:
            return model, _config_files(model)
        # A module of the user's own may hold one, and have a configuration of its own or none.
        if name or (has_assets and not _finds_weights(model, keys)):
            where = ".".join(filter(None, (name, place)))
            raise UsageError(
                f"{path}: the {type(model).__name__} lies under {where!r}, so from_pretrained() "
                "would not find its weights, and would make them random. Save that model itself, "
                "or write everything with whole_snapshot=True"
            )
    return None, {}


def _is_pretrained(module: Any) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def _finds_weights(model: Any, keys: set[str]) -> bool:
    """from_pretrained() adds or removes the prefix of the base model, and no other."""
    bare = BareNames([model])
    prefix = f"{model.base_model_prefix}."
    wanted = {bare.of_key(key).removeprefix(prefix) for key, _ in model.named_parameters()}
    return wanted <= {key.removeprefix(prefix) for key in keys}


def _refuse_adapters(stages: list[Any], path: str) -> None:
    for kind in {type(module) for stage in stages for module in stage.modules()}:
        if any(base.__module__.startswith("peft.") for base in kind.__mro__):
            raise UsageError(
                f"{path}: the model has PEFT adapters, under whose names from_pretrained() would "
                "not find the weights. Save what merge_and_unload() gives, or the PeftModel itself "
                "for an adapter folder; any other format holds the model as it is"
            )


def _config_files(model: Any) -> dict[str, str]:
    """What save_pretrained() would write. Unlike that, it leaves the model as it is."""
    config = copy.deepcopy(model.config)
    dtype_key = "dtype" if hasattr(config, "dtype") else "torch_dtype"
    setattr(config, dtype_key, str(model.dtype).removeprefix("torch."))
    # fully_shard() makes a subclass, and puts this before its name.
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    # This would send from_pretrained() to the file that the model was once loaded from.
    vars(config).pop("transformers_weights", None)
    files = {"config.json": config.to_json_string()}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        generation = copy.deepcopy(model.generation_config)
        generation.compile_config = None  # It is a setting of the process, and has no JSON.
        files["generation_config.json"] = generation.to_json_string()
    return files
