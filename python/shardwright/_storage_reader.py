"""Lets dcp.load read any checkpoint."""

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType

from . import _core
from ._api import policy_of
from ._errors import FormatError
from ._ranks.groups import Call
from ._tensors.dcp_planners import finished_future, require_planned_right
from ._tensors.pytorch import dtype_named
from ._tensors.torch_table import TorchTensors
from ._types import Path, Policy
from ._values.decoder import Decoder
from ._values.foreign import Builder
from ._values.kinds import ARRAY, read_marks
from ._values.trees import join
from ._values.wire import tag_of

# A name, the stored tensor, an offset in it, and the tensor to fill from there.
_Box = tuple[str, _core.Handle, Any, Any]


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """Lets `torch.distributed.checkpoint.load` read any format, in place of `FileSystemReader`.

    Names must match exactly, once the policy has been applied. Each rank reads on its own.

    Args:
        path: A checkpoint's file or folder.
        policy: Rules for names, shapes and dtypes, as for `load`.
        allow: Classes, or their dotted names, that may be built from the checkpoint.
    """

    def __init__(self, path: Path, policy: Policy = None, *, allow: Iterable[Any] = ()) -> None:
        self._path = _core.absolute_path(os.fsdecode(path))
        self._policy = policy_of(policy)
        self._builder = Builder(allow)
        self._checkpoint: _core.OpenCheckpoint
        # By their flat names, the wires of what DCP takes for single items.
        self._leaves: dict[str, Any] = {}

    def reset(self, checkpoint_id: Path | None = None) -> None:
        """Called by DCP before a load. A `checkpoint_id` replaces the path."""
        self._path = _core.absolute_path(os.fsdecode(checkpoint_id or self._path))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        """Whether anything exists at that path."""
        return _core.is_present(os.fsdecode(checkpoint_id))

    def read_metadata(self) -> Any:
        """Called by DCP. Opens the checkpoint, and describes each tensor as a single chunk."""
        self._checkpoint = _core.OpenCheckpoint(self._path, self._policy)
        self._leaves, paths = {}, {}
        tree = self._checkpoint.tree()
        self._builder.kinds = read_marks(tree, Decoder(self._builder, str).decode_key)
        # To DCP, an array is no tensor: it pickles one, and a list of them as a whole.
        arrays = {name for name, kind in self._builder.kinds.items() if kind == ARRAY}
        for path, leaf in _flatten(tree, (), arrays):
            name = ".".join(map(str, path)) or "tensor"
            if name in paths:
                raise FormatError(f"two paths in {self._path} have the name {name!r}")
            self._leaves[name], paths[name] = leaf, path or (name,)
        described = {
            name: dcp.BytesStorageMetadata() if name in arrays else _describe(leaf)
            for name, leaf in self._leaves.items()
        }
        return dcp.Metadata(described, planner_data=paths)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        """Called by DCP. There is nothing to set up."""

    def prepare_local_plan(self, plan: Any) -> Any:
        """Called by DCP. The plan stays as it is."""
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        """Called by DCP on its coordinator. The plans stay as they are."""
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Called by DCP. Reads this rank's items, and returns a future that is done."""
        require_planned_right(planner)
        items = [part for item in plan.items for part in self._parts_of(item, planner)]
        boxes = [item for item in items if item.type != LoadItemType.BYTE_IO]
        # A rank has no item for a tensor of which its shard is empty.
        wanted = [item.storage_index.fqn for item in plan.items]
        wanted += map(str, getattr(planner, "state_dict", ()))
        # Another planner may hand out one buffer again and again.
        takes_all = type(planner).resolve_tensor is dcp.DefaultLoadPlanner.resolve_tensor
        for batch in [boxes] if takes_all else [[item] for item in boxes]:
            targets = [planner.resolve_tensor(item).detach() for item in batch]
            self._read(list(map(self._box_of, batch, targets)), wanted)
            for item, target in zip(batch, targets, strict=True):
                planner.commit_tensor(item, target)
        for item in items:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, self._pickle(item.storage_index.fqn))
        return finished_future(None)

    def _box_of(self, item: Any, target: Any) -> _Box:
        name = item.storage_index.fqn
        return name, self._leaves[name], item.storage_offsets, target

    def _parts_of(self, item: Any, planner: Any) -> list[Any]:
        """A saved array fills a tensor of the target in place, and does not replace it."""
        name = item.storage_index.fqn
        if item.type == LoadItemType.BYTE_IO and isinstance(self._leaves[name], _core.Handle):
            target = getattr(planner, "state_dict", {}).get(name)
            if isinstance(target, torch.Tensor):
                metadata = dcp.Metadata({name: _describe(self._leaves[name])})
                return list(create_default_local_load_plan({name: target}, metadata).items)
        return [item]

    def _pickle(self, name: str) -> io.BytesIO:
        """The planner unpickles without care, so it gets a pickle of ours and not the file's."""

        def read_whole(stored: _core.Handle) -> Any:
            tensor = torch.empty(stored.shape, dtype=dtype_named(stored.dtype), device="cpu")
            self._read([(name, stored, [0] * tensor.dim(), tensor)], list(self._leaves))
            return tensor

        data = io.BytesIO()
        torch.save(Decoder(self._builder, read_whole).decode(self._leaves[name], name), data)
        data.seek(0)
        return data

    def _read(self, boxes: list[_Box], wanted: list[str]) -> None:
        tensors = TorchTensors(Call("alone"), is_target=True)
        described = [(name, s, at, tensors.describe(to, name)) for name, s, at, to in boxes]
        self._checkpoint.read(described, wanted)


def _is_branch(wire: Any, name: str, arrays: set[str]) -> bool:
    """Whether DCP would flatten it: a dict, or a list with a dict or a tensor in it."""
    if tag_of(wire) not in ("dict", "list"):
        return False
    return wire[0] == "dict" or any(
        join(name, i) not in arrays
        if isinstance(item, _core.Handle)
        else isinstance(item, tuple) and _is_branch(item, join(name, i), arrays)
        for i, item in enumerate(wire[1])
    )


def _flatten(
    wire: Any, path: tuple[Any, ...], arrays: set[str]
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not _is_branch(wire, ".".join(map(str, path)), arrays):
        yield path, wire
        return
    for key, item in enumerate(wire[1]) if wire[0] == "list" else wire[2]:
        yield from _flatten(item, (*path, key if wire[0] == "list" else str(key)), arrays)


def _describe(leaf: Any) -> Any:
    if not isinstance(leaf, _core.Handle):
        return dcp.BytesStorageMetadata()
    size = torch.Size(leaf.shape)
    whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return dcp.TensorStorageMetadata(TensorProperties(dtype_named(leaf.dtype)), size, [whole])
