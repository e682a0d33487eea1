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


@pytest.mark.parametrize("libver", ["earliest", "v108", "v110"])
@pytest.mark.parametrize("track_order", [False, True])
def test_long_headers_and_deep_trees_are_not_taken_for_damage(tmp_path, libver, track_order):
    path, rows = tmp_path / "m.h5", np.arange(5000, dtype="i2")
    options = {"libver": (libver, "v110"), "track_order": track_order, "userblock_size": 1024}
    with h5py.File(path, "w", **options) as file:
        file["point"] = np.dtype([("x", "f4", (2, 3)), ("name", "S5"), ("on", "?")])
        dataset = file.create_dataset("w", data=rows, chunks=(1,), track_order=track_order)
        for number in range(300):
            file[f"many/{number}"] = number
            dataset.attrs[f"note {number % 7}"] = np.ones(number)
        dataset.attrs.create("shared type", np.zeros(2, file["point"].dtype), dtype=file["point"])
        dataset.attrs["own type"] = np.zeros(2, file["point"].dtype)
        dataset.attrs["nothing"] = h5py.Empty("f4")
        dataset.attrs["reference"] = file["many"].ref
        file["w"].dims[0].label = "row"
    found = sw.read(path, library="numpy")
    assert (found["w"] == rows).all()
    assert {int(name): int(n) for name, n in found["many"].items()} == {n: n for n in range(300)}


def test_the_format_of_hdf5_2_is_read_or_called_newer_and_the_advice_works(tmp_path):
    for name, libver in (("new.h5", "latest"), ("old.h5", ("earliest", "v110"))):
        with h5py.File(tmp_path / name, "w", libver=libver) as file:
            file.create_dataset("w", data=DATA, chunks=(2, 3), compression="gzip")
    if "with HDF5 1." in run(Path(sw.__file__).with_name("bin") / "shardwright", "doctor").stdout:
        with pytest.raises(sw.FormatError, match=r'newer format.*\("earliest", "v110"\)') as error:
            sw.read(tmp_path / "new.h5")
        assert "corrupt" not in str(error.value)
    else:
        assert (sw.read(tmp_path / "new.h5", library="numpy")["w"] == DATA).all()
    assert (sw.read(tmp_path / "old.h5", library="numpy")["w"] == DATA).all()
