"""Works out how a file's tensors become those of one Transformers model.

All names here are relative to that model, and have no wrappers.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import MismatchError
from . import adapters, library
from .listing import Listed, is_block_scale
from .skeleton import tensors_of
from .symbols import Symbol, Untranslatable, symbol_for


@dataclass
class Reading:
    """One way to read a file.

    Attributes:
        made: What each tensor is made of, by its new name.
        strays: For each stored tensor that fits no key, what Transformers would call it.
        repeats: For each stored tensor whose key another has taken, that key. They must be equal.
        refusals: For each key that needs a conversion that has no rules, why.
        ties: For each key that the file has only under a tied name, that name.
        missing: The keys that the model's library does not expect in a file.
        ignored: The names that it does not expect in a model.
        heads: Names that belong to the head for another task.
    """

    made: dict[str, Symbol] = field(default_factory=dict)
    strays: dict[str, str] = field(default_factory=dict)
    repeats: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)
    heads: set[str] = field(default_factory=set)


def read_adapter(
    model: Any, keys: Collection[str], stored: Mapping[str, Listed], folder: str
) -> Reading | None:
    """For the skeleton of a model with an adapter. None unless the file has an adapter's names."""
    if stored.keys() <= set(keys):
        return _read_adapters_own_keys(model, keys, stored)
    reading, has_any = Reading(), False
    wanted: set[str | None] = set()
    for adapter, start in adapters.places_of(model, stored, folder).items():
        saved = adapters.saved_names(model, adapter, with_embeddings=False)
        wanted.update(saved.values())
        own = {n: n.removeprefix(start) for n in stored if n.startswith(start)}
        if not any(short in saved and name not in keys for name, short in own.items()):
            continue
        has_any = True
        if computed := [name for name, key in saved.items() if key is None]:
            raise MismatchError(
                f"PEFT computes {computed[0]!r} as it saves and loads, which no rule can do; use "
                "its own load_adapter()"
            )
        adapters.require_same_meaning(model, adapter, f"{folder}/{adapter}" if start else folder)
        for name, short in own.items():
            key = saved.get(short) or (short if short in keys else adapters.without_prefix(short))
            if key in keys and key not in reading.made:
                reading.made[key] = symbol_for(name, stored[name].shape, None)
            elif key in keys and start + short != reading.made[key].source:
                reading.repeats[name] = key  # Each adapter's file may have the embeddings.
    reading.missing = set(keys).difference(wanted, reading.made)
    reading.ignored = set(reading.repeats)
    return reading if has_any else None


def _read_adapters_own_keys(
    model: Any, keys: Collection[str], stored: Mapping[str, Listed]
) -> Reading | None:
    """A state dict from which the frozen base has been left out, as Trainer's plug-in saves it."""
    tensors = tensors_of(model)
    adapted = adapters.keys_saved_by_peft(model, with_embeddings=False)
    frozen = {
        key
        for key in tensors.keys() - adapters.keys_saved_by_peft(model, with_embeddings=True)
        if isinstance(tensors[key], torch.nn.Parameter) and not tensors[key].requires_grad
    }
    if not adapted or not adapted <= stored.keys() or not frozen.isdisjoint(stored):
        return None
    absent = set(keys) - stored.keys()
    return Reading(missing={k for k in absent if k in tensors and not tensors[k].requires_grad})


