"""Transformers' private names, and how its versions differ. No other file spells them.

Version 5 describes its conversions as objects. Version 4 only renames. Every `model` here is a
skeleton's, since Transformers goes by a model's class and by the paths of its modules.
"""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from .symbols import Symbol

# On a module or a tensor, this keeps the initialiser away.
INITIALISED = "_is_hf_initialized"


def model_class() -> Any:
    """PreTrainedModel, or None if nothing has imported it. Then there can be no such model."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def _conversions() -> Any:
    return sys.modules.get("transformers.core_model_loading")


class Reader:
    """What from_pretrained() makes of the tensors of one file. `keys` are the model's."""

    def __init__(self, model: Any, keys: Collection[str]) -> None:
        self._model, self._keys, self._core = model, keys, _conversions()
        if self._core is None:
            return
        from transformers.conversion_mapping import get_model_conversion_mapping

        mapping = get_model_conversion_mapping(model)
        self._renamings = [one for one in mapping if isinstance(one, self._core.WeightRenaming)]
        self._converters = [one for one in mapping if isinstance(one, self._core.WeightConverter)]
        self._converter_of = {p: one for one in self._converters for p in one.source_patterns}

    def in_order(self, names: Iterable[str]) -> list[str]:
        """The order in which parts are put together, and in which names must be renamed."""
        return sorted(names, key=self._core.dot_natural_key if self._core else None)

    def with_prefix(self, name: str) -> str:
        """Adds or removes the prefix of the base model, where that gives one of the keys."""
        start = f"{self._model.base_model_prefix}."
        if name.startswith(start) and name.removeprefix(start) in self._keys:
            return name.removeprefix(start)
        return start + name if start + name in self._keys else name

    def rename(self, name: str) -> tuple[str, str | None]:
        """The new name, and if a converter makes the tensor, the pattern by which it is found."""
        if self._core is None:
            renamed, pattern = self._model._fix_state_dict_key_on_load(name)[0], None
            renamed = _substitute(renamed, self._model._checkpoint_conversion_mapping)
        else:
            renamed, pattern = self._core.rename_source_key(name, self._renamings, self._converters)
        renamed = self.with_prefix(renamed)
        return (
            (name, None) if renamed not in self._keys and name in self._keys else (renamed, pattern)
        )

    def convert(self, model: Any, renamed: str, parts: list[tuple[str, Symbol]]) -> dict[str, Any]:
        """Runs a converter. `parts` has the tensors that got one name, each with its pattern.

        `model` is the stage that has that name, in which a converter may look up shapes.
        """
        converter = copy.copy(self._converter_of[parts[0][0]])
        converter.collected_tensors, converter.layer_targets = defaultdict(list), defaultdict(set)
        for pattern, symbol in parts:
            converter.add_tensor(renamed, symbol.source, pattern, symbol)
        made = converter.convert(renamed, model=model, config=model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}

    def operations_of(self, pattern: str) -> str:
        return ", ".join(type(one).__name__ for one in self._converter_of[pattern].operations)


def _substitute(name: str, mapping: Mapping[str, str]) -> str:
    for pattern, replacement in mapping.items():
        renamed, count = re.subn(pattern, replacement, name)
        if count:
            return renamed
    return name


def as_saved(model: Any, state: dict[str, Symbol]) -> dict[str, Symbol]:
    """What save_pretrained() makes of a state dict from which the tied names are gone."""
    if (core := _conversions()) is not None:
        return dict(core.revert_weight_conversion(model, state))
    families = getattr(sys.modules["transformers.modeling_utils"], "VLMS", ())
    back = {}
    if any(name in kind.__name__.lower() for kind in type(model).__mro__ for name in families):
        for old, new in model._checkpoint_conversion_mapping.items():
            back[new] = re.sub(r"\(.*\)", "", old.lstrip("^"))
    renamed = {_substitute(name, back): symbol for name, symbol in state.items()}
    return dict(model._fix_state_dict_keys_on_save(renamed))


def is_tied_copy(model: Any) -> Callable[[str], bool]:
    """Tells the names that save_pretrained() leaves out if their tensor has another."""
    patterns = sys.modules["transformers.modeling_utils"]._get_tied_weight_keys(model)
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def declared_ties(model: Any) -> dict[str, str]:
    """For each name that the configuration ties to another, that other."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def unsaved_keys(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def ignored(model: Any, missing: set[str], unexpected: set[str]) -> tuple[set[str], set[str]]:
    """Those of the missing and of the unexpected names that from_pretrained() passes over."""
    if _conversions() is None:
        # It also passes over the buffers that were persistent when the file was saved.
        buffers = {name for name, _ in model.named_buffers()}
        buffers |= {name.removeprefix(f"{model.base_model_prefix}.") for name in buffers}
        left = model._adjust_missing_and_unexpected_keys([*missing], [*unexpected - buffers], False)
    else:
        lists = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        model._adjust_missing_and_unexpected_keys(lists)
        left = lists.missing_keys, lists.unexpected_keys
    return missing.difference(left[0]), unexpected.difference(left[1])


def has_adapters(model: Any) -> bool:
    """Whether add_adapter() or load_adapter() has put PEFT's layers into the model itself."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))
