"""`shardwright doctor`."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from programs import TIMEOUT, program, run

PIP_COMMAND = sys.executable, "-c", "from shardwright._command import main; main()"


def doctor(*arguments, **how):
    return json.loads(run(program("shardwright"), "doctor", *arguments, "--json", **how).stdout)


def test_all_that_is_lacking_comes_with_a_remedy():
    lacking = {"SHARDWRIGHT_MPI_LIBRARY": "/no/mpi", "SHARDWRIGHT_NCCL_LIBRARY": "/no/nccl"}
    report = doctor(env=lacking | {"CUDA_VISIBLE_DEVICES": ""})
    assert list(report) == ["Shardwright", "System", "Launcher", "MPI", "GPUs", "NCCL"]
    for topic, cause in (("MPI", "/no/mpi"), ("GPUs", "no GPU"), ("NCCL", "/no/nccl")):
        assert report[topic]["status"] == "missing"
        assert cause in report[topic]["found"]
        assert report[topic]["remedy"]


def test_it_names_the_mpi_that_mpirun_belongs_to(tmp_path):
    report = doctor(tmp_path, ranks=2)
    version = run("mpirun", "--version").stdout.split()[3]
    assert report["MPI"]["found"].startswith(f"Open MPI {version} ")
    assert (report["Launcher"]["tasks"], report["Launcher"]["ranks"]) == (2, 2)
    assert report["Visibility"]["found"] == "2 of 2 ranks see a new file"


def test_tasks_that_cannot_be_joined_are_a_problem():
    report = doctor(env={"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0"}, status=1)
    assert report["Launcher"]["status"] == "problem"
    assert "--mpi=pmix" in report["Launcher"]["remedy"]


def test_the_packages_command_reports_python_and_pytorch(tmp_path):
    report = json.loads(run(*PIP_COMMAND, "doctor", "--json").stdout)
    assert report["Python"]["found"].startswith(sys.version.split()[0])
    assert report["PyTorch"]["found"] == str(torch.__version__)
    if torch.version.cuda:
        assert report["NCCL"]["found"].startswith("{}.{}.".format(*torch.cuda.nccl.version()))
    other = {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    for text, words in (("__version__ = '2.3.1'", "2.3.1 is too old"), ("import no", "named 'no'")):
        (tmp_path / "torch.py").write_text(text)
        assert words in run(*PIP_COMMAND, "doctor", env=other, status=1).stdout


def test_a_rank_that_alone_lacks_mpi_says_so():
    command = program("shardwright"), "doctor"
    lacking = "env", "SHARDWRIGHT_MPI_LIBRARY=/no/mpi", *command
    assert "/no/mpi" in run("mpirun", "-n", 1, *command, ":", "-n", 1, *lacking, status=1).stdout


def test_an_empty_path_and_a_limit_on_files(tmp_path):
    assert "empty" in run(program("shardwright"), "doctor", "", status=2).stderr
    limited = "sh", "-c", 'ulimit -f 100; exec "$@"', "sh", program("shardwright")
    assert "File too large" in run(*limited, "doctor", tmp_path, status=1).stdout
    assert list(tmp_path.iterdir()) == []


def test_a_directory_is_tried_and_left_as_it_was(tmp_path):
    (tmp_path / "mine").write_text("kept")
    report = doctor(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
    assert (
        report["Directory"]["type"] == run("findmnt", "-nfoFSTYPE", "-T", tmp_path).stdout.strip()
    )
    assert {report[topic]["status"] for topic in ("Locks", "Renames", "Speed")} == {"ok"}
    assert 0 < report["Speed"]["bytes"] <= 256 << 20


@pytest.mark.parametrize("name", ["absent", "file"])
def test_what_is_no_directory_is_a_problem_and_is_not_made_one(name, tmp_path):
    (tmp_path / "file").touch()
    assert "no such directory" in doctor(tmp_path / name, status=1)["Writing"]["found"]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(("options", "cause"), [("ro", "Read-only"), ("size=1m", "No space")])
def test_a_disk_that_cannot_be_written(options, cause, tmp_path):
    mount = f'mount -t tmpfs -o {options} none "$1"'
    if run("unshare", "--mount", "sh", "-c", mount, "sh", tmp_path, status=None).returncode != 0:
        pytest.skip("this user cannot mount a file system")
    script = f'{mount}; "$0" doctor "$1"; echo "status $?, left: [$(ls -A "$1")]"'
    said = run("unshare", "--mount", "sh", "-c", script, program("shardwright"), tmp_path).stdout
    assert cause in said
    assert said.endswith("status 1, left: []\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_trial_leaves_nothing_for_long(number, tmp_path):
    command = program("shardwright"), "doctor", tmp_path
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + TIMEOUT
        while not any(tmp_path.glob("*.data")) and time.monotonic() < deadline:
            assert process.poll() is None
        process.send_signal(number)
    assert process.returncode == -number
    if number == signal.SIGKILL:  # The next write tidies up.
        run(sys.executable, "-c", "import shardwright as s; s.save({}, 'a.pt')", cwd=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {"a.pt"}
