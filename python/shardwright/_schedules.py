"""Learning-rate schedulers: which optimizers they drive, and going on with new rates."""

import copy
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from ._errors import UsageError
from ._optimizers import innermost, is_optimizer

_MOST_LINKS = 3
_LONGEST_LIST = 64
_RATES = ("lr", "initial_lr")
_SCHEDULED = (*_RATES, "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum")


def is_under(name: str, top: str) -> bool:
    return not top or name == top or name.startswith(f"{top}.")


def _members(value: Any) -> list[Any]:
    """An object's attributes, and what its short lists and dicts hold."""
    members: list[Any] = []
    for member in getattr(value, "__dict__", {}).values():
        if type(member) in (list, tuple, dict) and len(member) <= _LONGEST_LIST:
            members += member.values() if type(member) is dict else member
        else:
            members.append(member)
    return members


def _nearest(start: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """What `start` holds that is wanted, directly or else through the fewest wrappers."""
    level = [start]
    for _ in range(_MOST_LINKS):
        members = {id(member): member for value in level for member in _members(value)}.values()
        if found := [member for member in members if is_wanted(member)]:
            return found
        level = [m for m in members if hasattr(type(m), "step") and not is_optimizer(m)]
    return []


def optimizers_of(holder: Any) -> list[Any]:
    return [innermost(optimizer) for optimizer in _nearest(holder, is_optimizer)]


def _goes_by_steps(value: Any) -> bool:
    """Whether it is a scheduler whose rates depend on nothing but the number of steps."""
    module = sys.modules.get("torch.optim.lr_scheduler")
    return (
        module is not None
        and isinstance(value, module.LRScheduler)
        and not isinstance(value, module.ReduceLROnPlateau)
    )


def _position(scheduler: Any) -> int:
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return max(map(_position, getattr(scheduler, "_schedulers", ())), default=0)


def _scheduled_settings(group: dict[str, Any]) -> dict[str, Any]:
    keys = (*_SCHEDULED, *(("momentum", "betas") if "max_momentum" in group else ()))
    return {key: copy.deepcopy(group[key]) for key in keys if key in group}


def _with_saved_items(own: Any, saved: Any, groups: list[int]) -> Any:
    """A scheduler's state, with the saved settings for some groups."""
    for key in own.keys() & saved.keys():
        if key == "_schedulers":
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

    def catch_up(self) -> None:
        """Once the saved state has been installed."""
        groups = self._optimizer.param_groups
        loaded = {
            i: _scheduled_settings(group)
            for i, group in enumerate(groups)
            if i not in self._kept_groups
            or not any(group.get(key) == self._settings[i].get(key) for key in _RATES)
        }
        if len(loaded) == len(groups):
            return
        goals = [_position(scheduler) for scheduler in self._schedulers]
        saved_states = [dict(scheduler.state_dict()) for scheduler in self._schedulers]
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
    found: dict[int, tuple[str, Any]] = {}
    for name, value in objects:
        if not is_optimizer(value):
            for scheduler in [value] if _goes_by_steps(value) else _nearest(value, _goes_by_steps):
                found.setdefault(id(scheduler), (name, scheduler))
    inner = {id(member) for _, scheduler in found.values() for member in _members(scheduler)}
    return [pair for key, pair in found.items() if key not in inner]


def _keeps_rate(kept: list[str], optimizer: str | None, group: int) -> bool:
    """`optimizer` is None for one that the target has only as a state dict, under any name."""
    if optimizer is None:
        pattern = rf"(^|\.)param_groups(\.{group}(\.(initial_)?lr)?)?$"
        return any(re.search(pattern, name) for name in kept)
    start = f"{optimizer}.param_groups.{group}".removeprefix(".")
    return any(is_under(f"{start}.{key}", name) for key in _RATES for name in kept)


def find_new_rates(objects: list[tuple[str, Any]], kept: list[str]) -> list[NewRates]:
    """Must come before the target changes. `objects` are its optimizers and stateful objects."""
    names = {id(innermost(value)): name for name, value in objects if is_optimizer(value)}
    by_optimizer: dict[int, list[tuple[str, Any]]] = {}
    for name, scheduler in _outermost_schedulers(objects):
        if not any(is_under(name, top) for top in kept):
            by_optimizer.setdefault(id(innermost(scheduler.optimizer)), []).append(
                (name, scheduler)
            )
    found = []
    for key, named in by_optimizer.items():
        schedulers = [scheduler for _, scheduler in named]
        optimizer = innermost(schedulers[0].optimizer)
        given = [rate for s in schedulers for rate in getattr(s, "_last_lr", ())]
        # A rate that the schedulers did not give was set by hand, and is kept as it is.
        groups = [
            i
            for i, group in enumerate(optimizer.param_groups)
            if _keeps_rate(kept, names.get(key), i) and group["lr"] in given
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
