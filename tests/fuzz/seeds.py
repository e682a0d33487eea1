"""Writes each campaign's seeds, with the libraries that own the formats. Usage: seeds.py FOLDER"""

import argparse
import base64
import io
import json
import re
import struct
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zstandard
from safetensors import safe_open
from safetensors.torch import save as safetensors_bytes

import hdf5_samples
import write_ranks
from programs import ROOT, program, run, run_on_gloo
from torch_tar import save_as_tar

Seeds = Iterator[bytes]


def bundle(files: Mapping[str, bytes]) -> bytes:
    return b"".join(b"\n@@" + name.encode() + b"\n" + content for name, content in files.items())


def bundle_of(folder: Path) -> bytes:
    return bundle({file.name: file.read_bytes() for file in folder.iterdir()})


def saved(state: object, **options: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(state, stream, **options)
    return stream.getvalue()


def deflated(archive: bytes) -> bytes:
    stream = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(archive)) as source,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            with target.open(name, "w", force_zip64=True) as record:
                record.write(source.read(name))
    return stream.getvalue()


def write_on_ranks(out: Path) -> None:
    """Small checkpoints without checksums, which would stop most mutations early."""
    dist.init_process_group("gloo")
    torch.serialization.set_crc32_options(False)
    tensors = {"even": torch.ones(4, 2), "vector": torch.arange(5), "plain.scalar": torch.ones(())}
    write_ranks.write(out, tensors)
    dist.destroy_process_group()


