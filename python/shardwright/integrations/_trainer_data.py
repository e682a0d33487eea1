"""What a checkpoint of Transformers' Trainer says of the position in the data."""

import dataclasses
import math
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher

from .._api import read
from . import _folders
from ._saves import group, on_root
from ._trainer_folder import INDEX


@dataclasses.dataclass
class Resumption:
    """A checkpoint, and what is kept of it until the training loop gets to use that."""

    path: str
    source: str
    state: dict[str, Any]
    data: dict[str, Any]
    epoch: int = 0
    batches: int = 0
    epoch_generators: dict[str, Any] | None = None
    generators: dict[str, Any] | None = None


def source_of(path: str) -> str:
    """By its index, a checkpoint is told from whatever callbacks have written beside it."""
    is_native = on_root(lambda: INDEX in _folders.names_in(path))
    return _folders.inside(path, INDEX) if is_native else path


def open_checkpoint(path: str) -> Resumption:
    source = source_of(path)

    def part(source: str, name: str = ".") -> Any:
        return read(source, {"select": name}, group=group(), progress="none")

    if source != path:
        return Resumption(path, source, part(source, "trainer_state"), part(source, "data"))
    state = part(source, "trainer_state")
    names = on_root(lambda: _folders.names_in(path))
    data = {"batch_size": state["train_batch_size"]}
    if ranks := sum(name.startswith("rng_state") for name in names):
        data["ranks"] = ranks
    if "training_args.bin" in names:
        args = part(_folders.inside(path, "training_args.bin")).parts["state"]
        data["accumulation"] = args["gradient_accumulation_steps"]
        data["seed"] = args["seed"] if args["data_seed"] is None else args["data_seed"]
    return Resumption(path, source, state, data)


def length_of(dataloader: Any) -> int | None:
    try:
        return len(dataloader)
    except TypeError:
        return None


def order_of(dataloader: Any) -> str | None:
    """Names the order of an epoch's samples, if it is the same for any ranks and batch sizes."""
    dataset = getattr(dataloader, "dataset", None)
    if isinstance(dataset, torch.utils.data.IterableDataset):
        # Workers take turns by batches, and a data set with shards may deal those out to the ranks.
        is_dealt_out = hasattr(dataset, "num_shards") and not isinstance(
            dataloader, DataLoaderDispatcher
        )
        return None if dataloader.num_workers > 1 or is_dealt_out else "stream"
    sampler: Any = getattr(dataloader, "batch_sampler", None)
    while isinstance(sampler, BatchSamplerShard):
        sampler = sampler.batch_sampler
    if type(sampler) is not torch.utils.data.BatchSampler:
        return None
    kind = type(sampler.sampler).__name__
    is_fixed = kind in ("SeedableRandomSampler", "SequentialSampler")
    return f"{kind} of {len(sampler.sampler)}" if is_fixed else None


def position_from_counters(
    state: dict[str, Any], known: dict[str, Any], now: dict[str, Any], length: int | None
) -> dict[str, Any]:
    """What Transformers' own Trainer does not save. It notes the epoch as a fraction."""
    saved = now | known
    # Ranks that share a batch, as under tensor parallelism, are taken to have done so before.
    sharing = now["ranks"] * now["batch_size"] * now["accumulation"] // now["step_size"]
    per_batch = max(saved["ranks"] // sharing, 1) * saved["batch_size"]
    epoch, fraction = divmod(state["epoch"], 1)
    if length is None:
        batches = state["max_steps"] * saved["accumulation"]
        if not fraction and state["global_step"] == state["max_steps"]:
            epoch, fraction = epoch - 1, 1
    else:
        # The fraction is so many of the old batches. Their number follows from the new one's only
        # up to the last, short batch, so the nearest that makes the fraction whole is the one.
        estimate = length * now["step_size"] / now["accumulation"] / per_batch
        slack = math.ceil(now["step_size"] / per_batch)
        near = range(max(int(estimate) - slack, 1), int(estimate) + slack + 1)
        batches = min(
            near, key=lambda n: (abs(n * fraction - round(n * fraction)) > 1e-6, abs(n - estimate))
        )
    samples = round(fraction * batches) * per_batch
    step_size = per_batch * saved["accumulation"]
    return saved | {"epoch": int(epoch), "samples": samples, "step_size": step_size}
