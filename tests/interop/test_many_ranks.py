"""128 real ranks save a step, and 96 resume it. Set SHARDWRIGHT_MANY_RANKS=1 to run it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from programs import program, run, run_on_gloo

pytestmark = pytest.mark.skipif(
    not os.environ.get("SHARDWRIGHT_MANY_RANKS"), reason="on demand: set SHARDWRIGHT_MANY_RANKS"
)
TIMEOUT = 600


def over_mpi(action, ranks, folder):
    return run(program("many_ranks"), action, folder / "run", ranks=ranks, timeout=TIMEOUT).stdout


def over_tcp(action, ranks, folder):
    (meeting := folder / action).mkdir()
    command = [program("many_ranks"), action, folder / "run", meeting]
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks)], stdout=subprocess.PIPE, text=True)
        for rank in range(ranks)
    ]
    try:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * ranks
    return outputs[0]


@pytest.mark.parametrize("launch", [over_mpi, over_tcp])
def test_128_ranks_save_and_96_resume_exactly(launch, tmp_path):
    """Each rank checks every element that it has loaded."""
    saved = json.loads(launch("save", 128, tmp_path))
    assert len(list(tmp_path.glob("run/step_500/shard-*.h5"))) == 125  # Of 8 rows each.
    resumed = json.loads(launch("resume", 96, tmp_path))
    print(launch.__name__, saved, resumed)
    if launch is over_tcp:
        # On each of two channels, a listener and two for each of 9 neighbours in the tree; and two
        # for each of 7 powers of two.
        assert max(saved["sockets"], resumed["sockets"]) <= 2 * (1 + 2 * 9) + 2 * 7


def test_under_torchrun_no_rank_keeps_a_socket_to_every_other(tmp_path):
    """Gloo's own sockets are not counted."""
    ranks = 64
    script = Path(__file__).with_name("socket_ranks.py")
    # So many ranks fit in memory only if they are forked. That is safe only while the launcher's
    # threads are idle, so rank 0 gets a store of its own.
    own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    done = run_on_gloo(script, tmp_path / "saved", ranks=ranks, forked=True, env=own_store)
    sockets = list(map(int, done.stdout.split()))
    print("torchrun", max(sockets))
    assert len(sockets) == ranks
    assert min(sockets) > 0
    assert max(sockets) < ranks - 1
