"""Whether a hook or an override could look at a model's tensors.

A function *looks* if it can reach a tensor of the model, and is *blind* otherwise. A blind one only
renames or recomputes what it is given. It cannot tell whether the model has been filled, so the
bytes need not arrive before it runs.

This reads the function's bytecode to prove it blind: it must not use its module, and everything it
finds in its defaults, closure and globals must be inert. Whatever cannot be proved counts as
looking, which costs some speed and is always right.
"""

import builtins
import dis
import logging
import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from .. import _torch_internals as internals

_PLAIN = (type(None), bool, int, float, str, bytes, re.Pattern, logging.Logger, torch.dtype)
# These know nothing of a model but what they are handed.
_LIBRARIES = {"builtins", "collections", "logging", "math", "numpy", "re", "torch", "warnings"}
_REFLECTION = {"__import__", "eval", "exec", "globals", "locals", "vars"}
_LOADERS = ("load_state_dict", internals.OWN_LOADER)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


def _package(name: str | None) -> str:
    return (name or "").partition(".")[0]


def _is_trusted(module_name: str | None) -> bool:
    """PyTorch's hooks and ours use tensors only through calls that the loader's Watch sees."""
    return _package(module_name) in ("torch", "shardwright")


class CodeAnalysis:
    """Caches its answers. Globals may change between loads, so each load needs a new one."""

    def __init__(self) -> None:
        self._functions: dict[tuple[FunctionType, int], bool] = {}
        self._methods: dict[tuple[type, str], bool] = {}
        self._blind_code: set[CodeType] = set()

    def hook_looks(self, hook: Any, bound: int = 0) -> bool:
        """The first `bound` arguments of a call to `hook` are modules, or may lead to one."""
        if unwrapped := internals.unwrap_hook(hook):
            inner, gets_module = unwrapped
            return self.hook_looks(inner, bound + gets_module)
        if isinstance(hook, MethodType):
            return self.hook_looks(hook.__func__, bound + 1)
        if isinstance(hook, partial):
            is_plain = self._is_inert(hook.keywords)
            return not is_plain or self.hook_looks(hook.func, bound + len(hook.args))
        if isinstance(hook, FunctionType):
            return self._function_looks(hook, bound)
        call = type(hook).__call__
        return not isinstance(call, FunctionType) or self._function_looks(call, bound + 1)

    def method_looks(self, module: Any, name: str) -> bool:
        """Checks every base class's version of the method, since each may call the next."""
        if name in vars(module):
            return True
        key = type(module), name
        if key not in self._methods:
            versions = [vars(kind)[name] for kind in type(module).__mro__ if name in vars(kind)]
            self._methods[key] = any(self.hook_looks(version, 1) for version in versions)
        return self._methods[key]

    def frame_looks(self, frame: Any) -> bool:
        """For running code. It looks unless it is trusted, or has been proved blind before."""
        is_blind = frame.f_code in self._blind_code or _is_trusted(frame.f_globals.get("__name__"))
        return not is_blind

    def _function_looks(self, function: FunctionType, bound: int) -> bool:
        key = function, bound
        if key not in self._functions:
            self._functions[key] = True  # The answer for a function that calls itself.
            # A decorator's wrapper has one library's globals and another's name.
            homes = function.__module__, function.__globals__.get("__name__")
            if all(map(_is_trusted, homes)) or self._is_blind(function, bound):
                self._functions[key] = False
                self._blind_code.add(function.__code__)
        return self._functions[key]

    def _is_blind(self, function: FunctionType, bound: int) -> bool:
        code = function.__code__
        if _uses_arguments(code, bound):
            return False
        outside = [function.__defaults__, function.__kwdefaults__]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                outside += [] if name == "__class__" else [cell.cell_contents]
            except ValueError:  # The variable has no value yet.
                return False
        # super() leads to the module, so all that may be asked of it is one of the loaders.
        calls_super = False
        for instruction in _instructions(code):
            name = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                return False
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                if name in _REFLECTION:
                    return False
                calls_super = calls_super or name == "super"
                outside.append(function.__globals__.get(name, getattr(builtins, name, None)))
            elif calls_super and instruction.opname in _ATTRIBUTE_LOADS:
                if name not in _LOADERS:
                    return False
                calls_super = False
        return not calls_super and self._is_inert(outside)

    def _is_inert(self, value: Any, depth: int = 0) -> bool:
        """Whether no tensor can be reached from a value that a function finds around it."""
        if isinstance(value, _PLAIN):
            return True
        if type(value) in (dict, list, tuple, set, frozenset):
            items = [*value, *value.values()] if type(value) is dict else value
            return depth < 4 and all(self._is_inert(item, depth + 1) for item in items)
        if isinstance(value, ModuleType):
            return _package(value.__name__) in _LIBRARIES
        if isinstance(value, BuiltinFunctionType | type):  # A bound method's module is None.
            return _package(value.__module__) in _LIBRARIES
        return isinstance(value, FunctionType) and not self._function_looks(value, 0)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The code's instructions, with those of its lambdas, comprehensions and inner functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _uses_arguments(code: CodeType, count: int) -> bool:
    """Whether the code uses any of its first `count` arguments.

    Setting an attribute of one does not count as a use, and nor does `super()`.
    """
    if count > code.co_argcount:  # The rest arrive in *args.
        count = len(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1])
    names = set(code.co_varnames[:count])
    if names.intersection(code.co_cellvars):
        return True
    for instruction, following in pairwise(dis.get_instructions(code)):
        if "LOAD_FAST" in instruction.opname:
            # Since Python 3.13, one instruction may load two variables.
            loaded = instruction.argval
            *earlier, last = loaded if isinstance(loaded, tuple) else [loaded]
            is_harmless = following.opname in ("STORE_ATTR", "LOAD_SUPER_ATTR")
            if names.intersection(earlier) or (last in names and not is_harmless):
                return True
    return False
