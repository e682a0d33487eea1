"""GPT-2 from the Hugging Face hub, through 4 native shards into other shardings."""

import shutil
from pathlib import Path

import h5py
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file

from harness import assert_bit_equal, assert_slices, load_slices, shardwright


@pytest.fixture(scope="module")
def download():
    try:
        return hf_hub_download("openai-community/gpt2", "model.safetensors")
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached, and GPT-2 is not cached: {error}")


@pytest.fixture(scope="module")
def weights(download):
    tensors = load_file(download)
    assert tensors["wte.weight"].shape == (50257, 768)
    return tensors


@pytest.fixture(scope="module")
def native(download, tmp_path_factory):
    path = tmp_path_factory.mktemp("gpt2") / "native"
    shardwright("convert", download, path, "--shards", 4, "--no-sync", ranks=3)
    yield path
    shutil.rmtree(path)


@pytest.mark.parametrize("by", ["rows", "columns"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_each_rank_gets_pytorchs_slices(native, weights, ranks, by):
    loaded = load_slices(native, ranks=ranks, by=by)
    assert_slices(loaded, weights, by)
    assert [rank.report["bytes_unverified"] for rank in loaded] == [0] * ranks


def test_a_rank_reads_little_more_than_its_rows(native):
    for rank in load_slices(native, ranks=3):
        needed = sum(part.nbytes for part in rank.tensors.values())
        assert rank.report["bytes_needed"] == needed
        assert needed <= rank.report["bytes_read"] <= 1.05 * needed


def test_h5py_reads_whole_tensors_from_the_index(native, weights):
    assert len([file for file in native.iterdir() if file.name != "index.h5"]) == 4
    with h5py.File(native / "index.h5") as index:
        for name, tensor in weights.items():
            assert_bit_equal(torch.from_numpy(index[name][()]), tensor, name)


def test_transformers_gives_equal_logits_after_a_trip_to_hf(download, native, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer  # It takes seconds to import.

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("openai-community/gpt2", name)
    original = Path(download).parent
    options = ["--to", "hf", "--max-shard-size", "200MB", "--assets", original, "--no-sync"]
    shardwright("convert", native, tmp_path / "hf", *options, ranks=2)
    sizes = [file.stat().st_size for file in tmp_path.glob("hf/model-*-of-00004.safetensors")]
    assert len(sizes) == 4 and max(sizes) < 200e6

    tokens = AutoTokenizer.from_pretrained(tmp_path / "hf")("Any checkpoint", return_tensors="pt")
    with torch.no_grad():
        ours, theirs = (
            AutoModelForCausalLM.from_pretrained(path)(**tokens).logits
            for path in (tmp_path / "hf", original)
        )
    assert_bit_equal(ours, theirs)
