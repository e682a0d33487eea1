"""Gives a load the rules that the Transformers and PEFT models in its target imply."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _core
from .. import _torch_internals as internals
from .._errors import Error, MismatchError
from .._models.state_dicts import state_dict_of
from .._models.wrappers import BareNames
from .._reports import LoadReport
from .._tensors.subclasses import has_parts
from .._values.trees import is_under, join
from . import adapters, finishing, library
from .initialiser import initial_values, unsaved_members
from .listing import Listed, read_listing
from .reading import Reading, WeightsReader, read_adapter
from .rules import ORIGIN, Patterns, as_yaml, rules_of
from .skeleton import Skeleton, outermost, tensors_of
from .steps import Step, Steps
from .symbols import Symbol, Untranslatable

# The formats that hold a state dict as it is in memory. Transformers writes none of them.
_STATE_FORMATS = ("hdf5", "h5", "dcp", "torch-sharded")


@dataclass
class _Model:
    """A Transformers or PEFT model, at `path` inside the target's model called `name`.

    `keys` has the keys of its state dict without wrappers, each with its key in the outer model.
    """

    name: str
    path: str
    stages: list[Any]
    keys: dict[str, str]
    materialised: Any
    # Each Transformers model in it, with the buffers that to_empty() may have left with garbage.
    unsure_buffers: list[Any]


class Translator:
    """Collects the models of one target. The engine calls it with the checkpoint's tensors."""

    def __init__(self) -> None:
        self.models: list[_Model] = []
        # By the last checkpoint's names: other tasks' heads, and weights that stay untrained.
        self._heads: set[str] = set()
        self._untrained: list[str] = []
        # The models that it fills, each with its folder if that is a model's.
        self._filled: list[tuple[_Model, str]] = []
        self._renewed: list[str] = []
        self._users = _core.Policy()

    def add(
        self,
        name: str,
        stages: list[Any],
        keys: Iterable[str] | None = None,
        materialised: Any = None,
    ) -> None:
        """Notes a model of the target, whose state dict has `keys`.

        With `materialised`, this also makes the model's unsaved buffers on the meta device.
        """
        found = defaultdict(list)
        kinds = tuple(filter(None, (library.model_class(), adapters.model_class())))
        for stage in stages:
            for path, model in outermost(stage, kinds):
                found[path].append(model)
        if not found:
            return
        keys = state_dict_of(stages, name)[0] if keys is None else keys
        bare = BareNames(stages)
        by_bare = {bare.of_key(key) if bare.has_wrappers else key: key for key in keys}
        for path, models in found.items():
            unsure = [
                (inner, finishing.buffers_from_to_empty(inner))
                for model in (models if materialised is not None else ())
                for _, inner in outermost(model, library.model_class() or ())
            ]
            below = _below(by_bare, path)
            self.models.append(_Model(name, path, models, below, materialised, unsure))
        for stage in stages if materialised is not None else ():
            for _, model in outermost(stage, library.model_class() or ()):
                values = initial_values(model, [*dict.fromkeys(unsaved_members(model))])
                for member, value in values.items():
                    materialised.provide(getattr(*member), value)

    def __call__(self, rows: Any, part: str, format: str, folder: str, users: _core.Policy) -> Any:
        """The policy and whether optimizers follow it, or None if the names need no rules.

        The load fills only what lies under `part`, and its names start from there. `users` is the
        policy that has been applied.
        """
        self._users = users
        text, moves_optimizers = self.translate(read_listing(rows), part, format, folder)
        return (_core.Policy.parse(text, ORIGIN), moves_optimizers) if text else None

    def translate(
        self, listing: dict[str, Listed], part: str, format: str, folder: str, drops: bool = False
    ) -> tuple[str, bool]:
        """The same as text, which is empty for no rules. It may drop what it would ignore."""
        self._heads, self._untrained, self._filled = set(), [], []
        results: dict[str, Symbol] = {}
        ties: list[Step] = []
        missing: list[str] = []
        ignored: list[str] = []
        all_keys: list[str] = []
        moves_optimizers = False
        for model in self.models:
            if not is_under(model.name, part):
                continue
            outer = model.name[len(part) :].lstrip(".")
            top = ".".join(filter(None, (outer, model.path)))
            all_keys += [join(outer, key) for key in model.keys.values()]
            full = _stored_under(listing, top, model.keys)
            if not full:
                continue
            is_model_folder = _is_model_folder(format, folder)
            self._filled.append((model, folder if is_model_folder else ""))
            stored = {name: listing[full[name]] for name in full}
            reading = self._read(model, outer, stored, format, folder, is_model_folder)
            if reading is None:
                continue
            final = {}
            for key, symbol in reading.made.items():
                is_unchanged = symbol.source == key
                final[key] = full[key] if is_unchanged else join(top, key)
                if not is_unchanged:
                    results[final[key]] = symbol
            sources = _name_fully(reading.made.values(), full)
            final = full | final
            ties += [Step("tie", {}, [final[s]], [join(top, k)]) for k, s in reading.ties.items()]
            ties += [Step("tie", {}, [final[k]], [full[n]]) for n, k in reading.repeats.items()]
            missing += [join(outer, model.keys[key]) for key in sorted(reading.missing)]
            ignored += [final[name] for name in sorted(reading.ignored | reading.heads)]
            self._heads.update(final[name] for name in reading.heads)
            gone = {join(model.path, name) for name in sources if name not in model.keys}
            moves_optimizers |= not gone.isdisjoint(_optimized_names(listing))
        if not (results or ties or missing or ignored):
            return "", False
        try:
            steps = Steps(results, listing)
            patterns = Patterns(steps.names)
            stages = [*steps.stages, ties]
            if drops:
                stages, ignored = [*stages, [Step("drop", {}, [name]) for name in ignored]], []
            text = as_yaml(
                [rule for stage in stages for rule in rules_of(stage, patterns)],
                missing=self._patterns_for(missing, all_keys),
                unexpected=patterns.covering(ignored),
            )
        except Untranslatable as error:
            raise MismatchError(f"{ORIGIN} cannot be translated into rules: {error}") from None
        return text, moves_optimizers

    def _patterns_for(self, missing: list[str], keys: list[str]) -> list[str]:
        """A tensor subclass, such as a quantised weight, is missing part by part."""
        if not missing:
            return []
        patterns = Patterns(keys).covering(missing)
        stages = (stage for model in self.models for stage in model.stages)
        if any(has_parts(parameter) for stage in stages for parameter in stage.parameters()):
            patterns += [f"{pattern}.*" for pattern in patterns]
        return patterns

    def _read(
        self,
        model: _Model,
        outer: str,
        stored: dict[str, Listed],
        format: str,
        folder: str,
        is_model_folder: bool,
    ) -> Reading | None:
        is_exact = stored.keys() == model.keys.keys()
        if is_exact and format in _STATE_FORMATS:
            return None
        # A training snapshot's key "model" is no prefix of a base model. The load advises a select.
        if any(name.startswith("optim") for name in stored.keys() - model.keys.keys()):
            return None
        if is_exact and not is_model_folder and _have_same_shapes(model, stored):
            return None
        skeletons = [Skeleton(stage) for stage in model.stages]
        first = skeletons[0].model
        if adapters.has_adapter(first):
            adapter = read_adapter(first, model.keys.keys(), stored, folder)
            absent = adapter.missing if adapter is not None else ()
            tensors = tensors_of(first).items()
            self._untrained += [key for key, one in tensors if key in absent and one.requires_grad]
            return adapter
        reader = WeightsReader([one.model for one in skeletons], model.keys.keys(), stored)
        reading = reader.read(is_model_folder)
        new_heads = {
            key
            for key in reader.heads_without_data(reading)
            if self._users.allows_missing(join(outer, model.keys[key]))
        }
        for stage, skeleton in zip(model.stages, skeletons, strict=True):
            self._initialise(model, stage, skeleton, reading.missing | new_heads)
        return reading

    def _initialise(self, model: _Model, stage: Any, skeleton: Skeleton, keys: set[str]) -> None:
        """Makes those of the tensors that a file may lack that were on the meta device."""
        if not keys or model.materialised is None:
            return
        real = {copy: module for module, copy in skeleton.copies.items()}
        members = []
        for key in sorted(keys & tensors_of(skeleton.model).keys()):
            path, _, last = key.rpartition(".")
            module = real[skeleton.model.get_submodule(path)]
            if model.materialised.needs_data(getattr(module, last)):
                members.append((module, last))
            if getattr(module, last).requires_grad:
                self._untrained.append(key)
        for (module, last), value in initial_values(stage, members).items():
            model.materialised.fill(getattr(module, last), value)

    def finish(self, report: LoadReport) -> None:
        """Called once the weights are in place."""
        for model, folder in self._filled:
            for inner, buffers in model.unsure_buffers:
                self._renewed += finishing.initialise_buffers(inner, buffers)
            for stage in model.stages if report.dequantized else ():
                finishing.forget_quantization(stage)
            for stage in model.stages if folder else ():
                if not adapters.has_adapter(stage):
                    finishing.take_generation_config(stage, folder)

    def advice_on(self, error: MismatchError) -> Iterator[str]:
        """Some classes tie their head whatever the configuration says, until a file unties it."""
        for _, folder in self._filled if "are one tensor in the target" in str(error) else ():
            if folder and not finishing.settings_in(f"{folder}/config.json").get(
                "tie_word_embeddings", True
            ):
                yield (
                    "This model's config.json unties them, so drop neither. Give the head a weight "
                    "of its own before you shard the model or make its optimizer: "
                    "head = model.get_output_embeddings(); "
                    "head.weight = torch.nn.Parameter(torch.empty_like(head.weight))"
                )

    def warnings(self, report: LoadReport) -> Iterator[str]:
        """What from_pretrained() would also have gone on with, and may surprise."""
        if heads := sorted(self._heads.intersection(report.unexpected)):
            yield f"the model has no place for a head that the checkpoint has: {_some(heads)}"
        if self._untrained:
            yield f"trainable, but not in the checkpoint: {_some(self._untrained)}"
        if self._renewed:
            yield f"left without data by to_empty(), and so initialised: {_some(self._renewed)}"


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _below(by_name: Mapping[str, str], path: str) -> dict[str, str]:
    start = f"{path}." if path else ""
    return {name[len(start) :]: one for name, one in by_name.items() if name.startswith(start)}


