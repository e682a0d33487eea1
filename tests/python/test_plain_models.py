"""A model with no loading code of its own is loaded without PyTorch's loader. No other is."""

import sys

import pytest
import torch
from torch import nn

import shardwright as sw


def make_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)))
    model[1][0].weight = model[0].weight
    model.register_buffer("seen", torch.rand(2))
    return model


def load_and_see_pytorchs_loader(model, tmp_path):
    source, called = make_model(), set()
    torch.save(source.state_dict(), tmp_path / "model.pt")
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    try:
        sw.load(model, tmp_path / "model.pt")
    finally:
        sys.setprofile(None)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    return "_load_from_state_dict" in called


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_plain_model_is_filled_directly(tmp_path, device):
    with torch.device(device):
        model = make_model()
    assert not load_and_see_pytorchs_loader(model, tmp_path)
    assert model[1][0].weight is model[0].weight


@pytest.mark.parametrize("method", ["load_state_dict", "_load_from_state_dict"])
@pytest.mark.parametrize("where", ["object", "class", "Module"])
def test_a_replaced_method_runs_wherever_it_was_put(tmp_path, monkeypatch, where, method):
    model, calls = make_model(), []
    owner = {"object": model, "class": nn.Sequential, "Module": nn.Module}[where]
    original = getattr(owner, method)

    def replacement(*arguments, **options):
        calls.append(method)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, replacement)
    assert load_and_see_pytorchs_loader(model, tmp_path)
    assert calls
