"""Runs the examples of a Markdown page in order, in one folder, as a reader would.

What happens to a fenced block depends on its language and on how it starts:

    a comment with only a file's name   It is saved as that file, which a later block must use.
    console                             Each "$ " line is run. It must print the lines below it.
    sh                                  It is run, and must succeed.
    python                              It is run in the page's namespace. It must print what the
                                        next block has if that is `text`, and otherwise nothing.

Any other block fails the test. In expected output, "..." stands for any text. An HTML comment on
the line above a block changes the rule for it:

    <!-- not run: REASON -->            The block is left out.
    <!-- exit status: N -->             The block's last command must end with this status.
"""

import contextlib
import io
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from programs import run

_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"(?:#!.*\n)?(?:#|//) ([\w/-]+\.\w+)\n")


@dataclass
class Block:
    place: str
    language: str
    text: str
    is_run: bool
    status: int


def blocks_of(page):
    text = page.read_text()
    blocks = []
    for found in _BLOCK.finditer(text):
        mark, language, body = found.groups()
        line = text.count("\n", 0, found.start(2)) + 1
        place = f"{page.name}:{line}"
        known = re.fullmatch(r"not run: (\w.*)|exit status: (\d+)|", mark or "")
        assert known, f"{place}: unknown mark {mark!r}"
        blocks.append(Block(place, language, body, not known[1], int(known[2] or 0)))
    fences = re.findall(r"^[ >]*(?:```|~~~)", text, re.MULTILINE)
    assert len(fences) == 2 * len(blocks), f"{page.name}: a block is indented, or oddly fenced"
    return blocks


def assert_shows(printed, expected, place):
    """Compares output with a page's. How much white space lies between words does not count."""
    wanted = ".*".join(re.escape(" ".join(part.split())) for part in expected.split("..."))
    assert re.fullmatch(wanted, " ".join(printed.split())), (
        f"{place}: the page shows\n{expected}\nbut the example prints\n{printed}"
    )


def run_page(page, folder, environment):
    blocks = [block for block in blocks_of(page) if block.is_run]
    namespace = {"__name__": "example"}
    try:
        while blocks:
            block = blocks.pop(0)
            if named := _FILE_NAME.match(block.text):
                _save(block, Path(named[1]), folder, blocks)
            elif block.language == "console":
                _run_console(block, folder, environment)
            elif block.language == "sh":
                _shell(block.text, block.status, folder, environment)
            elif block.language == "python":
                expected = blocks.pop(0).text if blocks and blocks[0].language == "text" else ""
                assert_shows(_run_python(block, folder, namespace), expected, block.place)
            else:
                raise AssertionError(f"{block.place}: run this block, or mark it as not run")
    finally:
        namespace.clear()  # An example's Preemption holds this process's signals.


def _save(block, name, folder, later):
    # A module is imported by its stem, and CMake is given the folder of a CMakeLists.txt.
    mention = name.parent.name if name.name == "CMakeLists.txt" else name.stem
    assert any(mention in other.text for other in later), f"{block.place}: nothing uses {name}"
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(block.text)


def _shell(script, status, folder, environment):
    command = "bash", "-e", "-o", "pipefail", "-c", f"exec 2>&1\n{script}"
    return run(*command, status=status, cwd=folder, env=environment, timeout=600).stdout


def _run_console(block, folder, environment):
    before, *steps = re.split(r"^\$ ", block.text, flags=re.MULTILINE)
    assert steps and not before, f"{block.place}: a console block starts with a command"
    for number, step in enumerate(steps, 1):
        command, expected = re.split(r"(?<!\\)\n", step, maxsplit=1)
        status = block.status if number == len(steps) else 0
        assert_shows(_shell(command, status, folder, environment), expected, block.place)


def _run_python(block, folder, namespace):
    """Runs it in this process, which saves importing PyTorch for each page."""
    printed = io.StringIO()
    logger, handler = logging.getLogger("shardwright"), logging.StreamHandler(printed)
    logger.addHandler(handler)
    try:
        with (
            contextlib.chdir(folder),
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(printed),
        ):
            exec(compile(block.text, block.place, "exec"), namespace)
    finally:
        logger.removeHandler(handler)
    return printed.getvalue()