def torch_seeds(scratch: Path) -> Seeds:
    torch.serialization.set_crc32_options(False)
    w = torch.arange(12.0).reshape(3, 4)
    cycle: list[object] = [{1, 2}, b"\xff", 1 << 70, 0.5, "é", bytearray(1), (None, True)]
    cycle.append(cycle)
    states = [
        {"w": w, "turned": w.t()[1:], "z": torch.ones(2, dtype=torch.complex64).conj()},
        torch.nn.Sequential(torch.nn.BatchNorm1d(1)),
        torch.nn.Linear(1, 1).state_dict(keep_vars=True),
        [cycle, argparse.Namespace(a=np.ones(2)), torch.eye(2).to_sparse(), w.to("meta")],
    ]
    for state in states:
        yield bundle({"pytorch_model.bin": saved(state)})
        for protocol in range(1, 6):
            content = saved(state, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
            yield bundle({"pytorch_model.bin": content})
    torch.serialization.set_crc32_options(True)  # zipfile checks them.
    yield bundle({"pytorch_model.bin": deflated(saved({"w": w, "u": w.to(torch.uint16)}))})
    torch.serialization.set_crc32_options(False)
    yield bundle({"pytorch_model.bin": save_as_tar(scratch / "tar").read_bytes()})
    index = json.dumps({"weight_map": {"a": "1", "b": "2"}}).encode()
    yield bundle(
        {"pytorch_model.bin.index.json": index, "1": saved({"a": w}), "2": saved({"b": w})}
    )
    for folder in [*write_ranks.MESHES, "sharded_tensors", "legacy", "mixed", "partial", "drifted"]:
        yield bundle_of(scratch / folder)
    yield bundle({file.name: file.read_bytes() for file in scratch.glob("strided/model*")})


def dcp_seeds(scratch: Path) -> Seeds:
    state = {"m": {"w": torch.ones(2, 3).t()}, "l": [{}, torch.ones(1)], "t": (torch.ones(1), 1)}
    dcp.save(state, checkpoint_id=scratch / "dcp", no_dist=True)
    torch.save({"iteration": 1}, scratch / "dcp/common.pt")
    zstd = dcp.FileSystemWriter(scratch / "dcp_small", _extensions=[write_ranks.ZStandard()])
    dcp.save(state, storage_writer=zstd, no_dist=True)
    for folder in ["dcp", "dcp_small", "dcp_ranks", "dcp_own", "dcp_zstd"]:
        yield bundle_of(scratch / folder)


def legacy_bundle(states: Mapping[str, object]) -> bytes:
    """In the format that has no checksums and no offsets, so that most mutations still parse."""
    legacy = {"_use_new_zipfile_serialization": False}
    return bundle({name: saved(state, **legacy) for name, state in states.items()})


def adam_of(*weights: torch.Tensor) -> dict[str, object]:
    state = {i: {"step": 1, "exp_avg": -weight} for i, weight in enumerate(weights)}
    return {"state": state, "param_groups": [{"params": list(state), "wd_mult": 1.0}]}


def frameworks_seeds(scratch: Path) -> Seeds:
    w, flat = torch.ones(2, 3), torch.ones(4)
    model = {
        "module": {"w": w, "f": flat},
        "param_shapes": [{"w": w.shape, "b": torch.Size([2])}],
        "frozen_param_shapes": {"f": flat.shape},
        "frozen_param_fragments": {"f": flat},
        "buffer_names": ["f"],
        "shared_params": {"tied": "w"},
    }
    for weights, inner in (
        ("single_partition_of_fp32_groups", "base_optimizer_state"),
        ("fp32_flat_groups", "optimizer_state_dict"),
    ):
        zero = {"partition_count": 2, weights: [flat], inner: adam_of(flat)}
        files: dict[str, object] = {}
        for rank in range(2):
            stem = f"zero_pp_rank_{rank}_mp_rank_00"
            files[f"{stem}_model_states.pt"] = model
            files[f"{stem}_optim_states.pt"] = {"optimizer_state_dict": zero}
        yield legacy_bundle(files)
    for masters in ({"fp32_groups": [[w]]}, {"fp32_groups_flat": [w.flatten()]}):
        wrapper = {"optimizer_state_dict": adam_of(w), **masters}
        stage_0 = {"module": {"w": w.bfloat16()}, "optimizer": wrapper}
        yield legacy_bundle({"mp_rank_00_model_states.pt": stage_0})
    yield legacy_bundle({f"consolidated.0{rank}.pth": {"w": w, "n": flat} for rank in range(2)})
    stage = {
        "checkpoint_version": 3.0,
        "args": argparse.Namespace(pipeline_model_parallel_size=2),
        "model": {"decoder.layers.0.fc.weight": w},
        "optimizer": {"optimizer": adam_of(w)},
    }
    for folders in (["00_000", "00_001"], ["00_000", "00_001", "01_000", "01_001"]):
        yield legacy_bundle({f"mp_rank_{name}/model_optim_rng.pt": stage for name in folders})
    names = ["decoder.layers.fc.weight", "optimizer.state.exp_avg.decoder.layers.fc.weight"]
    dcp.save(dict.fromkeys(names, w), checkpoint_id=scratch / "torch_dist", no_dist=True)
    common = legacy_bundle({"common.pt": {"optimizer": {"optimizer": adam_of()}}})
    yield bundle_of(scratch / "torch_dist") + common


def convert_nested(scratch: Path, name: str, *options: object) -> Path:
    w = torch.ones(4, 3)
    state = {"a": [w], "b": w, "c": (1 << 70, 0.5, b"x", {7: None}, argparse.Namespace(a=True))}
    torch.save(state, scratch / "nested.pt")
    run(program("shardwright"), "convert", scratch / "nested.pt", scratch / name, *options)
    return scratch / name


def safetensors_seeds(scratch: Path) -> Seeds:
    a = safetensors_bytes({"a": torch.ones(2, 3), "e": torch.ones(0)}, {"format": "pt"})
    b = safetensors_bytes({"b": torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)})
    yield bundle({"model.safetensors": a})
    yield bundle({"model.safetensors": b})
    copy = {"m.a": torch.ones(3, 2).half().t()}
    yield bundle({"model.safetensors": a}) + legacy_bundle({"pytorch_model.bin": copy})
    yield bundle({"model.safetensors": convert_nested(scratch, "1.safetensors").read_bytes()})
    index = b'\xef\xbb\xbf{/* a */ "weight_map": {"a": "1", "e": "1", "b": "2"} // b\r\n}'
    yield bundle({"model.safetensors.index.json": index, "1": a, "2": b})
    yield bundle_of(scratch / "dcp_safetensors")


def numpy_seeds(scratch: Path) -> Seeds:
    """A file's content decides its format, so any name will do that a directory is opened by."""
    w = np.arange(6, dtype=">f4").reshape(2, 3).T
    np.save(scratch / "a.npy", w)
    np.savez(scratch / "b.npz", w=w, text=np.array(["a"]), empty=np.ones(0))
    np.savez_compressed(scratch / "c.npz", w=w)
    convert_nested(scratch, "d.npz")
    for name in ("a.npy", "b.npz", "c.npz", "d.npz"):
        yield bundle({"pytorch_model.bin": (scratch / name).read_bytes()})


