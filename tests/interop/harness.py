"""What the interop tests share: the command, loads through the public API, and bit equality."""

import hashlib
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from programs import ROOT as ROOT
from programs import program, run
from programs import run_on_gloo as run_on_gloo


def shardwright(*arguments, **how):
    """Runs the command. Takes run()'s `ranks`, `status`, `timeout`, `env` and `cwd`."""
    return run(program("shardwright"), *arguments, **how)


def shardwright_json(*arguments, **how):
    """What the command prints with --json."""
    return json.loads(shardwright(*arguments, "--json", **how).stdout)


def refusal(*arguments, **how):
    """The message of a command that must fail."""
    result = shardwright(*arguments, status=2, **how)
    assert result.stdout == ""
    assert result.stderr.count("shardwright: error: ") == 1
    return result.stderr


@dataclass
class Loaded:
    """What one rank received, by dotted name."""

    tensors: dict  # Its slice of each tensor.
    offsets: dict  # Where that slice starts in the whole.
    values: dict  # The repr of each largest part of the tree that holds no tensor.
    report: dict  # Fields of its LoadReport and its RankCost.


def load_slices(path, *, ranks=None, by="rows", dtype=None, **request):
    """Loads a checkpoint through the C++ API, and returns a Loaded for each rank.

    ranks   how many mpirun starts; None runs one process without it
    by      "rows", "columns" (dimension 1, or 0 of a vector), "replicated", a pair for a 2-D mesh
            that cuts dimensions 0 and 1, or "read" for read() instead of load()
    dtype   the torch dtype of the floating-point targets, if not the saved one
    policy  a policy's path or shipped name
    like    a checkpoint whose names, shapes and dtypes the target takes, if not this one's
    module  whether the target is a tree of Modules rather than a flat dict
    read    "auto", "direct" or "shared"
    launch  something like run(), to start the ranks instead of it
    verify, memory, threads   as in LoadOptions
    """
    with tempfile.TemporaryDirectory() as out:
        _run_load_slices(path, out, ranks, by, dtype, request, status=0)
        return [_read_dump(Path(out), rank) for rank in range(ranks or 1)]


def load_error(path, *, ranks=None, by="rows", dtype=None, **request):
    """The messages of a load_slices() that must fail."""
    with tempfile.TemporaryDirectory() as out:
        return _run_load_slices(path, out, ranks, by, dtype, request, status=2).stderr


def load_tensors(path, **options):
    """Every tensor of a checkpoint, whole, by dotted name. Takes load_slices()'s options."""
    return load_slices(path, by="replicated", **options)[0].tensors


def _run_load_slices(path, out, ranks, by, dtype, request, status):
    launch = request.pop("launch", run)
    request = {key: value for key, value in request.items() if value is not None}
    request |= {"path": path, "out": out}
    request |= {"by": by} if isinstance(by, str) else {"by": "mesh", "mesh": by}
    if dtype is not None:
        request["dtype"] = dtype_name(dtype)
    return launch(
        program("load_slices"), json.dumps(request, default=str), ranks=ranks, status=status
    )


def _read_dump(out, rank):
    dump = json.loads((out / f"{rank}.json").read_text())
    loaded = Loaded({}, {}, dump["values"], dump["report"])
    with open(out / f"{rank}.bin", "rb") as payload:
        for item in dump["tensors"]:
            dtype = getattr(torch, item["dtype"])
            raw = torch.empty(math.prod(item["shape"]) * dtype.itemsize, dtype=torch.uint8)
            assert payload.readinto(raw.numpy()) == len(raw)
            loaded.tensors[item["name"]] = raw.view(dtype).reshape(item["shape"])
            loaded.offsets[item["name"]] = tuple(item["offset"])
    return loaded


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def bits(tensor):
    """The row-major bytes of a tensor's values, as a flat uint8 tensor."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element or none counts as contiguous whatever its strides.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def fingerprint(tensor):
    """[dtype, shape, start of the SHA-256], as the corpus's expected.json has it."""
    digest = hashlib.sha256(bits(tensor).numpy()).hexdigest()[:16]
    return [dtype_name(tensor.dtype), list(tensor.shape), digest]


def assert_bit_equal(found, expected, name="tensor"):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (
        f"{name}: found {found.dtype} {list(found.shape)}, "
        f"expected {expected.dtype} {list(expected.shape)}"
    )
    if not torch.equal(bits(found), bits(expected)):
        wrong = (bits(found) != bits(expected)).nonzero()
        first = int(wrong[0]) // found.dtype.itemsize
        raise AssertionError(f"{name}: {len(wrong)} bytes differ, the first in element {first}")


def assert_same_tensors(found, expected):
    """Two dicts have the same names, and bit-equal tensors under them."""
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert_bit_equal(found[name], tensor, name)


def chunk(tensor, dim, parts, index):
    """Part `index` of torch.chunk, which leaves out the empty parts at the end."""
    if dim >= tensor.dim():
        return tensor
    chunks = torch.chunk(tensor, parts, dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(dim, 0, 0)


def slice_of(tensor, by, ranks, rank):
    """PyTorch's slice of a whole tensor for one rank, under load_slices()'s `by`."""
    if by in ("replicated", "read"):
        return tensor
    if by in ("rows", "columns"):
        return chunk(tensor, 1 if by == "columns" and tensor.dim() > 1 else 0, ranks, rank)
    row, column = divmod(rank, by[1])
    return chunk(chunk(tensor, 0, by[0], row), 1, by[1], column)


def assert_slices(loaded, whole, by="rows"):
    """Each rank of a load_slices() result holds exactly its slice of every tensor in `whole`."""
    for rank, part in enumerate(loaded):
        expected = {name: slice_of(tensor, by, len(loaded), rank) for name, tensor in whole.items()}
        assert_same_tensors(part.tensors, expected)
