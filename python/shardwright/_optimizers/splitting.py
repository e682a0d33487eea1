"""Gives an optimizer with one parameter group the several groups that a training tool had made."""

from collections.abc import Iterable, Iterator
from typing import Any

from .recognition import is_optimizer, members_of, optimizers_of

# How the names end under which schedulers keep a list with an item for each group.
_BY_GROUP = ("_lr", "_lrs", "_lambdas", "_momentums", "_values")


class GroupSplitter:
    def __init__(self, optimizer: Any, by_key: dict[Any, Any]) -> None:
        """`by_key` has the optimizer's parameters under the keys of its loaded state."""
        self._optimizer = optimizer
        self._by_key = by_key
        self._holders: list[Any] = []

    def is_possible_among(self, objects: Iterable[Any]) -> bool:
        """A scheduler that is not among the target's objects would set one group's rate only."""
        self._holders = [one for one in objects if self._optimizer in optimizers_of(one)]
        return bool(self._holders) or "initial_lr" not in self._optimizer.param_groups[0]

    def fit_to(self, state: dict[str, Any]) -> None:
        """Must come before the optimizer and its schedulers are given their states."""
        groups, saved = self._optimizer.param_groups, state["param_groups"]
        if len(saved) == len(groups):
            return
        groups[:] = [groups[0] | {"params": [self._by_key[k] for k in g["params"]]} for g in saved]
        for scheduler in self._schedulers_in(self._holders, set()):
            for key, value in vars(scheduler).items():
                if key.endswith(_BY_GROUP) and type(value) is list and len(value) == 1:
                    vars(scheduler)[key] = value * len(saved)

    def _schedulers_in(self, objects: Iterable[Any], seen: set[int]) -> Iterator[Any]:
        """The objects, and the schedulers of this optimizer that they wrap or chain."""
        for one in objects:
            if id(one) in seen or is_optimizer(one) or self._optimizer not in optimizers_of(one):
                continue
            seen.add(id(one))
            yield one
            inner = [member for member in members_of(one) if hasattr(type(member), "step")]
            yield from self._schedulers_in(inner, seen)
