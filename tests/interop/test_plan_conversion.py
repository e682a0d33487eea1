"""`plan --to`, against real conversions and on the shapes of DeepSeek-V3."""

import json
import math
import os
import sys

import pytest
import torch

import deepseek_release
from harness import refusal, shardwright, shardwright_json
from programs import program, run

TO_MEGATRON = "--to", "megatron", "--policy", "megatron-deepseek-v3", "--reverse"
LIMIT = 512 << 20

# A child starts with its parent's peak, so the parent must be small.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print("peak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, file=sys.stderr)
"""


def measured(*command):
    """Its JSON, and the peak memory of its largest process."""
    done = run(sys.executable, "-S", "-c", MEASURE, *command, "--json")
    return json.loads(done.stdout), int(done.stderr.rsplit("peak", 1)[1])


@pytest.mark.parametrize("kind", ["hdf5", "dcp", "hf", "torch"])
def test_it_foretells_what_is_written(tmp_path, kind):
    torch.save({f"{name}.weight": torch.rand(30, 20) for name in "abc"}, tmp_path / "a.pt")
    how = "--to", kind, "--shards", 2, "--dtype", "bfloat16"
    plan = shardwright_json("plan", "a.pt", *how, cwd=tmp_path)
    assert os.listdir(tmp_path) == ["a.pt"]
    real = shardwright_json("convert", "a.pt", "out", *how, cwd=tmp_path)
    assert (plan["files"], plan["bytes_written"]) == (real["files"], real["bytes_written"])
    assert plan["bytes_needed"] == 3 * 30 * 20 * 4
    assert [tensor["dtype"] for tensor in plan["tensors"]] == ["bfloat16"] * 3


def test_it_refuses_what_the_conversion_would(tmp_path):
    torch.save({"w": torch.rand(3)}, source := tmp_path / "a.pt")
    assert "GPTModel" in refusal("plan", source, "--to", "megatron")
    assert "need --to" in refusal("plan", source, "--shards", 2)
    assert (
        "Simulated, on 4 ranks" in shardwright("plan", source, "--to", "dcp", "--ranks", 4).stdout
    )


def test_deepseek_v3_goes_to_megatron_in_little_memory(tmp_path):
    listed = list(deepseek_release.tensors())
    # As in the listing of the release.
    assert (len(listed), sum(math.prod(shape) for *_, shape in listed)) == (91_991, 684_531_386_000)
    deepseek_release.write(tmp_path)
    plan, peak = measured(program("shardwright"), "plan", tmp_path, *TO_MEGATRON, "--ranks", 64)
    assert plan["simulated"] and plan["memory"]["total"] < LIMIT and peak < LIMIT
    sources = {name for tensor in plan["tensors"] for name in tensor["sources"]}
    copies = {"model.layers.61.embed_tokens.weight", "model.layers.61.shared_head.head.weight"}
    assert {name for name, *_ in listed} - sources == copies
    wide = [tensor["name"] for tensor in plan["tensors"] if tensor["dtype"] != "bfloat16"]
    assert len(wide) == 59 and all(name.endswith("router.expert_bias") for name in wide)


@pytest.mark.skipif(not os.environ.get("SHARDWRIGHT_HUGE"), reason="on demand: .ci/full huge")
def test_a_huge_number_of_tensors_takes_no_more_memory_than_planned(tmp_path):
    deepseek_release.write(source := tmp_path / "hub", shrink=128)
    plan = shardwright_json("plan", source, *TO_MEGATRON, "--ranks", 2)
    command = program("shardwright"), "convert", source, tmp_path / "run", *TO_MEGATRON
    real, peak = measured("mpirun", "-n", 2, *command)
    assert real["bytes_written"] == plan["bytes_written"]
    assert plan["memory"]["total"] / 2 < peak <= plan["memory"]["total"]
