""".npy and .npz, against NumPy itself."""

import collections
import contextlib
import zipfile

import numpy as np
import pytest
import torch

import shardwright as sw
from harness import (
    assert_same_tensors,
    assert_slices,
    load_slices,
    load_tensors,
    refusal,
    shardwright,
    shardwright_json,
)

CODES = "?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"


def arrays():
    """Every dtype, in both byte orders and both memory orders, and the odd shapes."""
    dice = np.random.default_rng(1)
    made = {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "größe/层": np.arange(5)}
    for code in CODES:
        values = dice.integers(0, 100, (5, 7, 3)) * (1 + 2j if code[0] == "c" else 1)
        values = values % 2 if code == "?" else values
        made[code] = values.astype(code)
        made[f"{code}.big"] = values.astype(np.dtype(code).newbyteorder(">"))
        made[f"{code}.columns"] = np.asfortranarray(values.astype(code))
    return made


def as_tensors(named):
    return {k: torch.from_numpy(v.astype(v.dtype.newbyteorder("="), "C")) for k, v in named.items()}


def numpy_reads(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    with np.load(path) as file:
        return as_tensors(file)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("by", ["rows", "columns"])
def test_ranks_load_their_slices_of_numpys_archive(save, by, tmp_path):
    save(path := tmp_path / "a.npz", **arrays())
    assert_slices(load_slices(path, ranks=3, by=by), as_tensors(arrays()), by)
    report = shardwright_json("verify", path.rename(tmp_path / "no_extension"))
    assert (report["format"], report["bytes_unverified"]) == ("npz", 0)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_one_array_of_each_version(version, tmp_path):
    for name, array in arrays().items():
        with open(tmp_path / "a.npy", "wb") as file:
            np.lib.format.write_array(file, array, version)
        assert_same_tensors({name: sw.read(tmp_path / "a.npy")}, as_tensors({name: array}))


@pytest.mark.parametrize("ranks", [None, 3])
def test_numpy_reads_a_conversion(ranks, tmp_path):
    state = as_tensors(arrays()) | {"large": torch.randn(1500, 1001)}
    torch.save(state, tmp_path / "a.pt")
    shardwright("convert", tmp_path / "a.pt", tmp_path / "a.npz", ranks=ranks)
    assert_same_tensors(numpy_reads(tmp_path / "a.npz"), state)
    shardwright("convert", tmp_path / "a.npz", tmp_path / "a.npy", "--select", "large", ranks=ranks)
    assert np.array_equal(np.load(tmp_path / "a.npy", mmap_mode="r"), state["large"])


def test_numpy_sees_only_arrays_while_the_whole_state_comes_back(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    state = {"model": model.state_dict(), "step": 7, "by_number": {1: torch.ones(2)}}
    sw.save(state, tmp_path / "a.npz")
    flat = {f"model.{k}": v for k, v in state["model"].items()} | {"by_number.1": torch.ones(2)}
    assert_same_tensors(numpy_reads(tmp_path / "a.npz"), flat)
    back = sw.read(tmp_path / "a.npz")
    assert back["step"] == 7 and list(back["by_number"]) == [1]
    assert isinstance(back["model"], collections.OrderedDict)
    assert sw.diff(state, tmp_path / "a.npz") == []

    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive, archive.open("new.npy", "w") as file:
        np.save(file, np.arange(3))
    assert_same_tensors(load_tensors(tmp_path / "a.npz"), flat | {"new": torch.arange(3)})
    assert "has been changed" in shardwright("convert", tmp_path / "a.npz", tmp_path / "b").stderr


@pytest.mark.parametrize(
    ("array", "said"),
    [
        (np.array([{}], dtype=object), "pickled objects"),
        (np.array(["text"]), "<U4"),
        (np.zeros(2, dtype=[("shape", "f4")]), "records"),
    ],
)
def test_an_array_that_is_no_tensor_is_named_and_can_be_dropped(array, said, tmp_path):
    np.savez(tmp_path / "a.npz", odd=array, w=np.ones(2))
    assert said in refusal("convert", tmp_path / "a.npz", tmp_path / "out")
    kept = sw.read(tmp_path / "a.npz", policy={"rules": [{"drop": "odd"}]})
    assert_same_tensors(kept, as_tensors({"w": np.ones(2)}))


@pytest.mark.parametrize(
    ("state", "name", "said"),
    [
        ({"w": torch.ones(2, dtype=torch.bfloat16)}, "a.npz", "bfloat16"),
        ({"a": torch.ones(2), "a.npy": torch.ones(2)}, "a.npz", "would not find"),
        ({"a\0b": torch.ones(2)}, "a.npz", "would not find"),
        ({"step": 1}, "a.npz", "needs a tensor"),
        ({"a": torch.ones(2), "b": torch.ones(2)}, "a.npy", "one tensor and nothing else"),
        ({"a": torch.ones(2), "step": 1}, "a.npy", "one tensor and nothing else"),
    ],
)
def test_what_numpy_cannot_hold_is_refused(state, name, said, tmp_path):
    with pytest.raises(sw.FormatError, match=said):
        sw.save(state, tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_several_arrays_in_one_npy_are_not_taken_for_the_first(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, np.ones(2))
        np.save(file, np.ones(3))
    with pytest.raises(sw.FormatError, match="more bytes follow"):
        sw.read(tmp_path / "a.npy")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_damage_to_an_archive_gives_other_values(save, tmp_path):
    named = {"w": np.arange(6, dtype="f4").reshape(2, 3), "empty": np.zeros(0, "i2")}
    save(path := tmp_path / "a.npz", **named)
    whole = path.read_bytes()
    refused = 0
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            assert_same_tensors(sw.read(path), as_tensors(named))
        except sw.FormatError:
            refused += 1
    assert refused > len(whole) // 2


def test_no_damage_to_the_annex_loses_a_value_in_silence(tmp_path):
    state = {"m": {"w": torch.ones(2)}, "step": 7}
    sw.save(state, path := tmp_path / "a.npz")
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        annex_size = archive.infolist()[0].header_offset
    assert annex_size > 60
    for at in range(annex_size):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with contextlib.suppress(sw.FormatError):
            assert sw.diff(state, path) == []


@pytest.mark.parametrize("name", ["optimizer.npz", "ema/model.npz", "ema.npy"])
def test_arrays_beside_a_checkpoint_are_state(name, tmp_path):
    for folder, value in ((tmp_path / "a", 1.0), (tmp_path / "b", 1.25)):
        (folder / "ema").mkdir(parents=True)
        sw.save({"w": torch.ones(2)}, folder / "model.safetensors")
        (np.savez if name.endswith("z") else np.save)(folder / name, np.full(500, value))
    assert name in shardwright("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
    shardwright("diff", tmp_path / "a", tmp_path / "b", "--atol", 0.25)
    assert name in refusal("convert", tmp_path / "a", tmp_path / "out.pt")
    shardwright("verify", tmp_path / "a")
    damaged = bytearray((tmp_path / "a" / name).read_bytes())
    damaged[2000] ^= 1
    (tmp_path / "a" / name).write_bytes(damaged if name.endswith("z") else damaged[:2000])
    assert name in shardwright("verify", tmp_path / "a", status=1).stdout


def test_other_data_beside_a_checkpoint_is_no_damage(tmp_path):
    sw.save({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    np.savez(tmp_path / "rng.npz", kind="MT19937", keys=np.arange(4))
    shardwright("verify", tmp_path)


def test_torch_save_under_numpys_extension(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "a.npz")
    assert_same_tensors(sw.read(tmp_path / "a.npz"), {"w": torch.ones(2)})
