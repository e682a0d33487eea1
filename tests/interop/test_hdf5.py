"""Plain HDF5 files that h5py wrote."""

import h5py
import numpy as np
import pytest
import torch

from harness import (
    assert_same_tensors,
    assert_slices,
    load_error,
    load_slices,
    load_tensors,
    shardwright,
)
from native_reader import Checkpoint

CODES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]


def as_tensor(array):
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))


def tree_of(path):
    """The state tree with its attributes, seen through a conversion to the native format."""
    shardwright("convert", path, path.parent / "native")
    return Checkpoint(path.parent / "native").tree


@pytest.mark.parametrize(
    "options", [{}, {"userblock_size": 1024}, {"libver": "v110", "track_order": True}]
)
def test_every_dtype_and_layout(tmp_path, options):
    numbers = np.random.default_rng(0).uniform(0, 100, (5, 3))
    with h5py.File(tmp_path / "model.keras", "w", **options) as file:
        for code in CODES:
            values = numbers + 1j * numbers[::-1] if code[0] == "c" else numbers.round() % 7
            file[f"little/{code}"] = values.astype("<" + code)
            file[f"big/{code}"] = values.astype(">" + code)
        file["scalar"] = np.float32(2.5)
        file["empty"] = np.zeros((0, 4))
        file.create_dataset("zeros", (3, 2), "f4")
        file.create_dataset("filled", (3, 2), ">i4", fillvalue=7)
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=numbers.astype(">f4"), dcpl=compact)
        names = []
        file.visit(names.append)
        expected = {
            name.replace("/", "."): as_tensor(file[name][()])
            for name in names
            if isinstance(file[name], h5py.Dataset)
        }
    assert_slices(load_slices(tmp_path / "model.keras", ranks=2, by="columns"), expected, "columns")


def test_large_file_that_a_writer_holds_open(tmp_path):
    weight = torch.randn(3000, 1000)
    with h5py.File(tmp_path / "large.h5", "w") as file:
        file["weight"] = weight.numpy()
        file.flush()
        assert_same_tensors(load_tensors(tmp_path / "large.h5"), {"weight": weight})


def test_keras_bfloat16_tag(tmp_path):
    weight = torch.randn(4, 3).bfloat16()
    with h5py.File(tmp_path / "m.weights.h5", "w") as file:
        file["vars/0"] = weight.view(torch.int16).numpy().view("V2")
        file["vars/0"].attrs["dtype"] = "bfloat16"
    assert_same_tensors(load_tensors(tmp_path / "m.weights.h5"), {"vars.0": weight})


@pytest.mark.parametrize("user_block", [0, 512])
def test_attributes_and_text_are_plain_values(tmp_path, user_block):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=user_block) as file:
        file.attrs["variable"] = "naïve"
        file.attrs["fixed"] = np.array([b"conv1", b"fc"])
        file.attrs["binary"] = np.bytes_(b"\xff\0x")
        file.attrs["matrix"] = np.array([[1, -2], [3, 4]], ">i2")
        file.attrs["large"] = np.uint64(2**64 - 1)
        file.attrs["rate"] = np.float16(0.5)
        file.attrs["flag"] = True
        file.attrs["none"] = h5py.Empty("f4")
        file.attrs["nothing"] = []
        file["w"] = np.ones(2)
        file["w"].attrs["unit"] = "m"
        file["labels"] = ["cat", "", "dog"]
        file["config"] = "{}" * 50_000
        file.create_dataset("unwritten", (2,), h5py.string_dtype())
    tree = tree_of(tmp_path / "a.h5")
    assert (tree["labels"], tree["config"]) == (["cat", "", "dog"], "{}" * 50_000)
    assert tree["unwritten"] == ["", ""]
    assert tree.attributes == {
        "variable": "naïve",
        "fixed": ["conv1", "fc"],
        "binary": b"\xff\0x",
        "matrix": [[1, -2], [3, 4]],
        "large": 2**64 - 1,
        "rate": 0.5,
        "flag": True,
        "none": None,
        "nothing": [],
        ("w", "unit"): "m",
    }


def test_links_are_ties_and_cycles_end(tmp_path):
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["a/w"] = np.arange(3)
        file["a/up"] = file["/"]
        file["b"] = file["a"]
        file["hard"] = file["a/w"]
        file["soft"] = h5py.SoftLink("/a/w")
    tree = tree_of(tmp_path / "links.h5")
    assert tree["a"]["w"] is tree["b"]["w"] is tree["hard"] is tree["soft"]
    assert tree["a"]["up"].parts == {"up": 2}


def test_group_shared_a_billion_ways_is_refused(tmp_path):
    with h5py.File(tmp_path / "bomb.h5", "w") as file:
        below = file.create_group("0")
        for level in range(1, 40):
            group = file.create_group(str(level))
            group["left"] = group["right"] = below
            below = group
    assert "MiB of memory" in shardwright("inspect", tmp_path / "bomb.h5", status=2).stderr


def add_unreadable(file, kind, other):
    if kind == "lzf":
        file.create_dataset("bad", data=np.ones(4), compression="lzf")
    elif kind == "scaleoffset":
        file.create_dataset("bad", data=np.ones(4), scaleoffset=2)
    elif kind == "link to another file":
        file["bad"] = h5py.ExternalLink(other, "w")
    elif kind == "leads to nothing":
        file["bad"] = h5py.SoftLink("/nowhere")
    elif kind == "stored in another file":
        file.create_dataset("bad", (4,), "u1", external=[(other, 0, 4)])
    elif kind == "virtual":
        layout = h5py.VirtualLayout((4,), "f8")
        layout[:] = h5py.VirtualSource(other, "w", (4,))
        file.create_virtual_dataset("bad", layout)
    elif kind == "4-byte compound":
        file["bad"] = np.zeros(4, [("x", "u2"), ("y", "u2")])
    else:
        odd = h5py.h5t.IEEE_F32LE.copy()
        odd.set_ebias(100)
        h5py.h5d.create(file.id, b"bad", odd, h5py.h5s.create_simple((4,)))


@pytest.mark.parametrize(
    "kind",
    [
        "lzf",
        "scaleoffset",
        "link to another file",
        "leads to nothing",
        "stored in another file",
        "virtual",
        "4-byte compound",
        "4-byte float",
    ],
)
def test_unreadable_dataset_is_named_and_the_rest_loads(tmp_path, kind):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["w"] = np.ones(4)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["good/w"] = np.arange(3)
        add_unreadable(file, kind, str(tmp_path / "other.h5"))
    message = load_error(tmp_path / "m.h5")
    assert '"/bad"' in message
    assert kind in message.split('"/bad"')[1]
    (tmp_path / "good.yaml").write_text("select: good\n")
    good = load_slices(tmp_path / "m.h5", by="read", policy=tmp_path / "good.yaml")[0].tensors
    assert_same_tensors(good, {"w": torch.arange(3)})


@pytest.mark.parametrize("damage", ["cut", "header", "string size"])
def test_damaged_file_gives_one_line(tmp_path, damage):
    path = tmp_path / "m.h5"
    with h5py.File(path, "w", libver="v110") as file:
        file["w"] = np.ones(1000)
        file.attrs["backend"] = "tensorflow"
    damaged = bytearray(path.read_bytes())
    if damage == "cut":
        del damaged[-10:]
    else:
        damaged[60 if damage == "header" else damaged.index(b"tensorflow") - 5] ^= 0x10
    path.write_bytes(damaged)
    [line] = shardwright("inspect", path, status=2).stderr.splitlines()
    assert f"{path}: truncated or corrupt" in line
