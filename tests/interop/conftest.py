import os
import signal
from pathlib import Path

import pytest

from programs import run_on_gloo

pytest.register_assert_rewrite("faults", "harness", "profiles")
# A background job starts with it ignored, and so would every program that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def corpus():
    """The folder of checkpoints that other people wrote."""
    folder = os.environ.get("SHARDWRIGHT_CORPUS")
    if not folder:
        pytest.skip("SHARDWRIGHT_CORPUS is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def dcp_checkpoints(tmp_path_factory):
    """A folder with what write_dcp.py saves on 4 ranks, by the name of the sharding."""
    folder = tmp_path_factory.mktemp("dcp")
    run_on_gloo(Path(__file__).with_name("write_dcp.py"), folder, ranks=4, forked=True)
    return folder
