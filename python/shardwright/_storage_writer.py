"""Lets dcp.save and dcp.async_save write any format.

DCP has no call in which a storage's ranks could talk. So each rank puts the address of its sockets
into its local plan, the coordinator puts all addresses into every plan, and in write_data() the
ranks connect and make an ordinary save.
"""

import dataclasses
import os
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import WriteItemType

from . import _core
from ._api import SaveOptions, save_options
from ._errors import UsageError
from ._ranks.groups import Call, listen, torch_distributed
from ._state.saving import SavingEncoder, save_encoded
from ._tensors.dcp_planners import finished_future, require_planned_right
from ._tensors.table import PLAIN, Tensors
from ._types import Path, Timeout, Unpack
from ._values.kinds import add_marks
from ._values.wire import PLAIN_DICT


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
        self._options = save_options(path, format, {"overwrite": True, **options})
        self.reset()
        self._timeout = timeout
        self._own_plan: Any = None
        self._rendezvous: Any = None

    def reset(self, checkpoint_id: Path | None = None) -> None:
        """Called by DCP before a save. A `checkpoint_id` replaces the path."""
        path = os.fsdecode(checkpoint_id or self._options["path"])
        self._options["path"] = _core.absolute_path(path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        """Accepts any path."""
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Called by DCP. Refuses a save with `use_collectives=False`."""
        if not kwargs.get("use_collectives", True):
            raise UsageError("StorageWriter needs use_collectives=True")

    def prepare_local_plan(self, plan: Any) -> Any:
        """Called by DCP. Starts listening for the other ranks, and adds the address to the plan."""
        if not getattr(plan, "usable", True):
            raise UsageError("StorageWriter does not work with a planner that caches its plans")
        # Kept as it is before DCP deals out the replicas. The engine does that, and compares them.
        self._own_plan = plan
        is_local = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
        self._rendezvous, address = listen(is_local or not torch_distributed())
        return dataclasses.replace(plan, storage_data=address)

    def prepare_global_plan(self, plans: Any) -> Any:
        """Called by DCP on its coordinator. Gives each plan its rank and all the addresses."""
        addresses = [plan.storage_data for plan in plans]
        return [dataclasses.replace(p, storage_data=(i, addresses)) for i, p in enumerate(plans)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Called by DCP. Collective. Saves and commits, and returns a future that is done."""
        rendezvous, self._rendezvous = self._rendezvous, None
        call = Call(rendezvous.join(*plan.storage_data), self._timeout)
        save = partial(_core.save, call.core, self._options)
        # dcp.async_save may run in another process, where only its name can show a buffer.
        save_encoded(call, partial(self._encode, planner), save, guesses_buffers=True)
        return finished_future([])

    def finish(self, metadata: Any, results: Any) -> None:
        """Called by DCP on its coordinator. The checkpoint has been committed already."""

    def _encode(self, planner: Any, tensors: Tensors) -> Any:
        """The wire of the state, which it rebuilds as a tree from the flat items of the plan."""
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
                node[last] = _encode_tensor(name, items, planner, tensors)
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


def _encode_tensor(name: str, items: list[Any], planner: Any, tensors: Tensors) -> _core.Handle:
    """One tensor, from the items for this rank's shards of it."""
    data = [planner.resolve_data(item) for item in items]
    shape = items[0].tensor_data.size
    if len(items) == 1 and data[0].shape == shape:
        return tensors.describe(data[0], name, PLAIN)
    offsets = [item.tensor_data.chunk.offsets for item in items]
    boxes = list(zip(offsets, map(tensors.view, data), strict=True))
    _, (_, dtype, _) = boxes[0]
    handle = tensors.describe_boxes(shape, boxes, dtype)
    tensors.held[handle.identity] = handle, data[0], name  # So that it can be found to be a buffer.
    return handle


def _to_wire(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    # In DCP's paths, a number is a position in a list.
    if node and all(isinstance(key, int) for key in node):
        return "list", [_to_wire(node.get(i, {})) for i in range(max(node) + 1)]
    return "dict", PLAIN_DICT, [(key, _to_wire(item)) for key, item in node.items()], []
