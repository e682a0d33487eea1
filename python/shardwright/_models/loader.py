"""Loads a model through its own loader, which moves lazy tensors while the engine moves bytes.

1. The engine matches the checkpoint's names with the model's keys, and calls the ModuleLoader.
2. That calls the model's load_state_dict() with a lazy tensor under each key, so that hooks and
   overrides run as they would under PyTorch.
3. After each submodule's own pre-hooks, it *requests* the submodule's tensors from the engine, to
   be filled from whatever those hooks have left under their keys. PyTorch's own copy does nothing.
4. It reports the missing and unexpected keys. The engine checks those against the policy, and only
   then fills all requested tensors in one plan, unless pacing.py had to ask for some earlier.

Where plain.py finds that step 2 would only pair equal keys, the tensors are requested without it.
"""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .. import _core
from .. import _torch_internals as internals
from .._collector import collector_resumed
from .._errors import MismatchError, UsageError
from .._tensors.pytorch import dtype_named
from .._tensors.subclasses import has_parts
from .._tensors.table import BUFFER, PLAIN, SUBCLASS, Parts, Tensors
from .._values.decoder import Decoder
from .._values.foreign import Builder, require_no_record
from .._values.trees import is_extra_state, is_under, join
from .fsdp1 import Unflattened
from .lazy import Lazy, Source, Watch, memory_of
from .meta import Materialised, run_fsdp_hooks
from .pacing import Pacer
from .parted import gather_parts, leaves_of, require_no_subclass, saved_shape
from .plain import are_plain, has_users_loading_code
from .state_dicts import Outcome, accepts, load_through_wrappers

# By the id of a tensor, each model of the target that has it, and its key there.
TiedNames = dict[int, list[tuple[str, str]]]
# What stands for the text of a subclass on a side that has none.
_PLAIN = "a plain tensor"


