"""The command as users run it."""

import json
import os
import random

import h5py
import pytest
import tomllib
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from harness import assert_same_tensors, refusal, shardwright, shardwright_json
from programs import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = {"fc.weight": torch.arange(4096.0).reshape(64, 64), "fc.bias": torch.arange(64.0)}
BYTES = 4 * (4096 + 64)
FORMATS = ["torch", "torch-legacy", "dcp", "safetensors", "hf", "h5", "hdf5"]


def write(kind, folder):
    """Writes WEIGHTS, and returns the checkpoint's path and its files, the largest first."""
    path = folder / "saved"
    if kind.startswith("torch"):
        torch.save(WEIGHTS, path, _use_new_zipfile_serialization=kind == "torch")
    elif kind == "dcp":
        dcp.save(WEIGHTS, checkpoint_id=path, no_dist=True)
    elif kind == "safetensors":
        save_file(WEIGHTS, path)
    elif kind == "hf":
        path.mkdir()
        places = {name: f"model-{i}-of-2.safetensors" for i, name in enumerate(WEIGHTS, 1)}
        for name, file in places.items():
            save_file({name: WEIGHTS[name]}, path / file)
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            for name, tensor in WEIGHTS.items():
                file[name.replace(".", "/")] = tensor.numpy()
    else:
        save_file(WEIGHTS, folder / "source")
        shardwright("convert", folder / "source", path, "--shards", 2, "--no-sync")
    files = sorted(path.iterdir(), key=os.path.getsize, reverse=True) if path.is_dir() else [path]
    return path, files


@pytest.fixture
def snapshot(tmp_path):
    wrapped = {f"module.{name}": tensor for name, tensor in WEIGHTS.items()}
    torch.save({"state_dict": wrapped, "epoch": 3}, tmp_path / "snapshot.pt")
    return tmp_path / "snapshot.pt"


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_inspected_loaded_and_converted_under_any_extension(tmp_path, kind):
    path = write(kind, tmp_path)[0].rename(tmp_path / ("a.keras" if kind == "h5" else "a.h5"))
    found = shardwright_json("inspect", path)
    assert (found["format"], found["bytes"]) == (kind, BYTES)
    assert {item["name"]: (item["dtype"], item["shape"]) for item in found["tensors"]} == {
        "fc.weight": ("float32", [64, 64]),
        "fc.bias": ("float32", [64]),
    }
    loaded = shardwright_json("load", path)
    assert (loaded["tensors"], loaded["ranks"][0]["bytes_needed"]) == (2, BYTES)
    written = shardwright_json("convert", path, tmp_path / "out.safetensors", "--no-sync")
    assert (written["format"], written["tensors"], written["files"]) == ("safetensors", 2, 1)
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), WEIGHTS)


def test_inspect_shows_the_tree_wrappers_ties_and_foreign_classes(tmp_path):
    tied = torch.zeros(2, 3)
    state = {"model": {"module.embed": tied, "module.head": tied}, "cwd": tmp_path, "epoch": 3}
    torch.save(state, tmp_path / "a.pt")
    found = shardwright_json("inspect", tmp_path / "a.pt")
    assert found["wrappers"] == {"model.module": 2}
    assert [name.rsplit(".", 1)[1] for name in found["foreign_classes"]] == ["PosixPath"]
    assert (found["bytes"], found["tensors"][1]["tied_to"]) == (24, "model.module.embed")
    assert {"name": "epoch", "type": "int", "value": 3} in found["values"]
    text = shardwright("inspect", tmp_path / "a.pt").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "module.head float32 [2, 3] 24 B tied to model.module.embed" in lines
    assert "epoch 3" in lines


def test_inspect_shows_the_sharding(tmp_path):
    tensors = shardwright_json("inspect", write("hdf5", tmp_path)[0])["tensors"]
    assert [(item["shards"], item["split_dims"]) for item in tensors] == [(2, [0])] * 2


def test_names_cannot_drive_the_terminal(tmp_path):
    hostile = "a\x1b[2J\rb"
    torch.save({hostile: torch.zeros(1), "text": hostile}, tmp_path / hostile)
    save_file(WEIGHTS, tmp_path / "like", metadata={hostile: hostile})
    (tmp_path / "lenient.yaml").write_text("{missing: warn, unexpected: warn}")
    like = ["--like", tmp_path / "like"]
    lenient = [*like, "--policy", tmp_path / "lenient.yaml"]
    for arguments in (
        ["inspect", tmp_path / hostile],
        ["inspect", tmp_path / "like"],
        ["load", tmp_path / hostile, *like],
        ["diff", tmp_path / hostile, tmp_path / "like"],
        ["verify", tmp_path / hostile],
        ["load", tmp_path / hostile, *lenient],
        ["convert", tmp_path / hostile, tmp_path / f"{hostile}2", *lenient],
    ):
        result = shardwright(*arguments, status=None)
        assert "[2J" in result.stdout + result.stderr
        assert "\x1b" not in result.stdout + result.stderr
    assert shardwright_json("inspect", tmp_path / hostile)["tensors"][0]["name"] == hostile


def test_load_like_a_model_reports_each_rank_and_the_wrappers(snapshot, tmp_path):
    save_file(WEIGHTS, tmp_path / "model")
    arguments = ["load", snapshot, "--like", tmp_path / "model"]
    assert "select: state_dict" in refusal(*arguments)
    report = shardwright_json(*arguments, "--select", "state_dict", ranks=3)
    assert [cost["bytes_needed"] for cost in report["ranks"]] == [22 * 260, 22 * 260, 20 * 260]
    assert {"name": "fc.bias", "saved_name": "state_dict.module.fc.bias"} in report[
        "through_wrappers"
    ]


