"""Models from other people's packages."""

import copy
import sys
from unittest import mock

import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import nn

import shardwright as sw
from harness import assert_bit_equal, assert_same_tensors
from programs import ROOT, run, run_on_gloo

# Only CompressAI's point clouds use this package, which does not import under this PyTorch.
for part in ("", ".data", ".data.datapipes", ".transforms"):
    sys.modules["torch_geometric" + part] = mock.MagicMock(BaseTransform=object)


def test_gpt2_resumes_from_fsdp_under_fsdp_ddp_and_compile_without_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/interop"), prepend=":")
    script = ROOT / "tests/python/gpt2_ranks.py"
    launches = (("train", 4), ("fsdp", 3), ("ddp", 2))
    results = [run_on_gloo(script, how, tmp_path, ranks=ranks) for how, ranks in launches]
    for result in (*results, run(sys.executable, script, "compiled", tmp_path)):
        assert "shardwright:" not in result.stdout + result.stderr


def codec(is_wrapped):
    from compressai.models import ScaleHyperprior

    model = ScaleHyperprior(8, 12)
    is_auxiliary = {p: name.endswith("quantiles") for name, p in model.named_parameters()}
    return {
        "itr": 0,
        "model": nn.DataParallel(model) if is_wrapped else model,
        "optimizer": torch.optim.Adam([p for p, aux in is_auxiliary.items() if not aux], 1e-3),
        "aux_optimizer": torch.optim.Adam([p for p, aux in is_auxiliary.items() if aux], 1e-2),
        "scaler": torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2),
    }


def bare(state):
    return getattr(state["model"], "module", state["model"])


def train_codec(state):
    state["itr"] += 1
    torch.manual_seed(state["itr"])
    images = torch.rand(1, 3, 64, 64)
    out = state["model"](images)
    rate = sum(-likelihood.log().mean() for likelihood in out["likelihoods"].values())
    state["model"].zero_grad()
    state["scaler"].scale(rate + (out["x_hat"] - images).square().mean()).backward()
    state["scaler"].step(state["optimizer"])
    state["scaler"].update()
    bare(state).aux_loss().backward()
    state["aux_optimizer"].step()


@pytest.mark.parametrize("target_is_wrapped", [False, True])
@pytest.mark.parametrize("file_is_wrapped", [False, True])
def test_compressai_resumes_with_no_policy(tmp_path, file_is_wrapped, target_is_wrapped):
    source, target = codec(file_is_wrapped), codec(target_is_wrapped)
    for _ in range(3):
        train_codec(source)
    bare(source).update(force=True)
    torch.save(
        {k: v if k == "itr" else v.state_dict() for k, v in source.items()}, tmp_path / "a.pt"
    )
    assert bare(target).entropy_bottleneck._quantized_cdf.numel() == 0
    sw.load(target, tmp_path / "a.pt")
    assert bare(target).gaussian_conditional._quantized_cdf.shape[0] == 64
    train_codec(source)
    train_codec(target)
    assert_same_tensors(bare(target).state_dict(), bare(source).state_dict())
    assert target["scaler"].get_scale() == source["scaler"].get_scale() == 16


RENAMES = """
rules:
  - rename: {from: "*.downsample.0.*", to: "*.downsample.conv.*"}
  - rename: {from: "*.downsample.1.*", to: "*.downsample.bn.*"}
"""
WRONG_LOAD = """
import re, sys, torch, shardwright as sw
def counter(file, name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/" + file).read())[1])
model = torch.load("model.pt", weights_only=False)
sw.load(torch.nn.Linear(1, 1), "warm.pt")
open("/proc/self/clear_refs", "w").write("5")
before = counter("status", "VmHWM"), counter("io", "rchar")
try:
    sw.load(model, "old.pth", "wrong.yaml")
except sw.MismatchError as error:
    print(counter("status", "VmHWM") - before[0], counter("io", "rchar") - before[1], error)
"""


def test_resnet_loads_through_renames(tmp_path):
    try:
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    source = torchvision.models.resnet18().eval()
    source.load_state_dict(weights)
    state = source.state_dict(keep_vars=True)
    torch.save(state, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    target = torchvision.models.resnet18().eval()
    for block in (target.layer2[0], target.layer3[0], target.layer4[0]):
        parts = copy.copy(block.downsample._modules)
        block.downsample = nn.Sequential()
        block.downsample.conv, block.downsample.bn = parts.values()
    torch.save(target, tmp_path / "model.pt")
    (tmp_path / "right.yaml").write_text(RENAMES)
    assert len(sw.load(target, tmp_path / "old.pth", tmp_path / "right.yaml").through_rules) == 18
    images = torch.rand(2, 3, 64, 64)
    assert_bit_equal(target(images), source(images))

    (tmp_path / "wrong.yaml").write_text(RENAMES.replace("downsample.bn", "downsample_bn"))
    torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "warm.pt")
    grown_kib, bytes_read, message = run(
        sys.executable, "-c", WRONG_LOAD, cwd=tmp_path
    ).stdout.split(" ", 2)
    assert "wrong.yaml:4" in message
    assert "downsample_bn" in message
    assert int(grown_kib) < 8 << 10  # The weights are 45 MiB.
    assert int(bytes_read) < 2 << 20
