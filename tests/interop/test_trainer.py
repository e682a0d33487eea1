"""The story of launch/demo: a run that stops, and goes on with other ranks and no wrapper."""

import re
import shutil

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


def test_the_state_is_bit_equal_on_one_number_of_ranks_after_another(tmp_path):
    whole = train(tmp_path / "whole", 250)
    losses = train(tmp_path / "run", 50, ranks=4)
    for turn, ranks in enumerate([3, 1, 5, 4], start=1):
        shutil.copytree(tmp_path / f"run/step_{50 * turn}", tmp_path / f"before_{turn}")
        train(tmp_path / "run", 50 * turn, ranks=ranks)  # Takes no step, and saves what it loaded.
        found = shardwright_json("diff", tmp_path / f"before_{turn}", tmp_path / "run", status=1)
        assert found["tensors"] == 12
        assert {item["name"].split(".")[0] for item in found["differences"]} == {"samples"}
        losses |= train(tmp_path / "run", 50 * (turn + 1), ranks=ranks)
    assert losses == pytest.approx(whole, rel=1e-3, abs=2e-6)


def test_a_run_goes_back_or_starts_from_another(tmp_path):
    first = train(tmp_path / "run", 150)
    assert train(tmp_path / "run", 75, "--from-step", 50) == {75: first[75]}
    names = sorted(path.name.split("-")[0] for path in (tmp_path / "run").iterdir())
    assert names == ["step_100.aside", "step_150.aside", "step_50", "step_75"]
    assert shardwright_json("verify", tmp_path / "run")["path"].endswith("step_75")
    assert train(tmp_path / "new", 1, "--init-from", tmp_path / "run")[1] < first[1] / 2
