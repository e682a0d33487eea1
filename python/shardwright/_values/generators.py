"""The random generators of Python, PyTorch and NumPy, which are stored as their states."""

import random
import sys
from functools import partial
from typing import Any

from .._optional import is_instance

GENERATORS = ("random.Random", "torch.Generator", "numpy.RandomState", "numpy.Generator")
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def generator_name(value: Any) -> str | None:
    """Which of GENERATORS is the value's very class, if any."""
    name = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
    return name if name in GENERATORS else None


def generator_accessors(value: Any) -> tuple[Any, Any] | None:
    """If the value is a generator, the functions that get its state and set it in place."""
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    name = generator_name(value)
    if name == "numpy.Generator":
        return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
    return (value.get_state, value.set_state) if name else None


def make_generator(name: str, more: list[str], state: Any) -> Any:
    """A new generator with a saved state. For PyTorch's, `more` has the type of its device."""
    made: Any
    if name == "random.Random":
        (made := random.Random()).setstate(state)
        return made
    if name == "torch.Generator":
        if not is_instance(state, "torch", "Tensor"):  # The caller asked for NumPy's arrays.
            return state
        return sys.modules["torch"].Generator(more[0]).set_state(state.cpu())
    import numpy

    algorithm = state["bit_generator"] if isinstance(state, dict) else state[0]
    if algorithm not in _BIT_GENERATORS:
        raise ValueError(f"NumPy has no {algorithm}")
    bits = getattr(numpy.random, algorithm)()
    if name == "numpy.RandomState":
        (made := numpy.random.RandomState(bits)).set_state(state)
        return made
    bits.state = state
    return numpy.random.Generator(bits)