def hdf5_seeds(scratch: Path) -> Seeds:
    for _, content in hdf5_samples.samples():
        yield content
    yield convert_nested(scratch, "nested.h5").read_bytes()


def tables_seeds(scratch: Path) -> Seeds:
    for shards in (1, 3):
        folder = convert_nested(scratch, f"native{shards}", "--shards", shards)
        with h5py.File(folder / "index.h5") as index:
            yield b"n" + index[".shardwright/tables"][()].tobytes()[:-4]
    with safe_open(convert_nested(scratch, "2.safetensors"), "pt") as file:
        yield b"t" + base64.b64decode(file.metadata()["shardwright.tree"][2:])[4:]

    with h5py.File(convert_nested(scratch, "annex.h5")) as file:
        yield b"a" + bytes(file.attrs["shardwright.annex"])[8:-1]

    def decoder(steps: list[int], size: int, stored: bytes) -> bytes:
        return b"d" + struct.pack("<4BI", *steps, 3, size) + stored

    for data in (bytes(range(100)) * 3, bytes(2_200_000)):
        yield decoder([1, 4, 0], len(data), zlib.compress(data, wbits=-15))
        yield decoder([2, 0, 0], len(data), zlib.compress(data))
        yield decoder([3, 0, 0], len(data), zstandard.compress(data))
    with h5py.File(scratch / "chunk.h5", "w") as file:
        filters = {"compression": "gzip", "shuffle": True, "fletcher32": True}
        dataset = file.create_dataset("w", data=np.arange(20, dtype="f4"), **filters)
        yield decoder([5, 2, 4], 80, dataset.id.read_direct_chunk((0,))[1])


def policy_seeds(_: Path) -> Seeds:
    for policy in ROOT.glob("configs/*.yaml"):
        yield policy.read_bytes()
    yield from re.findall(
        rb"```yaml\n(.*?)```", (ROOT / "docs/reference/policies.md").read_bytes(), re.DOTALL
    )
    yield b"\xef\xbb\xbfrules:\r\n  - &a {drop: '*.bias', optional: true}\r\n  - {<<: *a}\r\n"
    yield b"""select: state_dict
rules:
  - unwrap
  - rename: {from: "features.{n}.*", to: "blocks.{n}.*"}
  - rename: {regex: 'conv\\.(\\d+)', to: 'conv\\1'}
  - {add_prefix: a, under: blocks}
  - {strip_prefix: a, under: blocks}
  - cast: {match: "*.weight", to: bfloat16}
shard: [{match: "*", dim: 1}]
keep: ["*.lr"]
"""
    layouts = [
        "transpose: '*'",
        "permute: {match: '*', dims: [1, 0]}",
        "reshape: {match: '*', to: [-1, n], from: [4, 2]}",
        "slice: {match: '*', dim: 0, start: 1, stop: -1}",
        "pad: {match: '*', multiple_of: 3 * n, with: last}",
        "trim: {match: '*', dim: -1, to: 1}",
        "rotary: {match: '*', heads: 1, to: halves}",
        "concat: {from: [e.0.w, e.1.w], to: both, groups: n, parts: [1, 1]}",
        "split: {from: '*.w', to: ['*.a', '*.b'], groups: 1, parts: [1, 3]}",
        "stack: {from: 'e.{n}.w', to: e.w, dim: 1}",
        "unstack: {from: e.0.w, to: 'u.{n}.w'}",
        "renumber: {match: 'e.{n}.*', add: 2}",
        "tie: {from: e.0.w, to: head}",
    ]
    for pair in zip(layouts, layouts[1:] + layouts[:1], strict=True):
        yield "select: experts\nlet: {{n: 4 / 2}}\nrules:\n- {}\n- {}\n".format(*pair).encode()


def main(out: Path) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        run_on_gloo(Path(__file__), scratch, "--on-ranks", ranks=4)
        formats = (torch_seeds, dcp_seeds, safetensors_seeds, frameworks_seeds, hdf5_seeds)
        for make in (*formats, numpy_seeds, tables_seeds, policy_seeds):
            folder = out / make.__name__.removesuffix("_seeds")
            folder.mkdir(parents=True, exist_ok=True)
            for number, seed in enumerate(make(Path(scratch))):
                (folder / str(number)).write_bytes(seed)


if __name__ == "__main__":
    (write_on_ranks if "--on-ranks" in sys.argv else main)(Path(sys.argv[1]))
