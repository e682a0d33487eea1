"""Makes a wheel self-contained, for launch/wheel.

Usage: bundle.py WHEEL TOOLCHAIN FOLDER

The libraries that it needs are copied in from the toolchain's conda environment. auditwheel would
do that for all but the C++ runtime, of which the oldest machines have too old a version. A second
C++ runtime in one process is safe only if nothing can mistake it for the first, which PyTorch uses.
So every copy gets a file name and symbols of its own. auditwheel then judges the result.
"""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

PLATFORM = "manylinux_2_28_x86_64"
MOST_BYTES = 25_000_000
# What every machine has: the C library's parts, and GCC's unwinder, of which a process needs one.
OF_THE_MACHINE = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|gcc_s))\.so.*")
# A demangler shows such a suffix as "[clone .sw]", so stacks stay readable.
SYMBOL_SUFFIX = ".sw"
# auditwheel takes these symbol versions for demands on the machine, whichever file defines them.
PRIVATE_VERSIONS = {b"GLIBCXX_": b"SWRIGHT_", b"CXXABI_": b"SWRABI_", b"ZLIB_": b"SWRZ_"}
COMPILED_IN = ("cli11", "nlohmann_json")
# The toolchain's own, since the machine may have no binutils.
NM, STRIP = "x86_64-conda-linux-gnu-nm", "x86_64-conda-linux-gnu-strip"


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def needed_by(binary: Path) -> list[str]:
    names = run("patchelf", "--print-needed", binary).split()
    return [name for name in names if not OF_THE_MACHINE.fullmatch(name)]


def copy_libraries(binaries: list[Path], toolchain: Path, folder: Path) -> dict[str, Path]:
    """Copies all that the binaries need, and returns the copies by the names that were needed."""
    own = {binary.name for binary in binaries}
    copies: dict[str, Path] = {}
    waiting = list(binaries)
    while waiting:
        for name in set(needed_by(waiting.pop())) - own - copies.keys():
            copies[name] = folder / name.replace(".so", "-sw.so", 1)
            shutil.copy(toolchain / "lib" / name, copies[name])
            waiting.append(copies[name])
    return copies


def symbols_to_rename(copies: list[Path], binaries: list[Path]) -> set[str]:
    """What the copies define, but for names that the C library defines too, such as backtrace."""
    defined: set[str] = set()
    for line in run(NM, "--dynamic", "--defined-only", *copies).splitlines():
        if found := re.fullmatch(r"\w+ [^A] ([^@]+).*", line):
            defined.add(found[1])
    imports = run(NM, "--dynamic", "--undefined-only", *binaries)
    return defined - set(re.findall(r"(\S+)@(?:GLIBC|GCC)_", imports))


def rename_versions(binary: Path) -> None:
    """In place, since no tool does it. The names' stored hashes stay equal on both sides."""
    with binary.open("r+b") as file:
        strings = ELFFile(file).get_section_by_name(".dynstr")
        assert strings is not None
        text = strings.data()
        for old, new in PRIVATE_VERSIONS.items():
            text = text.replace(b"\0" + old, b"\0" + new)
        file.seek(strings["sh_offset"])
        file.write(text)


def isolate(binaries: list[Path], copies: dict[str, Path], folder: Path, scratch: Path) -> None:
    """Makes the binaries and the copies use one another, and nothing else use the copies."""
    everything = [*binaries, *copies.values()]
    renames = scratch / "renames"
    names = sorted(symbols_to_rename(list(copies.values()), everything))
    renames.write_text("".join(f"{name} {name}{SYMBOL_SUFFIX}\n" for name in names))
    for binary in everything:
        # Our own keep their symbol tables, for the stacks of crashes and of memory profiles.
        run(STRIP, "--strip-debug" if binary in binaries else "--strip-unneeded", binary)
        run("patchelf", "--rename-dynamic-symbols", renames, binary)
        changes: list[object] = [] if binary in binaries else ["--set-soname", binary.name]
        for name in copies.keys() & needed_by(binary):
            changes += ["--replace-needed", name, copies[name].name]
        if changes:
            run("patchelf", *changes, binary)
        way = {folder: "", folder.parent: "/lib"}.get(binary.parent, "/../lib")
        run("patchelf", "--set-rpath", f"$ORIGIN{way}", binary)
        rename_versions(binary)


