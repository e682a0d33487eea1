"""Ranks on hosts that have IPv6 alone."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwright as sw
from hosts import NoNamespacesError, make_hosts
from programs import run

SCRIPT = """
import os, sys, torch, torch.distributed as dist, shardwright as sw
rank = int(sys.argv[1])
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
rows = sw.Sharded(torch.full([1, 3], float(rank)), [2, 3], [rank, 0])
sw.async_save({"w": rows}, "a", timeout=30).result()
state = {"w": torch.zeros(2, 3)}
assert sw.load(state, "a", read="shared").transports == ["tcp"]
assert state["w"][:, 0].tolist() == [0, 1]
"""


@pytest.mark.parametrize(
    "settings",
    [{"MASTER_ADDR": "fd77::1"}, {"MASTER_ADDR": "[fd77::1]"}, {"SHARDWRIGHT_HOST": "fd77::{}"}],
)
def test_ranks_meet_over_ipv6(settings, tmp_path):
    def run_rank(rank):
        env = {key: value.format(rank + 1) for key, value in settings.items()}
        env["GLOO_SOCKET_IFNAME"] = "eth0"
        command = *hosts.enter(rank), f"--wd={tmp_path}", sys.executable, "-c", SCRIPT, rank
        run(*command, env=env)

    try:
        with make_hosts(2, tmp_path) as hosts, ThreadPoolExecutor() as pool:
            for host in range(2):
                hosts.shell(
                    host,
                    ["ip", "address", "flush", "dev", "eth0"],
                    ["ip", "address", "add", f"fd77::{host + 1}/64", "dev", "eth0", "nodad"],
                )
            list(pool.map(run_rank, range(2)))
    except NoNamespacesError as error:
        pytest.skip(f"cannot make hosts of namespaces: {error}")
    assert torch.equal(sw.read(tmp_path / "a")["w"], torch.tensor([[0.0] * 3, [1.0] * 3]))