def test_convert_selects_unwraps_casts_and_overwrites_only_if_asked(snapshot, tmp_path):
    out = tmp_path / "out.safetensors"
    out.write_text("precious")
    arguments = ["convert", snapshot, out, "--select", "state_dict", "--policy", "unwrap"]
    assert "overwrite" in refusal(*arguments)
    assert out.read_text() == "precious"
    shardwright(*arguments, "--overwrite", "--dtype", "bfloat16", "--memory", "1MiB")
    assert_same_tensors(load_file(out), {name: w.bfloat16() for name, w in WEIGHTS.items()})
    assert sorted(os.listdir(tmp_path)) == ["out.safetensors", "snapshot.pt"]


@pytest.mark.parametrize("command", ["inspect", "load", "convert", "diff", "verify"])
def test_help_shows_examples(command):
    assert command in shardwright("--help").stdout
    examples = shardwright(command, "--help").stdout.split("Examples:")[1]
    assert f"shardwright {command} " in examples


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "subcommand"),
        ("frob", '"frob" is no subcommand'),
        ("inspect", "SRC"),
        ("inspect absent.pt", "absent.pt"),
        ("inspect snapshot.pt --select model", "state_dict"),
        ("load snapshot.pt --policy unwarp", "unwrap"),
        ("load snapshot.pt --memory 5", "1 MiB"),
        ("convert snapshot.pt out --dtype fp16", "float16"),
        ("convert snapshot.pt out --dtype int8", "`cast`"),
        ("convert snapshot.pt out --to gguf", "safetensors"),
        ("convert snapshot.pt out --shards 0", "--shards"),
        ("convert snapshot.pt out --like absent.pt", "absent.pt"),
    ],
)
def test_a_wrong_argument_is_explained(snapshot, arguments, cause):
    assert cause in refusal(*arguments.split(), cwd=snapshot.parent)
    assert os.listdir(snapshot.parent) == ["snapshot.pt"]


@pytest.mark.parametrize("kind", FORMATS)
def test_any_truncated_file_is_named(tmp_path, kind):
    path, files = write(kind, tmp_path)
    for file in files:
        whole = file.read_bytes()
        for size in (0, 5, len(whole) // 2, len(whole) - 1):
            file.write_bytes(whole[:size])
            message = refusal("convert", path, tmp_path / "out")
            assert file.name in message
            assert any(cause in message for cause in ("truncated", "empty", "known format")), (
                message
            )
            assert not (tmp_path / "out").exists()
        file.write_bytes(whole)


@pytest.mark.parametrize("kind", FORMATS)
def test_any_file_of_noise_is_named(tmp_path, kind):
    path, files = write(kind, tmp_path)
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[:10] + random.Random(1).randbytes(len(whole) - 10))
        assert file.name in refusal("load", path)
        file.write_bytes(whole)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_flipped_payload_bit_is_caught_or_counted_as_unverified(tmp_path, kind):
    path, (file, *_) = write(kind, tmp_path)
    content = bytearray(file.read_bytes())
    at = max(content.find(WEIGHTS["fc.weight"][row].numpy().tobytes()) for row in (1, 63))
    assert at > 0
    content[at] ^= 1
    file.write_bytes(content)
    if kind in ("torch", "dcp", "hdf5"):
        message = refusal("load", path)
        assert file.name in message
        # A native checksum block is shared by small tensors.
        assert ("fc." if kind == "hdf5" else "fc.weight") in message
        assert "checksum" in message
        shardwright("load", path, "--no-verify")
    else:
        assert shardwright_json("load", path)["ranks"][0]["bytes_unverified"] == BYTES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html><title>404</title>", "HTML"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\3", "gzip"),
        (b"GGUF\3\0\0\0\0\0\0\0", "GGUF"),
        (b'{"architectures": ["GPT2"]}', "weight_map"),
    ],
)
def test_an_unknown_file_is_described(tmp_path, content, cause):
    (tmp_path / "model.bin").write_bytes(content)
    message = refusal("inspect", tmp_path / "model.bin")
    assert "model.bin" in message
    assert cause in message


def test_a_mismatch_of_10000_names_fits_a_screen(tmp_path):
    for file, stem in (("old", "features"), ("new", "blocks")):
        names = (f"{stem}.{i}.{part}" for i in range(5000) for part in ("weight", "bias"))
        save_file({name: torch.zeros(1) for name in names}, tmp_path / file)
    message = refusal("load", tmp_path / "old", "--like", tmp_path / "new")
    assert len(message.splitlines()) <= 40
    assert "10000 missing, 10000 unexpected" in message.replace(",000", "000")
    assert "blocks.{0..4999}.weight" in message
    assert "features.0.weight" in message


def test_mpi_is_loaded_only_under_a_launcher(snapshot):
    trace = {"LD_DEBUG": "files"}
    assert "libmpi" not in shardwright("load", snapshot, env=trace).stderr
    assert "libmpi" in shardwright("load", snapshot, env=trace, ranks=2).stderr


def test_one_rank_prints(snapshot, tmp_path):
    assert (
        shardwright("inspect", snapshot, ranks=2).stdout == shardwright("inspect", snapshot).stdout
    )
    assert shardwright("convert", snapshot, tmp_path / "out", ranks=2).stdout.count("Wrote") == 1
    assert shardwright("load", tmp_path / "out", ranks=2).stdout.count("Loaded") == 1
    assert shardwright("--help", ranks=2).stdout.count("Examples:") == 1
    assert "absent" in refusal("load", tmp_path / "absent", ranks=2)


def test_the_version_is_the_python_packages_too():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert shardwright("--version").stdout == f"shardwright {version}\n"
