"""A Checkpointer with `local`: under torchrun on several hosts, and alone."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shardwright as sw
from hosts import NoNamespacesError, make_hosts
from programs import ROOT, program, run

RANKS = Path(__file__).with_name("local_step_ranks.py")


def torchrun(hosts, members, port, *arguments):
    """With an agent on each of these hosts. Returns what rank 0 tells, and its standard error."""

    def agent(node):
        place = [f"--nnodes={len(members)}", f"--node-rank={node}", f"--master-port={port}"]
        launcher = [sys.executable, "-m", "torch.distributed.run", *place]
        launcher.append(f"--master-addr={hosts.addresses[members[0]]}")
        words = [*hosts.enter(members[node]), *launcher, RANKS, json.dumps(arguments, default=str)]
        return run(*words, env={"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}, timeout=300)

    with ThreadPoolExecutor(len(members)) as pool:
        first, *_ = pool.map(agent, range(len(members)))
    return json.loads(first.stdout.splitlines()[-1]), first.stderr


def test_fsdp_goes_on_without_a_host_and_drains_when_it_is_preempted(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/interop"), prepend=":")
    folder = tmp_path / "run"
    try:
        with make_hosts(3, tmp_path) as hosts:
            first, said = torchrun(hosts, [0, 1, 2], 29500, folder, hosts.local, 6, None)
            hosts.wipe(0)
            second, _ = torchrun(hosts, [2, 1], 29501, folder, hosts.local, 100, 7)
    except NoNamespacesError as error:
        pytest.skip(f"cannot make hosts of namespaces here: {error}")
    assert "step 6 of" in said and "is only on the hosts' own disks" in said
    assert first["warnings"] == second["warnings"] == []
    assert (second["resumed"], second["loaded"]) == (6, first["saved"])
    assert second["origins"]["other_hosts"] > second["origins"]["run_folder"] == 0
    assert sorted(path.name for path in folder.glob("step_*")) == ["step_4", "step_7"]
    assert sw.read(folder)["step"] == 7


def test_a_load_of_the_run_folder_waits_for_the_drains(tmp_path):
    checkpoints = sw.Checkpointer(tmp_path / "run", local=tmp_path / "local", copies=1)
    for step in range(1, 6):
        checkpoints.async_save(step, {"w": np.full(1 << 20, step)})
    assert int(sw.read(tmp_path / "run")["w"][-1]) == 5


def test_saves_and_drains_that_overlap_do_not_put_off_a_signal(tmp_path):
    script = """if True:
        import itertools, signal, numpy as np, shardwright as sw
        checkpoints = sw.Checkpointer("run", local="local", copies=1)
        for step in itertools.count(1):
            checkpoints.async_save(step, {"w": np.full(1 << 21, step)})
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
    """
    run(sys.executable, "-c", script, cwd=tmp_path, status=-signal.SIGTERM)
    assert int(sw.read(tmp_path / "run")["w"][0]) == 3


def test_a_drain_that_fails_fails_the_process_but_no_save(tmp_path):
    script = """if True:
        import os, numpy as np, shardwright as sw
        checkpoints = sw.Checkpointer("run", local="local", copies=1, durable_every=2)
        checkpoints.save(1, {"w": np.ones(3)})
        os.rename("run", "away")
        open("run", "w").close()
        for step in (2, 3):
            checkpoints.save(step, {"w": np.ones(3)})
        print("saved")
    """
    result = run(sys.executable, "-c", script, cwd=tmp_path, status=2)
    assert result.stdout == "saved\n"
    assert "error: step 2 could not be drained" in result.stderr


def test_another_checkpointer_of_the_process_may_save_in_between(tmp_path, caplog):
    how = {"local": tmp_path / "local", "copies": 1, "durable_every": 0}
    checkpoints = sw.Checkpointer(tmp_path / "run", **how)
    for step in range(1, 5):
        checkpoints.save(step, {"step": step})
        if step == 2:
            sw.Checkpointer(tmp_path / "run").save(step, {"step": step})
    assert sw.Checkpointer(tmp_path / "run", **how).resume({"step": 0}) == 4
    said = run(program("shardwright"), "inspect", tmp_path / "run").stderr
    assert "has the durable step 2, and newer saves on its hosts' own disks" in said
    sw.read(tmp_path / "run")
    assert "newer saves" in caplog.text
    checkpoints.drain()
    assert run(program("shardwright"), "inspect", tmp_path / "run").stderr == ""


@pytest.mark.parametrize("is_local", [True, False])
def test_checkpointers_that_take_turns_keep_each_others_steps(tmp_path, is_local):
    how = {"local": tmp_path / "local", "copies": 1, "durable_every": 1}
    pair = (
        sw.Checkpointer(tmp_path / "run", **how),
        sw.Checkpointer(tmp_path / "run", **(how if is_local else {})),
    )
    for step in range(6):
        pair[step % 2].async_save(step, {"step": step})
    pair[0].wait()
    assert sorted(path.name for path in tmp_path.glob("run/step_*")) == [
        f"step_{n}" for n in range(6)
    ]


@pytest.mark.parametrize("how", ["same host", "other host", "other host, going back", "new run"])
def test_a_job_that_has_been_superseded_changes_nothing_and_fails(tmp_path, how):
    script = """if True:
        import shutil, subprocess, sys, shardwright as sw
        how, job = sys.argv[1], "old" if len(sys.argv) == 3 else "new"
        local = "other" if job == "new" and "other" in how else "local"
        checkpoints = sw.Checkpointer("run", local=local, copies=1, durable_every=2)
        checkpoints.resume({"job": ""})
        for step in (2, 1 if "back" in how else 4, 6) if job == "old" else (4,):
            checkpoints.save(step, {"job": job})
            try:
                checkpoints.wait()
            except sw.Error as error:
                print(error)
            if step == 2:
                if how == "new run":
                    shutil.rmtree("run")
                subprocess.run([sys.executable, "-c", sys.argv[2], how], check=True)
    """
    result = run(sys.executable, "-c", script, how, script, cwd=tmp_path, status=1)
    assert "another job has taken this run over" in result.stderr
    assert ("step 4 could not be drained" in result.stdout) == (how in ("other host", "new run"))
    assert sw.read(tmp_path / "run") == {"job": "new"}
    assert not any((tmp_path / "run").glob("*aside*"))


def test_an_empty_local_is_refused():
    with pytest.raises(sw.UsageError, match="local is empty"):
        sw.Checkpointer("run", local="")