class ModuleLoader:
    """Loads the model called `name`, which is made of `stages`. All loaders share `tied`."""

    def __init__(
        self, name: str, stages: list[Any], tensors: Tensors, builder: Builder, tied: TiedNames
    ) -> None:
        self.name = name
        self._unflattened = Unflattened(stages, name, is_target=True)
        self._stages = self._unflattened.stages
        self._tensors = tensors
        self._builder = builder
        self._tied = tied
        self.materialised = Materialised()
        self._watch = Watch()
        # The engine's side of the load, while this is being called.
        self._load: Any = None
        self._sources: list[weakref.ref[Source]] = []
        # By their keys, the tensors for which the state had nothing.
        self._absent: dict[str, Any] = {}
        # For each of PyTorch's load_state_dict() calls: its module's prefix, and its lists.
        self._calls: list[tuple[str, Outcome]] = []
        self._requested: set[str] = set()
        self._was_plain = False
        # The subclasses that do not fit what was saved.
        self._misfits: list[str] = []
        with self._unflattened.applied():
            modules = self._modules()
            self._paths = list(dict.fromkeys(path for path, _ in modules))
            for path, module in modules:
                for key, tensor, _ in _saved_tensors(module):
                    tied.setdefault(id(tensor), []).append((name, join(path, key)))

    def _modules(self) -> list[tuple[str, Any]]:
        return [pair for s in self._stages for pair in s.named_modules(remove_duplicate=False)]

    def handle(self, keys_by_stage: list[list[str]], device: Any) -> _core.Handle:
        """Gives meta tensors memory on `device`, and returns the model's wire in the target."""
        self._keys = keys_by_stage
        with self._unflattened.applied():
            for stage in self._stages:
                self.materialised.add(stage, device, self.name)
        keys = list(dict.fromkeys(key for keys in keys_by_stage for key in keys))
        return _core.hosted_module(keys, self._paths, self)

    def keys_taken_as_stored(self) -> list[str]:
        """The keys of quantised tensors, and those whose scales a hook may apply by itself."""
        with self._unflattened.applied():
            modules = self._modules()
            hooked = [path for path, module in modules if has_users_loading_code(module)]
            return [
                join(path, name)
                for path, module in modules
                for name, tensor, _ in _saved_tensors(module)
                if (tensor.element_size() == 1 and tensor.dtype != torch.bool and tensor.ndim > 1)
                or any(is_under(path, top) for top in hooked)
            ]

    def __call__(self, load: _core.HostedLoad) -> None:
        # Starts afresh, since resume() calls again if a step turns out to be damaged.
        self._load, self._watch, self._absent, self._requested = load, Watch(), {}, set()
        self._misfits = []
        try:
            saved, gathered = gather_parts(dict(load.state()[2]))
            with self._unflattened.applied():
                self._was_plain = self._request_plainly(saved)
                outcome = Outcome() if self._was_plain else self._load_stages(saved)
                self._read_what_hooks_kept()
                unexpected = outcome.unexpected_keys
                outcome.unexpected_keys = [
                    k for top in unexpected for k in gathered.get(top, [top])
                ]
                self._report(outcome)
        finally:
            self._load, self._sources = None, []

    def finish(self) -> None:
        """Called once the bytes have arrived, even if the policy kept the loader from running."""
        # Nothing has run that could move a tensor, so what was checked and told before holds.
        if self._was_plain and self.materialised.has_told_fsdp(self._stages):
            return
        self.require_data(self._watch.written)
        for stage in self._stages:
            run_fsdp_hooks(stage.modules())

    def require_data(self, written: set[int]) -> None:
        """Raises if a tensor from the meta device lies outside the memory that is `written`."""
        if complaint := self.materialised.complaint(written, self._stages):
            raise MismatchError(complaint)

    def _request_plainly(self, saved: dict[str, Any]) -> bool:
        """Requests every tensor, if the model is plain and `saved` fits it exactly. Else none."""
        modules = self._modules()
        if not are_plain([module for _, module in modules]):
            return False
        own = [
            (join(path, name), tensor, role)
            for path, module in modules
            for name, tensor, role in _saved_tensors(module)
        ]
        if len(own) != len(saved) or saved.keys() != {key for key, _, _ in own}:
            return False
        if not all(_fits(key, saved[key], tensor) for key, tensor, _ in own):
            return False
        for key, target, role in own:
            handle = self._tensors.describe(target, self._full(key), role)
            is_kept = self._keeps(key) or self._keeps_a_tie(target)
            self._load.request(key, handle, key, None if is_kept else saved[key])
            if not is_kept:
                self._watch.expect(target, None)
        return True

    @collector_resumed()
    def _load_stages(self, wires: dict[str, Any]) -> Outcome:
        saved = {key: self._decode(key, wire) for key, wire in wires.items()}
        decoder = Decoder(self._builder, partial(self._read_stored, internals.METADATA))
        metadata = {path: decoder.decode(self._load.metadata(path)) for path in self._paths}
        claimed = {key for keys in self._keys for key in keys}
        whole = Outcome()
        pacer = Pacer(self._catch_up)
        load_module = partial(self._load_module, pacer)
        # A key that no stage claims is offered to each, and unexpected if none takes it.
        refused_by_all = saved.keys() - claimed
        for stage, keys in zip(self._stages, self._keys, strict=True):
            others = claimed.difference(keys)
            state: Any = OrderedDict(item for item in saved.items() if item[0] not in others)
            internals.set_metadata(state, metadata)
            self._keep_extra_state(stage, state)
            whole.add(outcome := load_through_wrappers(stage, state, "", load_module, pacer), "")
            refused_by_all.intersection_update(outcome.unexpected_keys)
        whole.unexpected_keys = [
            key
            for key in dict.fromkeys(whole.unexpected_keys)
            if key in refused_by_all or key in claimed or key not in saved
        ]
        return whole

    def _decode(self, key: str, wire: Any) -> Any:
        """Extra state is read at once, since any code may use it. Other tensors become lazy."""
        if isinstance(wire, dict):
            return Lazy(Source(key, None, self, parts=wire), saved_shape(wire), torch.float32)
        if is_extra_state(key):
            decoder = Decoder(self._builder, partial(self._read_stored, key))
            value = decoder.decode(wire, self._full(key))
            if not self._keeps(key):
                require_no_record(value, self._full(key))
                require_no_subclass(wire, self._full(key))
            return value
        if isinstance(wire, _core.Handle):
            return self._lazy(key, wire)
        return Decoder(self._builder, partial(self._lazy, key)).decode(wire)

    def _keep_extra_state(self, stage: Any, state: Any) -> None:
        """Where the policy keeps a module's extra state, hands the module its present one."""
        for key in list(state):
            if is_extra_state(key) and self._keeps(key):
                state[key] = stage.get_submodule(key.rpartition(".")[0]).get_extra_state()

    def _full(self, key: str) -> str:
        return join(self.name, key)

    def _keeps(self, key: str) -> bool:
        """Whether the policy leaves the value under a key as it is."""
        return bool(self._load.keeps(self._full(key)))

    def _keeps_a_tie(self, tensor: Any) -> bool:
        """Keeping one name of a tied tensor keeps them all, unless its model is left out whole."""
        names, keeps = self._tied.get(id(tensor), ()), self._load.keeps
        return len(names) > 1 and any(keeps(join(m, key)) and not keeps(m) for m, key in names)

    def _catch_up(self) -> None:
        if self._misfits:  # The load is bound to fail, so the target is left alone.
            return
        self._watch.expect_nothing()
        with internals.without_overrides():
            self._load.catch_up()

    def _lazy(self, key: str, stored: _core.Handle) -> Any:
        self._sources.append(weakref.ref(source := Source(key, stored, self)))
        return Lazy(source, stored.shape, dtype_named(stored.dtype))

    def read(self, source: Source) -> Any:
        if source.parts is not None:
            raise MismatchError(
                f"{self._full(source.key)!r} was saved as {source.parts[SUBCLASS]}, and a module's "
                "own code computes on it; it can only be moved to a tensor of that class"
            )
        if self._load is None:
            raise UsageError(f"{self._full(source.key)!r} was not read, since its load failed")
        return self._read_stored(source.key, source.stored)

    def _read_stored(self, key: str, stored: Any) -> Any:
        with internals.without_overrides():
            tensor = torch.empty(stored.shape, dtype=dtype_named(stored.dtype), device="cpu")
            # Described apart from the call's tensors, so that it is freed once the hook is done.
            memory = tensor.data_ptr(), stored.shape, tensor.stride()
        self._load.read(stored, _core.whole_tensor(memory, stored.dtype, -1, PLAIN))
        return tensor

    def _load_module(self, pacer: Pacer, model: Any, state: Any, prefix: str) -> Outcome:
        """Calls one model's load_state_dict(). Errors that PyTorch only lists are returned."""
        self._calls = []
        given = set(state)
        result: Any = None
        how = {"strict": False} if accepts(model.load_state_dict, "strict") else {}
        with _copying_in_place(), pacer.attached(model, partial(self._visit, prefix)), self._watch:
            try:
                result = model.load_state_dict(state, **how)
            except RuntimeError:
                if not any(call.errors for _, call in self._calls):
                    raise
        for module in model.modules():
            _replace_lazy_members(module)

        outcome = Outcome()
        for start, call in self._calls:
            outcome.add(call, start.removeprefix(prefix))
        if hasattr(result, "missing_keys") and hasattr(result, "unexpected_keys"):
            return Outcome([*result.missing_keys], [*result.unexpected_keys], outcome.errors)
        if not self._calls:  # An override that does it all, and says nothing.
            outcome.missing_keys = [key for key in model.state_dict() if key not in given]
        return outcome

    def _visit(
        self, model_prefix: str, path: str, module: Any, state: Any, prefix: str, *rest: Any
    ) -> None:
        """A pre-hook that requests one submodule's own tensors.

        An override may call load_state_dict() on a submodule, and that call's keys are relative to
        it. Each call has lists of its own, by which its `start` in the model's keys is found.
        """
        metadata, _strict, *lists = rest
        start = next((s for s, call in self._calls if call.missing_keys is lists[0]), None)
        if start is None:
            start = (f"{model_prefix}{path}." if path else model_prefix).removesuffix(prefix)
            self._calls.append((start, Outcome(*lists)))
        # With assign=True, PyTorch would put the lazy tensors themselves into the module.
        metadata.pop("assign_to_params_buffers", None)
        with internals.without_overrides():
            _replace_lazy_members(module)
            for name, target, role in _saved_tensors(module):
                key = prefix + name
                if torch.nn.parameter.is_lazy(target):
                    continue
                if key not in state:
                    self._absent[start + key] = target
                    continue
                given = state[key]
                # An override that loads a tensor again, from one of its own, is left to PyTorch.
                is_first = start + key not in self._requested
                if isinstance(given, Lazy) or (is_first and isinstance(given, torch.Tensor)):
                    self._requested.add(start + key)
                    state[key] = self.request(start + key, target, given, role)

    def request(self, key: str, target: Any, given: Any, role: int | None = None) -> Any:
        """Has `target` filled from `given`. Returns a stand-in, whose copy into it does nothing."""
        source = given.source if isinstance(given, Lazy) else Source(key, None, self, given)
        parts = self._tensors.describe_parts(target, self._full(key), role)
        if parts is not None or source.parts is not None or has_parts(source.tensor):
            return self._request_parts(key, target, parts, source)
        if target.dim() == 0 and given.shape == (1,):  # PyTorch 0.3 had no scalars.
            source = Source(source.key, None, self, source.read()[0])
        source.awaited_by.add(id(target))
        if source.tensor is not target:
            handle = self._tensors.describe(target, self._full(key), role)
            if self._keeps(key) or self._keeps_a_tie(target):
                self._load.request(key, handle, source.key, None)
            elif source.tensor is None:
                request = self._load.request(key, handle, source.key, source.stored)
                self._watch.expect(target, request.load_now)
            else:
                self._watch.written.update(memory_of(target))
                # The hook that computed it may go on to change it.
                self._watch.settle(source.tensor)
                computed = self._tensors.describe(source.tensor, self._full(key))
                self._load.request(key, handle, source.key, computed).load_now()
        if isinstance(given, Lazy) and given.source is source and given.shape == target.shape:
            return given
        return Lazy(source, target.shape, given.dtype)

    def _request_parts(self, key: str, target: Any, parts: Parts | None, source: Source) -> Any:
        """request(), where one side or both are subclasses that are stored as their parts."""
        is_kept = self._keeps(key) or self._keeps_a_tie(target)
        if source.tensor is not None and not is_kept:
            return source.tensor  # A hook has computed it, so the class's own copy_() decides.
        source.awaited_by.add(id(target))
        stand_in = Lazy(source, target.shape, target.dtype)
        if is_kept:
            self._request_nothing(key, target)
            return stand_in
        self._watch.expect(target, None)
        own = dict(leaves_of(parts)) if parts else {SUBCLASS: _PLAIN}
        saved = source.parts or {SUBCLASS: _PLAIN}
        for part, text in reversed(own.items()):
            if not isinstance(text, str) or (
                parts and source.parts and self._keeps(f"{key}.{part}")
            ):
                continue
            if misfit := _core.subclass_misfit(self._full(key), text, str(saved.get(part))):
                self._misfits.append(misfit)
                return stand_in
        for part, handle in own.items():
            if not isinstance(handle, str):
                request = self._load.request(f"{key}.{part}", handle, "", saved.get(part))
                self._watch.expect(target, request.load_now)
        return stand_in

    def _request_nothing(self, key: str, target: Any) -> None:
        """For a tensor that is kept or missing."""
        name = self._full(key)
        if (parts := self._tensors.describe_parts(target, name)) is None:
            self._load.request(key, self._tensors.describe(target, name), "", None)
            return
        for part, handle in leaves_of(parts):
            if not isinstance(handle, str):
                self._load.request(f"{key}.{part}", handle, "", None)

    def _read_what_hooks_kept(self) -> None:
        """Reads the lazy tensors that are still referred to, since they will outlive the load."""
        if any(source() is not None for source in self._sources):
            gc.collect()
        for reference in self._sources:
            if source := reference():
                source.read()
                source.loader = None

    def _report(self, outcome: Outcome) -> None:
        missing = []
        for key in dict.fromkeys(outcome.missing_keys):
            if key in self._absent:
                self._request_nothing(key, self._absent[key])
            elif not self._keeps(key):
                missing.append(key)
        complaint = self.materialised.complaint(self._watch.written, self._stages)
        errors = [*outcome.errors, *self._misfits, *filter(None, [complaint])]
        self._load.report(missing, outcome.unexpected_keys, errors)


