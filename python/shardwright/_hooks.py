"""Makes a module's ShardedTensor attributes part of its state dict."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from . import _torch_internals as internals
from ._models.lazy import Lazy
from ._torch_internals import is_sharded_tensor


def register_sharded_hooks(module: Any) -> tuple[Any, Any]:
    """Makes the `ShardedTensor` attributes of a module and its submodules part of its state dict.

    A load fills an attribute's shards where they are. An attribute that is None, or has no
    elements, becomes a `ShardedTensor` of the saved shape, cut by rows over the default group.
    Registering is not collective.

    Args:
        module: A `torch.nn.Module`.

    Returns:
        The handles of the state dict hook and of the load hook. Their `remove()` undoes this.
    """
    return internals.register_state_hooks(module, _add_to_state, _take_from_state)


def _attributes(module: Any, prefix: str) -> Iterator[tuple[str, Any, str, Any]]:
    """The key, module, name and value of each attribute that is a ShardedTensor or None."""
    for name, value in list(vars(module).items()):
        if value is None or is_sharded_tensor(value):
            yield prefix + name, module, name, value
    for name, child in module.named_children():
        if _add_to_state not in internals.state_dict_hooks(child).values():  # Else its own do this.
            yield from _attributes(child, f"{prefix}{name}.")


# A pickled module refers to its two hooks by these names, so they must stay as they are.


def _add_to_state(root: Any, state: Any, prefix: str, metadata: Any) -> None:
    state.update((key, held) for key, _, _, held in _attributes(root, prefix) if held is not None)


def _take_from_state(
    root: Any, state: Any, prefix: str, metadata: Any, strict: bool, *lists: list[str]
) -> None:
    missing, _, errors = lists
    for key, module, name, held in _attributes(root, prefix):
        if not isinstance(state.get(key), torch.Tensor):
            missing += [] if held is None else [key]
            continue
        given = state.pop(key)
        if is_sharded_tensor(given):
            setattr(module, name, given)
            continue
        if held is None or 0 in held.size():
            setattr(module, name, held := _by_rows(given.shape, given.dtype))
        if isinstance(given, Lazy) and given.source.loader:
            with internals.without_overrides():
                given.source.loader.request(given.source.key, held, given)
        elif held.size() != given.shape:
            errors.append(f"{key} is {list(held.size())}, but {list(given.shape)} was saved")
        else:
            for shard in held.local_shards():
                box = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
                shard.tensor.detach().copy_(given[tuple(slice(at, at + n) for at, n in box)])


def _by_rows(shape: Any, dtype: Any) -> Any:
    """Collective. An empty ShardedTensor that is cut by rows over the default group."""
    gpus = torch.cuda.device_count() if "nccl" in dist.get_backend() else 0
    places = [
        f"rank:{rank}/cuda:{rank % gpus}" if gpus else f"rank:{rank}/cpu"
        for rank in range(dist.get_world_size())
    ]
    return internals.empty_sharded_by_rows(places, shape, dtype)
