"""Chunked and compressed datasets, as h5py writes them."""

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

FILTERS = {
    "plain": {},
    "gzip": {"compression": "gzip"},
    "shuffled": {"shuffle": True},
    "summed": {"fletcher32": True},
    "all": {"compression": "gzip", "shuffle": True, "fletcher32": True},
}


def noise(dtype, *shape):
    return (np.random.default_rng(0).standard_normal(shape) * 50).round().astype(dtype)


def as_h5py_reads(path):
    with h5py.File(path) as file:
        arrays = {name: file[name][()] for name in file}
    return {n: torch.from_numpy(a.astype(a.dtype.newbyteorder("="))) for n, a in arrays.items()}


@pytest.mark.parametrize(
    ("libver", "shared"), [("earliest", False), (("v110", "v110"), True)], ids=["old", "new"]
)
def test_every_index_and_filter(tmp_path, libver, shared):
    path = tmp_path / "chunked.h5"
    with h5py.File(path, "w", libver=libver, userblock_size=512) as file:
        for kind, filters in FILTERS.items():

            def add(name, data, chunks, kind=kind, filters=filters, **more):
                file.create_dataset(f"{kind}_{name}", data=data, chunks=chunks, **filters, **more)

            add("edges", noise("f4", 13, 7, 5), (4, 3, 2))
            add("one", noise(">f8", 5, 6), (5, 6))
            add("odd", noise("i1", 9, 7), (3, 5), maxshape=(9, None))
            add("free", noise("c16", 9, 7), (2, 2), maxshape=(None, None))
            add("zeros", np.zeros((4, 4), "f2"), (2, 4))
            add("ones", np.full((4, 4), -1, "i2"), (2, 4))
            add("huge", noise("f4", 1100, 700), (1024, 700))
            part = file.create_dataset(
                f"{kind}_part", (8, 8), ">i4", chunks=(2, 4), fillvalue=7, **filters
            )
            part[3:5, 1] = 9
        # As netCDF orders them.
        first = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        first.set_fletcher32()
        first.set_shuffle()
        first.set_deflate(1)
        file.create_dataset("sum_first", data=noise("f8", 9, 5), chunks=(4, 3), dcpl=first)
        raw = file.create_dataset("skipped", (4,), "i4", chunks=(4,), compression="gzip")
        raw.id.write_direct_chunk((0,), noise("i4", 4).tobytes(), filter_mask=1)
    for read in ("direct", "shared"):
        loaded = load_slices(path, ranks=3, by="columns", read=read, threads=2, memory=4 << 20)
        assert_slices(loaded, as_h5py_reads(path), "columns")


def test_100000_chunks_and_chunked_text(tmp_path):
    path, data = tmp_path / "many.h5", noise("i2", 100_000, 2)
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=data, chunks=(1, 2))
        file.create_dataset("names", data=["a", "bc"], compression="gzip")
    loaded = load_slices(path, by="read")[0]
    assert_same_tensors(loaded.tensors, {"w": torch.from_numpy(data)})
    assert loaded.values["names"] == '["a", "bc"]'


@pytest.mark.parametrize("rows", [10, 800], ids=["small", "streamed"])
@pytest.mark.parametrize(
    "filters",
    [{"fletcher32": True}, {"compression": "gzip", "compression_opts": 0}],
    ids=["fletcher32", "zlib"],
)
def test_a_flipped_bit_is_caught_even_in_the_padding(tmp_path, filters, rows):
    path = tmp_path / "w.h5"
    with h5py.File(path, "w") as file:
        w = file.create_dataset(
            "w", data=noise("f4", 2, 1000), maxshape=(None, 1000), chunks=(rows, 1000), **filters
        )
        chunk = w.id.get_chunk_info(0)
    assert load_slices(path)[0].report["bytes_unverified"] == 0
    content = bytearray(path.read_bytes())
    content[chunk.byte_offset + chunk.size - 100] ^= 4
    path.write_bytes(content)
    message = load_error(path)
    assert "w.h5" in message
    assert "checksum" in message


def test_a_grid_of_a_trillion_absent_chunks_is_refused(tmp_path):
    path = tmp_path / "sparse.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("bad", (10**6, 10**6), "u1", chunks=(1, 1))[0, 0] = 1
        file["w"] = np.ones(2)
    (tmp_path / "drop.yaml").write_text("rules: [{drop: bad}]")
    assert list(load_tensors(path, policy=tmp_path / "drop.yaml")) == ["w"]
    assert "too many chunks" in shardwright("convert", path, tmp_path / "out", status=2).stderr
