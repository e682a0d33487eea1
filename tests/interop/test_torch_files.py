"""Files that real PyTorch writes, in all their variety, read as PyTorch would read them."""

import argparse
import collections
import io
import os
import tarfile
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from harness import (
    assert_same_tensors,
    assert_slices,
    load_error,
    load_slices,
    load_tensors,
    refusal,
    shardwright_json,
)
from torch_names import known_dtypes, needs_pytorch
from torch_tar import save_as_tar

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

DTYPE_NAMES = """
bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32
float64 complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2
float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 bcomplex32 bits8 bits16 bits1x8 bits2x4
bits4x2 float8_e5m3fnu
"""

both_containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def save(tmp_path):
    torch.manual_seed(0)

    def save(state, zipped=True, protocol=2, name="saved.pt"):
        path = tmp_path / name
        torch.save(state, path, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
        return path

    return save


def random_bits(dtype):
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (3, 5 * dtype.itemsize), dtype=torch.uint8).view(dtype)


def rezip(path, change=lambda name, content: content, **options):
    copy = path.with_name("copy.pt")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w", **options) as target:
        target.writestr("saved/", b"")
        for name in reversed(source.namelist()):
            target.writestr(name, change(name, source.read(name)))
    return copy


@both_containers
def test_every_dtype(save, zipped):
    state = {name: random_bits(getattr(torch, name)) for name in known_dtypes(DTYPE_NAMES)}
    assert_same_tensors(load_tensors(save(state, zipped)), state)


@both_containers
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_view_under_every_protocol(save, zipped, protocol):
    base = torch.randn(4, 5, 6)
    waves = torch.randn(3, 4, dtype=torch.complex64)
    tagged = torch.randn(2)
    tagged.note = "an attribute"
    tagged_parameter = nn.Parameter(torch.randn(2))
    tagged_parameter.note = "an attribute"
    state = {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 1::3],
        "expanded": base[0, :1].expand(7, 6),
        "overlapping": base.flatten().unfold(0, 5, 2),
        "diagonal": base.diagonal(0, 1, 2),
        "scalar": base[3, 4, 5],
        "empty": base[4:],
        "no storage": torch.empty(0, 3),
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "complex": waves,
        "conjugate": waves.conj(),
        "negated": torch._neg_view(base),
        "parameter": nn.Parameter(torch.randn(3)),
        "frozen": nn.Parameter(torch.arange(3), requires_grad=False),
        "buffer": getattr(nn, "Buffer", torch.clone)(torch.randn(3)),
        "tagged": tagged,
        "tagged parameter": tagged_parameter,
        "größe": torch.randn(1),
    }
    assert_same_tensors(load_tensors(save(state, zipped, protocol, "größe.h5")), state)


@pytest.mark.parametrize("protocol", [0, 1, 2, 3, 4, 5])
def test_plain_values_are_the_same_under_every_protocol(save, protocol):
    loop = []
    loop.append(loop)
    cases = {
        "integers": ([0, -1, 255, 65536, -(2**31), 2**31, 2**63 - 1, -(2**63)], None),
        "huge": ([2**64, -(2**70)], f"[{2**64:#x}, {-(2**70):#x}]"),
        "reals": ([0.1, -0.0, 1e300, float("inf"), float("nan")], None),
        "constants": ((None, True, False, (), [], {}), None),
        "long": (list(range(2500)), None),
        "keys": ({1: 2, (3, 4): 5, None: 6, 0.5: 7}, None),
        "text": ("é€😀\\\n", r'"é€😀\\\n"'),
        "bytes": ([b"", b"ab", "é".encode()], '[b"", b"ab", b"é"]'),
        "bytearray": (bytearray(b"ab"), 'builtins.bytearray("args": (b"ab",))'),
        "set": ({1}, 'builtins.set("args": ([1],))'),
        "frozenset": (frozenset({1}), 'builtins.frozenset("args": ([1],))'),
        "range": (range(3), 'builtins.range("args": (0, 3, 1))'),
        "size": (torch.Size([2, 3]), 'torch.Size("args": ((2, 3),))'),
        "dtype": (torch.bfloat16, "torch.bfloat16"),
        "args": (argparse.Namespace(lr=0.5), 'argparse.Namespace("state": {"lr": 0.5})'),
        "loop": (loop, "[...]"),
    }
    state = {name: value for name, (value, _) in cases.items()}
    found = load_slices(save(state, protocol=protocol), by="read")[0].values
    assert found == {name: text or repr(value) for name, (value, text) in cases.items()}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@both_containers
