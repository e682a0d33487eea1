"""The process's own random generators, as a part of a state."""

from typing import Any

from ._types import PerRank
from ._values.process_generators import ProcessGenerators, redistribute_generators


class GlobalGenerators(PerRank):
    """Stands for the default generators of Python, NumPy and PyTorch, and of the rank's GPU.

    Those are what dropout and shuffling use. On another number of ranks, the old ranks go on with
    their streams, and new ranks get distinct ones that are the same each time.

    Args:
        mesh_dim: As for `PerRank`, where ranks at one position keep their generators in step.
    """

    def __init__(self, mesh_dim: Any = None) -> None:
        super().__init__(ProcessGenerators(), mesh_dim, redistribute_generators)
