"""Version 1 of the annex and of the safetensors tree entry, as the first release wrote them."""

from collections import OrderedDict

import pytest
import torch

import shardwright as sw
from programs import ROOT

FOLDER = ROOT / "tests/fixtures/annex-1"
FORMATS = ["torch", "torch-legacy", "torch-sharded", "dcp", "h5", "safetensors"]


def make_state():
    """What each file holds. The flat formats can give back little of it without their annex."""
    weight = torch.nn.Parameter(torch.arange(6.0).view(2, 3))
    model = OrderedDict([("module.z.weight", weight), ("module.a.weight", weight)])
    model._metadata = OrderedDict([("", {"version": 2})])
    return {
        "model": model,
        "moments": {1: torch.ones(2, dtype=torch.bfloat16), 0: (torch.tensor(7), None)},
        "values": [3, 2.5, "text", b"\xff", {4, 5}, list(range(5000))],
        "empty": {},
    }


@pytest.mark.parametrize("format", FORMATS)
def test_the_whole_state_comes_back(format):
    found, expected = sw.read(FOLDER / format), make_state()
    assert repr(found) == repr(expected)
    assert found["model"]._metadata == expected["model"]._metadata
