"""Each written format, read back by the library that owns it."""

import json
import os
import zipfile
from collections import OrderedDict
from pathlib import Path

import h5py
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from harness import (
    assert_bit_equal,
    assert_same_tensors,
    refusal,
    run_on_gloo,
    shardwright,
    shardwright_json,
)
from programs import program, run
from write_dcp import VALUES, make_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

TENSORS = make_tensors()
FORMATS = ["torch", "torch-legacy", "torch-sharded", "dcp", "safetensors", "hf", "h5"]


def convert(source, destination, *options, **how):
    return shardwright_json("convert", source, destination, "--no-sync", *options, **how)


def contents(path):
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("writers") / "source.pt"
    torch.save({"model": TENSORS, **VALUES}, path)
    return path


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("torch", {"weights_only": True}),
        ("torch", {"weights_only": False}),
        ("torch", {"weights_only": True, "mmap": True}),
        # PyTorch refuses weights_only for any legacy file, its own too.
        ("torch-legacy", {"weights_only": False}),
    ],
)
def test_torch_load_takes_what_three_ranks_wrote(dcp_checkpoints, tmp_path, kind, options):
    report = convert(dcp_checkpoints / "blocks", tmp_path / "out", "--to", kind, ranks=3)
    assert (report["bytes_unverified"], report["warnings"]) == (0, [])
    state = torch.load(tmp_path / "out", **options)
    assert_same_tensors(state.pop("model"), TENSORS)
    assert state == VALUES


def test_the_zip_is_aligned_and_has_the_right_checksums(source, tmp_path):
    convert(source, tmp_path / "out.pt", "--memory", "1MiB", ranks=4)
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None
    mapped = torch.load(tmp_path / "out.pt", mmap=True)["model"]
    assert {tensor.data_ptr() % 64 for tensor in mapped.values()} == {0}
    assert torch.load(tmp_path / "out.pt", map_location="meta")["model"]["large"].is_meta


def test_more_records_than_a_plain_zip_can_count(tmp_path):
    names = [f"w{i}" for i in range(66_000)]
    header = {
        name: {"dtype": "U8", "shape": [1], "data_offsets": [i, i + 1]}
        for i, name in enumerate(names)
    }
    text = json.dumps(header).encode()
    payload = bytes(i % 251 for i in range(len(names)))
    (tmp_path / "many").write_bytes(len(text).to_bytes(8, "little") + text + payload)
    convert(tmp_path / "many", tmp_path / "out.pt")
    archive = torch._C.PyTorchFileReader(str(tmp_path / "out.pt"))
    assert archive.get_record("data/65999") == payload[-1:]
    shardwright("diff", tmp_path / "many", tmp_path / "out.pt")


def test_pytorch_loads_dcp_on_another_world_size_and_sharded_tensors_in_a_group(source, tmp_path):
    (tmp_path / "policy.yaml").write_text(
        "shard: [{match: '*.uneven', dim: 1}, {match: '*.plain.*', replicate: true}]"
    )
    policy = ["--policy", tmp_path / "policy.yaml"]
    convert(source, tmp_path / "dcp", "--to", "dcp", "--shards", 5, *policy, ranks=2)
    convert(source, tmp_path / "ranks", "--to", "torch-sharded", "--shards", 3, *policy, ranks=2)
    checked = run_on_gloo(Path(__file__).with_name("read_ranks.py"), tmp_path, ranks=3, forked=True)
    assert checked.stdout.count("checked") == 3

    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt")
    assert_same_tensors(state.pop("model"), TENSORS)
    assert state == VALUES


