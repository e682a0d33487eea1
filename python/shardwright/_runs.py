"""Which indices of each dimension a DTensor's placements leave to one rank."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Run(NamedTuple):
    start: int
    size: int
    local_start: int


def runs_of(shape: Sequence[int], steps: Sequence[tuple[Any, int, int]]) -> list[list[Run]]:
    """`steps` has the mesh's dimensions in the order in which they cut the tensor: of each, its
    placement, its size, and this rank's coordinate."""
    held = [[range(size)] for size in shape]
    for placement, parts, index in steps:
        if hasattr(placement, "dim"):
            # A strided shard takes its chunk of each of several chunks.
            pieces = int(getattr(placement, "split_factor", 1))
            held[placement.dim] = [
                kept
                for piece in range(pieces)
                for kept in _chunk(_chunk(held[placement.dim], pieces, piece), parts, index)
            ]
    return [_number(ranges) for ranges in held]


def _chunk(ranges: list[range], parts: int, index: int) -> list[range]:
    """torch.chunk, on the ranges laid end to end."""
    size = -(-sum(map(len, ranges)) // parts)
    start, kept = index * size, []
    for indices in ranges:
        kept.append(indices[max(start, 0) : max(start + size, 0)])
        start -= len(indices)
    return [indices for indices in kept if indices]


def _number(ranges: list[range]) -> list[Run]:
    runs, local_start = [], 0
    for indices in ranges:
        runs.append(Run(indices.start, len(indices), local_start))
        local_start += len(indices)
    return runs
