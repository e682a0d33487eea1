"""Random streams for ranks that were not there when the generators were saved."""

import copy
import hashlib
import random
import sys
from collections.abc import Mapping
from typing import Any

from .._optional import is_instance
from .generators import generator_accessors, generator_name


def holds_only_generators(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(map(holds_only_generators, items))
    return generator_accessors(value) is not None


def state_for(value: Any, saved: list[Any], position: int) -> Any:
    """The state at `position` of a generator, or of the generators in a dict or a list.

    A position that was saved goes on with its own stream. A new one gets a stream that depends only
    on the saved states and on itself. But where several ranks had all kept a generator in step,
    they may rely on that, as in shuffling data alike, and so a new rank joins them.
    """
    if position < len(saved):
        return saved[position]
    if isinstance(value, dict):
        return {k: state_for(one, [s[k] for s in saved], position) for k, one in value.items()}
    if isinstance(value, list | tuple):
        return [state_for(one, [s[i] for s in saved], position) for i, one in enumerate(value)]
    digests = list(map(_digest, saved))
    if len(saved) > 1 and len(set(digests)) == 1:
        return saved[0]
    # PyTorch's generator on the CPU uses only 32 bits of its seed. Consecutive seeds differ there.
    start = int.from_bytes(_digest(digests)[:7], "little")
    return _seeded_like(value, start + position)


def _digest(state: Any) -> bytes:
    """It goes by the numbers alone, since a format may change the containers' types."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return [plain(value[key]) for key in sorted(value)]
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value.tolist() if hasattr(value, "tolist") else value

    return hashlib.sha256(repr(plain(state)).encode()).digest()


def _seeded_like(generator: Any, seed: int) -> Any:
    """The state that a generator of the same kind has after it has been seeded."""
    if isinstance(generator, random.Random):
        return random.Random(seed).getstate()
    if is_instance(generator, "torch", "Generator"):
        return sys.modules["torch"].Generator(generator.device).manual_seed(seed).get_state()
    if generator_name(generator) == "numpy.Generator":
        return type(generator.bit_generator)(seed).state
    (scratch := copy.deepcopy(generator)).seed(divmod(seed, 1 << 32))
    return scratch.get_state()
