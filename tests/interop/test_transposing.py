"""Conversions that transpose a tensor of many times the memory."""

import pytest
import torch
from safetensors.torch import load_file

from harness import assert_same_tensors, load_tensors, refusal, shardwright, shardwright_json


@pytest.mark.parametrize(
    ("name", "options", "ranks", "read"),
    [
        ("out.pt", [], 3, torch.load),
        ("out.safetensors", [], None, load_file),
        ("native", ["--shards", 1], 3, load_tensors),
        ("native", ["--shards", 2, "--threads", 2], None, load_tensors),
        ("dcp", ["--to", "dcp", "--shards", 1], 2, load_tensors),
    ],
)
def test_the_source_is_read_a_few_times_and_not_once_for_each_extent(
    tmp_path, name, options, ranks, read
):
    torch.manual_seed(0)
    shapes = {"a": (3, 5), "tall": (40_001, 101), "b": (7, 9), "stacked": (2, 30_011, 67)}
    shapes["untiled"] = (4001, 101)
    state = {key: torch.randn(shape) for key, shape in shapes.items()}
    torch.save(state, tmp_path / "in.pt")
    policy = tmp_path / "policy.yaml"
    policy.write_text("rules: [transpose: '*']")
    job = ["convert", tmp_path / "in.pt", tmp_path / name, "--policy", policy, "--memory", "1MiB"]
    report = shardwright_json(*job, *options, ranks=ranks)
    assert_same_tensors(read(tmp_path / name), {key: t.mT for key, t in state.items()})
    shardwright("verify", tmp_path / name)
    assert report["bytes_read"] < 8 * report["bytes_written"]
    assert report["bytes_unverified"] == 0

    sound = (tmp_path / "in.pt").read_bytes()
    for key in ("tall", "stacked", "untiled"):
        damaged = bytearray(sound)
        damaged[sound.index(state[key].flatten()[-300:].numpy().tobytes())] ^= 1
        (tmp_path / "in.pt").write_bytes(damaged)
        assert f'tensor "{key}"' in refusal(*job, *options, "--overwrite", ranks=ranks)
