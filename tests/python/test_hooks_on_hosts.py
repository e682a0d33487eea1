"""A hook has tensors read early. Hosts must still pass on their files, and compare their copies."""

import sys

import pytest
import torch
from safetensors.torch import save_file

from hosts import NoNamespacesError, make_hosts

SCRIPT = """
import os, sys, torch, shardwright as sw
model = torch.nn.Linear(300, 300, bias=False)
model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "total", int(m.weight.sum())))
if os.environ["OMPI_COMM_WORLD_RANK"] == "1":  # It asks for bytes, and the other has no hook.
    sw.load(model, f"{sys.argv[1]}/lone")
    os.write(1, f"lone: {model.total}\\n".encode())
else:
    sw.load(torch.nn.Linear(300, 300, bias=False), f"{sys.argv[1]}/lone")
try:
    wrong = {"rules": [{"add_prefix": "x"}]}
    sw.load(model, f"{sys.argv[1]}/lone", wrong if hasattr(model, "total") else None)
except sw.MismatchError:
    os.write(1, b"mismatch\\n")
for name in ("lone", "equal", "differing"):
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


def test_a_hook_gets_other_hosts_files_but_never_a_mixture(hosts, tmp_path):
    for host, disk in enumerate(hosts.disks):
        weight = torch.ones(300, 300)
        save_file({"weight": weight}, disk / "equal")
        weight[-1, -1] += host
        save_file({"weight": weight}, disk / "differing")
    save_file({"weight": torch.full([300, 300], 2.0)}, hosts.disks[0] / "lone")
    (script := tmp_path / "load.py").write_text(SCRIPT)
    search = f"PYTHONPATH={':'.join(sys.path)}"
    output = hosts.launcher((1, 1))(
        "env", search, sys.executable, script, hosts.local, ranks=2
    ).stdout
    assert output.count("lone: 180000") == 3
    assert output.count("mismatch") == 2
    assert output.count("equal: 90000") == 2
    assert output.count("differing: ranks 0 and 1 see different files") == 2
