"""All that the package knows of PyTorch's private names, and of how its versions differ.

No other module spells such a name, so this is the file to check against a new PyTorch. Importing it
does not import PyTorch: its functions are given PyTorch's objects, or say that they need it.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ._errors import UsageError
from ._optional import is_instance

OLDEST_VERSION = (2, 4)


def _torch() -> Any:
    return sys.modules["torch"]


# Versions


def _numbers_of(version: str) -> tuple[int, ...]:
    """The major and minor number, also of a build such as "2.4.0a0+git1234"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@functools.cache
def refusal_of(version: str) -> str | None:
    """Why this version of PyTorch cannot be used, or None if it can."""
    if _numbers_of(version) >= OLDEST_VERSION:
        return None
    oldest = ".".join(map(str, OLDEST_VERSION))
    return f"PyTorch {version} is too old: Shardwright needs {oldest} or later"


def require_supported_version() -> None:
    """For PyTorch that has been imported."""
    if refusal := refusal_of(str(_torch().__version__)):
        raise UsageError(refusal)


def _is_before(*numbers: int) -> bool:
    return _numbers_of(str(_torch().__version__)) < numbers


# Tensors

# The attribute that marks a tensor subclass, such as a DTensor, as a parameter.
PARAMETER_MARK = "_is_param"
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
FOREACH_ZERO = "_foreach_zero_"


def without_overrides() -> Any:
    """A context in which no __torch_function__ runs, neither a subclass's nor a mode's."""
    return _torch()._C.DisableTorchFunction()


def grad_mode_setter() -> Any:
    """The function that a mode sees when no_grad() is entered or left."""
    return _torch()._C._set_grad_enabled


def make_tensor_without_memory(
    kind: type, shape: Any, dtype: Any, device: Any = "cpu", strides: Any = None
) -> Any:
    make = _torch().Tensor._make_wrapper_subclass
    return make(kind, shape, strides=strides, dtype=dtype, device=device)


def no_torch_function() -> Any:
    """The __torch_function__ of a subclass that has only a __torch_dispatch__."""
    return _torch()._C._disabled_torch_function_impl


def without_compiler() -> Any:
    """A context in which torch.compile() compiles nothing. 2.6 made that public."""
    if _is_before(2, 6):
        return importlib.import_module("torch._dynamo").config.patch(disable=True)
    return _torch().compiler.set_stance("force_eager")


def has_storage(tensor: Any) -> bool:
    return bool(_torch()._C._has_storage(tensor))


# A number that is equal for all Python objects of one storage.
identity_of_storage: Callable[[Any], int] = attrgetter("_cdata")


def is_buffer_object(tensor: Any) -> bool:
    """nn.Buffer came with 2.5."""
    return is_instance(tensor, "torch.nn", "Buffer")


def was_never_written(tensor: Any) -> bool:
    """In place, that is. A tensor of inference mode keeps no count."""
    return bool(tensor.is_inference() or tensor._version == 0)


def mark_changed(tensors: Sequence[Any]) -> None:
    increment_version = _torch().autograd.graph.increment_version
    if not _is_before(2, 5):
        increment_version(tensors)
        return
    # 2.4 takes one at a time, and refuses those of inference mode, which have no version.
    for tensor in tensors:
        if not tensor.is_inference():
            increment_version(tensor)


def leaves_of_arguments(arguments: Any) -> list[Any]:
    leaves: list[Any] = _torch().utils._pytree.tree_leaves(arguments)
    return leaves


def map_arguments(kind: type, change: Callable[[Any], Any], arguments: Any) -> Any:
    """The nested arguments of a call, with each of that kind changed."""
    return _torch().utils._pytree.tree_map_only(kind, change, arguments)


# Distributed tensors

STRIDED_SHARD = "_StridedShard"
_SHARDED_TENSORS = "torch.distributed._shard.sharded_tensor"
# The module had the second name until 2.5, and keeps it as another name for the first.
_DTENSORS = ("torch.distributed.tensor", "torch.distributed._tensor")

local_tensor_of: Callable[[Any], Any] = attrgetter("_local_tensor")
# A DTensor's mesh, placements and shape.
spec_of: Callable[[Any], Any] = attrgetter("_spec")
local_and_spec_of: Callable[[Any], tuple[Any, Any]] = attrgetter("_local_tensor", "_spec")


@functools.lru_cache(maxsize=256)
def _is_subclass(kind: type, name: str, *modules: str) -> bool:
    """No later import changes the answer, since a class is younger than its bases."""
    return any(issubclass(kind, getattr(sys.modules.get(one), name, ())) for one in modules)


def is_dtensor(tensor: Any) -> bool:
    return _is_subclass(type(tensor), "DTensor", *_DTENSORS)  # type: ignore[arg-type]


