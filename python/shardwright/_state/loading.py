"""The steps that every load takes around the engine's work."""

import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from .. import _core
from .._collector import collector_paused
from .._errors import MismatchError, add_note
from .._optimizers.schedules import NewRates, find_new_rates
from .._ranks.groups import Call
from .._reports import LoadReport, log_warnings
from .._tensors import tensors_for
from .._values.decoder import Decoder
from .._values.foreign import Builder
from .._values.trees import is_under
from .merger import Merger
from .target import TargetEncoder


@collector_paused()
def load_into(
    call: Call, target: Any, device: Any, allow: Iterable[Any], load: Callable[..., Any]
) -> tuple[LoadReport | None, int | None]:
    """Collective. Loads into `target`, and returns the report and the step, where there are any.

    1. The target is described as a wire. Each model in it gets a loader, and memory if it has none.
    2. `load(wire, tensors, check, translator)` runs the engine. That applies the policy and any
       rules that `translator` adds, matches the names, calls `check` while the target is still
       unchanged, and then fills the tensors. It returns the loaded wire, the report and the step;
       there is no report if a run had nothing to resume from.
    3. The other values are put in their places, and objects are handed their states.
    """
    tensors = tensors_for(call, is_target=True)
    builder = Builder(allow)
    loaders: list[Any] = []
    tied: dict[int, list[tuple[str, str]]] = {}
    new_rates: list[NewRates] = []
    translator = _new_translator()

    def loader_for(name: str, stages: list[Any], keys: list[list[str]]) -> _core.Handle:
        from .._models.loader import ModuleLoader

        loaders.append(loader := ModuleLoader(name, stages, tensors, builder, tied))
        if translator is not None:
            translator.add(name, stages, itertools.chain(*keys), loader.materialised)
        return loader.handle(keys, device)

    def check(records: list[tuple[str, Any]], kept: list[str]) -> None:
        """Gets the saved foreign objects by name, and the names that the policy keeps."""
        merger.check(records)
        # The loader of a model that is kept as a whole never runs, and so cannot complain itself.
        for loader in loaders:
            if any(is_under(loader.name, top) for top in kept):
                loader.require_data(written=set())
        new_rates[:] = find_new_rates(encoder.objects, kept) if kept else []

    def finish() -> None:
        try:
            for loader in loaders:
                loader.finish()
            if translator is not None:
                translator.finish(report)
            merger.run(target, loaded)
            for rates in new_rates:
                rates.replay()
        except Exception as error:
            add_note(error, "The target is partly overwritten.")
            raise

    encoder = TargetEncoder(tensors, loader_for)
    merger = Merger(encoder, Decoder(builder, tensors.object_of))
    is_loaded = False
    try:
        wire = call.together("reading the target", lambda: encoder.encode_state(target))
        translate = translator if translator is not None and translator.models else None
        loaded, report, step = load(wire, tensors, check, translate)
        if report is not None:
            tensors.mark_changed()
            call.together("handing out the state", finish)
            is_loaded = True
            if translator is not None:
                report.warnings.extend(translator.warnings(report))
            log_warnings(report, call.rank)
    except MismatchError as error:
        for note in translator.advice_on(error) if translator is not None else ():
            add_note(error, note)
        raise
    finally:
        for loader in [] if is_loaded else loaders:
            loader.materialised.undo()
    return report, step


def with_implied_rules(
    call: Call, models: list[tuple[str, list[Any]]], path: str, policy: _core.Policy
) -> _core.Policy:
    """Collective. The policy by which a load into these models would read `path`, for a diff."""
    translator = _new_translator()

    def find_models() -> None:
        for name, stages in models if translator else ():
            translator.add(name, stages)

    def translate() -> _core.Policy:
        rows, format, folder = listed
        implied = translator(rows, "", format, folder, policy) if translator else None
        return policy.followed_by(implied[0]) if implied else policy

    call.together("reading the state", find_models)
    translates, is_bare = bool(translator and translator.models), "" in dict(models)
    listed = _core.list_tensors(call.core, path, policy, translates, is_bare)
    return policy if listed is None else call.together("applying the policy", translate)


def _new_translator() -> Any:
    """None unless Transformers has been imported, since no model can be one of its own then."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    from .._transformers.loading import Translator

    return Translator()
