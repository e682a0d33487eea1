"""Jobs that are killed, frozen, pre-empted or out of space, under a real mpirun."""

import contextlib
import os
import random
import re
import signal
import time

import pytest
import torch

from harness import shardwright
from native_reader import Checkpoint
from programs import program, run
from trainer_jobs import KILLS, RANKS, Job, trainer


@pytest.fixture
def start():
    with contextlib.ExitStack() as jobs:
        yield lambda *arguments: jobs.enter_context(contextlib.closing(Job(*arguments)))


def newest_step(folder):
    return max(
        (int(path.name[5:]) for path in folder.glob("step_*[0-9]") if "." not in path.name),
        default=0,
    )


def test_a_run_that_is_killed_again_and_again_ends_bit_equal(tmp_path):
    dice = random.Random(5)
    folder, endless, orphans = tmp_path / "run", 10**9, []
    for kill in range(KILLS):
        saved = newest_step(folder)
        job = Job(folder, endless, "--save-every", 1, "--keep", 2)
        try:
            resumed = re.match(r"resumed at step (\d+)|step +1 ", job.first_line)
            assert resumed and int(resumed[1] or 0) >= saved, job.first_line
            # Every other job gets ahead however slow the machine; the rest may die in a first save.
            if kill % 2 == 0:
                job.wait_for_step(int(resumed[1] or 0) + 3, lambda: newest_step(folder), 0.005)
            time.sleep(dice.uniform(0, 0.15))
            assert job.launcher.poll() is None, job.output()
            # In turn: everything, one rank, or only the launcher, whose ranks live on for a while.
            job.signal([range(RANKS), [dice.randrange(RANKS)], []][kill % 3], signal.SIGKILL)
            job.launcher.kill()
        finally:
            orphans.append(job)
            if len(orphans) > 3:
                orphans.pop(0).close()
    for job in orphans:
        job.close()

    steps = newest_step(folder) + 20
    assert steps > 20 + KILLS
    run(*trainer(folder, steps, "--keep", 2), ranks=RANKS)
    run(*trainer(tmp_path / "whole", steps, "--save-every", steps), ranks=RANKS, timeout=1800)
    shardwright("diff", folder, tmp_path / "whole")
    assert [path.name for path in folder.iterdir() if path.name.startswith(".")] == []


@pytest.mark.parametrize("how", ["SIGTERM to a rank", "SIGUSR1 to mpirun"])
def test_preempted_ranks_save_one_step_and_leave(start, tmp_path, how):
    job = start(tmp_path / "run", 10**9, "--save-every", 10**9)
    if how == "SIGTERM to a rank":
        job.signal([2], signal.SIGTERM)
    else:
        job.launcher.send_signal(signal.SIGUSR1)
    step = int(re.search(r"pre-empted at step (\d+)", job.output())[1])
    assert job.launcher.returncode == 0
    assert Checkpoint(tmp_path / f"run/step_{step}").tree["step"] == step


@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_rank_ends_the_job_by_name(start, tmp_path, rank):
    job = start(tmp_path / "run", 10**9, "--save-every", 3, "--timeout", 2)
    job.signal([rank], signal.SIGSTOP)
    assert re.search(rf"rank {rank} showed no progress for \d s while \w+", job.output())
    assert job.launcher.returncode != 0
    run(*trainer(tmp_path / "run", newest_step(tmp_path / "run") + 1), ranks=RANKS)


def test_two_jobs_in_one_folder_leave_only_whole_steps(start, tmp_path):
    jobs = [start(tmp_path / "run", 150, "--save-every", 1, "--keep", keep) for keep in (2, 3)]
    for job in jobs:
        output = job.output()
        assert job.launcher.returncode == 0, output
    for path in (tmp_path / "run").iterdir():
        assert Checkpoint(path).tree["step"] == int(re.match(r"step_(\d+)", path.name)[1])
    assert newest_step(tmp_path / "run") == 150


@pytest.mark.parametrize("threads", ["single", "multiple"])
@pytest.mark.parametrize("ending", ["finalize", "return"])
def test_the_end_of_a_program_waits_for_its_save(tmp_path, threads, ending):
    # mpirun counts leaving without MPI_Finalize as a failure.
    status = 0 if ending == "finalize" else None
    run(program("save_behind"), tmp_path, threads, ending, ranks=RANKS, status=status)
    for step in (1, 2, 3):
        tree = Checkpoint(tmp_path / f"step_{step}").tree
        assert torch.all(tree["rows"] == step) and torch.all(tree["replica"] == step)


def on_small_disk(folder, size, script):
    """Runs a shell script with a file system of that size at `folder`, which only it sees."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = f'mount -t tmpfs -o size={size} small "$0"; cd "$0"'
    if run(*private, mount, folder, status=None).returncode != 0:
        pytest.skip("this user cannot mount a file system")
    path = f"{program('shardwright').parent}:{os.environ['PATH']}"
    return run(*private, f"{mount}; {script}", folder, env={"PATH": path})


@pytest.mark.parametrize("threads", ["single", "multiple"])
def test_a_save_that_fails_after_main_fails_the_job(tmp_path, threads):
    script = f"! mpirun -n 2 save_behind run {threads} finalize; ls -A run"
    result = on_small_disk(tmp_path, "1100k", script)
    assert re.search("asynchronous save of .*run/step_3 failed: .*No space left", result.stderr)
    assert [line for line in result.stdout.split() if "step" in line or "saving" in line] == [
        "step_1",
        "step_2",
    ]


def test_a_full_disk_costs_no_step_however_little_is_left(tmp_path):
    script = """
        train="mpirun -n 2 shardwright-train --checkpoint run --keep 1 --steps"
        $train 1
        cat /dev/zero > ballast || true
        until $train 2; do
            shardwright verify run/step_1
            test "$(ls -A run)" = step_1
            truncate -s -8K ballast
        done
        shardwright verify run/step_2
    """
    result = on_small_disk(tmp_path, "1m", script)
    assert result.stdout.count("run/step_1 (hdf5): no problems") >= 3
    assert "run/step_2 (hdf5): no problems" in result.stdout
