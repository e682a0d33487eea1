"""Ranks that share their reading: on one host, and on three that each have a disk of their own."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import write_dcp
from harness import (
    assert_same_tensors,
    assert_slices,
    load_error,
    load_slices,
    load_tensors,
    shardwright,
    shardwright_json,
)
from hosts import NoNamespacesError, make_hosts
from programs import program
from quantized_files import write_blocks

TENSORS = {f"model.{name}": tensor for name, tensor in write_dcp.make_tensors().items()}
INDEXES = {"dcp": ".metadata", "native": "index.h5", "hf": "model.safetensors.index.json"}


@pytest.fixture(scope="module")
def saved(dcp_checkpoints, tmp_path_factory):
    """The same tensors in 4 files and an index, by format; and as "like", zeros of their shapes."""
    folder = tmp_path_factory.mktemp("formats")
    shutil.copytree(dcp_checkpoints / "rows", folder / "dcp")
    shardwright("convert", folder / "dcp", folder / "native", "--shards", 4, "--no-sync")
    (folder / "hf").mkdir()
    places = {name: f"part-{i % 4}.safetensors" for i, name in enumerate(TENSORS)}
    for file in set(places.values()):
        part = {name: TENSORS[name].contiguous() for name in TENSORS if places[name] == file}
        save_file(part, folder / "hf" / file)
    (folder / "hf" / INDEXES["hf"]).write_text(json.dumps({"weight_map": places}))
    torch.save({name: torch.zeros_like(t) for name, t in TENSORS.items()}, folder / "like")
    return folder


@pytest.fixture(scope="module")
def three_hosts(tmp_path_factory):
    try:
        with make_hosts(3, tmp_path_factory.mktemp("hosts")) as hosts:
            yield hosts
    except NoNamespacesError as error:
        pytest.skip(f"cannot make hosts of namespaces here: {error}")


@pytest.fixture
def hosts(three_hosts):
    """With empty disks."""
    for disk in three_hosts.disks:
        for folder in disk.iterdir():
            shutil.rmtree(folder)
    return three_hosts


def deal(checkpoint, hosts, index_on):
    """Copies each data file to one host, and returns the path at which all look for them."""
    index = checkpoint / INDEXES[checkpoint.name]
    files = sorted(set(checkpoint.iterdir()) - {index})
    for host, disk in enumerate(hosts.disks):
        own = files[host :: len(hosts.disks)] + [index] * (host in index_on)
        (disk / "step").mkdir()
        for file in own:
            shutil.copy(file, disk / "step")
        seen = hosts.shell(host, ["find", hosts.local.parent, "-mindepth", 2, "-type", "f"]).split()
        assert sorted(seen) == sorted(str(hosts.local / "step" / file.name) for file in own)
    return hosts.local / "step"


def total(loaded, field):
    return sum(rank.report[field] for rank in loaded)


def size_of(checkpoint):
    return sum(file.stat().st_size for file in checkpoint.iterdir())


@pytest.mark.parametrize("by", ["replicated", "columns"])
@pytest.mark.parametrize("format", INDEXES)
def test_four_ranks_read_each_byte_once_between_them(saved, format, by):
    loaded = load_slices(saved / format, ranks=4, by=by, read="shared")
    assert_slices(loaded, TENSORS, by)
    payload = sum(tensor.nbytes for tensor in TENSORS.values())
    assert payload <= total(loaded, "bytes_read") <= 1.05 * size_of(saved / format)
    assert (total(loaded, "bytes_unverified") == 0) == (format != "hf")


@pytest.mark.parametrize("sharding", write_dcp.SHARDINGS)
def test_every_dcp_sharding_is_shared_onto_a_2d_mesh_in_little_memory(dcp_checkpoints, sharding):
    loaded = load_slices(
        dcp_checkpoints / sharding, ranks=6, by=(3, 2), read="shared", memory=1 << 20
    )
    assert_slices(loaded, TENSORS, (3, 2))


@pytest.mark.parametrize(("name", "row"), [("model.even", 5), ("model.large", 400)])
def test_a_flipped_bit_in_dcp_is_caught_when_reads_are_shared(saved, tmp_path, name, row):
    damaged = shutil.copytree(saved / "dcp", tmp_path / "dcp")
    file = damaged / "__1_0.distcp"
    contents = bytearray(file.read_bytes())
    contents[contents.index(TENSORS[name][row].numpy().tobytes())] ^= 1
    file.write_bytes(contents)
    messages = load_error(damaged, ranks=3, by="columns", read="shared").split("load_slices: ")[1:]
    assert messages
    assert all(f"{file.name}: corrupt" in message for message in messages)


PASSES = {
    "column shards": "shard: [{match: w, dim: 1}]",
    "transposed": "rules: [transpose: w]",
    "in order": "rules: []",
}


@pytest.mark.parametrize("how", PASSES)
@pytest.mark.parametrize("writer", ["torch", "savez", "savez_compressed", "fortran"])
def test_a_conversion_that_shares_its_reads_verifies_all_of_them(writer, how, tmp_path):
    """It goes over a record several times, and the sums of those passes must still join up."""
    weight = np.random.default_rng(0).random((907, 601), "f4")
    source, policy = tmp_path / "source.npz", tmp_path / "policy.yaml"
    if writer == "torch":
        torch.save({"w": torch.from_numpy(weight)}, source)
    else:
        getattr(np, writer, np.savez)(source, w=weight.T if writer == "fortran" else weight)
    policy.write_text(PASSES[how])
    options = "--policy", policy, "--shards", 4, "--read", "shared", "--memory", "1MiB", "--no-sync"
    ranks = 2 if how == "column shards" else 3
    report = shardwright_json("convert", source, tmp_path / "out", *options, ranks=ranks)
    assert report["bytes_unverified"] == 0
    damaged = bytearray(source.read_bytes())
    damaged[len(damaged) * 2 // 3] ^= 4
    source.write_bytes(damaged)
    result = shardwright("convert", source, tmp_path / "bad", *options, ranks=ranks, status=2)
    assert "corrupt" in result.stderr


@pytest.mark.parametrize(
    ("index_on", "slots", "by", "read"),
    [
        ((0, 1, 2), (1, 1, 1), "rows", "auto"),
        ((1,), (2, 1, 2), "columns", "auto"),
        ((0,), (1, 1, 1), "replicated", "direct"),
    ],
    ids=["index everywhere", "index on host 1", "index on host 0"],
)
@pytest.mark.parametrize("format", INDEXES)
def test_three_hosts_that_see_only_their_own_files(saved, hosts, format, index_on, slots, by, read):
    path = deal(saved / format, hosts, index_on)
    how = {"ranks": sum(slots), "launch": hosts.launcher(slots)}
    loaded = load_slices(path, by=by, read=read, like=saved / "like", **how)
    assert_slices(loaded, TENSORS, by)
    assert (total(loaded, "bytes_unverified") == 0) == (format != "hf")


def test_the_inputs_of_a_computed_tensor_may_be_on_other_hosts(hosts, tmp_path):
    values = write_blocks(tmp_path / "whole", {"a": (1500, 1100), "b": (300, 700)})
    shardwright("convert", tmp_path / "whole", tmp_path / "native", "--shards", 3, "--no-sync")
    path = deal(tmp_path / "native", hosts, index_on=[0])
    rule = "dequantize: {match: '*', to: float32, scheme: fp8, block: [128, 128]}"
    (policy := tmp_path / "policy.yaml").write_text(f"rules: [{rule}]")
    save_file(values, like := tmp_path / "like.safetensors")
    launch = hosts.launcher((1, 1, 1))
    how = {"ranks": 3, "launch": launch, "policy": policy, "like": like, "memory": 1 << 20}
    assert_slices(load_slices(path, by="columns", **how), values, "columns")
    out = tmp_path / "out.safetensors"
    launch(program("shardwright"), "convert", path, out, "--policy", policy, ranks=3)
    shardwright("diff", out, like)


@pytest.mark.parametrize("format", INDEXES)
def test_a_file_on_a_host_without_ranks_is_named(saved, hosts, format):
    path = deal(saved / format, hosts, index_on=[0])
    (lost,) = (hosts.disks[2] / "step").iterdir()
    launch = hosts.launcher((1, 1, 0))
    assert lost.name in load_error(path, ranks=2, like=saved / "like", launch=launch)


@pytest.mark.parametrize("format", INDEXES)
def test_the_command_loads_from_three_hosts(saved, hosts, format):
    path = deal(saved / format, hosts, index_on=[2])
    result = hosts.launcher((1, 1, 1))(program("shardwright"), "load", path, "--json", ranks=3)
    needed = sum(rank["bytes_needed"] for rank in json.loads(result.stdout)["ranks"])
    assert needed >= sum(tensor.nbytes for tensor in TENSORS.values())


@pytest.mark.parametrize("save", [torch.save, save_file], ids=["torch", "safetensors"])
def test_hosts_that_hold_different_steps_under_one_path_are_refused(hosts, tmp_path, save):
    def put(disk, late_rows):
        (disk / "step").mkdir(exist_ok=True)
        save({"w": torch.cat([torch.zeros(900, 900), late_rows])}, disk / "step" / "model")

    for disk in hosts.disks:
        put(disk, torch.ones(90, 900))
    like = shutil.copy(hosts.disks[0] / "step" / "model", tmp_path)
    how = {"ranks": 3, "like": like, "launch": hosts.launcher((1, 1, 1))}
    assert load_slices(hosts.local / "step/model", **how)[2].tensors["w"].sum() == 90 * 900
    put(hosts.disks[2], torch.full([90, 900], 2.0))
    assert "model: ranks 0 and 2 see different files" in load_error(
        hosts.local / "step/model", **how
    )


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_copies_that_differ_in_one_element_are_refused(hosts, tmp_path, format):
    def put(disk, weight):
        torch.save({"w": weight}, tmp_path / "w.pt")
        shardwright("convert", tmp_path / "w.pt", disk / "step/one", "--to", format, "--overwrite")

    weight = torch.zeros(2000, 900)
    for disk in hosts.disks:
        (disk / "step").mkdir()
    put(hosts.disks[0], weight)
    copy = shutil.copytree if format == "dcp" else shutil.copy
    for disk in hosts.disks[1:]:
        copy(hosts.disks[0] / "step/one", disk / "step/one")
    how = {"ranks": 4, "like": tmp_path / "w.pt", "launch": hosts.launcher((2, 1, 1))}
    assert_slices(load_slices(hosts.local / "step/one", **how), {"w": weight})
    changed = hosts.disks[1] / "step/one"
    changed = next(changed.glob("*.distcp")) if format == "dcp" else changed
    with open(changed, "r+b") as file:
        file.seek(-3_000_001, os.SEEK_END)
        file.write(b"\x3f")
    assert "ranks 0 and 2 see different files" in load_error(hosts.local / "step/one", **how)


def test_a_tensor_that_dcp_stored_transposed_is_read_once(tmp_path):
    # Only a nested tensor keeps its strides in DCP.
    tensor = torch.randn(1500, 1400).t()
    dcp.save({"model": {"w": tensor}}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    loaded = load_slices(tmp_path / "dcp", ranks=2, read="shared", memory=1 << 20)
    assert_slices(loaded, {"model.w": tensor})
    assert total(loaded, "bytes_read") < 1.05 * tensor.nbytes
    assert total(loaded, "bytes_unverified") == 0


@pytest.mark.parametrize("format", INDEXES)
def test_three_hosts_convert_verify_and_compare_what_each_sees_a_part_of(
    saved, hosts, format, tmp_path
):
    path = deal(saved / format, hosts, index_on=[1])

    def command(*arguments, **how):
        return hosts.launcher((1, 1, 1))(program("shardwright"), *arguments, ranks=3, **how)

    command("convert", path, tmp_path / "out.pt")
    assert_same_tensors(load_tensors(tmp_path / "out.pt"), TENSORS)
    command("verify", path)
    command("diff", path, saved / format)
    assert "model.large" in command("diff", path, saved / "like", status=1).stdout


def test_a_conversion_refuses_hosts_whose_copies_differ(hosts, tmp_path):
    for host, disk in enumerate(hosts.disks):
        (disk / "step").mkdir()
        weight = torch.zeros(100_000)
        weight[50_000] = host == 2
        save_file({"w": weight}, disk / "step/model.safetensors")
    arguments = "convert", hosts.local / "step", tmp_path / "out.pt"
    result = hosts.launcher((1, 1, 1))(program("shardwright"), *arguments, ranks=3, status=2)
    assert "differ" in result.stderr and not (tmp_path / "out.pt").exists()
