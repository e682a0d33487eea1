"""Steps into PyTorch's loader without adding a hook that a copy of the module would keep."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

PRE_HOOKS, POST_HOOKS = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"

# From a module's path, the module and its own hooks, the hooks that PyTorch is to run.
Arrange = Callable[[str, Any, list[Any]], list[Any]]


class HookList(MutableMapping[int, Any]):
    """Stands in for one of a module's dicts of hooks. Only values() differs from that dict's."""

    def __init__(self, module: Any, kind: str, path: str, arrange: Arrange) -> None:
        self._own = vars(module)[kind]
        self._place: tuple[Any, str, str, Arrange] | None = module, kind, path, arrange
        vars(module)[kind] = self

    def remove(self) -> None:
        if self._place:
            module, kind, _, _ = self._place
            vars(module)[kind], self._place = self._own, None

    def values(self) -> Any:
        if not self._place:  # A shallow copy of the module has outlived the load.
            return self._own.values()
        module, _, path, arrange = self._place
        return arrange(path, module, list(self._own.values()))

    def __getitem__(self, key: int) -> Any:
        return self._own[key]

    def __setitem__(self, key: int, hook: Any) -> None:
        self._own[key] = hook

    def __delitem__(self, key: int) -> None:
        del self._own[key]

    def __iter__(self) -> Iterator[int]:
        yield from self._own

    def __len__(self) -> int:
        return len(self._own)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._own, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._own.__reduce_ex__(protocol)
