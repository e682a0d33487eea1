"""What the tests of resumed conversions share: sources, and what their results must be."""

import os
import zipfile

import pytest
import torch

from harness import shardwright
from places.owners import read_as_owner

MIB = 1 << 20
# .ci/full sets it, for many more kills and formats.
IS_THOROUGH = os.environ.get("SHARDWRIGHT_RESUME") == "all"
on_demand = pytest.mark.skipif(not IS_THOROUGH, reason="on demand: set SHARDWRIGHT_RESUME=all")


def make_state(mebibytes, seed=0):
    """One tensor has over half of the bytes. No size is round."""
    dice, rows = torch.Generator().manual_seed(seed), mebibytes * MIB // 4 // 1031
    state = {"first": torch.randn(rows // 8, 1031, generator=dice)}
    state["tensor"] = torch.randn(rows * 5 // 8, 1031, generator=dice)
    state["bytes"] = torch.randint(256, (331, 303), generator=dice, dtype=torch.uint8)
    for layer in range(6):
        state[f"layer{layer}"] = torch.randn(rows // 24, 1031, generator=dice)
    return state


def options_for(kind, shards=2, largest="5MB"):
    more = {"hf": ["--max-shard-size", largest], "npy": ["--select", "tensor"]}.get(kind, [])
    if kind in ("hdf5", "dcp", "torch-sharded"):
        more = ["--shards", shards]
    return ["--to", kind, *more]


def flip_byte(path, offset):
    """As a disk might: the file keeps its size and its time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def offset_in(path, tensor):
    return path.read_bytes().index(tensor.flatten()[:16].numpy().tobytes())


def assert_as_uninterrupted(found, expected, kind):
    """By the format's own library, and byte for byte but where a native checkpoint has its id."""
    tensors, wanted = read_as_owner(found, kind), read_as_owner(expected, kind)
    assert list(tensors) == list(wanted) != []
    for name, array in wanted.items():
        assert tensors[name].tobytes() == array.tobytes(), name
    if kind == "hdf5":
        assert "unverified" not in shardwright("verify", found).stdout
    elif found.is_dir():
        for file in expected.iterdir():
            assert (found / file.name).read_bytes() == file.read_bytes(), file.name
    else:
        assert found.read_bytes() == expected.read_bytes()
        if kind in ("torch", "npz"):
            with zipfile.ZipFile(found) as archive:
                assert archive.testzip() is None
