"""FSDP1 and ZeroRedundancyOptimizer, under real torchrun."""

import itertools
import math
from pathlib import Path

import torch

from programs import ROOT, run_on_gloo
from shardwright._tensors.flat import FlatShard


def test_on_four_ranks_and_fewer(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/interop"), prepend=":")
    script = Path(__file__).parent / "partitioned_ranks.py"
    assert run_on_gloo(script, tmp_path, ranks=4, forked=True).stdout.count("passed") == 4 * 10


def test_every_stretch_is_covered_by_its_boxes():
    for shape, order in (((), ()), ((5,), (0,)), ((2, 1, 3), (0, 1, 2)), ((2, 3, 2), (2, 0, 1))):
        flat = torch.arange(math.prod(shape))
        whole = torch.empty_permuted(shape, order)
        whole = flat.as_strided(shape, whole.stride())
        for start, end in itertools.combinations_with_replacement(range(len(flat) + 1), 2):
            found = []
            for offset, box in FlatShard(
                shape, whole.stride(), start, flat, range(start, end)
            ).boxes():
                place = tuple(slice(at, at + n) for at, n in zip(offset, box.shape, strict=True))
                assert torch.equal(box, whole[place])
                found += box.flatten().tolist()
            assert sorted(found) == list(range(start, end))
