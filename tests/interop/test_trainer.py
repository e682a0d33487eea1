"""The story of launch/demo: a run that stops, and goes on with other ranks and no wrapper."""

import re

import pytest

from harness import shardwright_json
from programs import program, run


def train(checkpoint, steps, *options, ranks=None):
    """The losses that the trainer prints, by step."""
    arguments = ["--checkpoint", checkpoint, "--steps", steps, *options]
    printed = run(program("shardwright-train"), *arguments, ranks=ranks).stdout
    return {
        int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", printed)
    }


def test_a_resumed_run_follows_an_uninterrupted_one(tmp_path):
    whole = train(tmp_path / "whole", 400)
    assert whole[400] < whole[1] / 10

    first = train(tmp_path / "run", 200, "--wrap", ranks=4)
    assert "model.module" in shardwright_json("inspect", tmp_path / "run")["wrappers"]
    second = train(tmp_path / "run", 400, ranks=3)
    assert shardwright_json("inspect", tmp_path / "run")["wrappers"] == {}

    assert min(second) > max(first) == 200
    # Only the order in which ranks add up their gradients differs.
    assert first | second == pytest.approx(whole, rel=1e-3, abs=2e-6)
