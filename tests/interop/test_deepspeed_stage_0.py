"""DeepSpeed without ZeRO, which saves its master weights with no names."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardwright as sw
from harness import assert_bit_equal, refusal, run_on_gloo, shardwright
from write_deepspeed_stage_0 import Network


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage_0")
    script = Path(__file__).with_name("write_deepspeed_stage_0.py")
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        run_on_gloo(script, folder, ranks=1, forked=True)
    return folder


@pytest.mark.parametrize("variant", ["bf16", "fp16", "fused"])
def test_it_resumes_with_master_weights_and_moments(saved, variant):
    rounded = sw.read(saved / variant / "global_step2/mp_rank_00_model_states.pt")["module"]
    assert torch.equal(rounded["blocks.0.weight"], rounded["blocks.2.weight"])
    model = Network()
    optimizer = torch.optim.AdamW(model.groups(1)[::-1])
    sw.load({"model": model, "optimizer": optimizer}, saved / variant)
    expected = torch.load(saved / f"{variant}.pt")
    assert len(expected) == len(optimizer.state) == 13
    for name, tensors in expected.items():
        parameter = model.get_parameter(name)
        for key, tensor in tensors.items():
            found = parameter if key == "weight" else optimizer.state[parameter][key]
            assert_bit_equal(found, tensor, f"{name}.{key}")
    assert_bit_equal(model.frozen.weight, rounded["frozen.weight"].float())
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]


def test_the_loss_scale_is_kept(saved):
    assert sw.read(saved / "fp16")["loss_scaler"]["cur_scale"] == 4


def test_masters_that_cannot_be_told_apart_are_refused(saved):
    with pytest.raises(sw.FormatError, match=r"blocks\.\d\.weight.*does not name its master"):
        sw.load({"model": Network()}, saved / "reversed")


def test_the_folder_beside_a_trainers_weights_is_part_of_its_state(saved, tmp_path):
    folder = shutil.copytree(saved / "bf16", tmp_path / "checkpoint-2")
    sw.save({"w": torch.ones(2)}, folder / "model.safetensors")
    assert "global_step2" in refusal("convert", folder, tmp_path / "out")
    os.truncate(folder / "global_step2/mp_rank_00_model_states.pt", 1000)
    assert "model_states.pt" in shardwright("verify", folder, status=1).stdout
