"""PerRank values: their place along a mesh, and what becomes of them when their number changes."""

from collections.abc import Callable, Mapping
from typing import Any

from .._errors import UsageError
from .._types import PerRank
from .._values.generators import generator_accessors
from .._values.streams import holds_only_generators, state_for
from .._values.trees import accessors_of


def wire_of(own: PerRank, value_wire: Any, name: str) -> Any:
    position, positions = _place_along(own.mesh_dim, name)
    redistributes = own.redistribute is not None or holds_only_generators(own.value)
    return "per_rank", value_wire, position, positions, redistributes


def _place_along(mesh: Any, name: str) -> tuple[int, int]:
    """This rank's position, and how many there are. Both are 0 for one value on each rank."""
    if mesh is None:
        return 0, 0
    if type(mesh) is tuple and len(mesh) == 2 and 0 <= mesh[0] < mesh[1]:
        return int(mesh[0]), int(mesh[1])
    coordinate = mesh.get_coordinate() if hasattr(mesh, "get_coordinate") else None
    if coordinate is None:
        raise UsageError(
            f'{name!r}: mesh_dim takes a device mesh that this rank is in, such as mesh["dp"], or '
            f"a pair of this rank's position and the number of positions; not {mesh!r:.100}"
        )
    position = 0
    for index, size in zip(coordinate, mesh.shape, strict=True):
        position = position * size + index
    return position, mesh.size()


def redistribute(own: PerRank, position: int, positions: int, saved: list[Any]) -> None:
    """Gives `own` its share of the `saved` states, of which there is another number."""
    hook: Callable[..., Any] | None = own.redistribute
    if hook is None:
        own.value = _put(own.value, state_for(own.value, saved, position))
    else:
        own.value = _put(own.value, hook(saved, position, positions))


def _put(old: Any, state: Any) -> Any:
    """What takes the place of `old`. Objects stay, since the program holds them elsewhere too."""
    if accessors := accessors_of(old) or generator_accessors(old):
        if state is None:
            raise UsageError(f"redistribute returned None for a {type(old).__name__}")
        accessors[1](state)
        return old
    if isinstance(old, dict) and isinstance(state, Mapping):
        items = {key: _put(old.get(key), item) for key, item in state.items()}
        old.clear()
        old.update(items)
        return old
    if type(old) in (list, tuple) and type(state) in (list, tuple) and len(old) == len(state):
        return type(old)(map(_put, old, state))
    if hasattr(old, "shape") and getattr(state, "shape", None) == old.shape:
        old[...] = state
        return old
    return state
