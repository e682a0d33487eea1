"""What overwriting does to a destination, and to all else that is in it."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardwright as sw
from harness import shardwright
from programs import LOCAL_ONLY, program, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DIRECTORIES = ["hdf5", "dcp", "hf", "torch-sharded"]
FORMATS = [*DIRECTORIES, "h5", "torch", "torch-legacy", "safetensors"]


def state(value):
    return {name: torch.full((4,), float(value)) for name in "abc"}


def save(value, path, kind, **options):
    """An hf checkpoint has three files, unless the options say otherwise."""
    options = {"overwrite": True, "sync": False, "max_shard_size": 16} | options
    return sw.save(state(value), path, kind, **options)


def value_in(path):
    (value,) = {x for tensor in sw.read(path).values() for x in tensor.tolist()}
    return value


def files_of(path):
    return sorted(path.iterdir()) if path.is_dir() else [path]


def contents(path):
    return {file.name: file.read_bytes() for file in files_of(path)}


@pytest.mark.parametrize(
    "names", [["lora_rank8.pt", "lora_rank16.pt"], ["rank_0.pt"], ["pytorch_model.bin"]]
)
def test_storage_writer_saves_beside_files_that_are_named_like_checkpoints(tmp_path, names):
    for name in names:
        torch.save({"x": torch.ones(2)}, tmp_path / name)
    before = contents(tmp_path)
    dcp.save(state(0), checkpoint_id=tmp_path)
    for value in (1, 2):
        dcp.save(state(value), storage_writer=sw.StorageWriter(tmp_path, "dcp"))
        dcp.load(target := state(0), checkpoint_id=tmp_path)
        assert target["c"][0] == value_in(tmp_path) == value
    assert contents(tmp_path).items() >= before.items()
    assert len(contents(tmp_path)) == len(names) + 2


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("hf", "pytorch_model.bin"),
        ("dcp", "model.safetensors"),
        ("torch-sharded", "lora_rank8.pt"),
        ("torch-sharded", "rank_1.pt"),
        ("hdf5", "pytorch_model.bin"),
        ("hdf5", "step_5"),
        ("torch-sharded", "step_5"),
    ],
)
def test_what_would_be_read_in_place_of_the_new_checkpoint_is_refused_and_kept(
    tmp_path, kind, name
):
    sw.save(state(1), tmp_path / name, "safetensors" if "safetensors" in name else "torch")
    before = contents(tmp_path)
    with pytest.raises(sw.UsageError, match=name):
        save(2, tmp_path, kind)
    assert contents(tmp_path) == before


def test_an_index_is_not_believed_about_files_that_hold_no_weights(tmp_path):
    listed = {"a": "notes.txt", "b": "../other.safetensors"}
    (out := tmp_path / "out").mkdir()
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    for name in listed.values():
        (out / name).write_text("precious")
    save(2, out, "hf")
    assert [(out / name).read_text() for name in listed.values()] == ["precious"] * 2
    assert value_in(out) == 2


def test_a_folder_is_converted_onto_itself_even_without_an_index(tmp_path):
    torch.save(state(1), tmp_path / "pytorch_model.bin")
    shardwright("convert", tmp_path, tmp_path, "--to", "hf", "--overwrite")
    assert (os.listdir(tmp_path), value_in(tmp_path)) == (["model.safetensors"], 1)


def test_a_config_is_replaced_only_if_it_is_a_models(tmp_path):
    for folder, config in (("assets", '{"model_type": "new"}'), ("out", '{"lr": 0.1}')):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(config)
    with pytest.raises(sw.UsageError, match=r"config\.json"):
        save(1, tmp_path / "out", "hf", assets=tmp_path / "assets")
    assert contents(tmp_path / "out") == {"config.json": b'{"lr": 0.1}'}
    (tmp_path / "out/config.json").write_text('{"model_type": "old"}')
    save(1, tmp_path / "out", "hf", assets=tmp_path / "assets")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "new"


@pytest.mark.parametrize("kind", FORMATS)
def test_links_are_replaced_and_what_they_lead_to_stays(tmp_path, kind):
    """As in the hub's cache, where every file of a model is a link."""
    save(1, blobs := tmp_path / "blobs", kind)
    before = contents(blobs)
    out = tmp_path / "out"
    if blobs.is_dir():
        (tmp_path / "real").mkdir()
        out.symlink_to("real")
    for file in files_of(blobs):
        (out / file.name if blobs.is_dir() else out).symlink_to(file)
    save(2, out, kind)
    assert (value_in(out), contents(blobs), out.is_symlink()) == (2, before, blobs.is_dir())
    assert not any(file.is_symlink() for file in files_of(out))


