"""A second reader of the native format. It follows docs/reference/formats/native.md and
shares no code with the product, so it fails where the two drift apart."""

import io
import itertools
import math
import struct
import zlib
from collections import Counter, namedtuple

import h5py
import torch

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu float4_e2m1fn_x2 bcomplex32 bits8 bits16 bits1x8 bits2x4 bits4x2
float8_e5m3fnu""".split()  # noqa: SIM905

Object = namedtuple("Object", "kind module name parts")


class Dict(dict):
    """A dict with the `kind` and `attributes` that the format stores."""


class Stream(io.BytesIO):
    def number(self):
        value = 0
        for shift in itertools.count(0, 7):
            [byte] = self.read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value

    def integer(self):
        number = self.number()
        return (number >> 1) ^ -(number & 1)

    def text(self):
        return self.read(self.number())

    def list(self, item):
        return [item() for _ in range(self.number())]

    def shape(self):
        return self.list(self.number)

    def dataset(self):
        return self.number(), (self.number(), self.number(), self.number())

    def sharding(self):
        """A function from a shape to its (shard, offset, shape) boxes."""
        if self.number() == 0:
            boxes = self.list(lambda: (self.number(), self.shape(), self.shape()))
            return lambda _: boxes
        mesh, shards = self.shape(), []
        while len(shards) < math.prod(mesh):
            length, first, step = self.number(), self.number(), self.integer()
            shards += [first + i * step for i in range(length)]
        dims = [self.integer() if self.number() else None for _ in mesh]
        places = list(zip(shards, itertools.product(*map(range, mesh)), strict=True))
        return lambda shape: [(shard, *cut(shape, mesh, dims, at)) for shard, at in places]

    def value(self, tensors):
        def value():
            return self.value(tensors)

        def items():
            return self.list(lambda: (value(), value()))

        def mapping():
            kind, result = self.number(), Dict(items())
            result.kind, result.attributes = kind, dict(items())
            return result

        return [
            lambda: None,
            lambda: False,
            lambda: True,
            self.integer,
            lambda: int.from_bytes(self.text(), "little", signed=True),
            lambda: struct.unpack("<d", self.read(8))[0],
            lambda: self.text().decode(),
            self.text,
            lambda: self.list(value),
            lambda: tuple(self.list(value)),
            mapping,
            lambda: Object(self.number(), self.text(), self.text(), dict(items())),
            lambda: tensors[self.number()],
        ][self.number()]()


def cut(shape, mesh, dims, coordinate):
    offset, shape = [0] * len(shape), list(shape)
    for parts, dim, part in zip(mesh, dims, coordinate, strict=True):
        if dim is not None:
            chunk = -(-shape[dim] // parts)
            begin = min(shape[dim], part * chunk)
            offset[dim] += begin
            shape[dim] = min(chunk, shape[dim] - begin)
    return offset, shape


class Checkpoint:
    """Reads everything and checks every checksum. `tree` is the state."""

    def __init__(self, directory):
        with h5py.File(directory / "index.h5") as index:
            tables = index[".shardwright/tables"][()].tobytes()
        assert struct.pack("<I", zlib.crc32(tables[:-4])) == tables[-4:]
        stream = Stream(tables[:-4])
        version, self.id = struct.unpack("<IQ", stream.read(12))
        assert version == 1
        self.directory, self.block_size = directory, stream.number()
        files = stream.list(lambda: dict(stream.list(stream.dataset)))
        self.data = {
            (shard, dtype): self.read_dataset(shard, *extent)
            for shard, datasets in enumerate(files)
            for dtype, extent in datasets.items()
        }
        shardings = stream.list(stream.sharding)
        rows = stream.list(
            lambda: (stream.number(), stream.shape(), stream.number(), stream.number())
        )
        self.used = Counter()
        tensors = [self.gather(dtype, shape, shardings[n](shape)) for dtype, shape, _, n in rows]
        self.metadata = dict(stream.list(lambda: (stream.text(), stream.text())))
        self.tree = Stream(stream.text()).value(tensors)
        assert stream.read() == b""

    def read_dataset(self, shard, offset, size, checksums):
        file = (self.directory / f"shard-{shard:05}-{self.id:016x}.h5").read_bytes()
        for block, at in enumerate(range(offset, offset + size, self.block_size)):
            covered = file[at : min(at + self.block_size, offset + size)]
            expected = zlib.crc32(struct.pack("<QQ", self.id ^ shard, at) + covered)
            assert struct.unpack_from("<I", file, checksums + 4 * block) == (expected,)
        return torch.frombuffer(bytearray(file[offset : offset + size]), dtype=torch.uint8)

    def gather(self, code, shape, boxes):
        dtype = getattr(torch, DTYPES[code])
        raw = torch.zeros(math.prod(shape) * dtype.itemsize, dtype=torch.uint8)
        for shard, offset, sizes in boxes:
            if count := math.prod(sizes) * dtype.itemsize:
                run = self.data[shard, code][self.used[shard, code] :][:count]
                self.used[shard, code] += count
                box = tuple(slice(at, at + size) for at, size in zip(offset, sizes, strict=True))
                raw.view(*shape, -1)[box] = run.view(*sizes, -1)
        return raw.view(dtype).reshape(shape)
