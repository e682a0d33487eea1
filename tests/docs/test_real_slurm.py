"""The Slurm scripts and the guide's job under a real Slurm. It takes root, and minutes."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from pages import blocks_of
from programs import BUILD, ROOT, program, run
from slurm import start_slurm, wait_for

pytestmark = pytest.mark.skipif(
    os.environ.get("SHARDWRIGHT_SLURM") != "1", reason="on demand: .ci/full slurm"
)
PATH = {"PATH": f"{BUILD / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
FOR_EVER = 10**9
EXAMPLE = "launch/examples/torchrun_fsdp.py"


def example_that_says_its_steps():
    """As the trainer in C++ does."""
    text = (ROOT / EXAMPLE).read_text()
    for line, words in (("resume(state)", "resumed"), ('save(state["step"], state)', "pre-empted")):
        say = "if state['step'] and dist.get_rank() == 0: "
        say += f"print('{words} at step', state['step'], flush=True)"
        text = text.replace(f"    checkpoints.{line}\n", f"    checkpoints.{line}\n    {say}\n")
    return text


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with start_slurm(tmp_path_factory.mktemp("slurm")) as started:
        yield started


@pytest.fixture
def checkpoint(tmp_path):
    run(program("shardwright-train"), "--checkpoint", tmp_path / "given", "--steps", 1)
    return tmp_path / "given"


def test_the_conversion_script(slurm, checkpoint, tmp_path):
    script = ROOT / "launch/convert.sbatch"
    job = slurm.submit(
        "--ntasks-per-node=4", "--wait", script, checkpoint, "a", cwd=tmp_path, env=PATH
    )
    assert (tmp_path / f"slurm-{job}.out").read_text().count("no problems") == 1
    run(program("shardwright"), "diff", checkpoint, tmp_path / "a")
    assert len(list((tmp_path / "a").iterdir())) == 1 + 4


@pytest.mark.parametrize("language", ["c++", "python"])
def test_a_run_survives_pre_emption_and_its_time_limit(language, slurm, tmp_path):
    script = ROOT / "launch/train.sbatch"
    if language == "python":
        script = tmp_path / "train.sbatch"
        script.write_text(blocks_of(ROOT / "docs/guides/slurm.md")[0].text)
        (tmp_path / EXAMPLE).parent.mkdir(parents=True)
        (tmp_path / EXAMPLE).write_text(example_that_says_its_steps())
    job = slurm.submit("--ntasks-per-node=2", script, "run", FOR_EVER, cwd=tmp_path, env=PATH)

    def steps(words):
        log = tmp_path / f"slurm-{job}.out"
        return re.findall(rf"{words} at step (\d+)", log.read_text() if log.exists() else "")

    try:
        wait_for(lambda: any(tmp_path.glob("run/step_*")))
        slurm.run("srun", "--partition=urgent", "--exclusive", "true")
        wait_for(lambda: len(steps("resumed")) == 1)
        # That leaves less than the two minutes of notice which the script asks for.
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
        wait_for(lambda: len(steps("resumed")) == 2)
        assert slurm.field(job, "Restarts") == "2"
        assert steps("resumed") == steps("pre-empted")[:2]
    finally:
        slurm.run("scancel", job)
        wait_for(lambda: not slurm.run("squeue", "-h").stdout, 60)
    assert slurm.field(job, "JobState") == "CANCELLED"


@pytest.mark.parametrize(("kind", "library"), [("pmix", "Open MPI"), ("pmi2", "MPICH")])
def test_each_way_of_joining(kind, library, slurm, tmp_path):
    said = slurm.run("srun", f"--mpi={kind}", "-n3", "shardwright", "doctor", "--json", env=PATH)
    report = json.loads(said.stdout)
    assert report["Launcher"]["ranks"] == 3
    assert report["MPI"]["found"].startswith(library)


@pytest.mark.parametrize(
    ("kind", "library"),
    [("pmix", "libmpich.so.12"), ("pmi2", "libmpi.so.40"), ("none", "libmpi.so.40")],
)
def test_a_library_that_would_abort_is_refused(kind, library, slurm, checkpoint):
    env = PATH | {"SHARDWRIGHT_MPI_LIBRARY": library}
    command = "srun", f"--mpi={kind}", "-n2", "shardwright", "verify", checkpoint
    assert "--mpi=pmi2 for MPICH" in slurm.run(*command, env=env, status=2).stderr


def test_a_library_that_does_not_suit_is_passed_over(slurm, tmp_path):
    mpich = run("/sbin/ldconfig", "-p").stdout.partition("libmpich.so.12 ")[2].split()[2]
    (tmp_path / "libmpi.so.12").symlink_to(mpich)
    env = PATH | {"LD_LIBRARY_PATH": str(tmp_path)}
    said = slurm.run("srun", "--mpi=pmix", "-n2", "shardwright", "doctor", "--json", env=env)
    report = json.loads(said.stdout)
    assert (report["Launcher"]["ranks"], report["MPI"]["found"][:8]) == (2, "Open MPI")


def test_srun_without_mpi(slurm, checkpoint):
    def srun(*words, **how):
        return slurm.run("srun", "-n2", "shardwright", *words, env=PATH, **how)

    assert srun("--version").stdout.count("shardwright") == 1
    assert "use srun --mpi=pmix" in srun("verify", checkpoint, status=2).stderr
    assert srun("verify", checkpoint, "--alone").stdout.count("no problems") == 2


@pytest.mark.parametrize("kind", ["none", "pmix"])
def test_an_interactive_shell(kind, slurm, checkpoint, tmp_path):
    load = f"shardwright load {checkpoint} --json"
    (tmp_path / "typed").write_text(
        f"{load} >typed.json\nsrun --overlap --mpi=pmix -n2 {load} >srun.json </dev/null\nexit\n"
    )
    session = f'script -qec "srun --mpi={kind} -n4 --pty bash --norc" /dev/null <typed'
    slurm.run("sh", "-c", session, cwd=tmp_path, env=PATH | {"HISTFILE": "/dev/null"})
    reports = [json.loads((tmp_path / name).read_text()) for name in ("typed.json", "srun.json")]
    assert [len(report["ranks"]) for report in reports] == [1, 2]
