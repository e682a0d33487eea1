"""One gloo rank on which the contenders of a load take turns. Its argument is a JSON object."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwright as sw
from models import model_of
from rank_meter import crc_of, measure, return_free_memory, tell
from torch_rank import PEERS, Slices, State, allocate

# A load that is ready to be timed. It returns a function that gives the tensors to check.
Load = Callable[[], Callable[[], list[torch.Tensor]]]
READERS: dict[str, Callable[[str], Any]] = {
    "sw.read": sw.read,
    "torch.load": torch.load,
    # What load_file() gives still lies in the file's pages.
    "load_file": lambda path: {name: tensor.clone() for name, tensor in load_file(path).items()},
}


def into_tensors(who: str, path: str, state: State, slices: Slices) -> Load:
    def load() -> Callable[[], list[torch.Tensor]]:
        if who == "sw.load":
            sw.load(state, path)
        else:
            PEERS[who](path, state, slices)
        return lambda: [local for local, _ in slices.values()]

    return load


def into_meta_model(who: str, path: str, state: State, slices: Slices) -> Load:
    model = model_of(state.items())

    def locals_of() -> list[torch.Tensor]:
        return [model.get_parameter(name).detach().to_local() for name in slices]

    def load() -> Callable[[], list[torch.Tensor]]:
        if who == "sw.load":
            sw.load(model, path)
        else:
            model.to_empty(device="cpu")
            own = {n: (t, slices[n][1]) for n, t in zip(slices, locals_of(), strict=True)}
            PEERS[who](path, model.state_dict(), own)
        return locals_of

    return load


def into_nothing(who: str, path: str, names: list[str]) -> Load:
    def load() -> Callable[[], list[torch.Tensor]]:
        tensors = READERS[who](path)
        return lambda: [tensors[name] for name in names]

    return load


def take_turn(who: str, path: str, into: str, manifest: Path, by: str) -> dict[str, float]:
    """Into a target that is made anew."""
    return_free_memory()
    makers = {"empty": torch.empty, "touched": torch.ones}
    state, slices = allocate(manifest, by, makers.get(into, on_meta))
    if into == "nothing":
        load = into_nothing(who, path, list(state))
    else:
        load = (into_meta_model if into == "meta" else into_tensors)(who, path, state, slices)
    new = 0 if into == "touched" else sum(local.nbytes for local, _ in slices.values())
    loaded, figures = measure(load, new=new)
    return figures | {"crc": crc_of(loaded()), "new": new}


def on_meta(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def main(manifest: str, by: str, into: str, paths: dict[str, str], rounds: int) -> None:
    dist.init_process_group("gloo")
    state, slices = allocate(Path(manifest), by)
    # Loading one small tensor first keeps lazy imports out of everybody's time.
    last = next(reversed(state))
    for who in sorted(paths.keys() & PEERS.keys()):
        PEERS[who](paths[who], {last: state[last]}, {last: slices[last]})
    return_free_memory()
    if into == "touched":
        for who, path in list(paths.items()) * rounds:
            for local, _ in slices.values():
                local.fill_(1)
            loaded, figures = measure(into_tensors(who, path, state, slices))
            tell(who, figures | {"crc": crc_of(loaded())})
    else:
        del state, slices
        ours = next(iter(paths.values()))
        for _ in range(rounds):
            tell("sw.load, touched", take_turn("sw.load", ours, "touched", Path(manifest), by))
            for who, path in paths.items():
                tell(who, take_turn(who, path, into, Path(manifest), by))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
