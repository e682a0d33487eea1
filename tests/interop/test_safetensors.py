"""safetensors in both directions, against the library that owns the format."""

import json

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from harness import assert_same_tensors, assert_slices, load_slices, load_tensors, shardwright

DTYPES = """uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2""".split()  # noqa: SIM905


def every_dtype():
    torch.manual_seed(0)
    tensors = {"bool": torch.rand(7) > 0.5, "scalar": torch.tensor(1.5), "empty": torch.ones(0, 3)}
    for name in DTYPES:
        dtype = getattr(torch, name)
        tensors[name] = torch.randint(256, (5, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    tensors['naïve "quoted"\\\n名'] = torch.arange(3)
    return tensors


def test_reads_and_writes_every_dtype(tmp_path):
    tensors = every_dtype()
    save_file(tensors, tmp_path / "theirs.bin", metadata={"author": "someone"})
    assert_same_tensors(load_tensors(tmp_path / "theirs.bin"), tensors)

    shardwright("convert", tmp_path / "theirs.bin", tmp_path / "ours.safetensors")
    assert_same_tensors(load_file(tmp_path / "ours.safetensors"), tensors)
    with safe_open(tmp_path / "ours.safetensors", "pt") as ours:
        assert ours.metadata() == {"author": "someone", "format": "pt"}


def test_hub_folder_of_links_loads_in_slices(tmp_path):
    tensors = {f"layer.{i}.weight": torch.randn(9, 16) for i in range(5)}
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    save_torch_state_dict(tensors, snapshot, max_shard_size=1200)
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert_slices(load_slices(snapshot, ranks=2, by="columns"), tensors, by="columns")
    assert_same_tensors(load_tensors(snapshot / "model.safetensors.index.json"), tensors)


def test_an_index_of_torch_files(tmp_path):
    tensors = {f"layer.{i}.weight": torch.randn(9, 16) for i in range(5)}
    save_torch_state_dict(tensors, tmp_path, max_shard_size=1200, safe_serialization=False)
    assert_slices(load_slices(tmp_path, ranks=2, by="columns"), tensors, by="columns")

    index = tmp_path / "pytorch_model.bin.index.json"
    places = json.loads(index.read_text())["weight_map"]
    edited = json.dumps({"url": 'a"//b/*', "weight_map": places}, indent=1)
    edited = '// By "hand".\n' + edited.replace('"weight_map"', '/* " */ "weight_map"')
    index.write_text(edited, encoding="utf-8-sig", newline="\r\n")
    assert_same_tensors(load_tensors(tmp_path), tensors)

    file = places.pop("layer.0.weight")
    for more, cause in [({}, "does not list it"), ({"extra": file}, "does not hold it")]:
        index.write_text(json.dumps({"weight_map": places | more}))
        assert cause in shardwright("inspect", tmp_path, status=2).stderr


@pytest.fixture
def nested(tmp_path):
    """A snapshot with a tie and plain values, converted to safetensors."""
    shared = torch.randn(4, 2)
    state = {"model": {"embed": shared, "head": shared}, "state": {0: [torch.ones(3)]}, "step": 7}
    torch.save(state, tmp_path / "in.pt")
    shardwright("convert", tmp_path / "in.pt", tmp_path / "out.safetensors")
    flat = {"model.embed": shared, "model.head": shared, "state.0.0": torch.ones(3)}
    return tmp_path / "out.safetensors", flat


def test_nested_state_is_flat_to_the_owner_and_whole_to_us(nested):
    path, flat = nested
    assert_same_tensors(load_file(path), flat)
    loaded = load_slices(path, by="read")[0]
    assert_same_tensors(loaded.tensors, flat)
    assert loaded.values == {"step": "7"}


@pytest.mark.parametrize("edit", ["untie", "rename", "add", "drop"])
def test_edited_file_with_the_old_metadata_gives_the_edited_weights(nested, tmp_path, edit):
    path, _ = nested
    tensors = load_file(path)
    if edit == "untie":
        tensors["model.head"] = torch.zeros(5)
    elif edit == "rename":
        tensors["z"] = tensors.pop("model.embed")
    elif edit == "add":
        tensors["a"] = torch.zeros(2)
    else:
        del tensors["model.embed"]
    with safe_open(path, "pt") as file:
        save_file(tensors, tmp_path / "edited", metadata=file.metadata())
    assert_same_tensors(load_tensors(tmp_path / "edited"), tensors)
