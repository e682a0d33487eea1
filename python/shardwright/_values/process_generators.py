"""The generators that a process uses when it names none."""

import importlib.util
import random
import sys
from typing import Any

from .._errors import MismatchError
from .streams import state_for


class ProcessGenerators:
    """Its state has the keys that Transformers' Trainer gives these generators."""

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate()}
        if numpy := sys.modules.get("numpy"):
            state["numpy"] = numpy.random.get_state()
        if torch := sys.modules.get("torch"):
            state["cpu"] = torch.get_rng_state()
            if torch.cuda.is_initialized():
                state["cuda"] = torch.cuda.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict) or "python" not in state:
            raise MismatchError("what was saved in the place of GlobalGenerators is something else")
        version, numbers, gaussian = state["python"]
        random.setstate((version, tuple(numbers), gaussian))
        if "numpy" in state and importlib.util.find_spec("numpy"):
            importlib.import_module("numpy.random").set_state(state["numpy"])
        if (torch := sys.modules.get("torch")) and "cpu" in state:
            torch.set_rng_state(state["cpu"])
            if state.get("cuda") is not None and torch.cuda.is_available():
                torch.cuda.set_rng_state(_of_own_gpu(state["cuda"]))


def _of_own_gpu(state: Any) -> Any:
    """Some tools save the generators of all the host's GPUs, in a list."""
    if not isinstance(state, list | tuple):
        return state
    return state[sys.modules["torch"].cuda.current_device() % len(state)]


def redistribute_generators(saved: list[dict[str, Any]], position: int, _: int) -> Any:
    kinds: dict[str, Any] = {"python": random.Random()}
    if importlib.util.find_spec("numpy"):
        kinds["numpy"] = importlib.import_module("numpy.random").RandomState()
    if torch := sys.modules.get("torch"):
        kinds["cpu"] = torch.Generator()
        if torch.cuda.is_available():
            kinds["cuda"] = torch.Generator("cuda")
    common = {
        key: kind for key, kind in kinds.items() if all(s.get(key) is not None for s in saved)
    }
    return state_for(common, saved, position)
