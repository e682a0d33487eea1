"""State that lies in a subfolder, or behind a dead link, is never passed over."""

import os

import pytest
import torch
from safetensors.torch import save_file

from harness import refusal, shardwright


def make_folder(folder, other, value):
    (folder / other).parent.mkdir(parents=True)
    save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    torch.save({"w": torch.full([9], value)}, folder / other)
    return folder


@pytest.mark.parametrize("other", ["ema/model.pt", "train_state/rank0.pt", "heads/a/head.pth"])
def test_a_file_in_a_subfolder_is_state(tmp_path, other):
    a, b = make_folder(tmp_path / "a", other, 3.0), make_folder(tmp_path / "b", other, 4.0)
    shardwright("verify", a)
    assert other in shardwright("diff", a, b, status=1).stdout
    assert other in refusal("convert", a, tmp_path / "out.pt")
    os.truncate(a / other, 100)
    assert other in shardwright("verify", a, status=1).stdout


@pytest.mark.parametrize(
    "other", ["data/batch.pt", "checkpoint-400/optimizer.pt", "original/a.pth"]
)
def test_data_and_other_steps_are_not(tmp_path, other):
    a, b = make_folder(tmp_path / "a", other, 3.0), make_folder(tmp_path / "b", other, 4.0)
    shardwright("diff", a, b)
    shardwright("convert", a, tmp_path / "out.pt")


def test_a_dead_link_is_lost_state(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "optimizer.pt").symlink_to("gone")
    assert "optimizer.pt" in shardwright("verify", tmp_path, status=1).stdout
