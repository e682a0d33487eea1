"""What the engine tells of a checkpoint, or of the union of the ranks' states."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Listed(NamedTuple):
    """One tensor. Tied names have one `identity`."""

    shape: tuple[int, ...]
    dtype: str
    identity: int
    is_made_by_policy: bool


def read_listing(rows: Iterable[Any]) -> dict[str, Listed]:
    return {row[0]: Listed(*row[1:]) for row in rows}


def is_block_scale(name: str, names: Any) -> bool:
    """Whether the rules take this tensor along with its weight, so that it needs none itself."""
    return name.endswith("_scale_inv") and name.removesuffix("_scale_inv") in names
