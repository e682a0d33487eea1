"""The check on skips reads what pytest really writes, and can fail."""

import sys

import pytest

from programs import ROOT, run

GOOGLETEST_SKIP = "[ RUN      ] A.B\na_test.cpp:3: Skipped\nnot today\n[  SKIPPED ] A.B (0 ms)\n"


@pytest.mark.parametrize(
    ("reason", "corpus", "log", "status"),
    [
        ("on demand", "", "", 0),
        ("on demand", "", GOOGLETEST_SKIP, 1),
        ("h5dump is not installed", "", "", 1),
        ("SHARDWRIGHT_CORPUS is not set", "", "", 0),
        ("SHARDWRIGHT_CORPUS is not set", "corpus", "", 1),
    ],
)
def test_a_skip(reason, corpus, log, status, tmp_path):
    (tmp_path / "test_a.py").write_text(f"import pytest\ndef test_a(): pytest.skip({reason!r})")
    (tmp_path / "log").write_text(log)
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run(sys.executable, "-m", "pytest", "--junitxml=report", cwd=tmp_path, env=alone)
    check = sys.executable, ROOT / ".ci/skips.py", "report", "log"
    run(*check, cwd=tmp_path, env={"SHARDWRIGHT_CORPUS": corpus}, status=status)