def dtensor_class() -> Any:
    """None unless the process has imported it."""
    new, old = (getattr(sys.modules.get(module), "DTensor", None) for module in _DTENSORS)
    return new or old


def make_dtensor(kind: Any, local: Any, spec: Any) -> Any:
    """Its __init__() only tells the compiler of it, and takes longer than all the rest."""
    return kind.__new__(kind, local, spec, requires_grad=False)


def dtensor_module() -> Any:
    return importlib.import_module(_DTENSORS[_is_before(2, 5)])


def is_sharded_tensor(tensor: Any) -> bool:
    return _is_subclass(type(tensor), "ShardedTensor", _SHARDED_TENSORS)  # type: ignore[arg-type]


def empty_sharded_by_rows(places: list[str], shape: Any, dtype: Any) -> Any:
    """Collective."""
    spec = importlib.import_module("torch.distributed._shard.sharding_spec").ChunkShardingSpec
    return importlib.import_module(_SHARDED_TENSORS).empty(spec(0, places), *shape, dtype=dtype)


def store_of(group: Any) -> Any:
    return _torch().distributed.distributed_c10d._get_process_group_store(group)


# Modules

# A module's attributes that hold its own members and hooks, each a dict.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
PRE_HOOKS, POST_HOOKS = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
# The method that loads one module's own tensors.
OWN_LOADER = "_load_from_state_dict"
# The attribute of a state dict that has each module's version, and the key of its extra state.
METADATA, EXTRA_STATE = "_metadata", "_extra_state"
# The children under which only wrappers keep a module. The first is torch.compile()'s.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = frozenset(
    {COMPILED_CHILD, "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_dmp_wrapped_module"}
)
# FSDP2 lay in the second package until 2.6.
_FSDP2 = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp")

children_of: Callable[[Any], dict[str, Any]] = attrgetter(CHILDREN)
own_parameters: Callable[[Any], dict[str, Any]] = attrgetter(PARAMETERS)
own_buffers: Callable[[Any], dict[str, Any]] = attrgetter(BUFFERS)
unsaved_buffer_names: Callable[[Any], set[str]] = attrgetter("_non_persistent_buffers_set")
state_dict_hooks: Callable[[Any], dict[int, Any]] = attrgetter("_state_dict_hooks")
metadata_of: Callable[[Any], Any] = attrgetter(METADATA)


def set_metadata(state: Any, metadata: Any) -> None:
    setattr(state, METADATA, metadata)


def register_state_hooks(module: Any, after_saving: Any, before_loading: Any) -> tuple[Any, Any]:
    """Both hooks get the module first. 2.5 made the two calls public."""
    if _is_before(2, 5):
        return (
            module._register_state_dict_hook(after_saving),
            module._register_load_state_dict_pre_hook(before_loading, with_module=True),
        )
    return (
        module.register_state_dict_post_hook(after_saving),
        module.register_load_state_dict_pre_hook(before_loading),
    )


def unwrap_hook(hook: Any) -> tuple[Any, bool] | None:
    """If PyTorch has wrapped a pre-hook: the hook itself, and whether it gets the module."""
    is_wrapped = isinstance(hook, _torch().nn.modules.module._WrappedHook)
    return (hook.hook, hook.with_module) if is_wrapped else None


def is_walking_frame(frame: Any) -> bool:
    """Whether it is a frame of the function that load_state_dict() calls for each submodule."""
    is_pytorchs = frame.f_globals is vars(_torch().nn.modules.module)
    return is_pytorchs and bool(frame.f_code.co_name == "load")


def incompatible_keys(missing: list[str], unexpected: list[str]) -> Any:
    """What a post-hook is given."""
    return _torch().nn.modules.module._IncompatibleKeys(missing, unexpected)


def is_fsdp_hook(hook: Any) -> bool:
    """FSDP2's own hooks only reshard, as state_dict() does, and find its parameters' memory."""
    return (getattr(hook, "__module__", None) or "").startswith(_FSDP2)


def is_compiled(module: Any) -> bool:
    return is_instance(module, "torch._dynamo.eval_frame", "OptimizedModule")


def set_before_forward(module: Any) -> list[str]:
    """Pruning and the older weight_norm() and spectral_norm() set a weight before each forward."""
    return [
        key
        for hook in module._forward_pre_hooks.values()
        for key in (getattr(hook, "name", None), getattr(hook, "_tensor_name", None))
        if isinstance(key, str)
    ]


def forget_flat_weights(recurrent: Any) -> None:
    """Drops an RNN's weak references to its weights, until renew_flat_weights()."""
    recurrent._flat_weight_refs = []


def renew_flat_weights(recurrent: Any) -> None:
    recurrent._init_flat_weights()


# FSDP1

FLAT_PARAMETER = "_flat_param"
_FSDP1 = "torch.distributed.fsdp"


