"""Folders that hold the weights twice, or more state beside them."""

import argparse
import json
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import shardwright as sw
from harness import assert_same_tensors, load_error, refusal, shardwright, shardwright_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def weights(rows=6):
    torch.manual_seed(0)
    return {
        "embed.weight": torch.randn(rows, 500),
        "h.0.w": torch.randn(4, 5),
        "h.1.w": torch.randn(4, 5),
    }


def write_index(path, files):
    path.write_text(json.dumps({"metadata": {}, "weight_map": files}))


def save_in_parts(state, folder, name):
    stem, extension = name.split(".")
    files = {key: f"{stem}-{i}-of-{len(state)}.{extension}" for i, key in enumerate(state, 1)}
    for key, file in files.items():
        (torch.save if extension == "bin" else save_file)({key: state[key]}, folder / file)
    write_index(folder / f"{name}.index.json", files)


def save_legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


def as_transformers_4_saved(state):
    """With a prefix, a tied head, a buffer, and matrices that are stored transposed."""
    state = {f"transformer.{name}": w.t().contiguous().t() for name, w in state.items()}
    return state | {"lm_head.weight": state["transformer.embed.weight"], "ids": torch.arange(3)}


COPIES = {
    "zip": lambda state, folder: torch.save(state, folder / "pytorch_model.bin"),
    "legacy": lambda state, folder: save_legacy(state, folder / "pytorch_model.bin"),
    "parts": lambda state, folder: save_in_parts(state, folder, "pytorch_model.bin"),
    "same stem": lambda state, folder: torch.save(state, folder / "model.pt"),
    "renamed": lambda state, folder: torch.save(
        as_transformers_4_saved(state), folder / "pytorch_model.bin"
    ),
    "float16": lambda state, folder: torch.save(
        {name: w.half() for name, w in state.items()}, folder / "pytorch_model.bin"
    ),
}


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("copy", COPIES)
def test_a_second_copy_of_the_weights_must_agree(tmp_path, copy, in_parts):
    state = weights()
    if in_parts:
        save_in_parts(state, tmp_path, "model.safetensors")
    else:
        save_file(state, tmp_path / "model.safetensors")
    COPIES[copy](state, tmp_path)
    assert_same_tensors(sw.read(tmp_path), state)

    state["h.1.w"][2, 3] += 1
    COPIES[copy](state, tmp_path)
    with pytest.raises(sw.FormatError, match=r'ambiguous.*model\.safetensors.*"h\.1\.w"'):
        sw.read(tmp_path)


