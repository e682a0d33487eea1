"""The command ends in good order on a damaged file of any format. tests/sanitize runs this too."""

import random

import numpy as np
import pytest
import safetensors.numpy

from programs import program, run

FORMATS = "hdf5", "h5", "torch", "torch-legacy", "torch-sharded", "dcp", "safetensors", "npz"


@pytest.fixture(params=FORMATS)
def files(request, tmp_path):
    """A checkpoint's path, and the paths of its files."""
    arrays = {f"layer.{n}.w": np.arange(64, dtype="f4").reshape(8, 8) + n for n in range(2)}
    safetensors.numpy.save_file(arrays, tmp_path / "source")
    path = tmp_path / "checkpoint"
    run(program("shardwright"), "convert", tmp_path / "source", path, "--to", request.param)
    return path, sorted(path.iterdir()) if path.is_dir() else [path]


def test_a_cut_file_is_reported(files):
    path, parts = files
    for part in parts:
        whole = part.read_bytes()
        for size in (0, 9, len(whole) // 2):
            part.write_bytes(whole[:size])
            result = run(program("shardwright"), "verify", path, status=1)
            assert "Sanitizer" not in result.stderr and str(path) in result.stdout
        part.write_bytes(whole)


def test_flipped_bits_never_crash(files):
    path, parts = files
    dice = random.Random(1)
    for _ in range(12):
        part = dice.choice(parts)
        whole = part.read_bytes()
        damaged = bytearray(whole)
        damaged[dice.randrange(len(whole))] ^= 1 << dice.randrange(8)
        part.write_bytes(damaged)
        result = run(program("shardwright"), "verify", path, status=None)
        assert result.returncode in (0, 1) and "Sanitizer" not in result.stderr, result.stderr
        part.write_bytes(whole)
