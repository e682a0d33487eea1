"""Under real torchrun and mpirun."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from programs import ROOT, run, run_on_gloo

HERE = Path(__file__).parent
EXAMPLES = ROOT / "launch/examples"


@pytest.fixture(autouse=True)
def importable_harness(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/interop"), prepend=":")


def test_layouts_groups_and_failures_on_four_ranks(tmp_path):
    assert run_on_gloo(HERE / "layout_ranks.py", tmp_path, ranks=4).stdout.count("passed") == 4 * 14


def test_a_job_that_ends_right_after_a_collective_does_not_abort(tmp_path):
    run_on_gloo(HERE / "exiting_ranks.py", tmp_path / "saved", ranks=2)
    assert sw.read(tmp_path / "saved") == {"step": 1}


def test_the_torchrun_example_goes_on_as_if_never_stopped(tmp_path):
    def train(folder, steps, ranks):
        example = EXAMPLES / "torchrun_fsdp.py"
        return run_on_gloo(example, tmp_path / folder, steps, ranks=ranks).stdout.splitlines()

    assert train("a", 15, ranks=2) + train("a", 30, ranks=1) == train("b", 30, ranks=1)


def test_the_mpirun_example(tmp_path):
    for step, ranks in enumerate((4, 3), 1):
        said = run(sys.executable, EXAMPLES / "mpirun_numpy.py", tmp_path, ranks=ranks).stdout
        assert said == f"step {step} on {ranks} ranks: the sum is {180 * step}\n"


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["h5py", "mpi4py.MPI", "shardwright"]))
)
def test_h5py_and_mpi4py_in_any_import_order(tmp_path, order):
    script = f"""
import importlib, numpy
for name in {order}:
    module = importlib.import_module(name)
    if name == "shardwright":
        module.async_save({{"w": numpy.arange(3)}}, "a.h5").result()
import h5py, shardwright
from mpi4py import MPI
assert h5py.File("a.h5")["w"][:].tolist() == [0, 1, 2]
rank = MPI.COMM_WORLD.rank
shardwright.save({{"rank": rank}}, str(rank), group=MPI.COMM_WORLD.Split(rank))
shardwright.async_save({{"ranks": MPI.COMM_WORLD.allreduce(1)}}, "at-exit")
"""
    run(sys.executable, "-c", script, ranks=2, cwd=tmp_path)
    assert [sw.read(tmp_path / name) for name in ("1", "at-exit")] == [{"rank": 1}, {"ranks": 2}]


def test_torchrun_without_a_process_group_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sw.UsageError, match="init_process_group"):
        sw.save({}, tmp_path / "a")


def test_ctrl_c_stops_a_load_and_other_threads_run_meanwhile(tmp_path):
    # A terabyte of holes, loaded into one row of memory again and again.
    script = """
import json, os, signal, threading, time, numpy, shardwright as sw
size, count, end, places = 1 << 26, 1 << 14, 0, {}
for i in range(count):
    places[i] = {"dtype": "U8", "shape": [size - i], "data_offsets": [end, end := end + size - i]}
header = json.dumps(places).encode()
with open("a", "wb") as file:
    file.truncate(file.write(len(header).to_bytes(8, "little") + header) + end)
row = numpy.ones(size, numpy.uint8)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
def interrupt():
    while row[0]:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt).start()
sw.load({str(i): row[: size - i] for i in range(count)}, "a")
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=60
    )
    assert result.returncode == -signal.SIGINT
    assert result.stderr.endswith(b"KeyboardInterrupt\n")


class Forgetful(nn.Linear):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({"weight": state["weight"], "bias": self.bias})


def build(device, kind=nn.Linear):
    torch.manual_seed(0)
    model = kind(3, 3, device=device)
    rows = torch.arange(6.0).chunk(dist.get_world_size())[dist.get_rank()]
    mine = sw.Sharded(rows.clone(), [6], [int(rows[0])])
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "rows": mine}


def build_forgetful():
    return build("cpu", Forgetful)


def train(state):
    state["model"].weight.sum().backward()
    state["optimizer"].step()


def test_assert_resumes_passes_a_model_and_names_what_another_forgets():
    sw.testing.assert_resumes(build, save_ranks=2, load_ranks=1, train=train)
    with pytest.raises(AssertionError, match=r"1 places:\s+model\.bias: differs"):
        sw.testing.assert_resumes(build_forgetful, save_ranks=1, load_ranks=1)


def save_with_an_early_checkpointer(rank, folder):
    early, alone = (
        sw.Checkpointer(folder / "run"),
        sw.Checkpointer(folder / f"{rank}", group="alone"),
    )
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for call in (early.save, early.async_save, lambda _, state: early.resume(state)):
        with pytest.raises(sw.UsageError, match="made before init_process_group"):
            call(1, {f"stage {rank}": torch.ones(1)})
    alone.save(1, {})
    dist.barrier()
    dist.destroy_process_group()


def test_a_checkpointer_that_was_made_before_the_process_group_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(save_with_an_early_checkpointer, (tmp_path,), nprocs=2)
    assert not (tmp_path / "run").exists()
