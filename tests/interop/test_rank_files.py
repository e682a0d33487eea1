"""Checkpoints in which each of PyTorch's ranks wrote files of its own."""

import ast
import shutil
from pathlib import Path

import pytest
import torch

import write_dcp
import write_ranks
from harness import (
    assert_same_tensors,
    assert_slices,
    load_error,
    load_slices,
    load_tensors,
    refusal,
    run_on_gloo,
    shardwright,
    shardwright_json,
)

TENSORS = {f"model.{name}": tensor for name, tensor in write_dcp.make_tensors().items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_on_gloo(Path(write_ranks.__file__), folder, ranks=4, forked=True)
    return folder


def copy_without(folder, pattern, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(pattern))


@pytest.mark.parametrize(
    "path", [*write_ranks.MESHES, "strided/model_*.pt", "sharded_tensors", "dcp_ranks", "dcp_zstd"]
)
def test_each_rank_gets_its_slices_and_the_plain_values(saved, path):
    loaded = load_slices(saved / path, ranks=3, by="columns")
    assert_slices(loaded, TENSORS, "columns")
    values = {name: ast.literal_eval(text) for name, text in loaded[0].values.items()}
    assert values == write_dcp.VALUES


@pytest.mark.parametrize("folder", ["blocks", "dcp_zstd"])
def test_shared_reads_verify_every_byte(saved, folder):
    loaded = load_slices(saved / folder, ranks=3, by="columns", read="shared", memory=1 << 20)
    assert_slices(loaded, TENSORS, "columns")
    assert [rank.report["bytes_unverified"] for rank in loaded] == [0, 0, 0]


@pytest.mark.parametrize(
    ("folder", "left_out"), [("legacy", "model.float8"), ("dcp_safetensors", "model.transposed")]
)
def test_files_without_checksums(saved, folder, left_out):
    expected = {name: tensor for name, tensor in TENSORS.items() if name != left_out}
    assert_same_tensors(load_tensors(saved / folder), expected)


def test_stages_ties_and_each_ranks_own_state(saved):
    assert shardwright_json("inspect", saved / "mixed")["format"] == "torch-sharded"
    assert "tied to embed" in shardwright("inspect", saved / "mixed").stdout
    loaded = load_slices(saved / "mixed", by="read")[0]
    own = {f"generator.{rank}": torch.full([2], float(rank)) for rank in range(4)}
    w, vector = TENSORS["model.even"], TENSORS["model.vector"]
    whole = {"embed": w, "head": w, "listed.0": w * 0, "stage0": vector, "stage1": vector}
    assert_same_tensors(loaded.tensors, whole | own)
    assert loaded.values["position"] == "{0: 0, 1: 1, 2: 2, 3: 3}"
    assert_same_tensors(load_slices(saved / "dcp_own", by="read")[0].tensors, own)


def test_what_has_no_single_value_is_refused(saved):
    message = load_error(saved / "partial")
    assert '"sum"' in message
    assert "Partial" in message
    assert "ranks 0 and 2 hold different values" in load_error(saved / "drifted")


@pytest.mark.parametrize(
    ("folder", "name", "rank"),
    [
        ("rows", "rank_1.pt", 1),
        ("rows", "rank_3.pt", 3),
        ("replicated_rows", "rank_[23].pt", 2),
        ("sharded_tensors", "part-000.bin", 0),
        ("sharded_tensors", "part-003.bin", 3),
        ("dcp_ranks", "__1.metadata", 1),
        ("dcp_ranks", "__3.metadata", 3),
        ("dcp_safetensors", "shard-00002-*", 1),
    ],
)
def test_a_missing_rank_is_named(saved, tmp_path, folder, name, rank):
    assert f"rank {rank} is missing" in refusal(
        "inspect", copy_without(saved / folder, name, tmp_path)
    )


@pytest.mark.parametrize(
    "path",
    [
        "rows/rank_0.pt",
        "sharded_tensors/part-003.bin",
        "dcp_ranks/__0.metadata",
        "dcp_zstd/__1_0.distcp",
        "dcp_safetensors/shard-00001-model-00001-of-00001.safetensors",
    ],
)
def test_a_lone_shard_says_what_it_is(saved, path):
    assert "one rank's shard" in refusal("inspect", saved / path)


def test_two_sets_in_one_folder_ask_for_a_pattern(saved):
    assert "give a pattern" in refusal("inspect", saved / "strided")
    assert "no file has this name or matches it" in refusal("inspect", saved / "strided/optim_*.pt")


def test_ranks_are_sorted_as_numbers(tmp_path):
    for rank in range(12):
        torch.save({"position": rank}, tmp_path / f"rank_{rank}.pt")
    positions = load_slices(tmp_path, by="read")[0].values
    assert str({rank: rank for rank in range(12)}) in "".join(positions.values())
    (tmp_path / "rank_10.pt").unlink()
    assert "rank 10 is missing" in refusal("inspect", tmp_path)


def test_numbered_checkpoints_are_not_taken_for_ranks(tmp_path):
    for epoch in range(2):
        torch.save({"w": torch.randn(2)}, tmp_path / f"epoch_{epoch}.pt")
    assert "several checkpoints" in refusal("inspect", tmp_path)
    assert "several checkpoints" in refusal("inspect", tmp_path / "*.pt")