def test_an_adapter_has_its_copy_too_and_another_model_is_no_copy(tmp_path):
    save_file({"a": torch.ones(2)}, tmp_path / "adapter_model.safetensors")
    torch.save({"a": torch.zeros(2)}, tmp_path / "adapter_model.bin")
    assert "adapter_model.bin" in refusal("inspect", tmp_path)
    save_file({"a": torch.ones(2)}, tmp_path / "model.safetensors")
    torch.save({"b": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    assert "no tensor in common" in refusal("inspect", tmp_path)


def test_large_copies_are_only_sampled_yet_one_changed_element_shows(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    state = weights(rows=8000)
    save_file(state, tmp_path / "model.safetensors")
    torch.save(state, tmp_path / "pytorch_model.bin")
    target = {name: torch.zeros_like(w) for name, w in state.items()}
    sw.load(target, tmp_path)
    assert_same_tensors(target, state)
    before = bytes_read()
    sw.read(tmp_path, policy={"select": "h"})
    assert bytes_read() - before < state["embed.weight"].nbytes / 8

    state["embed.weight"][2000, 7] += 1
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(sw.FormatError, match=r"ambiguous.*embed\.weight"):
        sw.load(target, tmp_path)
    assert "ambiguous" in load_error(tmp_path, ranks=2)


def test_a_copy_that_was_not_downloaded_is_no_obstacle(tmp_path):
    save_file(weights(), tmp_path / "model.safetensors")
    (tmp_path / "pytorch_model.bin").write_text(LFS_POINTER)
    write_index(tmp_path / "pytorch_model.bin.index.json", {"w": "pytorch_model-1-of-2.bin"})
    assert_same_tensors(sw.read(tmp_path), weights())
    shardwright("verify", tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_an_index_may_list_the_usual_file(tmp_path, name):
    save = torch.save if name.endswith(".bin") else save_file
    save({"w": torch.ones(2)}, tmp_path / name)
    write_index(index := tmp_path / f"{name}.index.json", {"w": name})
    assert_same_tensors(sw.read(tmp_path), {"w": torch.ones(2)})
    assert shardwright_json("verify", tmp_path)["tensors"] == 1

    save({"v": torch.zeros(2)}, tmp_path / "more")
    write_index(index, {"w": name, "v": "more"})
    assert list(sw.read(tmp_path)) == ["w", "v"]
    write_index(index, {"v": "more"})
    assert "several checkpoints" in refusal("inspect", tmp_path)


def save_json(number, path):
    path.write_text(json.dumps({"r": number, "loss": float("nan"), "seed": 1 << 100}))


def save_torch(number, path):
    torch.save({"state": {0: {"exp_avg": torch.full([99], 1.0 * number)}}}, path)


COMPANIONS = {
    "optimizer.pt": save_torch,
    "scheduler.bin": save_torch,
    "random_states.pkl": save_torch,
    "no_extension": save_torch,
    "ema.safetensors": lambda number, path: save_file({"w": torch.full([99], number)}, path),
    "adapter_config.json": save_json,
    "trainer_state.json": save_json,
    "sampler.npz": lambda number, path: np.savez(path, position=number),
    "optimizer_0": lambda number, path: dcp.save(
        {"m": torch.full([99], number)}, checkpoint_id=path, no_dist=True
    ),
}


@pytest.mark.parametrize("name", COMPANIONS)
def test_state_beside_the_weights_is_never_passed_over(tmp_path, name):
    a, b, out = tmp_path / "a", tmp_path / "b", tmp_path / "out.safetensors"
    a.mkdir()
    save_file(weights(), a / "model.safetensors")
    shutil.copytree(a, b)
    COMPANIONS[name](1, a / name)
    assert_same_tensors(sw.read(a), weights())
    assert [difference.name for difference in sw.diff(a, b)] == [name]
    assert sw.diff(a, shutil.copytree(a, tmp_path / "same")) == []
    COMPANIONS[name](2, b / name)
    [difference] = sw.diff(a, b)
    assert difference.name.startswith(f"{name}:")

    message = refusal("convert", a, out)
    assert name in message and "--select ." in message and not out.exists()
    shardwright("convert", a, out, "--select", ".")
    assert_same_tensors(load_file(out), weights())
    shardwright("diff", a, out, "--select", ".")

    shardwright("verify", a)
    file = next((a / name).glob("*.distcp"), a / name)
    os.truncate(file, file.stat().st_size * 2 // 3)
    assert name in shardwright("verify", a, status=1).stdout


@pytest.mark.parametrize("kind", ["dcp", "hdf5", "torch-sharded"])
def test_every_kind_of_folder_has_its_companions_also_on_several_ranks(tmp_path, kind):
    folder = tmp_path / "folder"
    sw.save(weights(), folder, kind)
    save_torch(1, folder / "extra.pt")
    (folder / "loader.pkl").write_bytes(pickle.dumps({"position": 3}))
    assert "extra.pt" in refusal("convert", folder, tmp_path / "out.pt")
    shardwright("convert", folder, folder, "--to", kind, "--overwrite")
    other = shutil.copytree(folder, tmp_path / "other")
    (other / "loader.pkl").write_bytes(pickle.dumps({"position": 4}))
    assert [difference.name for difference in sw.diff(folder, other)] == ["loader.pkl:bytes"]

    content = bytearray((folder / "extra.pt").read_bytes())
    content[content.index(torch.ones(99).numpy().tobytes())] ^= 1
    (folder / "extra.pt").write_bytes(content)
    [problem] = shardwright_json("verify", folder, ranks=2, status=1)["problems"]
    assert "extra.pt" in problem and "checksum" in problem


def test_a_hub_folder_converts_and_compares_with_no_option(tmp_path):
    hub = tmp_path / "hub"
    for folder in (hub, hub / "original", hub / "checkpoint-500"):
        folder.mkdir()
        save_file(weights(), folder / "model.safetensors")
    torch.save(weights(), hub / "pytorch_model.bin")
    torch.save(argparse.Namespace(lr=0.1), hub / "training_args.bin")
    (hub / "config.json").write_text('{"rope_theta": 1}')
    (hub / "tf_model.h5").write_text(LFS_POINTER)
    for name in ("README.md", "flax_model.msgpack", "model.onnx", "openvino_model.bin"):
        (hub / name).write_text("something else")

    for _ in range(2):
        assert shardwright_json("convert", hub, hub / "native", "--overwrite")["warnings"] == []
    assert sw.diff(hub, hub / "native") == []
    shardwright("verify", hub)

    other = shutil.copytree(hub, tmp_path / "other")
    (other / "config.json").write_text('{"rope_theta": 2, "transformers_version": "5"}')
    assert [difference.name for difference in sw.diff(hub, other)] == ["config.json:rope_theta"]
    os.truncate(hub / "pytorch_model.bin", 1000)
    assert "pytorch_model.bin" in shardwright("verify", hub, status=1).stdout


@pytest.mark.parametrize("place", ["root", "dict", "object", "dcp item"])
def test_a_pickled_module_becomes_a_state_dict_only_on_request(tmp_path, place):
    model = torch.nn.Linear(2, 2)
    model.names = ["cat", "dog"]
    source, out = tmp_path / "source", tmp_path / "out.pt"
    if place == "dcp item":
        dcp.save({"models": (model,)}, checkpoint_id=source, no_dist=True)
    else:
        states = {"root": model, "dict": {"model": model}, "object": argparse.Namespace(m=model)}
        torch.save(states[place], source)
    for destination in (source, out, tmp_path / "out.safetensors", tmp_path / "native"):
        message = refusal("convert", source, destination, "--overwrite")
        assert "pickled module" in message and "--select ." in message
    assert os.listdir(tmp_path) == ["source"]

    shardwright("convert", source, out, "--select", ".")
    assert sw.diff(source, out) == []
    if place in ("root", "dict"):
        shardwright(
            "convert", source, out, "--overwrite", "--select", "model" * (place == "dict") or "."
        )
        assert_same_tensors(state := torch.load(out), model.state_dict())
        assert vars(state) == {}


@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter])
def test_a_scale_kept_as_an_attribute_is_not_dropped_unasked(tmp_path, kind):
    weight = kind(torch.ones(2))
    weight.note = "only text"
    torch.save({"w": weight}, source := tmp_path / "a.pt")
    shardwright("convert", source, tmp_path / "b.pt")
    weight.scale = torch.ones(())
    torch.save({"w": weight, "tied": weight.detach()}, source)
    assert '"w" is a tensor with other tensors' in refusal("convert", source, tmp_path / "c.pt")
    found = sw.read(source)
    assert found["w"].data_ptr() == found["tied"].data_ptr()


def test_a_source_that_is_not_wholly_read_is_not_replaced(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["w"] = np.ones(2)
        file.attrs["phase"] = 1j
    before = path.read_bytes()
    assert "phase" in refusal("convert", path, path, "--overwrite")
    assert path.read_bytes() == before


def test_megatrons_distributed_optimizer_is_state_beside_the_checkpoint(tmp_path):
    (folder := tmp_path / "run/mp_rank_00").mkdir(parents=True)
    torch.save({"checkpoint_version": 3.0, "model": weights()}, folder / "model_optim_rng.pt")
    save_torch(1, folder / "distrib_optim.pt")
    assert "mp_rank_00/distrib_optim.pt" in refusal("convert", folder.parent, tmp_path / "out")
    os.truncate(folder / "distrib_optim.pt", 100)
    assert "distrib_optim.pt" in shardwright("verify", folder.parent, status=1).stdout