def test_dcp_load_finds_an_optimizers_state_under_its_own_keys(tmp_path):
    def trained(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(3, 2)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * seed)
        model(torch.randn(3)).sum().backward()
        optimizer.step()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    saved, target = trained(1), trained(2)
    torch.save(saved, tmp_path / "a.pt")
    convert(tmp_path / "a.pt", tmp_path / "dcp", "--to", "dcp", "--shards", 2)
    dcp.load(target, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert_same_tensors(target["model"], saved["model"])
    assert_same_tensors(target["optimizer"]["state"][1], saved["optimizer"]["state"][1])
    assert target["optimizer"]["param_groups"] == saved["optimizer"]["param_groups"]


def test_h5py_reads_datasets_attributes_and_ties(tmp_path):
    tensors = {
        name: t
        for name, t in TENSORS.items()
        if t.dtype not in (torch.bfloat16, torch.float8_e4m3fn)
    }
    half = torch.randn(3, 4).bfloat16()
    state = {"model": tensors, "half": half, "tied": half, "a/b": [torch.ones(2)], **VALUES}
    torch.save(state, tmp_path / "a.pt")
    convert(tmp_path / "a.pt", tmp_path / "out.h5", ranks=3)
    with h5py.File(tmp_path / "out.h5") as file:
        assert list(file["model"]) == list(tensors)
        for name, tensor in tensors.items():
            assert_bit_equal(torch.as_tensor(file["model"][name][()]), tensor, name)
        assert_bit_equal(torch.from_numpy(file["half"][()]), half.float())
        assert file["tied"] == file["half"]
        assert file["a%2Fb/0"][()].tolist() == [1, 1]
        assert (file.attrs["step"], file.attrs["lr"], file.attrs["run"]) == (1200, 3e-4, "naïve")


def test_what_h5py_changes_afterwards_is_what_is_read(source, tmp_path):
    convert(source, tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5", "r+") as file:
        file.attrs["step"] = 7
        file.attrs["phase"] = 1j
    changed, unread = sorted(convert(tmp_path / "out.h5", tmp_path / "again.h5")["warnings"])
    assert "has been changed since" in changed and "phase" in unread
    with h5py.File(tmp_path / "again.h5") as file:
        assert file.attrs["step"] == 7


def test_hf_files_are_capped_and_bring_the_assets(tmp_path):
    tensors = OrderedDict((f"layer.{i}", torch.randn(100, 10)) for i in range(5))
    tensors |= {"huge": torch.randn(5000), "tied": tensors["layer.0"]}
    model = tmp_path / "model"
    model.mkdir()
    torch.save(tensors, model / "pytorch_model.bin")
    for name in ("config.json", "tokenizer.json", "merges.txt", "modeling.py", "optimizer.pt"):
        (model / name).write_text(name)

    convert(model, tmp_path / "hf", "--to", "hf", "--max-shard-size", "9kB", ranks=2)

    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())
    parts = {name: load_file(tmp_path / "hf" / name) for name in index["weight_map"].values()}
    assert [sum(t.nbytes for t in part.values()) for part in parts.values()] == [
        8000,
        8000,
        4000,
        20000,
        4000,
    ]
    assert_same_tensors(
        {name: parts[file][name] for name, file in index["weight_map"].items()}, tensors
    )
    assert index["metadata"]["total_size"] == 44000
    others = set(os.listdir(tmp_path / "hf")) - set(parts) - {"model.safetensors.index.json"}
    assert others == {"config.json", "tokenizer.json", "merges.txt"}


def test_hf_asks_for_select_and_for_a_config(source, tmp_path):
    assert "--select" in refusal("convert", source, tmp_path / "hf", "--to", "hf")
    assert os.listdir(tmp_path) == []
    [warning] = convert(source, tmp_path / "hf", "--to", "hf", "--select", "model")["warnings"]
    assert "--assets" in warning
    assert_same_tensors(load_file(tmp_path / "hf/model.safetensors"), TENSORS)


@pytest.mark.parametrize("kind", FORMATS)
def test_the_bytes_do_not_depend_on_the_ranks_that_run(source, tmp_path, kind):
    options = ["--to", kind, "--shards", 2, "--max-shard-size", "1kB", "--whole-snapshot"]
    convert(source, tmp_path / "alone", *options)
    convert(source, tmp_path / "three", *options, "--memory", "1MiB", ranks=3)
    assert contents(tmp_path / "three") == contents(tmp_path / "alone")


@pytest.mark.parametrize("kind", [*FORMATS, "hdf5"])
def test_a_destination_is_replaced_only_if_asked_and_may_be_the_source(source, tmp_path, kind):
    out = tmp_path / "out"
    options = ["--to", kind, "--whole-snapshot"]
    convert(source, out, *options, "--shards", 3)
    before = contents(out)
    assert "--overwrite" in refusal("convert", out, out, *options)
    assert contents(out) == before

    convert(out, out, *options, "--overwrite", "--select", "model")

    shardwright("diff", source, out, "--select", "model")
    assert os.listdir(tmp_path) == ["out"]
    assert len(contents(out)) == (2 if kind in ("dcp", "hdf5") else 1)


def test_overwriting_a_directory_keeps_what_is_no_checkpoint(source, tmp_path):
    convert(source, tmp_path / "out", "--to", "dcp")
    (tmp_path / "out/notes.txt").write_text("precious")
    convert(source, tmp_path / "out", "--to", "torch-sharded", "--overwrite")
    assert sorted(os.listdir(tmp_path / "out")) == ["notes.txt", "rank_0.pt"]
    (tmp_path / "out/rank_0.pt").unlink()
    assert "notes.txt" in refusal("convert", source, tmp_path / "out", "--to", "dcp")
    convert(source, tmp_path / "out", "--to", "dcp", "--overwrite")
    assert sorted(os.listdir(tmp_path / "out")) == [".metadata", "__0_0.distcp", "notes.txt"]


@pytest.mark.parametrize(
    "other", ["pytorch_model.bin", "rank_7.pt", "rng_rank_0.pt", "adapter.safetensors"]
)
def test_overwriting_never_removes_or_mixes_in_a_second_checkpoint(source, tmp_path, other):
    out = tmp_path / "out"
    convert(source, out, "--to", "dcp")
    (out / other).write_text("precious")
    before = contents(out)
    assert other in refusal("convert", source, out, "--to", "torch-sharded", "--overwrite")
    assert contents(out) == before


def test_overwriting_removes_all_of_the_old_checkpoint(source, tmp_path):
    out = tmp_path / "out"
    convert(source, out, "--to", "torch-sharded", "--shards", 3)
    convert(source, out, "--to", "dcp", "--shards", 2, "--overwrite")
    torch.save({"iteration": 1}, out / "common.pt")
    assert "common.pt" in refusal("convert", source, out, "--to", "dcp", "--overwrite")
    # With this, it is part of a checkpoint of Megatron's.
    (out / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    convert(source, out, "--to", "dcp", "--overwrite")
    assert sorted(os.listdir(out)) == [".metadata", "__0_1.distcp"]


@pytest.mark.parametrize(("kind", "mode"), [("torch", 0o600), ("dcp", 0o700), ("hdf5", 0o700)])
def test_what_was_private_stays_private(source, tmp_path, kind, mode):
    convert(source, tmp_path / "out", "--to", kind)
    (tmp_path / "out").chmod(mode)
    convert(source, tmp_path / "out", "--to", kind, "--overwrite")
    assert (tmp_path / "out").stat().st_mode & 0o777 == mode


def test_each_ranks_file_gets_its_own_values_back(tmp_path):
    states = [
        {"rng": torch.full((5,), rank), "seen": [rank, {"x": torch.ones(rank + 1)}], "step": 3}
        for rank in range(2)
    ]
    (tmp_path / "in").mkdir()
    for rank, state in enumerate(states):
        torch.save(state, tmp_path / f"in/rank_{rank}.pt")
    convert(tmp_path / "in", tmp_path / "native")
    convert(tmp_path / "native", tmp_path / "out", "--to", "torch-sharded", "--shards", 2)
    for rank, state in enumerate(states):
        torch.testing.assert_close(torch.load(tmp_path / f"out/rank_{rank}.pt"), state)
    assert convert(tmp_path / "out", tmp_path / "back")["warnings"] == []
    shardwright("diff", tmp_path / "native", tmp_path / "back")


def test_dcp_load_takes_a_schedulers_milestones(tmp_path):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    state = {"scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8]).state_dict()}
    torch.save({"scheduler": state["scheduler"] | {"last_epoch": 5}}, tmp_path / "in.pt")
    convert(tmp_path / "in.pt", tmp_path / "dcp", "--to", "dcp")
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    assert state["scheduler"]["last_epoch"] == 5
    shardwright("diff", tmp_path / "in.pt", tmp_path / "dcp")


@pytest.mark.parametrize(
    "snapshot",
    [
        {"app": {"net": {"w": torch.ones(2)}, "optim": {"state": {}, "param_groups": []}}},
        {"net": {"w": torch.ones(2)}, "epoch": 3},
    ],
)
def test_hf_knows_a_snapshot_under_any_names(tmp_path, snapshot):
    torch.save(snapshot, tmp_path / "in.pt")
    assert "--select" in refusal("convert", tmp_path / "in.pt", tmp_path / "hf", "--to", "hf")


@pytest.mark.parametrize("kind", ["torch", "dcp"])
def test_a_damaged_source_leaves_the_destination_as_it_was(source, tmp_path, kind):
    convert(source, tmp_path / "out", "--to", kind)
    before = contents(tmp_path / "out")
    content = bytearray(source.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "damaged").write_bytes(content)
    arguments = ["convert", tmp_path / "damaged", tmp_path / "out", "--to", kind, "--overwrite"]
    assert "checksum" in refusal(*arguments, ranks=3)
    assert contents(tmp_path / "out") == before
    assert sorted(os.listdir(tmp_path)) == ["damaged", "out"]


@pytest.mark.parametrize(
    ("style", "mark"), [("lines", "shardwright: writing: 100%"), ("bar", "\x1b[K"), ("none", None)]
)
def test_progress_takes_the_form_that_is_asked_for(source, tmp_path, style, mark):
    shown = shardwright("convert", source, tmp_path / "out", "--progress", style, ranks=2).stderr
    assert (mark in shown and "/s" in shown) if mark else shown == ""
    assert ("\x1b" in shown) == (style == "bar")


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_load_takes_a_streamed_file_and_shares_its_storage_again(tmp_path, mmap):
    run(program("write_torch"), path := tmp_path / "a.pt")
    state = torch.load(path, weights_only=True, mmap=mmap)
    base = torch.arange(6000.0).reshape(100, 60)
    views = {"corner": base[98:, 57:], "turned": base.t(), "base": base}
    assert_same_tensors({name: state[name] for name in views}, views)
    assert len({state[name].untyped_storage().data_ptr() for name in views}) == 1
    assert (state["empty"].shape, state["betas"]) == ((0,), (0.9, 0.95))
    assert [t.dtype for t in state["model"].values()] == [torch.bfloat16, torch.uint16]
    assert state["history"][299] == {"a label that repeats": "odd"}
    assert zipfile.ZipFile(path).read("archive/data.pkl").count(b"a label that repeats") == 1