def add_licences(names: set[str], toolchain: Path, folder: Path) -> None:
    """For the conda packages that have these libraries, and for what is compiled in."""
    files = {f"lib/{name}" for name in names}
    records: list[Any] = [
        json.loads(path.read_text()) for path in toolchain.glob("conda-meta/*.json")
    ]
    notice = [
        "This wheel holds these packages. Their licences are in the folders beside this file.",
        "All but nanobind are conda-forge's builds, whose recipes name their sources. The shared",
        "libraries have been given other file names and symbol names, and are otherwise unchanged.",
        "",
    ]
    for record in sorted(records, key=lambda one: str(one["name"])):
        if record["name"] in COMPILED_IN or files.intersection(record["files"]):
            shipped = Path(record["extracted_package_dir"], "info/licenses")
            if shipped.is_dir():
                shutil.copytree(shipped, folder / record["name"])
            else:  # GCC's are installed as files of the package.
                (folder / record["name"]).mkdir()
                for text in (
                    name for name in record["files"] if name.startswith("share/licenses/")
                ):
                    shutil.copy(toolchain / text, folder / record["name"])
            if not any((folder / record["name"]).iterdir()):
                sys.exit(f"{record['name']} comes without the text of its licence")
            notice.append("{name} {version} ({build}): {license}".format(**record))
        if record["name"].startswith("binutils_impl"):  # GCC's and elfutils' licences extend it.
            shutil.copy(Path(record["extracted_package_dir"], "info/licenses/COPYING3"), folder)
    nanobind = importlib.metadata.distribution("nanobind")
    (folder / "nanobind").mkdir()
    for file in nanobind.files or ():
        if file.name == "LICENSE":
            shutil.copy(file.locate(), folder / "nanobind")
        if file.name == "robin_map.h":  # Its licence is the comment at its top.
            (folder / "nanobind/robin-map").write_text(file.read_text().partition("*/")[0])
    notice.append(f"nanobind {nanobind.version}: BSD-3-Clause, with robin-map: MIT")
    (folder / "BUNDLED.txt").write_text("\n".join(notice) + "\n")


def bundle(wheel: Path, toolchain: Path, destination: Path, scratch: Path) -> Path:
    run(sys.executable, "-m", "wheel", "unpack", "--dest", scratch / "tree", wheel)
    [tree] = (scratch / "tree").iterdir()
    package = tree / "shardwright"
    # A C++ program could not link against the private runtime.
    shutil.rmtree(package / "include")
    shutil.rmtree(package / "lib/cmake")
    binaries = [*package.rglob("*.so"), *(package / "bin").iterdir()]
    copies = copy_libraries(binaries, toolchain, package / "lib")
    isolate(binaries, copies, package / "lib", scratch)
    add_licences(set(copies), toolchain, next(tree.glob("*.dist-info")) / "licenses")
    run(sys.executable, "-m", "wheel", "pack", "--dest-dir", scratch, tree)
    options = ["--plat", PLATFORM, "--only-plat", "--wheel-dir", scratch / "judged"]
    run(sys.executable, "-m", "auditwheel", "repair", *options, *scratch.glob("*.whl"))
    [judged] = (scratch / "judged").iterdir()
    if judged.stat().st_size >= MOST_BYTES:
        sys.exit(f"{judged.name} has {judged.stat().st_size} bytes, not under {MOST_BYTES}")
    destination.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(judged, destination))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        wheel, toolchain, destination = map(Path, sys.argv[1:])
        made = bundle(wheel, toolchain, destination, Path(temporary))
        print(f"{made}: {made.stat().st_size / 1e6:.1f} MB")
