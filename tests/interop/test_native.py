"""The native format, as h5py, h5dump and a reader written from its page see it."""

import shutil
import struct
import zlib
from collections import OrderedDict

import h5py
import numpy as np
import pytest
import torch

from harness import (
    assert_bit_equal,
    assert_same_tensors,
    bits,
    load_error,
    load_tensors,
    shardwright,
)
from native_reader import DTYPES, Checkpoint
from programs import run


def convert(tmp_path, state, *options, **how):
    torch.save(state, tmp_path / "source.pt")
    shardwright("convert", tmp_path / "source.pt", tmp_path / "native", *options, **how)
    return tmp_path / "native"


def random_bits(shape, dtype):
    *rows, last = shape
    return torch.randint(256, (*rows, last * dtype.itemsize), dtype=torch.uint8).view(dtype)


@pytest.fixture
def by_columns(tmp_path):
    policy = tmp_path / "columns.yaml"
    policy.write_text('shard: [{match: "columns", dim: 1}]\n')
    return "--policy", policy


def test_a_reader_written_from_the_page_gets_the_whole_state(tmp_path, by_columns):
    torch.manual_seed(0)
    model = OrderedDict({name: random_bits((5, 2), getattr(torch, name)) for name in DTYPES[1:]})
    model |= {"bool": torch.rand(9) > 0.5, "scalar": torch.tensor(3), "empty": torch.ones(0, 2)}
    model["tied"] = model["float32"]
    model._metadata = {"": {"version": 2}}
    plain = {0: [None, True, -5, 2**70, 0.1, "naïve", b"\xff"], "betas": (0.9, 0.99)}
    state = {"model": model, "columns": torch.randn(300, 100), "plain": plain}
    tree = Checkpoint(convert(tmp_path, state, "--shards", 4, *by_columns, ranks=2)).tree
    assert_same_tensors(tree["model"], model)
    assert_bit_equal(tree["columns"], state["columns"])
    assert tree["plain"] == plain
    assert tree["model"]["tied"] is tree["model"]["float32"]
    assert (tree["model"].kind, tree["model"].attributes) == (1, {"_metadata": model._metadata})


def test_h5py_reads_whole_tensors_from_the_index(tmp_path, by_columns):
    torch.manual_seed(0)
    numbers = torch.randn(7, 5, 3) * 50
    same = {str(dtype): numbers.to(dtype) for dtype in (torch.half, torch.double, torch.int16)}
    same |= {"columns": numbers, "h.0.bool": numbers > 0, "scalar": torch.tensor(2.5)}
    same |= {"complex": torch.randn(5, dtype=torch.cfloat), "empty": torch.ones(0, 3)}
    same["tied"] = numbers
    other = {"bfloat16": numbers.bfloat16(), "float8": numbers.to(torch.float8_e4m3fn)}
    native = convert(tmp_path, same | other, "--shards", 3, *by_columns)
    with h5py.File(native / "index.h5") as index:
        assert set(index) == {".shardwright", *same, *other}
        for name, tensor in same.items():
            assert_bit_equal(torch.from_numpy(np.array(index[name][()])), tensor, name)
        assert np.array_equal(index["columns"][2:6, 1:4, 1], numbers[2:6, 1:4, 1])
        assert np.array_equal(index["bfloat16"][()], other["bfloat16"].float())
        assert index["float8"][()].tobytes() == bits(other["float8"]).numpy().tobytes()
        assert index["float8"].attrs["dtype"] == b"float8_e4m3fn"


@pytest.mark.skipif(not shutil.which("h5dump"), reason="h5dump is not installed")
def test_h5dump_reads_a_whole_tensor(tmp_path):
    native = convert(tmp_path, {"w": torch.arange(6)}, "--shards", 2)
    assert "0, 1, 2, 3, 4, 5" in run("h5dump", "-d", "w", native / "index.h5").stdout


def test_view_escapes_names_that_hdf5_cannot_take(tmp_path):
    links = {"a/b": "a%2Fb", "a%2Fb": "a%252Fb", ".shardwright": "%2Eshardwright", "名\0": "名%00"}
    state = {name: torch.full((2,), number) for number, name in enumerate(links)}
    native = convert(tmp_path, state | {"x.y": torch.ones(1), "x": {"y": torch.zeros(1)}})
    with h5py.File(native / "index.h5") as index:
        assert set(index) == {".shardwright", *links.values()}
        for name, link in links.items():
            assert np.array_equal(index[link], state[name])


@pytest.mark.parametrize(("rows", "has_view"), [(64, True), (65, False)])
def test_view_is_left_out_above_4096_pieces(tmp_path, rows, has_view):
    state = {f"w{i}": torch.randn(rows) for i in range(64)}
    native = convert(tmp_path, state, "--shards", rows, "--no-sync")
    with h5py.File(native / "index.h5") as index:
        assert ("w0" in index) == has_view
    assert_same_tensors(load_tensors(native), state)


def test_missing_shard_is_an_error_to_us_and_nan_to_h5py(tmp_path):
    state = {"w": torch.ones(4), "b": torch.ones(4).bfloat16()}
    native = convert(tmp_path, state, "--shards", 2)
    [lost] = native.glob("shard-00001-*.h5")
    lost.unlink()
    assert lost.name in load_error(native)
    with h5py.File(native / "index.h5") as index:
        for name in state:
            assert np.array_equal(index[name], [1, 1, np.nan, np.nan], equal_nan=True)


def test_swapped_shards_fail_their_checksums(tmp_path):
    native = convert(tmp_path, {"w": torch.randn(4)}, "--shards", 2)
    first, second = sorted(native.glob("shard-*.h5"))
    second.write_bytes(first.read_bytes())
    assert second.name in load_error(native)


def test_newer_version_is_refused_by_name(tmp_path):
    native = convert(tmp_path, {"w": torch.ones(4)})
    with h5py.File(native / "index.h5", "r+") as index:
        tables = index[".shardwright/tables"]
        newer = struct.pack("<I", 2) + tables[4:-4].tobytes()
        tables[:] = np.frombuffer(newer + struct.pack("<I", zlib.crc32(newer)), np.uint8)
    assert "version 2 of the native format" in shardwright("inspect", native, status=2).stderr


def test_converting_onto_the_source_reshards_it(tmp_path):
    state = {"w": torch.randn(50, 7)}
    native = convert(tmp_path, state, "--shards", 4)
    (native / "notes.txt").write_text("mine")
    shardwright("convert", native, native, "--shards", 3, "--overwrite", ranks=2)
    assert len(list(native.glob("shard-*"))) == 3
    assert (native / "notes.txt").read_text() == "mine"
    assert_same_tensors(load_tensors(native), state)
