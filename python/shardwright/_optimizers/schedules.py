"""Going on with new learning rates, when a policy keeps them and the schedulers are loaded."""

import copy
import warnings
from collections.abc import Iterable
from typing import Any

from .. import _torch_internals as internals
from .._errors import UsageError
from .._optional import is_instance
from .._values.trees import is_under
from .recognition import (
    RATES,
    innermost,
    is_optimizer,
    keeps_rate,
    members_of,
    nearest,
    optimizer_names,
)

# The settings of a parameter group that schedulers write.
_SCHEDULED = (*RATES, "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")


def _goes_by_steps(value: Any) -> bool:
    """Whether it is a scheduler whose rates depend on nothing but the number of steps."""
    module = "torch.optim.lr_scheduler"
    needs_metrics = is_instance(value, module, "ReduceLROnPlateau")
    return is_instance(value, module, "LRScheduler") and not needs_metrics


def _position(scheduler: Any) -> int:
    """How many steps a scheduler has taken."""
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return max(map(_position, getattr(scheduler, internals.INNER_SCHEDULERS, ())), default=0)


def _scheduled_settings(group: dict[str, Any]) -> dict[str, Any]:
    keys = (*_SCHEDULED, *(("momentum", "betas") if "max_momentum" in group else ()))
    return {key: copy.deepcopy(group[key]) for key in keys if key in group}


def _with_saved_items(own: Any, saved: Any, groups: list[int]) -> Any:
    """Changes a scheduler's state `own` to have the `saved` settings for some groups."""
    for key in own.keys() & saved.keys():
        if key == internals.INNER_SCHEDULERS:
            for pair in zip(own[key], saved[key], strict=False):
                _with_saved_items(*pair, groups)
        elif key.endswith(("_lr", "_lrs", "_momentums")) and isinstance(own[key], list):
            own[key] = [saved[key][i] if i in groups else item for i, item in enumerate(own[key])]
    return own


class NewRates:
    """An optimizer whose learning rates the policy keeps, while its schedulers are loaded.

    The kept rate is the one for step 0, and most schedulers compute each rate from the one before.
    So the schedulers stay as they were built, and are stepped to where the saved ones were.
    """

    def __init__(self, optimizer: Any, schedulers: list[Any], kept_groups: list[int]) -> None:
        self._optimizer = optimizer
        self._schedulers = schedulers
        self._kept_groups = kept_groups
        self._settings = [_scheduled_settings(group) for group in optimizer.param_groups]
        shared = {id(s.optimizer): s.optimizer for s in schedulers}
        self._states = copy.deepcopy([s.state_dict() for s in schedulers], shared)

    def replay(self) -> None:
        """Steps the schedulers to where the saved ones were. The saved state must be installed."""
        groups = self._optimizer.param_groups
        # The groups that got a saved rate, and so must end with their saved settings.
        loaded = {
            i: _scheduled_settings(group)
            for i, group in enumerate(groups)
            if i not in self._kept_groups
            or not any(group.get(key) == self._settings[i].get(key) for key in RATES)
        }
        if len(loaded) == len(groups):
            return
        goals = [_position(scheduler) for scheduler in self._schedulers]
        saved_states = [dict(scheduler.state_dict()) for scheduler in self._schedulers]
        # Back to step 0, as the caller built them, and from there forward to the saved step.
        for scheduler, state in zip(self._schedulers, self._states, strict=True):
            scheduler.load_state_dict(state)
        for group, settings in zip(groups, self._settings, strict=True):
            group.update(settings)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has not taken these steps.
            for step in range(max(goals)):
                for scheduler, goal in zip(self._schedulers, goals, strict=True):
                    if step < goal:
                        scheduler.step()
        for i, settings in loaded.items():
            groups[i].update(settings)
        for scheduler, saved in zip(self._schedulers, saved_states, strict=True) if loaded else ():
            scheduler.load_state_dict(_with_saved_items(scheduler.state_dict(), saved, [*loaded]))


def _outermost_schedulers(objects: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """The schedulers that the objects are or hold, but not those inside another scheduler."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in objects:
        if not is_optimizer(value):
            for scheduler in [value] if _goes_by_steps(value) else nearest(value, _goes_by_steps):
                found.setdefault(id(scheduler), (name, scheduler))
    inner = {id(member) for _, scheduler in found.values() for member in members_of(scheduler)}
    return [pair for key, pair in found.items() if key not in inner]


def find_new_rates(objects: list[tuple[str, Any]], kept: list[str]) -> list[NewRates]:
    """Finds the optimizers whose rates are `kept`. It must be called before the target changes.

    `objects` are the target's optimizers and stateful objects, with their names.
    """
    names = optimizer_names(objects)
    by_optimizer: dict[int, list[tuple[str, Any]]] = {}
    for name, scheduler in _outermost_schedulers(objects):
        if not any(is_under(name, top) for top in kept):
            key = id(innermost(scheduler.optimizer))
            by_optimizer.setdefault(key, []).append((name, scheduler))
    found = []
    for key, named in by_optimizer.items():
        schedulers = [scheduler for _, scheduler in named]
        optimizer = innermost(schedulers[0].optimizer)
        given = [rate for s in schedulers for rate in internals.last_rates(s)]
        # A rate that the schedulers did not give was set by hand, and is kept as it is.
        groups = [
            i
            for i, group in enumerate(optimizer.param_groups)
            if keeps_rate(kept, names.get(key), i) and group["lr"] in given
        ]
        for name, scheduler in named if groups else ():
            if _position(scheduler) > 0:
                raise UsageError(
                    f"{name!r} has been stepped, so the kept learning rates cannot be brought to "
                    "the saved step; load into a new scheduler, or name it under `keep` too"
                )
        if groups:
            found.append(NewRates(optimizer, schedulers, groups))
    return found
