"""Steps on the hosts' own disks, under a real mpirun. The hosts are made of namespaces."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import time

import pytest

from harness import refusal, shardwright, shardwright_json
from hosts import NoNamespacesError, make_hosts
from native_reader import Checkpoint
from programs import LOCAL_ONLY, ROOT, TIMEOUT, program, run, wait_until
from trainer_jobs import trainer

HOST_LOSSES = int(os.environ.get("SHARDWRIGHT_HOST_LOSSES", "4"))
ENDLESS = 10**9
FOUR = [0, 1, 2, 3]


class Cluster:
    """The example trainer, with a rank on each of some hosts."""

    def __init__(self, hosts, folder):
        self.hosts, self.folder, self.run = hosts, folder, folder / "run"

    def mpirun(self, members):
        return self.hosts.mpirun(dict.fromkeys(members, 1))

    def command(self, members, steps, *options):
        local = ["--local", self.hosts.local, *options]
        return [*self.mpirun(members), *trainer(self.run, steps, *local)]

    def train(self, members, steps, *options, **how):
        return run(*self.command(members, steps, *options), **how)

    def start(self, members, *options):
        with open(self.folder / "log", "w") as log:
            return subprocess.Popen(
                [str(word) for word in self.command(members, ENDLESS, *options)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | LOCAL_ONLY | {"OMPI_MCA_btl_vader_backing_directory": self.folder},
            )

    def log(self):
        return (self.folder / "log").read_text()

    def committed(self, members):
        """The newest step of which one of these hosts has the commit mark."""
        for _ in range(100):
            try:
                disks = [self.hosts.disks[host] for host in members]
                marks = [mark for disk in disks for mark in disk.glob("*/step_*/committed-*")]
                return max((int(m.parent.name[5:].split(".")[0]) for m in marks), default=0)
            except FileNotFoundError:  # A step is being pruned.
                continue
        raise AssertionError("the disks cannot be listed")

    def wait_for(self, job, is_done):
        wait_until(lambda: is_done() or job.poll() is not None, "no step was committed")
        assert job.poll() is None, self.log()

    def kill_all(self):
        for host in range(len(self.hosts.pids)):
            self.hosts.kill(host)

    def steps(self, members):
        said = run(*self.mpirun(members), program("shardwright"), "steps", self.run, "--json")
        rows = json.loads(said.stdout)["steps"]
        return [(row["step"], row["tier"], row["state"], row["copies"]) for row in rows]


@pytest.fixture
def cluster(tmp_path):
    try:
        with make_hosts(5, tmp_path) as hosts:
            made = Cluster(hosts, tmp_path)
            yield made
            made.kill_all()
    except NoNamespacesError as error:
        pytest.skip(f"cannot make hosts of namespaces here: {error}")


def test_a_run_that_loses_host_after_host_ends_bit_equal(cluster, tmp_path):
    """Its twin is never killed, has no local steps, and changes its ranks at the same steps."""
    dice, twin = random.Random(19), tmp_path / "twin"
    options = ["--save-every", 1, "--durable-every", 3, "--keep", 2]
    members, step, hits = FOUR, 0, {"save": 0, "drain": 0}

    def follow(ranks, up_to):
        run(*trainer(twin, up_to, "--save-every", ENDLESS, "--keep", 1), ranks=ranks)

    for _ in range(HOST_LOSSES):
        job = cluster.start(members, *options)
        # Until its first commit, the shards of the host that was lost last have only one copy.
        cluster.wait_for(job, lambda now=members, start=step: cluster.committed(now) > start + 1)
        time.sleep(dice.uniform(0, 0.3))
        assert job.poll() is None, cluster.log()
        lost = dice.choice(members)
        cluster.hosts.kill(lost)
        time.sleep(dice.uniform(0, 0.1))
        cluster.kill_all()
        job.wait()
        assert "passed over" not in cluster.log()
        assert step == 0 or f"resumed at step {step} on {len(members)} ranks" in cluster.log()
        assert step == 0 or ", 0 from the run folder" in cluster.log()
        hits["save"] += any(cluster.hosts.disks[lost].glob("*/*/.writing-*"))
        hits["drain"] += any(cluster.run.glob(".saving-*"))

        cluster.hosts.wipe(lost)
        survivors = [host for host in members if host != lost]
        step = cluster.committed(survivors)
        follow(len(members), step)
        # The other three, or with empty hosts, of which one may have the lost one's name.
        empty = [host for host in range(5) if host not in survivors]
        members = survivors + dice.sample(empty, dice.choice([3, 4]) - len(survivors))
        dice.shuffle(members)

    said = cluster.train(members, step + 4, *options).stdout
    assert f"resumed at step {step} " in said
    follow(len(members), step + 4)
    shardwright("diff", cluster.run, twin)
    assert not any(cluster.run.glob(".*"))
    assert not any(mark for host in members for mark in cluster.hosts.disks[host].glob("*/*/.*"))
    print(f"of {HOST_LOSSES} losses, {hits['save']} hit a save and {hits['drain']} a drain")


def test_without_both_holders_the_durable_step_is_resumed_and_said_to_be(cluster):
    cluster.train(FOUR, 12, "--save-every", 1, "--durable-every", 10)
    assert Checkpoint(cluster.run / "step_10").tree["step"] == 10
    shutil.rmtree(cluster.run / "step_12")  # The trainer drains its last step.
    listed = cluster.steps(FOUR)
    assert listed[0] == (10, "durable", "whole", None)
    assert listed[-2:] == [(11, "local", "whole", 2), (12, "local", "whole", 2)]
    for host in (1, 3):
        cluster.hosts.wipe(host)
    assert cluster.steps(FOUR)[-1] == (12, "local", "partial", 0)
    result = cluster.train([2, 0, 4], 11)
    assert "resumed at step 10 on 3 ranks" in result.stdout
    assert re.search("read 0 bytes from .*, 0 from other hosts, [1-9]", result.stdout)
    assert "step 12 was passed over" in result.stderr
    assert "resumed from the run folder's durable step 10" in result.stderr


def test_the_step_that_is_saved_on_preemption_reaches_the_run_folder(cluster):
    job = cluster.start([0, 1], "--save-every", 2, "--durable-every", 0)
    cluster.wait_for(job, lambda: cluster.committed([0]) > 0)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(TIMEOUT) == 0, cluster.log()
    step = int(re.search(r"pre-empted at step (\d+)", cluster.log())[1])
    assert Checkpoint(cluster.run / f"step_{step}").tree["step"] == step


def test_a_full_local_disk_costs_no_older_step(cluster):
    local = cluster.hosts.local
    cluster.hosts.shell(1, ["mount", "--no-mtab", "-t", "tmpfs", "-o", "size=256k", "none", local])
    options = ["--keep-local", 1, "--durable-every", 0]
    cluster.train([0, 1], 1, *options)
    shutil.rmtree(cluster.run / "step_1")
    cluster.hosts.shell(1, ["sh", "-c", f"cat /dev/zero > {local}/ballast || true"])
    failures = 0
    while (result := cluster.train([0, 1], 2, *options, status=None)).returncode != 0:
        assert "No space left" in result.stderr
        assert cluster.steps([0, 1]) == [(1, "local", "whole", 2)]
        cluster.hosts.shell(1, ["truncate", "-s", "-12K", local / "ballast"])
        failures += 1
    assert failures >= 2
    assert "resumed at step 1 " in result.stdout


def test_too_few_hosts_and_a_shared_directory_are_refused(cluster, tmp_path):
    alone = run(*trainer(cluster.run, 1, "--local", tmp_path / "own"), ranks=2, status=2)
    assert "2 copies of each shard need as many hosts, but the ranks are on 1" in alone.stderr
    words = trainer(cluster.run, 1, "--local", tmp_path / "shared")
    assert "hosts share this directory" in run(*cluster.mpirun([0, 1]), *words, status=2).stderr


def test_steps_lists_each_state_of_a_durable_step(tmp_path):
    folder = tmp_path / "run"
    run(*trainer(folder, 5, "--save-every", 1, "--keep", 0), ranks=2)
    run(*trainer(folder, 4, "--from-step", 4, "--keep", 0))
    next(folder.glob("step_1/shard-*")).unlink()
    os.truncate(next(folder.glob("step_2/shard-*")), 2100)
    rows = shardwright_json("steps", folder)["steps"]
    assert [(row["step"], row["state"]) for row in rows] == [
        *[(1, "damaged"), (2, "damaged"), (3, "whole"), (4, "whole"), (5, "set aside")]
    ]
    files = [path.stat() for path in (folder / "step_3").iterdir()]
    assert rows[2]["bytes"] == sum(file.st_size for file in files)
    written = time.gmtime(max(file.st_mtime for file in files))
    assert rows[2]["time"] == time.strftime("%Y-%m-%dT%H:%M:%SZ", written)
    assert "is a checkpoint" in refusal("steps", folder / "step_3")
    assert "No such file" in refusal("steps", tmp_path / "none")


def test_local_steps_of_version_1_go_on(tmp_path):
    """Never write this fixture anew."""
    shutil.copytree(ROOT / "tests/fixtures/local-1", tmp_path, dirs_exist_ok=True)
    said = run(
        *trainer(tmp_path / "run", 30, "--local", tmp_path / "local", "--copies", 1), ranks=2
    )
    assert "resumed at step 25 " in said.stdout
    run(*trainer(tmp_path / "whole", 30), ranks=2)
    shardwright("diff", tmp_path / "run", tmp_path / "whole", "--atol", 1e-5)
