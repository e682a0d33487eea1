"""Writes the tar form of PyTorch's first releases, which torch.load still reads."""

import io
import pickle
import struct
import tarfile

import torch


def save_as_tar(path):
    """Saves a fixed state with shared storage, a storage view and a parameter."""
    floats, longs = torch.arange(24.0), torch.arange(-3, 3)
    storages = [(10, torch.FloatStorage, floats), (1 << 40, torch.LongStorage, longs)]
    views = [(11, 10, 12, 8)]
    # Key, storage, shape, strides, offset.
    tensors = [
        (20, 10, (4, 3), (1, 4), 2),
        (21, 11, (2, 3), (3, 1), 1),
        (22, 1 << 40, (6,), (1,), 0),
    ]

    def dumps(value):
        return pickle.dumps(value, protocol=2)

    class Key(int):
        pass

    class Parameter:
        def __reduce__(self):
            return torch.nn.Parameter, (Key(21),)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return str(value) if isinstance(value, Key) else None

    state = io.BytesIO()
    Pickler(state, protocol=2).dump({"w": Key(20), "p": Parameter(), "n": Key(22), "epoch": 3})
    members = {
        "sys_info": dumps({"protocol_version": 1000, "little_endian": True}),
        "pickle": state.getvalue(),
        "tensors": dumps(len(tensors)),
        "storages": dumps(len(storages)),
    }
    for key, storage, shape, strides, offset in tensors:
        members["tensors"] += dumps((key, storage, torch.FloatTensor))
        numbers = [*shape, *strides, offset]
        members["tensors"] += struct.pack(f"<ii{len(numbers)}q", len(shape), -1, *numbers)
    for key, kind, data in storages:
        members["storages"] += dumps((key, "cpu", kind)) + struct.pack("<q", len(data))
        members["storages"] += data.numpy().tobytes()
    members["storages"] += dumps(views)
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 0.5
            archive.addfile(member, io.BytesIO(content))
    return path
