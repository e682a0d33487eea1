"""Lets dcp.save and dcp.async_save write any format."""

import dataclasses
import os
from collections import defaultdict
from typing import Any, Unpack

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import WriteItemType

from . import _core
from ._api import SaveOptions, save_options
from ._buffers import LiveBuffers
from ._dcp_layouts import require_planned_right
from ._errors import MismatchError, UsageError
from ._groups import Call, Team, Timeout, open_doors, torch_distributed
from ._jobs import Path
from ._kinds import add_marks
from ._reports import save_report
from ._saving import SavingEncoder
from ._tensors import BUFFER, PLAIN, Tensors, describe_boxes


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """Lets `torch.distributed.checkpoint.save` write any format, in place of `FileSystemWriter`.

    It serves DCP's `async_save` too. The ranks find each other through DCP's plans, so the save is
    collective over whichever group DCP uses, on whichever thread.

    Args:
        path: The file or folder to write.
        format: As for `save`.
        timeout: As for `load`.
        **options: As for `save`, but `overwrite` is true by default, as it is in DCP.
    """

    def __init__(
        self,
        path: Path,
        format: str | None = None,
        *,
        timeout: Timeout = None,
        **options: Unpack[SaveOptions],
    ) -> None:
        self._path = _core.absolute_path(os.fsdecode(path))
        self._options = save_options(format, {"overwrite": True, **options})
        self._timeout = timeout
        self._own_plan: Any = None
        self._meeting: Any = None

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self._path = _core.absolute_path(os.fsdecode(checkpoint_id or self._path))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UsageError("StorageWriter needs use_collectives=True")

    def prepare_local_plan(self, plan: Any) -> Any:
        if not getattr(plan, "usable", True):
            raise UsageError("StorageWriter does not work with a planner that caches its plans")
        # As it is before DCP deals out the replicas: the engine does that, and compares them.
        self._own_plan = plan
        is_local = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
        self._meeting, address = open_doors(is_local or not torch_distributed())
        return dataclasses.replace(plan, storage_data=address)

    def prepare_global_plan(self, plans: Any) -> Any:
        addresses = [plan.storage_data for plan in plans]
        return [dataclasses.replace(p, storage_data=(i, addresses)) for i, p in enumerate(plans)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        meeting, self._meeting = self._meeting, None
        call = Call(Team(meeting.join(*plan.storage_data), {}), self._timeout)
        try:
            self._save(call, planner, finds_buffers=False)
        except MismatchError:
            # Nothing has been written, and every rank is here. Buffers may differ between ranks,
            # but finding out which tensors those are takes time, and most models have none that do.
            self._save(call, planner, finds_buffers=True)
        done = torch.futures.Future()
        done.set_result([])
        return done

    def finish(self, metadata: Any, results: Any) -> None:
        pass

    def _save(self, call: Call, planner: Any, finds_buffers: bool) -> None:
        tensors = Tensors(call.team, is_target=False)
        wire = call.together(
            "reading the state",
            lambda: self._encode(planner, tensors, LiveBuffers() if finds_buffers else None),
        )
        save_report(_core.save(call.core, wire, self._path, self._options), call.rank)

    def _encode(self, planner: Any, tensors: Tensors, buffers: LiveBuffers | None) -> Any:
        require_planned_right(planner)
        by_name = defaultdict(list)
        for item in self._own_plan.items:
            by_name[item.index.fqn].append(item)
        paths = self._own_plan.planner_data or {}
        tree: dict[Any, Any] = {}
        encoder = SavingEncoder(tensors, self._options["format"])
        for name, items in by_name.items():
            *parents, last = paths.get(name, (name,))
            node = tree
            for key in parents:
                node = node.setdefault(key, {})
            if items[0].type == WriteItemType.BYTE_IO:
                node[last] = encoder.encode(_plain_value(items[0], planner), name)
            else:
                node[last] = _encode_tensor(name, items, planner, tensors, buffers)
        add_marks(wire := _to_wire(tree), encoder.marked)
        return wire


def _plain_value(item: Any, planner: Any) -> Any:
    kind = type(planner)
    steps = ("resolve_data", "transform_object")
    if all(getattr(kind, step, None) is getattr(dcp.DefaultSavePlanner, step) for step in steps):
        return planner.lookup_object(item.index)  # It would only pickle this.
    data = planner.resolve_data(item)
    data.seek(0)  # The planner has just pickled it from the caller's own value.
    return torch.load(data, weights_only=False)


def _encode_tensor(
    name: str, items: list[Any], planner: Any, tensors: Tensors, buffers: LiveBuffers | None
) -> Any:
    data = [planner.resolve_data(item) for item in items]
    shape = items[0].tensor_data.size
    role = BUFFER if buffers and buffers.has(name, data[0]) else PLAIN
    if len(items) == 1 and data[0].shape == shape:
        return tensors.describe(data[0], name, role)
    offsets = [item.tensor_data.chunk.offsets for item in items]
    return describe_boxes(
        shape, [*zip(offsets, map(tensors.torch.view, data), strict=True)], tensors.rank, role
    )


def _to_wire(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    # In DCP's paths, a number is a position in a list.
    if node and all(isinstance(key, int) for key in node):
        return "list", [_to_wire(node.get(i, {})) for i in range(max(node) + 1)]
    return "dict", 0, [(key, _to_wire(item)) for key, item in node.items()], []
