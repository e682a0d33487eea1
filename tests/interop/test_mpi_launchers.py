"""Which group a process finds itself in, under real launchers of both MPI families."""

import json
import os
import pty
import shlex
import shutil
import subprocess
import sys

import pytest

from programs import LOCAL_ONLY, ON_LOOPBACK, TIMEOUT, program, run

OPEN_MPI = ("mpirun.openmpi", "-n", 2)
MPICH = ("mpiexec.mpich", "-n", 2)
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"),
    *ON_LOOPBACK,
)
SRUN_WITHOUT_MPI = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0", "SLURM_STEP_ID": "0"}
FAMILIES = pytest.mark.parametrize("launcher", [OPEN_MPI, MPICH], ids=["open-mpi", "mpich"])

pytestmark = pytest.mark.skipif(
    not shutil.which(MPICH[0]), reason="Debian's MPICH is not installed"
)


@pytest.fixture
def load(tmp_path):
    """A command whose JSON says on how many ranks it ran."""
    run(program("shardwright-train"), "--checkpoint", tmp_path / "run", "--steps", 1)
    return [str(program("shardwright")), "load", str(tmp_path / "run"), "--json"]


def ranks_in(output):
    """For each report in the output, its number of ranks."""
    reports, text = [], output[output.index("{") :]
    while text.startswith("{"):
        report, end = json.JSONDecoder().raw_decode(text)
        reports.append(len(report["ranks"]))
        text = text[end:].strip()
    return reports


def library_under(launcher):
    found = json.loads(run(*launcher, program("shardwright"), "doctor", "--json").stdout)["MPI"]
    return found["found"].rpartition("(")[2].removesuffix(")")


def test_training_under_either_family_gives_the_same_checkpoint(tmp_path):
    for name, launcher in (("a", OPEN_MPI), ("b", MPICH)):
        train = program("shardwright-train"), "--checkpoint", tmp_path / name, "--save-every", 2
        run(*launcher, *train, "--steps", 6)
    run(*MPICH, program("shardwright"), "diff", tmp_path / "a", tmp_path / "b")


@FAMILIES
def test_ranks_share_their_reads(launcher, load):
    report = json.loads(run(*launcher, *load, "--read", "shared").stdout)
    assert (len(report["ranks"]), report["transports"]) == (2, ["mpi"])


@FAMILIES
@pytest.mark.parametrize("first", ["mpi4py.MPI", "shardwright"])
def test_mpi4pys_communicators(launcher, first, tmp_path, tmp_path_factory):
    script = f"""
import {first}, shardwright as sw
if "{first}" == "shardwright":
    sw.save({{}}, "first")
from mpi4py import MPI
world = MPI.COMM_WORLD
sw.save({{"rank": sw.PerRank(world.rank)}}, "both", group=world.Dup())
state = {{"rank": sw.PerRank(None)}}
sw.load(state, "both")
assert state["rank"].value == world.rank and world.size == 2
sw.save({{"rank": world.rank}}, str(world.rank), group=world.Split(world.rank))
try:
    sw.save({{}}, "never", group=MPI.COMM_NULL)
except sw.UsageError:
    sw.async_save({{"done": True}}, "at-exit")
"""
    env = {}
    if launcher == MPICH:  # mpi4py asks for MPICH's usual file name, which Debian's lacks.
        library = tmp_path_factory.mktemp("mpich") / "libmpi.so.12"
        library.symlink_to(library_under(MPICH))
        env = {"MPI4PY_LIBMPI": str(library), "LD_LIBRARY_PATH": str(library.parent)}
    run(*launcher, sys.executable, "-c", script, cwd=tmp_path, env=env)
    assert sorted({path.name for path in tmp_path.iterdir()} - {"first"}) == [
        "0",
        "1",
        "at-exit",
        "both",
    ]


@pytest.mark.parametrize(("launcher", "other"), [(OPEN_MPI, MPICH), (MPICH, OPEN_MPI)])
def test_a_library_of_the_other_family_is_an_error(launcher, other, load):
    library = library_under(other)
    for variable, words in (
        ("SHARDWRIGHT_MPI_LIBRARY", "found no MPI"),
        ("LD_PRELOAD", "has loaded"),
    ):
        errors = run(*launcher, "env", f"{variable}={library}", *load, status=2).stderr
        assert words in errors
        assert library in errors


@pytest.mark.parametrize("library", ["/no/libmpi.so", "libm.so.6"])
def test_a_named_library_that_is_no_mpi(library, load):
    errors = run(*OPEN_MPI, "env", f"SHARDWRIGHT_MPI_LIBRARY={library}", *load, status=2).stderr
    assert "found no MPI library to use" in errors
    assert library in errors


@FAMILIES
@pytest.mark.parametrize("wrapper", [("sh", "-c", '"$@"; exit', "sh"), ("timeout", "100")])
def test_a_wrapper_does_not_keep_the_ranks_apart(launcher, wrapper, load):
    assert ranks_in(run(*launcher, *wrapper, *load).stdout) == [2]


@pytest.mark.parametrize(
    ("launcher", "uses_mpi"),
    [(OPEN_MPI, True), (OPEN_MPI, False), (MPICH, True), (MPICH, False), (TORCHRUN, False)],
)
def test_the_command_as_a_child_of_one_rank(launcher, uses_mpi, load):
    script = f"""
import os, subprocess, shardwright as sw
if {uses_mpi}:
    sw.diff({{}}, {{}})
if "0" in map(os.environ.get, ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")):
    subprocess.run({load}, check=True)
    assert os.system({shlex.join(load)!r}) == 0
"""
    assert ranks_in(run(*launcher, sys.executable, "-c", script).stdout) == [1, 1]


