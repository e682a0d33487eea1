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
from ._dcp_layouts import require_planned_right
from ._decoding import Decoder
from ._errors import FormatError
from ._foreign import Builder
from ._groups import team_for
from ._jobs import Path, Policy, policy_of
from ._kinds import ARRAY, join, read_marks
from ._tensors import Tensors
from ._torch_tensors import dtype_named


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
        self._checkpoint: _core.UnreadCheckpoint
        self._leaves: dict[str, Any] = {}

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self._path = _core.absolute_path(os.fsdecode(checkpoint_id or self._path))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return os.path.exists(_core.absolute_path(os.fsdecode(checkpoint_id)))

    def read_metadata(self) -> Any:
        self._checkpoint = _core.UnreadCheckpoint(self._path, self._policy)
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
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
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
            places = [(item.storage_index.fqn, item.storage_offsets) for item in batch]
            self._read(
                [
                    (name, self._leaves[name], at, to)
                    for (name, at), to in zip(places, targets, strict=True)
                ],
                wanted,
            )
            for item, target in zip(batch, targets, strict=True):
                planner.commit_tensor(item, target)
        for item in items:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, self._pickle(item.storage_index.fqn))
        done = torch.futures.Future()
        done.set_result(None)
        return done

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

    def _read(self, boxes: list[tuple[str, _core.Handle, Any, Any]], wanted: list[str]) -> None:
        tensors = Tensors(team_for("alone"), is_target=True)
        described = [(name, s, at, tensors.describe(to, name)) for name, s, at, to in boxes]
        self._checkpoint.read(described, wanted)


def _is_branch(wire: Any, name: str, arrays: set[str]) -> bool:
    """As DCP has it: a dict, or a list with a dict or a tensor in it."""
    if not isinstance(wire, tuple) or wire[0] not in ("dict", "list"):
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
