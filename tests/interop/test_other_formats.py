"""What is not read is refused by name, with what to do."""

import bz2
import gzip
import lzma
import pickle
import shutil
import struct

import numpy as np
import pytest
import torch
import zstandard

import shardwright as sw


def refusal_of(path):
    with pytest.raises(sw.FormatError) as error:
        sw.read(path)
    return str(error.value).removeprefix(str(path))


def test_a_plain_pickle(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps({"w": np.ones(3)}))
    assert "plain Python pickle" in refusal_of(tmp_path / "model")


@pytest.mark.parametrize("codec", [gzip, bz2, lzma, zstandard], ids=lambda codec: codec.__name__)
def test_a_compressed_checkpoint(tmp_path, codec):
    torch.save({"w": torch.ones(2)}, path := tmp_path / "model.pt")
    path.write_bytes(codec.compress(path.read_bytes()))
    assert "unpack it first" in refusal_of(path)


@pytest.mark.parametrize(
    ("kind", "said"), [("zip", '"model.pth" inside; unzip'), ("tar", "unpack")]
)
def test_an_archive_of_checkpoints(tmp_path, kind, said):
    (tmp_path / "inside").mkdir()
    torch.save({"w": torch.ones(2)}, tmp_path / "inside/model.pth")
    assert said in refusal_of(shutil.make_archive(tmp_path / "all", kind, tmp_path / "inside"))


# The first bytes, or for TensorFlow's index the last, as each format's specification has them.
@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("model.bin", b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "GGUF"),
        ("model", b"\x08\x08\x12\x07pytorch", "ONNX"),
        ("model", b"\x1c\0\0\0TFL3\0\0", "TensorFlow Lite"),
        ("ckpt.index", bytes(40) + struct.pack("<Q", 0xDB4775248B80FB57), "TensorFlow checkpoint"),
        ("ckpt.data-00000-of-00001", b"\x01" * 40, "TensorFlow checkpoint"),
        ("checkpoint_7", b"\x81\xa6params\x80", "Flax"),
    ],
)
def test_a_file_of_another_framework(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    message = refusal_of(tmp_path / name)
    assert said in message and "save its tensors as safetensors" in message


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("_CHECKPOINT_METADATA", "Orbax"),
        ("manifest.ocdbt", "Orbax"),
        ("100/_CHECKPOINT_METADATA", "Orbax"),
        ("model.weight/.zarray", "Zarr"),
        ("saved_model.pb", "TensorFlow SavedModel"),
        ("model-q4.gguf", "GGUF"),
        ("flax_model.msgpack", "Flax"),
    ],
)
def test_a_folder_of_another_framework(tmp_path, file, said):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{}")
    (tmp_path / "README.md").touch()
    assert said in refusal_of(tmp_path)
