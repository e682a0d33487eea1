"""Runs clang-tidy on C++ files, several to a translation unit.

Usage: tidy.py BUILD_FOLDER FILE...

Nearly all of clang-tidy's time goes into the library headers, so sources that have the same
compiler flags are checked as one unit that includes them all. Where two of them do not compile
together, as when both have a private helper of one name, the unit is split. Checks that look only
at a unit's main file cannot work this way, and .clang-tidy enables none of those.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nested_aggregates import custom_check

ROOT = Path(__file__).resolve().parents[1]
# It leaves out the system headers, on which Debian 12's default spends half of its time.
TIDY = "clang-tidy-22"
UNIT_SIZE = 16
CONFIG = (ROOT / ".clang-tidy").read_text() + f"CustomChecks: {json.dumps([custom_check()])}\n"
INCLUDE = re.compile(r'^#include [<"](.+?)[>"]', re.MULTILINE)

Flags = tuple[str, ...]


def compile_flags(build: Path) -> dict[Path, Flags]:
    """For each source of the build, the flags that bear on parsing it."""
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        own = tuple(
            word
            for before, word in zip(["", *words], words, strict=False)
            if word.startswith(("-D", "-I", "-isystem", "-std=")) or before == "-isystem"
        )
        unit = Path(entry["file"])
        # CMake's unit for a folder is a list of includes.
        is_folder = unit.parent.name == "Unity"
        for source in INCLUDE.findall(unit.read_text()) if is_folder else [unit]:
            flags[Path(source).resolve()] = own
    return flags


def findings(sources: list[Path], flags: Flags) -> list[str]:
    """What clang-tidy says of these sources and of our headers that they include."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{source}"  // NOLINT\n' for source in sources)
        unit.flush()
        options = [f"--config={CONFIG}", f"--header-filter=^{re.escape(str(ROOT))}/"]
        options += ["--experimental-custom-checks", "--checks=custom-*"]
        result = subprocess.run(
            [TIDY, "--quiet", *options, unit.name, "--", "-w", *flags],
            capture_output=True,
            errors="replace",
        )
    if result.returncode == 0:
        return []
    if len(sources) > 1 and "[clang-diagnostic-error]" in result.stdout:
        half = len(sources) // 2
        return findings(sources[:half], flags) + findings(sources[half:], flags)
    return [result.stdout or result.stderr]


def unreached_headers(files: list[Path]) -> list[Path]:
    """Headers that no file includes, and which clang-tidy would so never see."""
    included = {name for file in files for name in INCLUDE.findall(file.read_text())}
    headers = (file for file in files if file.suffix == ".h")
    return [h for h in headers if not any(str(h).endswith("/" + name) for name in included)]


def main() -> int:
    build, *files = (Path(argument).resolve() for argument in sys.argv[1:])
    flags_of = compile_flags(build)
    problems = [f"{header}: no file includes it" for header in unreached_headers(files)]
    groups: dict[Flags, list[Path]] = defaultdict(list)
    # The .cu files are nvcc's. The kernels' bodies are in headers, which clang-tidy does see.
    for source in sorted(file for file in files if file.suffix == ".cpp"):
        if source in flags_of:
            groups[flags_of[source]].append(source)
        else:
            problems.append(f"{source}: not part of the build in {build}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        units = [
            pool.submit(findings, sources[first : first + UNIT_SIZE], flags)
            for flags, sources in groups.items()
            for first in range(0, len(sources), UNIT_SIZE)
        ]
        problems += [finding for unit in units for finding in unit.result()]
    print(*problems, f"{len(files)} files in {len(units)} units", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