class FlatMember(NamedTuple):
    """An original parameter within a flat one."""

    # Each module that has it, with its name there.
    places: list[tuple[Any, str]]
    shape: Sequence[int]
    strides: Sequence[int] | None  # None if it is flattened in row-major order.
    # Where this rank's elements start in it, and where they lie in this rank's flat shard.
    start: int
    stretch: range
    original: Any  # None without use_orig_params.


class FlatUnit(NamedTuple):
    flat: Any
    local: Any  # This rank's shard of it, in full precision.
    is_sharded: bool
    members: list[FlatMember]


def has_fsdp1() -> bool:
    return _FSDP1 in sys.modules


def is_fsdp1(module: Any) -> bool:
    return is_instance(module, _FSDP1, "FullyShardedDataParallel")


def why_fsdp1_is_opaque(wrapper: Any) -> str | None:
    """Why the model inside this wrapper does not tell all of its state, or None if it does."""
    advice = "; pass what PyTorch's get_state_dict() gives"
    if wrapper.training_state.name == "SUMMON_FULL_PARAMS":
        return "is within summon_full_params(); leave that first"
    kinds = ("_state_dict_pre_hooks", "_state_dict_hooks", PRE_HOOKS, POST_HOOKS)
    hooks = [hook for kind in kinds for hook in vars(wrapper)[kind].values()]
    code = [*hooks, wrapper.state_dict, wrapper.load_state_dict]
    homes = (_FSDP1, _torch().nn.Module.__module__)
    if not all((getattr(one, "__module__", None) or "").startswith(homes) for one in code):
        return "has state dict hooks or methods of its own; put them on the module inside it"
    if wrapper._handle and any(
        one is not None for one in wrapper._handle.flat_param._param_extensions
    ):
        return "lies on top of tensor parallelism" + advice
    return None


def fsdp1_unit(wrapper: Any, is_target: bool) -> FlatUnit | None:
    """None if it has no parameters of its own. A target drops what it has gathered."""
    if not (handle := wrapper._handle):
        return None
    flat = handle.flat_param
    has_run = hasattr(flat, "_local_shard")
    # After a forward pass alone, a unit may keep its gathered weights and use them for the next.
    if is_target and has_run:
        handle.reshard(handle.uses_sharded_strategy)
        handle.post_reshard()
        handle._prefetched = False
    local = (flat._local_shard if has_run else flat).detach()
    count = len(flat._param_infos)
    originals = flat._params or [None] * count
    # FSDP notices only in the next forward pass that a parameter was given other memory.
    memory = local.untyped_storage().data_ptr()
    is_at_rest = flat.data_ptr() == local.data_ptr() and not handle._skipped_use_sharded_views
    held = [one for one in originals if one is not None and one.numel() > 0]
    if is_at_rest and any(one.untyped_storage().data_ptr() != memory for one in held):
        handle._writeback_orig_params()
        handle._use_sharded_views()
    is_row_major = getattr(flat, "_contiguities", [True] * count)
    members = []
    for i, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        places = [(info.module, info.param_name)] + [
            (tied.module, tied.param_name)
            for tied in flat._shared_param_infos
            if tied.prim_module is info.module and tied.prim_param_name == info.param_name
        ]
        at, start = shard.offset_in_shard or 0, shard.intra_param_start_idx or 0
        stretch = range(at, at + (shard.numel_in_shard or 0))
        strides = None if is_row_major[i] else flat._strides[i]
        members.append(FlatMember(places, flat._shapes[i], strides, start, stretch, originals[i]))
    return FlatUnit(flat, local, handle.uses_sharded_strategy, members)


# Optimizers and schedulers

# The key and attribute under which a scheduler holds others.
INNER_SCHEDULERS = "_schedulers"


def load_hooks_of(optimizer: Any) -> dict[int, Any] | None:
    """None if its class never ran Optimizer's constructor."""
    return getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)


def is_flattened_by_fsdp1(parameter: Any) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def overlaps_with_ddp(zero: Any) -> bool:
    """Whether a ZeroRedundancyOptimizer learns only in training which parameters it owns."""
    return bool(zero._overlap_with_ddp)


def forget_consolidated_state(zero: Any) -> None:
    """Else its state_dict() would go on giving what was gathered before a load."""
    zero._all_state_dicts = []


def last_rates(scheduler: Any) -> Sequence[Any]:
    return getattr(scheduler, "_last_lr", ())


# Data loaders


def is_loader_loop(function: Any) -> bool:
    """Whether a DataLoader's worker process runs this function."""
    return bool(getattr(function, "__name__", "") == "_worker_loop")


def wrap_worker_signal_setup(wrap: Callable[[Callable[[], None]], None]) -> None:
    """Has a DataLoader's worker call `wrap(setup)` where it would set its own signal handlers."""
    module: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    if setup := getattr(module, "_set_worker_signal_handlers", None):
        module._set_worker_signal_handlers = functools.partial(wrap, setup)