class WeightsReader:
    """Reads as from_pretrained() does. `stages` are the skeletons of one model's stages."""

    def __init__(self, stages: list[Any], keys: Collection[str], stored: Mapping[str, Listed]):
        self._model, self._keys, self._stored = stages[0], keys, stored
        self._stages = [(stage, tensors_of(stage)) for stage in stages]
        self._tensors = {key: one for _, tensors in self._stages for key, one in tensors.items()}
        self._library = library.Reader(self._model, keys)
        self._names = self._library.in_order(n for n in stored if not is_block_scale(n, stored))

    def read(self, is_model_folder: bool) -> Reading:
        """A file may also hold a state dict as it is, which Transformers' rules could garble.

        So both readings are tried, and the one that fills more of the model is taken. If that does
        not decide, only a model's folder is taken to be converted.
        """
        plain, converted = self._plain(), self._converted()
        lead = self._filled(converted) - self._filled(plain)
        reading = converted if lead > 0 or (lead == 0 and is_model_folder) else plain
        # A key is no name to leave a second copy under.
        if not reading.repeats.keys().isdisjoint(self._keys):
            reading = plain
        if reading.refusals:
            more = len(reading.refusals) - 1
            raise MismatchError(
                next(iter(reading.refusals.values()))
                + (f". The same goes for {more} more" if more else "")
                + ". Load it with from_pretrained(), and save the model in another format"
            )
        self._tie(reading)
        self._excuse(reading, is_model_folder)
        return reading

    def heads_without_data(self, reading: Reading) -> set[str]:
        """The keys outside the base model, or of its pooler, that a reading does not fill."""
        start = f"{self._model.base_model_prefix}."
        if self._model.base_model is self._model:
            return set()
        absent = set(self._keys).difference(reading.made, reading.ties)
        return {k for k in absent if not k.startswith(start) or k.startswith(f"{start}pooler.")}

    def _symbol(self, name: str, key: str) -> Symbol:
        """Transformers gives each tensor the model's dtype first, as a load does in the end."""
        listed = self._stored[name]
        own = getattr(self._tensors.get(key), "dtype", None)
        return symbol_for(name, listed.shape, own or getattr(torch, listed.dtype, None))

    def _fits(self, key: str, shape: Any) -> bool:
        return key in self._keys and getattr(self._tensors.get(key), "shape", shape) == shape

    def _filled(self, reading: Reading) -> int:
        fitting = sum(self._fits(key, symbol.shape) for key, symbol in reading.made.items())
        return fitting + len(reading.refusals)

    def _place(self, reading: Reading, name: str, key: str) -> None:
        """Of several tensors for one key, the one that is called so gets it, or else the first."""
        if key not in self._keys:
            reading.strays[name] = key
        elif key in reading.made and name != key:
            reading.repeats[name] = key
        else:
            if key in reading.made:
                reading.repeats[str(reading.made[key].source)] = key
            reading.made[key] = self._symbol(name, key)

    def _plain(self) -> Reading:
        reading = Reading()
        for name in self._names:
            self._place(
                reading, name, name if name in self._keys else self._library.with_prefix(name)
            )
        return reading

    def _converted(self) -> Reading:
        reading = Reading()
        groups = defaultdict(list)
        for name in self._names:
            listed = self._stored[name]
            # What the user's rules have made to fit is left as it is.
            is_settled = listed.is_made_by_policy and self._fits(name, listed.shape)
            key, pattern = (name, None) if is_settled else self._library.rename(name)
            if pattern is None:
                self._place(reading, name, key)
            else:
                groups[key].append((pattern, self._symbol(name, key)))
        # Tensors that this rank's stage of a pipeline lacks are converted too, since the ranks
        # must agree on what they are to see that one of them takes each.
        _, ignored = library.ignored(self._model, set(), groups.keys() - self._keys)
        for key, parts in groups.items():
            if key in ignored or not self._convert(reading, key, parts):
                reading.strays.update((str(symbol.source), key) for _, symbol in parts)
        return reading

    def _convert(self, reading: Reading, key: str, parts: list[tuple[str, Symbol]]) -> bool:
        stage = next((stage for stage, tensors in self._stages if key in tensors), self._model)
        try:
            made = self._library.convert(stage, key, parts)
            if not all(isinstance(one, Symbol) for one in made.values()):
                raise Untranslatable("it makes a tensor that is not in the file")
        except Exception as error:  # It is Transformers' code, or a user's.
            if key in self._keys:
                reading.refusals[key] = (
                    f"Transformers makes {key!r} from {parts[0][1].source!r} with "
                    f"{self._library.operations_of(parts[0][0])}, which cannot be translated into "
                    f"rules: {error}"
                )
            return False
        if not reading.made.keys().isdisjoint(made):
            return False
        reading.made |= made
        return True

    def _tie(self, reading: Reading) -> None:
        """A tie is declared, or shown by the tensors. to_empty() and pipelines undo the second."""
        groups: defaultdict[int | str, list[str]] = defaultdict(list)
        for key, tensor in self._tensors.items():
            groups[id(tensor)].append(key)
        for copy, source in library.declared_ties(self._model).items():
            groups[source] += [source, copy]
        present = {key: key for key in reading.made}
        for name, key in reading.strays.items():
            present.setdefault(key, name)
            present.setdefault(f"{self._model.base_model_prefix}.{key}", name)
        for group in groups.values():
            if source := next((present[key] for key in group if key in present), ""):
                for key in group:
                    if key in self._keys and key not in reading.made:
                        reading.ties.setdefault(key, source)

    def _excuse(self, reading: Reading, is_model_folder: bool) -> None:
        """Finds the differences that are none to Transformers."""
        filled = reading.made.keys() | reading.ties.keys()
        absent = {k for k in self._keys if k not in filled and not is_block_scale(k, filled)}
        called = reading.strays | {key: key for key in reading.made if key not in self._keys}
        reading.missing, ignored = library.ignored(self._model, absent, set(called.values()))
        reading.ignored = {name for name, key in called.items() if key in ignored}
        reading.ignored |= reading.repeats.keys()
        reading.ignored |= {s for n in reading.ignored if (s := f"{n}_scale_inv") in self._stored}
        start = f"{self._model.base_model_prefix}."
        if is_model_folder and any(name.startswith(start) for name in self._names):
            others = reading.strays.keys() - reading.ignored
            reading.heads = {n for n in others if self._is_of_another_head(n, called[n], start)}

    def _is_of_another_head(self, name: str, key: str, start: str) -> bool:
        """Whether it is in a module that the model lacks, and that is no part of the base model.

        The pooler lies in the base model, but the classes for some tasks build that without one.
        """
        if key.startswith(f"{start}pooler."):
            return getattr(self._model.base_model, "pooler", True) is None
        if name.startswith(start) or key.startswith(start):
            return False
        # Without its prefix, a name may still be one of the base model's, such as a further layer.
        top, owner = key.partition(".")[0], key.rpartition(".")[0]
        if hasattr(self._model.base_model, top):
            return False
        # Nor is a further layer of a head that the model has.
        if hasattr(self._model, top) and any(map(str.isdigit, owner.split("."))):
            return False
        return bool(owner) and not any(k.startswith(f"{owner}.") for k in self._keys)