def _without_wrappers(name: str, keeps_module: bool = False) -> str:
    if "module" not in name and internals.COMPILED_CHILD not in name:
        return name
    parts = name.split(".")
    wrappers = (
        internals.WRAPPED_CHILDREN if keeps_module else {"module", *internals.WRAPPED_CHILDREN}
    )
    return ".".join([*(part for part in parts[:-1] if part not in wrappers), parts[-1]])


def _stored_under(listing: Iterable[str], top: str, keys: Iterable[str]) -> dict[str, str]:
    """The full names of the tensors under `top`, by their names from there without wrappers.

    It is empty if two differ only in wrappers, since nothing says which is the model's then.
    """
    keeps_module = any("module" in name.split(".") for name in (top, *keys) if "module" in name)
    names = list(listing)
    by_bare = {_without_wrappers(name, keeps_module): name for name in names}
    found = _below(by_bare, top)
    hidden = set(names).difference(by_bare.values())
    return {} if any(is_under(_without_wrappers(n, keeps_module), top) for n in hidden) else found


def _name_fully(results: Iterable[Symbol], full: Mapping[str, str]) -> list[str]:
    """Gives the stored tensors behind some results their full names, and returns the old ones."""
    names, seen, waiting = [], set(), list(results)
    while waiting:
        symbol = waiting.pop()
        if id(symbol.operation or symbol) in seen:
            continue
        seen.add(id(symbol.operation or symbol))
        if symbol.operation is not None:
            waiting += symbol.operation.inputs
        elif symbol.source is not None:
            names.append(symbol.source)
            symbol.source = full[symbol.source]
    return names


def _optimized_names(listing: Iterable[str]) -> Iterator[str]:
    """The names under which optimizers in the checkpoint may keep their parameters' state."""
    for name in listing:
        if ".state." in name:
            yield _without_wrappers(name.partition(".state.")[2].rpartition(".")[0])


def _is_model_folder(format: str, folder: str) -> bool:
    return format == "hf" or (format not in _STATE_FORMATS and _has_config(folder, format))


def _has_config(folder: str, format: str) -> bool:
    """A file of torch.save() that merely lies beside a model's files is no part of those."""
    names = ["config.json", *(["pytorch_model.bin"] if format.startswith("torch") else ())]
    try:
        return bool(folder) and all(_core.is_present(f"{folder}/{name}") for name in names)
    except Error:  # A server may allow the one file that was asked for, and no other.
        return False


def _have_same_shapes(model: _Model, stored: Mapping[str, Listed]) -> bool:
    bare = BareNames(model.stages)
    return all(
        getattr(stored.get(bare.of_key(key) if bare.has_wrappers else key), "shape", None)
        in (None, getattr(tensor, "shape", None))
        for stage in model.stages
        for key, tensor in tensors_of(stage).items()
    )
