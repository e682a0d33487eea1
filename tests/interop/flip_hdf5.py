"""Flips bits in HDF5 files, and prints each case in which we notice less than h5py does.

Usage: flip_hdf5.py FOLDER FLIPS, with the number of flips for each sample file.
"""

import os
import random
import resource
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import shardwright as sw
from hdf5_samples import samples

SECONDS_FOR_H5PY, SECONDS_UNTIL_HUNG = 5, 60
LARGEST_DATASET = 1 << 20
REFUSED, TOO_LARGE = "refused", "too large"


def read_by_h5py(path):
    """The numeric datasets by path, after reading everything; or else the exception."""
    arrays = {}

    def read(node, name, depth):
        dict(node.attrs)
        if isinstance(node, h5py.Group) and depth < 4:
            for key in node:
                if node[key] != node.file["/"]:
                    read(node[key], f"{name}/{key}", depth + 1)
        elif isinstance(node, h5py.Dataset):
            if (node.size or 0) > LARGEST_DATASET:
                raise OverflowError
            if (array := np.asarray(node[()])).dtype.kind in "biufc":
                arrays[name] = array

    try:
        with h5py.File(path) as file:
            read(file, "", 0)
    except OverflowError:
        return TOO_LARGE
    except Exception as error:
        return error
    return arrays


def read_by_us(path):
    arrays = {}

    def collect(node, name):
        if isinstance(node, dict):
            for key, child in node.items():
                collect(child, f"{name}/{key}")
        elif isinstance(node, np.ndarray):
            arrays[name] = node

    try:
        collect(sw.read(path, library="numpy"), "")
    except (sw.Error, MemoryError):
        return REFUSED
    return arrays


def judge(theirs, ours):
    if ours == REFUSED:
        return ""
    if isinstance(theirs, Exception):
        # An attribute's type may now be a sound one that NumPy lacks. We give a placeholder.
        if "Insufficient precision" in str(theirs):
            return ""
        return f"only h5py notices: {theirs}"
    for name, array in theirs.items():
        if "/b'" in name:
            continue  # Each of us spells a name that is not UTF-8 in another way.
        if name not in ours or not np.array_equal(ours[name], array, equal_nan=True):
            return f"{name} is not what h5py reads"
    return ""


def in_child(action):
    """The wait status of a process that does it."""
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        signal.alarm(SECONDS_UNTIL_HUNG)
        try:
            action()
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1]


def compare_all(cases, path, progress):
    """Writes to `progress` how far it has come, in case a reader crashes or hangs."""
    for done, (label, content, bit) in enumerate(cases, 1):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        progress.write_text(str(done))
        signal.alarm(SECONDS_FOR_H5PY)
        theirs = read_by_h5py(path)
        signal.alarm(SECONDS_UNTIL_HUNG)
        if theirs != TOO_LARGE and (fault := judge(theirs, read_by_us(path))):
            print(f"{label}: {fault}", flush=True)


def bits_to_flip(content, count, rng):
    """Most of a small file is unused space, so this keeps near the bytes that are not zero."""
    used = [at for at in range(len(content)) if any(content[max(at - 7, 0) : at + 2])]
    bits = [8 * at + bit for at in used for bit in range(8)]
    return sorted(rng.sample(bits, min(count, len(bits))))


def main(folder, count):
    rng = random.Random(0)
    path, progress = folder / "damaged.h5", folder / "progress"
    cases = []
    for name, content in samples():
        path.write_bytes(content)
        ours = read_by_us(path)
        assert ours != REFUSED and not judge(read_by_h5py(path), ours), name
        for bit in bits_to_flip(content, count, rng):
            cases.append((f"{name}, byte {bit // 8}, bit {bit % 8}", content, bit))
    total = len(cases)
    while cases and (status := in_child(partial(compare_all, cases, path, progress))) != 0:
        assert os.WIFSIGNALED(status), "a reader raised something other than its own errors"
        done = int(progress.read_text())
        # h5py crashes on some files, or spoils the heap, so ours gets a process of its own.
        if status := in_child(partial(read_by_us, path)):
            print(f"{cases[done - 1][0]}: ended with the wait status {status}", flush=True)
        cases = cases[done:]
    print(f"{total} flips")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
