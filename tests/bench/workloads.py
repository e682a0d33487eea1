"""The benchmark's checkpoints. Each is made when first asked for, and kept for later runs."""

import functools
import json
import math
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from programs import program, run, run_on_gloo
from shapes import SHAPES
from targets import describe_target

SAVE_RANKS = 4
LOAD_RANKS = 2
SHARING_RANKS = 4
TORCH_RANK = Path(__file__).with_name("torch_rank.py")


@dataclass(frozen=True)
class Workload:
    name: str
    scale: int
    scratch: Path
    # What the target is, if not the tensors as they are stored: a key of targets.VARIANTS.
    variant: str = "plain"

    @property
    def folder(self) -> Path:
        return self.scratch / f"{self.name}-{self.scale}"

    @property
    def manifest(self) -> Path:
        """JSON: the target's names, shapes and dtype, and the CRC-32 of each rank's slices."""
        path = self.folder / f"{self.variant}.json"
        if not path.exists():
            path.write_text(
                json.dumps(describe_target(self.checkpoint("safetensors"), self.variant))
            )
        return path

    def checkpoint(
        self, format: str, write: Callable[["Workload", Path], None] | None = None
    ) -> Path:
        path = self.folder / format
        if not path.exists():
            print(f"Making {path}", file=sys.stderr)
            # An interrupted run must leave nothing that looks finished.
            partial = self.folder / f"{format}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            write = write or (WRITERS | OWN_WRITERS.get(self.name, {}))[format]
            write(self, partial / format)
            (partial / format).rename(path)
            partial.rmdir()
        return path


def write_safetensors(workload: Workload, path: Path, seed: int = 0) -> None:
    # PyTorch takes seconds to import, and only a first run needs it in this process.
    import numpy
    import torch
    from safetensors.torch import save_file

    generator = numpy.random.default_rng(seed)
    tensors = {}
    for name, shape in SHAPES[workload.name](workload.scale).items():
        noise = generator.integers(-(2**15), 2**15, shape, dtype=numpy.int16)
        noise &= ~0x4000  # No NaN, whose bits a cast need not keep.
        tensors[name] = torch.from_numpy(noise).view(torch.bfloat16)
    if workload.name == "tied":
        tensors["head"].copy_(tensors["embed"])
    save_file(tensors, path, {"format": "pt"})


def fetch_gpt2(workload: Workload, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("openai-community/gpt2", "model.safetensors"), path)


def write_torch(workload: Workload, path: Path) -> None:
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(workload.checkpoint("safetensors")), path)


def write_tensorizer(workload: Workload, path: Path) -> None:
    from safetensors.torch import load_file
    from tensorizer import TensorSerializer

    serializer = TensorSerializer(str(path))
    serializer.write_state_dict(load_file(workload.checkpoint("safetensors")))
    serializer.close()


def write_dcp(workload: Workload, path: Path, ranks: int = SAVE_RANKS) -> None:
    source = workload.checkpoint("safetensors")
    arguments = "save", workload.manifest, "rows", source, path
    run_on_gloo(TORCH_RANK, *arguments, ranks=ranks, forked=True)


def write_converted(options: str, workload: Workload, path: Path) -> None:
    source = workload.checkpoint("safetensors")
    run(program("shardwright"), "convert", source, path, *options.split(), timeout=1800)


def write_zeros(
    workload: Workload, path: Path, others: dict[str, tuple[str, int, list[int]]] | None = None
) -> None:
    """A sparse safetensors file. `others` has the dtype, its size and the shape of some tensors."""
    header, end = {}, 0
    forms = {k: ("BF16", 2, shape) for k, shape in SHAPES[workload.name](workload.scale).items()}
    for name, (dtype, size, shape) in (forms | (others or {})).items():
        begin, end = end, end + size * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)


Writers = dict[str, Callable[[Workload, Path], None]]
WRITERS: Writers = {
    "safetensors": write_safetensors,
    "dcp": write_dcp,
    "unsharded": functools.partial(write_dcp, ranks=1),
    "torch": write_torch,
    "tensorizer": write_tensorizer,
    "native": functools.partial(write_converted, f"--shards {SAVE_RANKS}"),
    "native64": functools.partial(write_converted, "--shards 64"),
    "float32": functools.partial(write_converted, f"--shards {SAVE_RANKS} --dtype float32"),
}
OWN_WRITERS: dict[str, Writers] = {
    "gpt2": {"safetensors": fetch_gpt2},
    # This one does not fit in memory.
    "tenfold": {
        "safetensors": write_zeros,
        "dcp": functools.partial(write_converted, f"--to dcp --shards {SAVE_RANKS}"),
    },
}
