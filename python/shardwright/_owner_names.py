"""What from_pretrained() and get_model_state_dict() expect of a live model's checkpoint."""

import copy
import sys
from typing import Any

import torch

from ._errors import UsageError

# The children under which only wrappers keep a module.
_WRAPPED = frozenset(
    {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_dmp_wrapped_module"}
)
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class BareNames:
    """A model's names without its wrappers. A real child that is called `module` keeps its name."""

    def __init__(self, stages: list[Any]) -> None:
        self.has_wrappers = False
        # The paths of the modules that data parallelism wraps, without the other wrappers.
        self._parallel: set[tuple[str, ...]] = set()
        for stage in stages:
            for path, module in stage.named_modules(remove_duplicate=False):
                if isinstance(module, _PARALLEL):
                    self._parallel.add((*_components(path), "module"))
                    self.has_wrappers = True
                elif path.rpartition(".")[2] in _WRAPPED:
                    self.has_wrappers = True

    def of_path(self, path: str) -> str:
        parts = _components(path)
        return ".".join(
            part
            for i, part in enumerate(parts)
            if part != "module" or parts[: i + 1] not in self._parallel
        )

    def of_key(self, key: Any) -> Any:
        if not isinstance(key, str):
            return key
        path, _, last = key.rpartition(".")
        bare = self.of_path(path)
        return f"{bare}.{last}" if bare else last


def _components(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.split(".") if part not in _WRAPPED) if path else ()


def assets_of(
    models: list[tuple[str, list[Any]]], keys: set[str], path: str, has_assets: bool
) -> dict[str, str]:
    """The configuration files of the Transformers model that is the whole state, if one is.

    `keys` are the state's own. Refuses a model whose weights from_pretrained() would not find.
    """
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for name, stages in models:
        _refuse_adapters(stages, path)
        bare = BareNames(stages)
        found = ((p, m) for s in stages for p, m in s.named_modules() if isinstance(m, pretrained))
        place, model = next(found, ("", None))
        if model is None:
            continue
        place = bare.of_path(place)
        if not name and not place:
            return _config_files(model)
        # A module of the user's own may hold one, and have a configuration of its own or none.
        if name or (has_assets and not _finds_weights(model, keys)):
            where = ".".join(filter(None, (name, place)))
            raise UsageError(
                f"{path}: the {type(model).__name__} lies under {where!r}, so from_pretrained() "
                "would not find its weights, and would make them random. Save that model itself, "
                "or write everything with whole_snapshot=True"
            )
    return {}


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
                "not find the weights. Save what merge_and_unload() gives, or the adapters alone "
                "with save_pretrained(); any other format holds the model as it is"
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
