"""Nothing is lost on a trip through every format."""

import argparse
import os
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from harness import assert_bit_equal, refusal, shardwright, shardwright_json
from test_corpus import EXPECTED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

FORMATS = ["torch", "h5", "dcp", "safetensors", "torch-sharded", "hf", "torch-legacy", "hdf5"]


def convert(source, kind, folder, **how):
    options = ["--to", kind, "--shards", 3, "--max-shard-size", "100kB", "--whole-snapshot"]
    shardwright("convert", source, folder / kind, *options, "--no-sync", **how)
    return folder / kind


def outline(path):
    """Order, ties, types and plain values: all that `diff` passes over."""
    found = shardwright_json("inspect", path)
    found["metadata"].pop("format", None)
    tensors = [(item["name"], item.get("tied_to")) for item in found["tensors"]]
    return tensors, found["values"], found["foreign_classes"], found["metadata"]


@pytest.mark.parametrize("checkpoint", EXPECTED)
def test_the_corpus(corpus, checkpoint, tmp_path):
    path = corpus / checkpoint
    for kind in FORMATS:
        path = convert(path, kind, tmp_path)
        shardwright("diff", corpus / checkpoint, path)
    assert outline(path) == outline(corpus / checkpoint)


class Foreign:
    class Inner:
        pass

    def __init__(self):
        self.inner, self.mean, self.me = Foreign.Inner(), torch.ones(2), self


def awkward_state():
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    net[2].weight = net[0].weight
    net[2].bias.requires_grad = False
    return {
        "z": net.state_dict(keep_vars=True),
        7: {
            (1, "a"): torch.ones(1),
            2.5: None,
            True: b"\0\xff",
            "": "empty",
            "a/b.c": torch.ones(2),
        },
        "tuple": (torch.arange(3), [(), [], {}, OrderedDict()], (1, 2)),
        "numbers": [-(2**80), 2**63, float("inf"), -0.0, 1 + 2j],
        "numpy": [np.float32(1.5), np.arange(6, dtype=">i2").reshape(2, 3)],
        "objects": [
            argparse.Namespace(lr=0.1),
            Foreign(),
            {1, 2},
            Path("a"),
            torch.float16,
            torch.Size([2]),
        ],
        "no elements": torch.ones(0, 3),
    }


def assert_alike(found, expected, seen):
    assert type(found) is type(expected)
    if id(expected) in seen:
        assert found is seen[id(expected)]
    elif isinstance(expected, torch.Tensor):
        seen[id(expected)] = found
        assert_bit_equal(found, expected)
        assert found.requires_grad == expected.requires_grad
    elif isinstance(expected, dict):
        assert_alike(list(found.items()), list(expected.items()), seen)
        assert getattr(found, "_metadata", None) == getattr(expected, "_metadata", None)
    elif isinstance(expected, list | tuple):
        for a, b in zip(found, expected, strict=True):
            assert_alike(a, b, seen)
    elif isinstance(expected, Foreign | Foreign.Inner):
        seen[id(expected)] = found
        assert_alike(vars(found), vars(expected), seen)
    else:
        assert pickle.dumps(found) == pickle.dumps(expected)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("kind", FORMATS)
def test_python_gets_back_the_same_objects(tmp_path, kind, protocol):
    torch.save(awkward_state(), tmp_path / "before.pt", pickle_protocol=protocol)
    shardwright("convert", convert(tmp_path / "before.pt", kind, tmp_path), tmp_path / "after.pt")
    before, after = (
        torch.load(tmp_path / f"{n}.pt", weights_only=False) for n in ("before", "after")
    )
    assert_alike(after, before, {})
    assert outline(tmp_path / "after.pt") == outline(tmp_path / "before.pt")


@pytest.mark.parametrize(
    "root",
    [torch.ones(3), [torch.ones(1), 2], 5, {}, OrderedDict(w=torch.nn.Parameter(torch.ones(2)))],
)
def test_a_root_of_any_kind(tmp_path, root):
    torch.save(root, path := tmp_path / "before.pt")
    for kind in FORMATS:
        path = convert(path, kind, tmp_path)
    shardwright("convert", path, tmp_path / "after.pt")
    assert_alike(torch.load(tmp_path / "after.pt"), root, {})


def test_a_files_metadata(tmp_path):
    metadata = {"format": "np", "licence": "naïve\n"}
    save_file({"w": torch.ones(2)}, path := tmp_path / "before", metadata)
    for kind in FORMATS:
        path = convert(path, kind, tmp_path)
    shardwright("convert", path, tmp_path / "after.safetensors")
    with safe_open(tmp_path / "after.safetensors", "pt") as file:
        assert file.metadata() == metadata


def test_a_tie_that_another_tool_has_broken_stays_broken(tmp_path):
    tied = torch.ones(2)
    torch.save({"embed": tied, "head": tied}, tmp_path / "a.pt")
    path = convert(tmp_path / "a.pt", "safetensors", tmp_path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(load_file(path) | {"head": torch.zeros(2)}, tmp_path / "edited", metadata)
    state = torch.load(convert(tmp_path / "edited", "torch", tmp_path))
    assert (state["embed"].tolist(), state["head"].tolist()) == ([1, 1], [0, 0])


def test_a_ranks_file_that_was_saved_anew_is_what_is_read(tmp_path):
    torch.save({"step": 1}, tmp_path / "a.pt")
    path = convert(tmp_path / "a.pt", "torch-sharded", tmp_path)
    torch.save({"step": 2}, path / "rank_1.pt")
    assert torch.load(convert(path, "torch", tmp_path))["step"] == {0: 1, 1: 2, 2: 1}


@pytest.mark.parametrize(
    ("kind", "state", "cause"),
    [
        ("safetensors", {"z": torch.ones(1, dtype=torch.complex128)}, "complex128"),
        ("hf", {"a.b": torch.ones(1), "a": {"b": torch.ones(2)}}, "lose one"),
        ("dcp", {1: torch.ones(1), "1": torch.ones(2)}, "lose one"),
        ("h5", {1: torch.ones(1), "1": torch.ones(2)}, "cannot hold"),
        ("torch", {"s": torch.eye(2).to_sparse()}, "sparse"),
        ("dcp", {"m": torch.ones(2, device="meta")}, "meta tensor"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, kind, state, cause):
    torch.save(state, tmp_path / "a.pt")
    assert cause in refusal("convert", tmp_path / "a.pt", tmp_path / "out", "--to", kind)
    assert os.listdir(tmp_path) == ["a.pt"]
