"""Checkpoints that other people wrote, against the tensors that their own libraries read."""

import json
import os
from pathlib import Path

import pytest
import torch

from harness import assert_slices, fingerprint, load_slices, load_tensors, shardwright

FOLDER = os.environ.get("SHARDWRIGHT_CORPUS")
EXPECTED = json.loads((Path(FOLDER) / "expected.json").read_text()) if FOLDER else {"none": {}}
RESNET = "akamaster+pytorch_resnet_cifar10/resnet20-12fca82f.th"


def assert_as_expected(tensors, checkpoint):
    # Tensors inside foreign objects are not listed, so there may be more.
    expected = EXPECTED[checkpoint]
    assert {name: fingerprint(tensors[name]) for name in tensors if name in expected} == expected


@pytest.mark.parametrize("checkpoint", EXPECTED)
def test_load_and_read_give_the_expected_tensors(corpus, checkpoint):
    assert_as_expected(load_tensors(corpus / checkpoint), checkpoint)
    assert_as_expected(load_slices(corpus / checkpoint, by="read")[0].tensors, checkpoint)


@pytest.mark.parametrize("checkpoint", EXPECTED)
def test_the_native_format_keeps_every_tensor_and_value(corpus, checkpoint, tmp_path):
    shardwright("convert", corpus / checkpoint, tmp_path / "native", "--shards", 3, "--no-sync")
    [before] = load_slices(corpus / checkpoint, by="read")
    [after] = load_slices(tmp_path / "native", by="read")
    assert_as_expected(after.tensors, checkpoint)
    assert list(after.tensors) == list(before.tensors)
    assert after.values == before.values


@pytest.mark.parametrize("by", ["rows", "columns"])
def test_resnet_saved_through_data_parallel_loads_unwrapped_on_3_ranks(corpus, tmp_path, by):
    # PyTorch no longer opens legacy files safely, but its digests vouch for the whole tensors.
    whole = load_tensors(corpus / RESNET)
    assert {name: fingerprint(tensor) for name, tensor in whole.items()} == EXPECTED[RESNET]
    saved = {name.removeprefix("state_dict."): tensor for name, tensor in whole.items()}
    assert all(name.startswith("module.") for name in saved)
    unwrapped = {name.removeprefix("module."): tensor for name, tensor in saved.items()}
    model, policy = tmp_path / "model.pt", tmp_path / "policy.yaml"
    torch.save({name: torch.zeros_like(tensor) for name, tensor in unwrapped.items()}, model)
    policy.write_text("select: state_dict\n")

    loaded = load_slices(corpus / RESNET, ranks=3, by=by, module=True, like=model, policy=policy)

    assert_slices(loaded, unwrapped, by)
    for rank in loaded:
        assert sorted(rank.report["through_wrappers"]) == sorted(unwrapped)
        assert rank.report["bytes_needed"] == sum(part.nbytes for part in rank.tensors.values())
