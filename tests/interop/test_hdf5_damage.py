"""Damage to plain HDF5 that h5py detects, we detect. A sound file is never called damaged."""

import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import shardwright as sw
from harness import shardwright
from hdf5_samples import DATA, samples
from programs import run

FLIPS = int(os.environ.get("SHARDWRIGHT_FLIPS", "40"))


def test_random_flips(tmp_path):
    script = Path(__file__).with_name("flip_hdf5.py")
    *faults, total = run(sys.executable, script, tmp_path, FLIPS, timeout=7200).stdout.splitlines()
    assert faults == []
    assert int(total.split()[0]) >= min(FLIPS, 1000) * len(list(samples()))


@pytest.mark.parametrize(
    ("libver", "maxshape", "signature"),
    [
        ("earliest", None, b"TREE\x01"),
        ("v110", None, b"FAHD"),
        ("v110", None, b"FADB"),
        ("v110", (None, 6), b"EAHD"),
        ("v110", (None, 6), b"EAIB"),
        ("v110", (None, None), b"BTHD"),
        ("v110", (None, None), b"BTLF"),
    ],
)
def test_a_damaged_index_of_chunks_is_not_taken_for_unwritten(
    tmp_path, libver, maxshape, signature
):
    path = tmp_path / "m.h5"
    with h5py.File(path, "w", libver=(libver, "v110")) as file:
        file.create_dataset("w", data=DATA, chunks=(2, 3), maxshape=maxshape, compression="gzip")
    content = bytearray(path.read_bytes())
    content[content.index(signature) + (0 if libver == "earliest" else 8)] ^= 1
    path.write_bytes(content)
    target = {"w": np.full_like(DATA, 9)}
    with pytest.raises(sw.FormatError, match="corrupt"):
        sw.load(target, path)
    assert (target["w"] == 9).all()
    assert "corrupt" in shardwright("verify", path, status=1).stdout


def test_the_format_of_hdf5_2_is_called_newer_and_the_advice_works(tmp_path):
    for name, libver in (("new.h5", "latest"), ("old.h5", ("earliest", "v110"))):
        with h5py.File(tmp_path / name, "w", libver=libver) as file:
            file.create_dataset("w", data=DATA, chunks=(2, 3), compression="gzip")
    with pytest.raises(sw.FormatError, match=r'newer format.*\("earliest", "v110"\)') as refusal:
        sw.read(tmp_path / "new.h5")
    assert "corrupt" not in str(refusal.value)
    assert (sw.read(tmp_path / "old.h5", library="numpy")["w"] == DATA).all()