def test_foreign_objects_are_carried_and_never_run(save, tmp_path, zipped):
    w, inside, default = torch.randn(2), torch.randn(3), torch.randn(4)
    state = {
        "w": w,
        "trap": Trap(tmp_path / "ran"),
        "numpy": [np.float64(0.5), np.arange(3)],
        "args": argparse.Namespace(mean=inside),
        "by_name": collections.defaultdict(list, a=default),
    }
    loaded = load_slices(save(state, zipped), by="read")[0]
    assert_same_tensors(loaded.tensors, {"w": w, "args.state.mean": inside, "by_name.a": default})
    assert "mkdir" in loaded.values["trap"]
    assert "multiarray.scalar" in loaded.values["numpy"]
    assert not (tmp_path / "ran").exists()


@both_containers
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_a_pickled_module_gives_its_state_dict(save, zipped, protocol):
    shared = nn.Linear(4, 4, bias=False)
    model = nn.Sequential(shared, nn.BatchNorm1d(4), nn.Sequential(nn.LSTM(4, 2), shared))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.register_module("absent", None)
    assert_same_tensors(load_tensors(save(model, zipped, protocol)), model.state_dict())


def test_a_bare_tensor_and_bare_storages(save):
    values = torch.arange(6, dtype=torch.int16)
    assert_same_tensors(load_tensors(save(values)), {"tensor": values})
    assert_same_tensors(load_tensors(save({"s": values.storage()})), {"s": values})
    untyped = save({"s": values.untyped_storage()})
    assert_same_tensors(load_tensors(untyped), {"s": values.view(torch.uint8)})


@needs_pytorch("2.7", "setting for checksums")
def test_a_flipped_payload_bit_is_caught_unless_checksums_were_off(save):
    state = {"w": torch.full((64,), 7, dtype=torch.uint8)}

    def damage(path):
        path.write_bytes(path.read_bytes().replace(b"\7" * 64, b"\6" + b"\7" * 63))
        return path

    assert "checksum" in load_error(damage(save(state)))
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        unchecked = damage(save(state))
    assert_same_tensors(load_tensors(unchecked), torch.load(unchecked))


def test_a_big_endian_file(save):
    state = {"w": torch.randn(5), "z": torch.randn(3, dtype=torch.complex64)}

    def swap(name, content):
        if "/data/" in name:
            return np.frombuffer(content, np.uint32).byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else content

    path = rezip(save(state), swap)
    assert_same_tensors(torch.load(path), state)
    assert_same_tensors(load_tensors(path), state)


def test_a_file_zipped_again_with_or_without_compression(save):
    large = torch.randn(1500, 700).round()
    state = {"w": torch.randn(5), "v": torch.randn(5), "empty": torch.empty(0), "large": large}
    state |= {"part": large[100:900, 3:].t(), "zeros": torch.zeros(3_000_000)}
    assert_same_tensors(load_tensors(rezip(save(state))), state)
    deflated = rezip(save(state), compression=zipfile.ZIP_DEFLATED)
    for read in ("direct", "shared"):
        loaded = load_slices(deflated, ranks=3, by="columns", read=read, memory=2 << 20, threads=2)
        assert_slices(loaded, state, "columns")
    assert "method 12" in load_error(rezip(save(state), compression=zipfile.ZIP_BZIP2))