@pytest.mark.parametrize("kind", DIRECTORIES)
def test_the_working_directory_can_be_overwritten(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    for value in (1, 2, 3):
        save(value, ".", kind)
        assert value_in(".") == value
    assert os.path.samefile(".", tmp_path)


@pytest.mark.parametrize("kind", DIRECTORIES)
def test_a_prepared_directory_keeps_its_identity_and_passes_on_its_group(tmp_path, kind):
    group = 4321 if os.geteuid() == 0 else [os.getegid(), *os.getgroups()][-1]
    (tmp_path / "lost+found").mkdir()
    os.chown(tmp_path, -1, group)
    tmp_path.chmod(0o2750)
    before = tmp_path.stat()
    save(1, tmp_path, kind, overwrite=False)
    save(2, tmp_path, kind)
    assert os.path.samestat(tmp_path.stat(), before)
    assert (tmp_path.stat().st_mode, value_in(tmp_path)) == (before.st_mode, 2)
    assert {file.stat().st_gid for file in tmp_path.iterdir() if file.is_file()} == {group}


def test_a_mount_point_can_be_written_and_overwritten(tmp_path):
    if run("unshare", "--mount", "true", status=None).returncode != 0:
        pytest.skip("cannot make a mount namespace here")
    script = f"""
import subprocess, numpy, shardwright as sw
for kind in {DIRECTORIES}:
    subprocess.run(["mount", "--no-mtab", "-t", "tmpfs", "none", "point"], check=True)
    for value in (1, 2):
        sw.save({{"w": numpy.full(3, value)}}, "point", kind, overwrite=value == 2)
        print(sw.read("point", library="numpy")["w"][0], end="")
"""
    (tmp_path / "point").mkdir()
    assert run("unshare", "--mount", sys.executable, "-c", script, cwd=tmp_path).stdout == "12" * 4


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400])
@pytest.mark.parametrize("kind", FORMATS)
def test_new_files_take_the_permissions_of_the_old(tmp_path, kind, mode):
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    save(1, out := tmp_path / "out", kind, max_shard_size=1000)
    for file in files_of(out):
        os.chown(file, *owner)
        file.chmod(mode)
    save(2, out, kind)
    found = {(s.st_mode & 0o777, s.st_uid, s.st_gid) for s in map(os.stat, files_of(out))}
    assert found == {(mode, *owner)}


@pytest.mark.parametrize("kind", ["torch", "hdf5", "dcp"])
def test_new_files_take_the_access_control_list_of_the_old(tmp_path, kind):
    """Its mask shows as the group's bits, so the mode alone would let the group in."""
    # The owner, user 1234, the group, the mask and the others.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    save(1, out := tmp_path / "out", kind)
    try:
        for file in files_of(out):
            os.setxattr(file, "system.posix_acl_access", acl)
    except OSError as error:
        pytest.skip(f"this file system has no access control lists: {error}")
    save(2, out, kind)
    assert {os.getxattr(file, "system.posix_acl_access") for file in files_of(out)} == {acl}


@pytest.mark.parametrize("kind", DIRECTORIES)
def test_saves_that_race_leave_one_whole_checkpoint(tmp_path, kind):
    save(0, tmp_path, kind)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda value: save(value, tmp_path, kind), range(1, 13)))
    assert value_in(tmp_path) in range(1, 13)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "in.pt"
    sw.save({"w": np.ones(8_000_000)}, path, sync=False)
    return path


def stop_while_writing(command, folder, number):
    """Returns whether the signal came in time, which a busy machine may prevent."""

    def is_writing():
        try:
            return any(path.stat().st_size > 1e6 for path in folder.rglob("*"))
        except FileNotFoundError:
            return False

    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | LOCAL_ONLY,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not is_writing():
            time.sleep(0.001)
        process.send_signal(number)
    return process.returncode != 0


@pytest.mark.parametrize(
    ("kind", "number", "caller"),
    [
        ("safetensors", signal.SIGINT, "command"),
        ("dcp", signal.SIGTERM, "command"),
        ("hdf5", signal.SIGTERM, "python"),
        ("hf", signal.SIGINT, "python"),
        ("torch", signal.SIGKILL, "command"),
        ("hdf5", signal.SIGKILL, "command"),
        ("torch-sharded", signal.SIGKILL, "command"),
    ],
)
def test_an_interrupted_write_leaves_nothing_for_long(tmp_path, large, kind, number, caller):
    save(1, out := tmp_path / "out", kind, max_shard_size=1000)
    for file in files_of(out):
        file.chmod(0o600)
    count = len(list(tmp_path.rglob("*")))
    command = program("shardwright"), "convert", large, out, "--to", kind, "--overwrite"
    if caller == "python":
        call = f"sw.save({{'w': numpy.ones(8_000_000)}}, {str(out)!r}, {kind!r}, overwrite=True)"
        command = sys.executable, "-c", f"import numpy, shardwright as sw; {call}"
    for _ in range(5):
        if stop_while_writing(command, tmp_path, number):
            break
        save(1, out, kind, max_shard_size=1000)
    else:
        pytest.fail("the signal never stopped the write")
    assert value_in(out) == 1
    if number == signal.SIGKILL:
        written = [path for path in tmp_path.rglob("*") if path.stat().st_blocks > 2000]
        assert {path.stat().st_mode & 0o777 for path in written} <= {0o600}
        save(2, out, kind)
    assert len(list(tmp_path.rglob("*"))) == count
