"""The layer check, on a small tree in which each kind of fault is planted."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / ".ci/layers.py"
MAP = """\
[layers]
shard/include/shardwright
shard              Values
formats/store
formats/common
formats/*
formats/registry
runtime/include/shardwright
runtime/names
runtime/group
runtime/engine
runtime/jobs
runtime/checkpointer
python/shardwright/_errors.py
python/shardwright/*
python/shardwright
[may include a format]
runtime/checkpointer formats/native  Its steps are native
[may use local files]
python/shardwright/testing.py
"""
SOUND = {
    "shard/include/shardwright/box.h": "#include <vector>",
    "shard/piece.h": "#include <shardwright/box.h>",
    "formats/store/store.h": '#include <fstream>\n#include "shard/piece.h"\nStore& posix_store();',
    "formats/common/config.h": '#include "formats/store/store.h"',
    "formats/native/native.h": '#include "formats/common/config.h"',
    "formats/torch/torch.h": "",
    "formats/dcp/dcp.h": '#include "formats/torch/torch.h"',
    "formats/registry/registry.h": '#include "formats/dcp/dcp.h"',
    "runtime/include/shardwright/group.h": "#include <shardwright/box.h>",
    "runtime/include/shardwright/load.h": "#include <shardwright/group.h>",
    "runtime/names/rule.h": '#include "shard/piece.h"',
    "runtime/group/ranks.h": "#include <shardwright/group.h>",
    "runtime/engine/engine.cpp": "store.open(piece.source.file->path)->read(0, out);",
    "runtime/jobs/load.h": '#include "formats/registry/registry.h"',
    "runtime/checkpointer/run.h": '#include "formats/native/native.h"',
    "python/shardwright/__init__.py": "from .jobs import load\nfrom . import _api",
    "python/shardwright/_api.py": "from ._errors import Error",
    "python/shardwright/_errors.py": "import os",
    "python/shardwright/jobs/__init__.py": "from .loading import load",
    "python/shardwright/jobs/loading.py": "from .._errors import Error",
    "python/shardwright/testing.py": "import tempfile\ntempfile.mkdtemp()",
    "tests/anywhere/test.cpp": "std::ifstream file(path);",
}


@pytest.fixture
def check(tmp_path):
    """Runs the check on the sound tree with some files added or replaced; returns its faults."""

    def run(planted, *paths):
        for name, text in {".ci/layers.txt": MAP, **SOUND, **planted}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        shutil.copy(SCRIPT, tmp_path / ".ci")
        subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
        command = [sys.executable, "-S", ".ci/layers.py", *paths]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        faults, total, _ = result.stdout.partition("Faults against the layers")
        assert total, result.stderr
        assert result.returncode == bool(faults)
        return faults

    return run


def test_harmless_code_and_a_new_format_pass(check):
    harmless = """\
#include <fstream>
// posix_store() and ::open(path) in a comment.
auto text = "std::ifstream // stat(";
auto raw = R"x(fopen(")x";
std::filesystem::path path = std::filesystem::path(a).filename();
std::ifstream status("/proc/self/status");
int file = ::open(format("/proc/{}/statm", pid).c_str(), O_RDONLY);
auto file = store.open(path); Policy::open(name); open(path); layout->stat(path);
std::remove(items.begin(), items.end(), 1'000);
header = file.read_string(0, 8); view.source.file = shared;
"""
    planted = {
        "runtime/jobs/save.cpp": harmless,
        "formats/npz/npz.h": '#include "formats/torch/torch.h"\n#include "parts/part.h"',
        "formats/npz/parts/part.h": "",
        "python/shardwright/_host.py": "Path('/proc/self/status').read_text()\nPolicy.open(name)",
    }
    assert check(planted) == ""


@pytest.mark.parametrize(
    ("file", "text", "fault"),
    [
        ("shard/a.h", '\n#include "formats/store/store.h"', ":2: uses formats/store/store.h, but"),
        (
            "shard/a.h",
            '#include "../formats/registry/registry.h"',
            "formats/registry comes after shard",
        ),
        ("shard/a.h", "#include <shardwright/group.h>", "include/shardwright comes after shard"),
        (
            "formats/torch/a.h",
            '#include "formats/registry/registry.h"',
            "formats/registry comes after formats/*",
        ),
        ("runtime/include/shardwright/a.h", '#include "shard/piece.h"', "which is not public"),
        ("runtime/jobs/a.h", '#include "formats/native/native.h"', "belongs to one format"),
        ("runtime/checkpointer/a.h", '#include "formats/dcp/dcp.h"', "belongs to one format"),
        ("runtime/names/a.h", '#include "formats/store/store.h"', "has no I/O and no ranks"),
        ("runtime/names/a.h", '#include "formats/common/config.h"', "-> formats/store/store.h"),
        ("runtime/names/a.h", "#include <shardwright/load.h>", "-> runtime/include/shardwright/g"),
        ("runtime/jobs/a.cpp", "f(*store.open(p.source.file->path)->map(0, 8));", "map reads pay"),
        ("formats/dcp/a.cpp", "g(*p.source.file); file.read(0, out);", "read reads payload"),
        ("formats/dcp/a.cpp", "source.frame->resolve(bytes, file);", "resolve reads payload"),
        ("python/shardwright/jobs/a.py", "def f():\n  from .. import _api", ":2: uses python/"),
        ("python/shardwright/jobs/a.py", "if TYPE_CHECKING:\n  import shardwright", "comes after"),
        ("python/shardwright/jobs/a.py", "import_module('shardwright._api')", "comes after"),
        ("python/shardwright/a.py", "os.path.exists(path)", "names the local file system"),
        ("python/shardwright/a.py", "Path(path).read_text()", "names the local file system"),
    ],
)
def test_a_fault_in_one_file(check, file, text, fault):
    first = check({file: text}).splitlines()[0]
    assert first.startswith(file + ":")
    assert fault in first


def test_each_way_to_name_the_local_file_system(check):
    ways = [
        "#include <dirent.h>",
        "Store& store = posix_store();",
        "std::ofstream out(path);",
        "std::filesystem::exists(path);",
        "fs::directory_iterator each(path);",
        "namespace files = std::filesystem;",
        "::open(path, flags);",
        "open(path, O_RDONLY);",
        "if (stat(path, &status)) {};",
        "std::fopen(path, mode);",
        "std::remove(path.c_str());",
        "glob(pattern, 0, nullptr, &found);",
    ]
    faults = check({"runtime/jobs/a.cpp": "\n".join(ways)}).splitlines()
    assert [int(fault.split(":")[1]) for fault in faults] == list(range(1, len(ways) + 1))
    assert all("names the local file system" in fault for fault in faults)


def test_proc_excuses_only_its_own_statement(check):
    text = 'std::ifstream a("/proc/self/status");\nstd::ifstream b(path);'
    assert check({"runtime/jobs/a.cpp": text}).startswith("runtime/jobs/a.cpp:2: ifstream")


@pytest.mark.parametrize(
    ("planted", "cycle"),
    [
        (
            {"formats/torch/a.cpp": '#include "formats/dcp/dcp.h"'},
            "formats/dcp -> formats/torch -> formats/dcp",
        ),
        (
            {"formats/dcp/a.cpp": '#include "b/b.h"', "formats/dcp/b/b.h": '#include "../dcp.h"'},
            "formats/dcp -> formats/dcp/b -> formats/dcp",
        ),
        (
            {"python/shardwright/_api.py": "def f():\n  from . import load"},
            "python/shardwright/__init__.py -> python/shardwright/_api.py -> python/",
        ),
    ],
)
def test_cycles(check, planted, cycle):
    assert f"a cycle: {cycle}" in check(planted)


@pytest.mark.parametrize("folder", ["extras", "runtime/jobs/new", "formats/common/new"])
def test_a_folder_that_the_map_lacks(check, folder):
    assert check({f"{folder}/a.h": ""}) == f"{folder}: this folder has no line in .ci/layers.txt\n"


def test_a_line_that_covers_nothing(check):
    stale = MAP.replace("runtime/jobs\n", "runtime/jobs\nruntime/gone\n")
    assert check({".ci/layers.txt": stale}).startswith("runtime/gone: this line")


def test_paths_limit_the_report(check):
    planted = {
        "shard/a.cpp": "posix_store();",
        "formats/torch/a.cpp": '#include "formats/dcp/dcp.h"',
    }
    assert check(planted, "runtime", "python") == ""
    assert check(planted, "shard").count("\n") == 1
    faults = check(planted, "formats/torch")
    assert "a cycle" in faults
    assert "shard/a.cpp" not in faults
