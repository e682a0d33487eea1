"""What counts as an optimizer: a live one, its state dict, and the names of its learning rates.

No other module tests an object's class, a dict's keys or a name for that.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from .._optional import is_instance
from .._values.trees import is_under

# The keys of a parameter group that hold its learning rate.
RATES = ("lr", "initial_lr")
# How far nearest() looks: through so many objects, and into lists and dicts up to this length.
_MOST_LINKS = 3
_LONGEST_LIST = 64


def is_optimizer(value: Any) -> bool:
    return is_instance(value, "torch.optim", "Optimizer")


def is_optimizer_state(value: Mapping[Any, Any]) -> bool:
    """Whether a dict has the form that Optimizer.state_dict() gives."""
    return "param_groups" in value and "state" in value


def innermost(optimizer: Any) -> Any:
    """The optimizer that does the work, inside wrappers such as Accelerate's."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if is_optimizer(inner) else optimizer


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizer_names(objects: list[tuple[str, Any]]) -> dict[int, str]:
    """The names of the optimizers among named objects, by the id of each one's innermost()."""
    return {id(innermost(value)): name for name, value in objects if is_optimizer(value)}


def keeps_rate(kept: list[str], optimizer: str | None, group: int) -> bool:
    """Whether the names that a policy keeps cover the learning rate of one parameter group.

    `optimizer` is the optimizer's name in the target. It is None if the target has only the
    optimizer's state dict, which may then lie under any name.
    """
    if optimizer is None:
        pattern = rf"(^|\.)param_groups(\.{group}(\.(initial_)?lr)?)?$"
        return any(re.search(pattern, name) for name in kept)
    start = f"{optimizer}.param_groups.{group}".removeprefix(".")
    return any(is_under(f"{start}.{key}", name) for key in RATES for name in kept)


def members_of(value: Any) -> list[Any]:
    """An object's attributes, and what its short lists and dicts hold."""
    members: list[Any] = []
    for member in getattr(value, "__dict__", {}).values():
        if type(member) in (list, tuple, dict) and len(member) <= _LONGEST_LIST:
            members += member.values() if type(member) is dict else member
        else:
            members.append(member)
    return members


def nearest(start: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """The wanted objects that `start` holds, directly or else through the fewest wrappers.

    Only an object with a step() method, as a scheduler's wrapper has, is looked into.
    """
    level = [start]
    for _ in range(_MOST_LINKS):
        members = {id(member): member for value in level for member in members_of(value)}.values()
        if found := [member for member in members if is_wanted(member)]:
            return found
        level = [m for m in members if hasattr(type(m), "step") and not is_optimizer(m)]
    return []


def optimizers_of(holder: Any) -> list[Any]:
    """The optimizers that a scheduler, a trainer or another object holds."""
    return [innermost(optimizer) for optimizer in nearest(holder, is_optimizer)]
