"""The examples in the manual run, and print what their pages show. pages.py has the rules."""

import contextlib
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from pages import run_page
from programs import BUILD, ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "docs/tutorial.md",
    *sorted(ROOT.glob("docs/guides/*.md")),
    ROOT / "docs/reference/command.md",
]

_FOLDERS = [BUILD / "bin", Path(sys.executable).parent, Path(__file__).with_name("slurm")]
ENVIRONMENT = {
    "PATH": os.pathsep.join([*map(str, _FOLDERS), os.environ["PATH"]]),
    # The pages show what a machine without a GPU prints.
    "CUDA_VISIBLE_DEVICES": "",
    # These keep torchrun on loopback, and on a free port.
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
}


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    with contextlib.chdir(folder):
        runpy.run_path(str(ROOT / "launch/examples/samples.py"), run_name="__main__")
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_of(page, samples, tmp_path):
    """A page's folder stands for a built clone. It has the samples if the page makes them."""
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    (tmp_path / "build").symlink_to(BUILD)
    if "python launch/examples/samples.py" in page.read_text():
        shutil.copytree(samples, tmp_path, dirs_exist_ok=True)
    run_page(page, tmp_path, ENVIRONMENT)


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```console\n$ echo 1\n2\n```", "the page shows"),
        ("```console\n$ echo 1; echo 2\n1\n```", "the page shows"),
        ("```console\n$ false\n```", "exit status 1, expected 0"),
        ("<!-- exit status: 2 -->\n```sh\ntrue\n```", "exit status 0, expected 2"),
        ("```sh\nfalse\ntrue\n```", "exit status 1, expected 0"),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", "the page shows"),
        ("```python\nprint(1)\n```", "the page shows"),
        ("```yaml\nselect: model\n```", "run this block"),
        ("```yaml\n# a.yaml\nselect: model\n```", "nothing uses a.yaml"),
        ("<!-- not run -->\n```sh\ntrue\n```", "unknown mark"),
        ("1. Then:\n   ```sh\n   false\n   ```", "is indented"),
    ],
)
def test_a_wrong_page_fails(markdown, complaint, tmp_path):
    (tmp_path / "page.md").write_text(markdown + "\n")
    with pytest.raises(AssertionError, match=complaint):
        run_page(tmp_path / "page.md", tmp_path, {})
