"""What the package's layout must not change: the names in pickles, and what an import costs."""

import pickle
import re
import sys

import pytest
import torch

import shardwright as sw
from programs import run

MODULE_OF = {
    "_api": "async_save diff load read save",
    "_checkpointer": "Checkpointer Preemption",
    "_errors": "Error FormatError IoError MismatchError PolicyError UsageError",
    "_hooks": "register_sharded_hooks",
    "_pending": "PendingSave",
    "_profile": "MemoryProfile MemoryUse profile_memory",
    "_reports": "Difference LoadReport SaveReport",
    "_storage_reader": "StorageReader",
    "_storage_writer": "StorageWriter",
    "_types": "Foreign PerRank Sharded",
}
WITHOUT_LIBRARIES = """
import sys, shardwright as sw
sw.save({"step": 1, "seen": {2, 3}}, sys.argv[1], group="alone")
state = {"step": 0, "seen": None}
sw.load(state, sys.argv[1], group="alone")
print(state, sw.diff(state, sys.argv[1], group="alone"), {"torch", "numpy"} & set(sys.modules))
"""


@pytest.mark.parametrize("module", MODULE_OF)
def test_public_names_keep_their_modules(module):
    for name in MODULE_OF[module].split():
        assert getattr(sw, name).__module__ == f"shardwright.{module}"


def test_a_pickled_module_names_its_hooks_as_before():
    module = torch.nn.Linear(1, 1)
    sw.register_sharded_hooks(module)
    pickled = pickle.dumps(module, protocol=2)
    for hook in (b"_add_to_state", b"_take_from_state"):
        assert b"shardwright._hooks\n" + hook in pickled


def test_plain_values_import_neither_pytorch_nor_numpy(tmp_path):
    printed = run(sys.executable, "-c", WITHOUT_LIBRARIES, tmp_path / "a").stdout
    assert printed == "{'step': 1, 'seen': {2, 3}} [] set()\n"


def test_importing_the_package_loads_no_library_and_few_modules():
    script = """
import sys, shardwright
print(open("/proc/self/maps").read(), *sorted(sys.modules))
shardwright.load, shardwright.Checkpointer
print("USED", open("/proc/self/maps").read())
"""
    imported, used = run(sys.executable, "-c", script).stdout.split("USED")
    assert not re.search(r"libshardwright|shardwright\._(core|api)|torch\b", imported)
    assert "libshardwright.so" in used
    assert not re.search("libmpi|libcuda|libnccl|libtorch", used)


def test_every_public_name_can_be_found():
    assert set(sw.__all__) <= set(dir(sw))
    assert all(hasattr(sw, name) for name in sw.__all__)
