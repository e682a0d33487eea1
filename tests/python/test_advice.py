"""Errors advise what their caller can do: flags for the command, and arguments for Python."""

import re

import numpy as np
import pytest

import shardwright as sw
from programs import ROOT, program, run

WEIGHTS = {"w": np.ones([4, 4], "f4")}
SNAPSHOT = {
    "model": WEIGHTS,
    "optimizer": {"state": {0: {"exp_avg": np.ones(2)}}, "param_groups": [{"params": [0]}]},
}


def test_python_errors_name_arguments(tmp_path):
    sw.save(SNAPSHOT, path := tmp_path / "snapshot.pt")
    rotary = {"rotary": {"match": "model.w", "heads": "heads", "to": "halves"}}
    for advice, call in (
        ("overwrite=True", lambda: sw.save(WEIGHTS, path)),
        ("overwrite=True", lambda: sw.save(WEIGHTS, tmp_path)),
        ("whole_snapshot=True", lambda: sw.save(SNAPSHOT, tmp_path / "hub", "hf")),
        ("select", lambda: sw.load(dict(WEIGHTS), path)),
        ("`let`", lambda: sw.read(path, {"rules": [rotary]})),
    ):
        with pytest.raises(sw.Error, match=advice) as error:
            call()
        assert not re.search(r"--[a-z]", str(error.value))


def test_the_commands_errors_name_flags(tmp_path):
    sw.save(WEIGHTS, path := tmp_path / "a.pt")
    assert "--overwrite" in run(program("shardwright"), "convert", path, path, status=2).stderr


def test_the_library_spells_a_flag_only_as_one_of_three_wordings():
    flags = re.findall(r'"(--[a-z-]+)"', (ROOT / "launch/command/command_line.cpp").read_text())
    assert "--overwrite" in flags
    for folder in ("shard", "formats", "runtime"):
        for source in (ROOT / folder).rglob("*.cpp"):
            code = re.sub(r"(?m)^\s*//.*", "", source.read_text())
            for statement in code.split(";\n"):
                has_flag = re.search(rf'"[^"\n]*({"|".join(flags)})\b[^"\n]*"', statement)
                assert not has_flag or "for_caller" in statement, f"{source}: {has_flag[0]}"
