"""A hook makes each rank read for itself. That must not skip the comparison of hosts' copies."""

import sys

import pytest
import torch
from safetensors.torch import save_file

from hosts import NoNamespacesError, make_hosts

SCRIPT = """
import os, sys, torch, shardwright as sw
model = torch.nn.Linear(300, 300, bias=False)
model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "total", int(m.weight.sum())))
for name in ("equal", "differing"):
    try:
        sw.load(model, f"{sys.argv[1]}/{name}")
        os.write(1, f"{name}: {model.total}\\n".encode())
    except sw.FormatError as error:
        os.write(1, f"{error}\\n".encode())
"""


@pytest.fixture
def hosts(tmp_path):
    try:
        with make_hosts(2, tmp_path) as made:
            yield made
    except NoNamespacesError as error:
        pytest.skip(f"cannot make hosts of namespaces here: {error}")


def test_copies_that_differ_are_refused_though_a_hook_has_read_them(hosts, tmp_path):
    for host, disk in enumerate(hosts.disks):
        weight = torch.ones(300, 300)
        save_file({"weight": weight}, disk / "equal")
        weight[-1, -1] += host
        save_file({"weight": weight}, disk / "differing")
    (script := tmp_path / "load.py").write_text(SCRIPT)
    search = f"PYTHONPATH={':'.join(sys.path)}"
    output = hosts.launcher((1, 1))(
        "env", search, sys.executable, script, hosts.local, ranks=2
    ).stdout
    assert output.count("equal: 90000") == 2
    assert output.count("differing: ranks 0 and 1 see different files") == 2
