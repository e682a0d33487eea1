"""Steps into PyTorch's loader without adding a hook that a copy of the module would keep."""

import copy
from collections import UserDict
from collections.abc import Callable
from typing import Any

# Takes a module's path, the module and its own hooks. Returns the hooks that PyTorch is to run.
Arrange = Callable[[str, Any, list[Any]], list[Any]]


class HookList(UserDict[int, Any]):
    """Stands in for one of a module's dicts of hooks. Only values() differs from that dict's."""

    def __init__(self, module: Any, kind: str, path: str, arrange: Arrange) -> None:
        self.data = vars(module)[kind]
        self._place: tuple[Any, str, str, Arrange] | None = module, kind, path, arrange
        vars(module)[kind] = self

    def remove(self) -> None:
        if self._place:
            module, kind, _, _ = self._place
            vars(module)[kind], self._place = self.data, None

    def values(self) -> Any:
        if not self._place:  # A shallow copy of the module has outlived the load.
            return self.data.values()
        module, _, path, arrange = self._place
        return arrange(path, module, list(self.data.values()))

    # A hook may copy or pickle its module. The copy must get the module's own dict of hooks.

    def __copy__(self) -> Any:
        return copy.copy(self.data)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.data, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.data.__reduce_ex__(protocol)
