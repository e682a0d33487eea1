"""A tensor of which a rank holds one stretch of the flattened elements, as under FSDP1."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _torch_internals as internals
from .._errors import UsageError


class FlatShard(torch.Tensor):  # type: ignore[misc]
    """Has the whole tensor's shape, but only says where this rank's elements lie.

    They are `local`, a stretch of the flat tensor `base` that starts at `position`. In the whole
    tensor, flattened in the order of its strides, they start at `start`.
    """

    base: Any
    local: Any
    position: int
    start: int
    # The flat tensors that empty_like() has made, which all shards of one base share. So the state
    # that is made for the parameters in a flat parameter is already joined.
    made: dict[tuple[int, Any], Any]
    made_count: int

    @staticmethod
    def __new__(
        cls: Any,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        start: int,
        base: Any,
        stretch: range,
        made: dict[tuple[int, Any], Any] | None = None,
    ) -> Any:
        shard = internals.make_tensor_without_memory(cls, shape, base.dtype, base.device, strides)
        shard.base, shard.local = base, base[stretch.start : stretch.stop]
        shard.position, shard.start = stretch.start, start
        shard.made, shard.made_count = {} if made is None else made, 0
        return shard

    __torch_function__ = internals.no_torch_function()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.detach.default:
            return args[0].within(args[0].base)
        raise UsageError(
            f"a module's own code calls {func} on a parameter that FSDP1 has flattened, of which "
            "each rank has only a stretch; pass what PyTorch's get_state_dict() gives instead"
        )

    def __repr__(self) -> str:
        return f"FlatShard({list(self.shape)}, {len(self.local)} elements from {self.start})"

    def within(self, base: Any) -> Any:
        """The same stretch of another flat tensor."""
        stretch = range(self.position, self.position + len(self.local))
        return FlatShard(self.shape, self.stride(), self.start, base, stretch)

    def empty_like(self, dtype: Any) -> Any:
        self.made_count += 1
        if (key := (self.made_count, dtype)) not in self.made:
            # No load fills the padding.
            self.made[key] = torch.zeros_like(self.base, dtype=dtype)
        return self.within(self.made[key])

    def boxes(self) -> Iterator[tuple[list[int], Any]]:
        """Each box that this rank holds: its offset in the whole tensor, and a view of it."""
        if len(self.local) == 0:
            return
        order = sorted(range(self.dim()), key=lambda dim: -self.stride(dim))
        back = [order.index(dim) for dim in range(self.dim())]
        sizes, at = [self.shape[dim] for dim in order], 0
        for offset, shape in _boxes_of_stretch(sizes, self.start, self.start + len(self.local)):
            view = self.local[at : (at := at + math.prod(shape))].view(shape)
            yield [offset[dim] for dim in back], view.permute(back)


def _boxes_of_stretch(shape: list[int], start: int, end: int) -> list[tuple[list[int], list[int]]]:
    """The offsets and shapes of the boxes that cover some row-major elements, in their order."""
    if start >= end:
        return []
    if not shape:
        return [([], [])]
    row = math.prod(shape[1:])

    def in_row(index: int, first: int, last: int) -> list[tuple[list[int], list[int]]]:
        inner = _boxes_of_stretch(shape[1:], first - index * row, last - index * row)
        return [([index, *offset], [1, *sizes]) for offset, sizes in inner]

    first_whole, end_of_whole = -(-start // row), end // row
    if first_whole > end_of_whole:
        return in_row(end_of_whole, start, end)
    whole = [first_whole, *[0] * len(shape[1:])], [end_of_whole - first_whole, *shape[1:]]
    return [
        *in_row(first_whole - 1, start, first_whole * row),
        *([whole] if first_whole < end_of_whole else []),
        *in_row(end_of_whole, end_of_whole * row, end),
    ]
