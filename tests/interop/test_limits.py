"""Files that ask for too much, or reach too far, are refused in little memory."""

import io
import json
import os
import pickle
import resource
import struct
import subprocess
import zipfile

import h5py
import pytest
import torch
import torch.distributed.checkpoint as dcp

from harness import refusal, shardwright
from programs import program

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def zipped(content, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        archive.writestr("a/data.pkl", content)
        archive.writestr("a/version", "3\n")
    return stream.getvalue()


def shared(make):
    """One small value, at a billion places."""
    value = make([0])
    for _ in range(9):
        value = make([value] * 10)
    return zipped(pickle.dumps(value, 2))


def with_header(text, size=None):
    return struct.pack("<Q", size or len(text)) + text


def shared_groups():
    stream = io.BytesIO()
    with h5py.File(stream, "w") as file:
        below = file.create_group("0")
        for level in range(1, 10):
            group = file.create_group(str(level))
            for number in range(10):
                group[str(number)] = below
            below = group
    return stream.getvalue()


def many_records():
    """The end records of a zip64 that claims 2**40 of them."""
    end64 = b"PK\6\6" + struct.pack("<QHHIIQQQQ", 44, 45, 45, 0, 0, 2**40, 2**40, 46, 30)
    end = b"PK\5\6" + struct.pack("<HHHHIIH", 0, 0, 0xFFFF, 0xFFFF, 2**32 - 1, 2**32 - 1, 0)
    return b"PK\3\4" + bytes(72) + end64 + b"PK\6\7" + struct.pack("<IQI", 0, 76, 1) + end


CASES = {
    "a shared list": (lambda: shared(list), "copies"),
    "a shared tuple": (lambda: shared(tuple), "copies"),
    "a shared dict": (lambda: shared(lambda items: dict(enumerate(items))), "copies"),
    "shared HDF5 groups": (shared_groups, "over 64 MiB"),
    "deep lists": (
        lambda: zipped(b"\x80\2" + b"]" * 10**6 + b"a" * (10**6 - 1) + b"."),
        "nested too deeply",
    ),
    "a far memo index": (lambda: zipped(b"\x80\2]r\xff\xff\xff\x7f\xff"), "pickle"),
    "a long string": (lambda: zipped(b"\x80\4\x8d" + struct.pack("<Q", 2**62)), "pickle"),
    "an inflating pickle": (lambda: zipped(bytes(200 << 20), zipfile.ZIP_DEFLATED), "limit"),
    "many zip records": (many_records, "end record"),
    "a long header": (lambda: with_header(b"{" + b" " * 100, 3 << 30), "100000000"),
    "a deep header": (
        lambda: with_header(b'{"a":' + b"[" * 10**6 + b"]" * 10**6 + b"}"),
        "too deep",
    ),
    "a deep index": (
        lambda: b'{"weight_map":' + b'{"a":' * 10**5 + b"1" + b"}" * (10**5 + 1),
        "index",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_past_a_limit(tmp_path, case):
    make, cause = CASES[case]
    (tmp_path / "file").write_bytes(make())

    def bound():
        # Allocated memory, and processor time as a guard against a hang.
        resource.setrlimit(resource.RLIMIT_DATA, (100 << 20, 100 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [program("shardwright"), "inspect", tmp_path / "file"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=bound)
    assert result.returncode == 2
    assert cause in result.stderr.replace(str(tmp_path), "").replace(",000", "000")


def test_nothing_in_a_file_is_run(tmp_path):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": torch.ones(1), "trap": Command()}, tmp_path / "a.pt")
    shardwright("load", tmp_path / "a.pt")
    assert "mkdir" in shardwright("convert", tmp_path / "a.pt", tmp_path / "b.pt").stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_absolute", [False, True])
def test_no_name_leads_out_of_the_checkpoint(tmp_path, is_absolute):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    (tmp_path / "dcp/__0_0.distcp").rename(tmp_path / "outside")
    name = str(tmp_path / "outside") if is_absolute else "../outside"
    metadata = pickle.loads((tmp_path / "dcp/.metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = name
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(metadata))
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": {"w": name}})
    )
    for folder in ("dcp", "hf"):
        assert "not inside the checkpoint" in refusal("load", tmp_path / folder)
