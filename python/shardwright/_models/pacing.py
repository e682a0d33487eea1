"""Decides when the bytes must have arrived, while a model's own loader runs.

PyTorch copies each tensor as it comes to it, and a model's own code may rely on that in any way:
through another module, a NumPy view or a thread. So before such code runs, the loader *catches up*:
it fills all that has been matched so far. A model without such code is filled once, after every
name has been checked.

A model's own code can run in four places: a pre-hook, a post-hook, set_extra_state(), and an
override of a loading method, both before and after its call to super(). code_analysis.py tells
which of these may look at tensors.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .. import _torch_internals as internals
from .code_analysis import CodeAnalysis
from .hook_lists import HookList

_BASE_LOADER = getattr(torch.nn.Module, internals.OWN_LOADER)


class Pacer:
    """Catches up before code that looks at tensors. It serves one load of one model."""

    def __init__(self, catch_up: Callable[[], None]) -> None:
        """`catch_up` fills all that has been matched so far."""
        self._catch_up = catch_up
        self._code = CodeAnalysis()
        self._visit: Any = None
        self._is_in_post_hook = False
        # By their ids, the modules that are followed by an override which looks at tensors.
        self._before_override: set[int] = set()

    def run_pre_hook(self, hook: Any, *arguments: Any) -> Any:
        if self._code.hook_looks(hook):
            self._catch_up()
        return hook(*arguments)

    def run_post_hook(self, hook: Any, module: Any, keys: Any) -> Any:
        if not self._code.hook_looks(hook, 1):
            return hook(module, keys)
        self._catch_up()
        # A load that the hook starts, as to renew an average, is PyTorch's business alone.
        self._is_in_post_hook = True
        try:
            return hook(module, keys)
        finally:
            self._is_in_post_hook = False

    @contextmanager
    def attached(self, model: Any, visit: Callable[..., None]) -> Iterator[None]:
        """Wraps the hooks of all submodules, for the time of the model's load_state_dict().

        `visit(path, module, *arguments of a pre-hook)` runs after each submodule's own pre-hooks.
        """
        self._visit = visit
        in_order = list(model.named_modules(remove_duplicate=False))
        if self._find_overrides(in_order) or self._code.method_looks(model, "load_state_dict"):
            self._catch_up()
        hook_lists = []
        try:
            for path, module in {id(m): (p, m) for p, m in reversed(in_order)}.values():
                hook_lists.append(HookList(module, internals.PRE_HOOKS, path, self._pre_hooks))
                hook_lists.append(HookList(module, internals.POST_HOOKS, path, self._post_hooks))
            yield
        finally:
            for hook_list in hook_lists:
                hook_list.remove()
            self._visit = None

    def _find_overrides(self, in_order: list[tuple[str, Any]]) -> bool:
        """Notes where to catch up for the overrides of _load_from_state_dict() that look.

        Nothing of ours runs as an override is entered, so the visit of the module before it must
        catch up. Returns true if no module is visited before the first such override.
        """
        is_due = False
        for _, module in reversed(in_order):
            if is_due:
                self._before_override.add(id(module))
            if getattr(getattr(module, internals.OWN_LOADER), "__func__", None) is _BASE_LOADER:
                is_due = False
            else:  # It may never call super(), and then is not visited.
                is_due = is_due or self._code.method_looks(module, internals.OWN_LOADER)
        return is_due

    def _pre_hooks(self, path: str, module: Any, own: list[Any]) -> list[Any]:
        if self._is_in_post_hook:
            return own
        paced = [partial(self.run_pre_hook, hook) for hook in own]
        return [*paced, partial(self._run_visit, path, module)]

    def _post_hooks(self, path: str, module: Any, own: list[Any]) -> list[Any]:
        if self._is_in_post_hook:
            return own
        # FSDP's touch every parameter, so they wait until the load is over.
        paced = [
            partial(self.run_post_hook, hook) for hook in own if not internals.is_fsdp_hook(hook)
        ]
        return [*paced, self._leave]

    def _run_visit(self, path: str, module: Any, *arguments: Any) -> None:
        self._visit(path, module, *arguments)
        if (
            id(module) in self._before_override
            or self._code.method_looks(module, "set_extra_state")
            or self._returns_to_own_code(sys._getframe(1))
        ):
            self._catch_up()

    def _leave(self, *_: Any) -> None:
        if self._returns_to_own_code(sys._getframe(1)):
            self._catch_up()

    def _returns_to_own_code(self, frame: Any) -> bool:
        """Whether code that looks at tensors goes on once `frame` returns.

        An override does so after its call to super(), before PyTorch comes to the next module.
        """
        while (frame := frame.f_back) and not internals.is_walking_frame(frame):
            if frame.f_globals.get("__package__") == __package__:
                break  # This is where the load began.
            if self._code.frame_looks(frame):
                return True
        return False
