"""Small HDF5 files with each of the structures that h5py writes, to be damaged or fuzzed."""

import io
from collections.abc import Callable, Iterator

import h5py
import numpy as np

DATA = np.arange(1, 25, dtype="f4").reshape(4, 6)
FILTERS = {"compression": "gzip", "shuffle": True, "fletcher32": True}


def contiguous(file: h5py.File) -> None:
    file["layer/w"] = DATA
    file["layer"].attrs["rate"] = 0.5
    file["tied"] = h5py.SoftLink("/layer/w")


def compact(file: h5py.File) -> None:
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_layout(h5py.h5d.COMPACT)
    file.create_dataset("w", data=DATA.astype(">i2"), dcpl=creation)
    file["mask"] = DATA > 9
    file["phase"] = DATA.astype("c8")[0]


def filtered(file: h5py.File) -> None:
    file.create_dataset("w", data=DATA, chunks=(2, 4), **FILTERS)


def growing(file: h5py.File) -> None:
    file.create_dataset("rows", data=DATA, chunks=(1, 6), maxshape=(None, 6))
    file.create_dataset("both", data=DATA, chunks=(2, 3), maxshape=(None, None), compression="gzip")


def partly_written(file: h5py.File) -> None:
    file.create_dataset("w", (4, 6), "f4", chunks=(2, 2), fillvalue=7)[0] = DATA[0]
    file.create_dataset("unwritten", (3,), "i4", fillvalue=5)


def text(file: h5py.File) -> None:
    file["names"] = ["first", "second"]
    file.attrs["backend"] = "tensorflow"
    file.attrs["layers"] = np.array([b"dense", b"conv"])


FILLERS: list[Callable[[h5py.File], None]] = [
    contiguous,
    compact,
    filtered,
    growing,
    partly_written,
    text,
]


def samples() -> Iterator[tuple[str, bytes]]:
    """Each file's name and content. Only the oldest format has no checksums on its structure."""
    for libver in ("earliest", "v108", "v110"):
        for fill in FILLERS:
            stream = io.BytesIO()
            with h5py.File(stream, "w", libver=(libver, "v110")) as file:
                fill(file)
            yield f"{libver}-{fill.__name__}", stream.getvalue()