def test_a_flipped_bit_in_a_deflated_tensor_is_caught(save):
    w = torch.randint(256, [3_000_000], dtype=torch.uint8)
    path = rezip(save({"w": w}), compression=zipfile.ZIP_DEFLATED)
    content = bytearray(path.read_bytes())
    content[content.index(w[1000:1016].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert "checksum" in load_error(path, ranks=2)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("ranks", [1, 3])
def test_views_of_a_padded_flat_buffer_are_verified(save, tmp_path, ranks, compression):
    flat = torch.randint(256, [3_000_000], dtype=torch.uint8)
    state = {"a": flat[8:1_000_000], "b": flat[1_000_064:2_100_000], "c": flat[2_000_000:-100]}
    path = rezip(save(state), compression=compression)
    loaded = load_slices(path, ranks=ranks)
    assert_slices(loaded, state, "rows")
    assert [rank.report["bytes_unverified"] for rank in loaded] == [0] * ranks
    converted = shardwright_json("convert", path, tmp_path / "sound.safetensors", ranks=ranks)
    assert converted["bytes_unverified"] == 0

    content = bytearray(path.read_bytes())
    content[content.index(flat[1000:1016].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert "checksum" in load_error(path, ranks=ranks)
    assert "checksum" in refusal("convert", path, tmp_path / "damaged.safetensors", ranks=ranks)
    assert not (tmp_path / "damaged.safetensors").exists()


def test_the_tar_form(tmp_path):
    path = save_as_tar(tmp_path / "old.pt")
    expected = torch.load(path, weights_only=False)
    loaded = load_slices(path, by="read")[0]
    assert loaded.values == {"epoch": str(expected.pop("epoch"))}
    assert_same_tensors(loaded.tensors, expected)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("sparse", lambda: torch.eye(3).to_sparse()),
        ("sparse", lambda: torch.eye(3).to_sparse_csr()),
        ("quantised", lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)),
        ("nested", lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])),
        ("nested", lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)),
        ("meta", lambda: nn.Parameter(torch.empty(3, device="meta"))),
        ("Wrapper", lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,))),
    ],
)
def test_an_unreadable_tensor_is_refused_by_kind_and_the_rest_loads(save, tmp_path, kind, make):
    w = torch.randn(3)
    path = save({"w": w, "odd": make()})
    message = load_error(path)
    assert kind in message
    assert "saved.pt" in message
    policy = tmp_path / "drop.yaml"
    policy.write_text("rules:\n  - drop: odd\n")
    assert_same_tensors(load_tensors(path, policy=policy), {"w": w})


def test_other_archives_are_refused_by_name(save):
    # PyTorch no longer writes TorchScript; this record is how torch.load recognises it.
    path = save({})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("saved/constants.pkl", b"\x80\x02).")
    assert "TorchScript" in load_error(path)
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("sys_info"), io.BytesIO())
    assert "tar archive" in load_error(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "")
    assert "torch.save did not write" in load_error(path)
    assert "protocol 0" in load_error(save(torch.ones(1), protocol=0))


def test_dcp_keeps_strides_nesting_and_tensors_inside_values(tmp_path):
    turned, listed, paired = torch.randn(3, 4).t(), torch.randn(2), torch.randn(100_000)
    state = {
        "model": {"a.b": turned, "scalar": torch.tensor(2.5), "empty": torch.empty(0, 2)},
        "layers": [{}, listed],
        "pair": (paired, 1),
        "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}],
    }
    dcp.save(state, checkpoint_id=tmp_path)
    loaded = load_slices(tmp_path, by="read")[0]
    expected = {f"model.{name}": tensor for name, tensor in state["model"].items()}
    assert_same_tensors(loaded.tensors, expected | {"layers.1": listed, "pair.0": paired})
    assert loaded.values["groups"] == '[{"lr": 0.5, "betas": (0.9, 0.99)}]'