def test_a_python_child_of_an_mpi_rank_is_refused_and_does_not_hang(tmp_path):
    child = "import shardwright as sw; sw.save({}, 'a')"
    script = f"""
import subprocess, sys, shardwright as sw
sw.diff({{}}, {{}})
assert subprocess.run([sys.executable, "-c", {child!r}]).returncode == 1
"""
    errors = run(*OPEN_MPI, sys.executable, "-c", script, cwd=tmp_path).stderr
    assert "was started by a rank of an MPI job" in errors
    assert list(tmp_path.iterdir()) == []


def test_a_python_wrapper_can_say_that_it_is_one(load):
    wrapper = (
        sys.executable,
        "-c",
        "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)",
    )
    assert ranks_in(run(*OPEN_MPI, *wrapper, *load, env={"SHARDWRIGHT_ALONE": "0"}).stdout) == [2]
    # Python has closed the socket to MPICH's launcher.
    errors = run(*MPICH, *wrapper, *load, env={"SHARDWRIGHT_ALONE": "0"}, status=1).stderr
    assert "is closed, so MPI cannot start" in errors


def test_the_innermost_launcher_counts(load):
    outer = SRUN_WITHOUT_MPI | {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4", "RANK": "0"}
    assert ranks_in(run(*OPEN_MPI, *load, env=outer).stdout) == [2]


def test_tasks_that_mpi_cannot_join_are_refused(load):
    errors = run(*load, env=SRUN_WITHOUT_MPI, status=2).stderr
    assert "srun --mpi=pmix" in errors
    assert "--alone" in errors
    assert "torchrun started 2 processes" in run(*TORCHRUN, *load, status=1).stderr
    assert "no subcommand" in run(load[0], "lod", env=SRUN_WITHOUT_MPI, status=2).stderr


def test_alone(load, tmp_path):
    for command in ([*load, "--alone"], [load[0], "--alone", *load[1:]]):
        assert ranks_in(run(*command, env=SRUN_WITHOUT_MPI).stdout) == [1]
    alone = SRUN_WITHOUT_MPI | {"SHARDWRIGHT_ALONE": "1"}
    assert ranks_in(run(*load, env=alone).stdout) == [1]
    assert "must be 1 or 0" in run(*load, env={"SHARDWRIGHT_ALONE": "yes"}, status=2).stderr
    run(sys.executable, "-c", "import shardwright as s; s.save({}, 'a')", env=alone, cwd=tmp_path)


@pytest.mark.parametrize("words", [["--version"], ["--help"], ["convert", "--help"]])
def test_help_and_version_load_no_mpi(words):
    trace = {"LD_DEBUG": "files"}
    for launcher, env in (((), SRUN_WITHOUT_MPI), (OPEN_MPI, {})):
        traced = ["env", *(f"{key}={value}" for key, value in (trace | env).items())]
        done = run(*launcher, *traced, program("shardwright"), *words)
        assert done.stdout == run(program("shardwright"), *words).stdout
        assert "libmpi" not in done.stderr


def test_what_is_typed_into_a_tasks_shell_runs_alone(load, tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{shlex.join(load)} >report; exit\n".encode())
    env = os.environ | LOCAL_ONLY | SRUN_WITHOUT_MPI | {"HISTFILE": "/dev/null"}
    how = {"stdin": terminal, "cwd": tmp_path, "env": env, "start_new_session": True}
    subprocess.run(["bash", "--norc"], check=True, timeout=TIMEOUT, **how)
    os.close(keyboard)
    os.close(terminal)
    assert ranks_in((tmp_path / "report").read_text()) == [1]


def test_mpich_through_a_port(load):
    assert ranks_in(run(MPICH[0], "-pmi-port", *MPICH[1:], *load).stdout) == [2]


def test_a_started_mpi_counts_whatever_the_launcher(tmp_path):
    script = """
import os, shardwright as sw
from mpi4py import MPI
for name in list(os.environ):
    if name.startswith(("OMPI_", "PMI")):
        del os.environ[name]
sw.save({"rank": sw.PerRank(MPI.COMM_WORLD.rank)}, "a")
"""
    run(*OPEN_MPI, sys.executable, "-c", script, cwd=tmp_path)


def test_pytorchs_variables_without_a_process_group(load, tmp_path):
    env = {"RANK": "1", "WORLD_SIZE": "2"}
    save = sys.executable, "-c", "import shardwright as sw; sw.save({}, 'a')"
    assert "init_process_group" in run(*save, env=env, cwd=tmp_path, status=1).stderr
    assert not (tmp_path / "a").exists()
    assert ranks_in(run(*load, env=env).stdout) == [1]
    assert ranks_in(run(*OPEN_MPI, *load, env=env).stdout) == [2]


@FAMILIES
def test_a_second_command_in_one_launch_is_an_error(launcher, load):
    twice = "sh", "-c", '"$@" && "$@"', "sh"
    assert "a launch of its own" in run(*launcher, *twice, *load, status=2).stderr


def test_a_stand_in_for_mpi_does_not_hinder_a_lone_process(load, tmp_path):
    (tmp_path / "stub.c").write_text("int MPI_Init_thread(void) { return 0; }")
    run("cc", "-shared", "-o", tmp_path / "libmpiseq.so", tmp_path / "stub.c")
    assert ranks_in(run(*load, env={"LD_PRELOAD": str(tmp_path / "libmpiseq.so")}).stdout) == [1]
