import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")


@pytest.fixture(scope="session")
def corpus():
    """The folder of checkpoints that other people wrote."""
    folder = os.environ.get("SHARDWRIGHT_CORPUS")
    if not folder:
        pytest.skip("SHARDWRIGHT_CORPUS is not set")
    return Path(folder).resolve()
