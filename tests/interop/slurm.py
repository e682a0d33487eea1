"""A real Slurm of one node, from Debian's packages, in namespaces that have no way out.

All its processes end with the one that holds the namespaces, which reads from this process.
"""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from programs import run, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
# A requeued job waits for this many seconds.
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
TmpFS={folder}/tmp
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 CPUs=8 RealMemory=8000
PartitionName=usual Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF
"""
# Slurm and Open MPI both refuse a host that has only loopback. This bridge leads nowhere.
START = """
hostname node && ip link set lo up && ip link add name eth0 type bridge &&
ip address add 10.77.1.1/24 dev eth0 && ip link set eth0 up &&
mount --bind hosts /etc/hosts && slurmctld && slurmd && echo ready && read -r _
"""


def wait_for(condition, seconds=180):
    wait_until(condition, "Slurm did not get there in time", seconds, pause=0.2)


class Slurm:
    def __init__(self, holder, folder):
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        first = Path(f"/proc/{holder}/task/{holder}/children").read_text().strip()
        self.enter = ["nsenter", f"--target={first}", "--net", "--mount", "--uts", "--pid"]

    def run(self, *command, cwd="/", env=None, **how):
        return run(*self.enter, f"--wd={cwd}", *command, env=self.environment | (env or {}), **how)

    def submit(self, *arguments, **how):
        """The job's id. Its script asks for more nodes than there are."""
        return self.run("sbatch", "--parsable", "--nodes=1", *arguments, **how).stdout.strip()

    def field(self, job, name):
        words = self.run("scontrol", "show", "job", job).stdout.split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{name}="))


@contextmanager
def start_slurm(folder):
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "hosts").write_text("127.0.0.1 localhost node\n")
    for name in ("state", "spool", "tmp"):
        (folder / name).mkdir()
    spaces = "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"
    command = "env", f"SLURM_CONF={folder}/slurm.conf", "unshare", *spaces, "bash", "-c", START
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as holder:
        assert holder.stdout.readline() == "ready\n"
        slurm = Slurm(holder.pid, folder)
        wait_for(lambda: slurm.run("sinfo", "-ho%t", "-pusual").stdout == "idle\n", 30)
        yield slurm