@contextmanager
def _copying_in_place() -> Iterator[None]:
    """Switches off the mode in which PyTorch's loader swaps tensors, and does not copy."""
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)


def _fits(key: str, wire: Any, target: Any) -> bool:
    """Whether PyTorch's loader would copy what the checkpoint has into `target` as it is."""
    is_tensor = isinstance(wire, _core.Handle) and not is_extra_state(key)
    if not is_tensor or torch.nn.parameter.is_lazy(target):
        return False
    return bool(wire.shape == target.shape) and not has_parts(target)


def _saved_tensors(module: Any) -> Iterator[tuple[str, Any, int | None]]:
    """The module's own parameters and persistent buffers, each with its name and its role."""
    for name, tensor in internals.own_parameters(module).items():
        if tensor is not None:
            yield name, tensor, None
    for name, tensor in internals.own_buffers(module).items():
        if tensor is not None and name not in internals.unsaved_buffer_names(module):
            yield name, tensor, BUFFER


def _replace_lazy_members(module: Any) -> None:
    """Reads any lazy tensor that a hook has made part of the module, and puts the result there."""
    for members in (internals.own_parameters(module), internals.own_buffers(module), vars(module)):
        for name, member in list(members.items()):
            if isinstance(member, Lazy):
                tensor = member.source.read()
                is_parameter = members is internals.own_parameters(module)
                members[name] = (
                    torch.nn.Parameter(tensor, member.requires_grad) if is_parameter else tensor
                )
