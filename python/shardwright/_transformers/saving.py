"""Gives a save the rules that turn a model's state dict into what save_pretrained() writes."""

from collections import defaultdict
from typing import Any

import torch

from .. import _core
from .._errors import UsageError
from .._models.state_dicts import state_dict_of
from .._models.wrappers import BareNames
from . import adapters, library
from .listing import Listed, is_block_scale, read_listing
from .rules import ORIGIN, Patterns, as_yaml, rules_of
from .skeleton import Skeleton, tensors_of, unwrapped
from .steps import Step, Steps
from .symbols import Symbol, Untranslatable, symbol_for


def adapter_of(stages: list[Any], path: str) -> tuple[dict[str, Any], dict[str, str]] | None:
    """If the model has a PEFT adapter: its tensors under their saved names, and its other files."""
    if not adapters.has_adapter(unwrapped(stages[0])):
        return None
    bare = BareNames(stages)
    state = {bare.of_key(key): value for key, value in state_dict_of(stages, "")[0].items()}
    tensors: dict[str, Any] = {}
    for stage in stages:
        keys, files = adapters.export(Skeleton(stage).model, path)
        tensors |= {name: state[key] for name, key in keys.items()}
    return tensors, files


def keep_names(rows: Any) -> _core.Policy:
    """For an adapter, whose tensors have their saved names already."""
    return _core.Policy()


def policy_for(model: Any, path: str, rows: Any) -> _core.Policy:
    """`rows` lists the union of the ranks' states, of which `model` may be only one stage."""
    listing = read_listing(rows)
    skeleton = Skeleton(model).model
    _refuse_parted(skeleton, listing, path)
    _refuse_resized(skeleton, path)
    dropped = _left_out(skeleton, listing)
    state = {
        name: symbol_for(name, listed.shape, getattr(torch, listed.dtype, None))
        for name, listed in listing.items()
        if name not in dropped and not is_block_scale(name, listing)
    }
    try:
        saved = library.as_saved(skeleton, dict(state))
        if made := [name for name, one in saved.items() if not isinstance(one, Symbol)]:
            raise Untranslatable(f"{made[0]!r} is not made of the model's tensors")
        steps = Steps({name: one for name, one in saved.items() if one.source != name}, listing)
        kept = {one.source for name, one in saved.items() if one.source == name}
        dropped |= state.keys() - steps.used - kept
        patterns = Patterns(steps.names)
        stages = [[Step("drop", {}, [name]) for name in sorted(dropped)], *steps.stages]
        text = as_yaml([rule for stage in stages for rule in rules_of(stage, patterns)])
    except Exception as error:  # It is Transformers' code, or a user's.
        subject = getattr(error, "subject", None) or type(skeleton).__name__
        raise UsageError(
            f"{path}: what save_pretrained() does to {subject!r} cannot be translated into rules: "
            f"{error}. With whole_snapshot=True, the tensors are written as they are in memory"
        ) from error
    return _core.Policy.parse(text, ORIGIN)


def _refuse_parted(model: Any, listing: dict[str, Listed], path: str) -> None:
    """A tensor subclass, such as a quantised weight, is saved as its parts, under its own name."""
    if parents := {name.rpartition(".")[0] for name in listing} & tensors_of(model).keys():
        raise UsageError(
            f"{path}: {min(parents)!r} is a tensor subclass, whose parts from_pretrained() would "
            "not find. Use save_pretrained(), or choose another format, which holds it as it is"
        )


def _refuse_resized(model: Any, path: str) -> None:
    """A load's `resize` changes a weight, and neither its module nor the configuration."""
    for name, module in model.named_modules():
        if type(module) is torch.nn.Embedding and len(module.weight) != module.num_embeddings:
            raise UsageError(
                f"{path}: {name!r} has {len(module.weight)} rows, and was built with "
                f"{module.num_embeddings}, so from_pretrained() would refuse it. Load first, and "
                "call resize_token_embeddings() afterwards"
            )


def _left_out(model: Any, listing: dict[str, Listed]) -> set[str]:
    """What the class never saves, and all but one of the names of a tensor that it ties."""
    names = library.unsaved_keys(model).intersection(listing)
    tied = defaultdict(list)
    for name in sorted(listing.keys() - names):
        tied[listing[name].identity].append(name)
    is_copy = library.is_tied_copy(model)
    for group in (group for group in tied.values() if len(group) > 1):
        names.update([name for name in group if is_copy(name)][: len(group) - 1])
    return names
