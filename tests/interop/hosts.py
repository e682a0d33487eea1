"""Hosts made of network, mount and UTS namespaces, on a network that has no way out.

Each lasts as long as a `cat` that reads from this process, so none can outlive it.
"""

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from programs import run

SUBNET = "10.77.0.0/24"


class NoNamespacesError(Exception):
    """This machine or user cannot make them."""


class Hosts:
    def __init__(self, pids: list[int], folder: Path) -> None:
        self.pids = pids
        self.addresses = [f"10.77.0.{host + 1}" for host in range(len(pids))]
        self.disks = [folder / "disks" / str(host) for host in range(len(pids))]
        # Where each host sees its own disk. It sees nothing of the others'.
        self.local = folder / "local"
        self.agent = folder / "agent"

    def enter(self, host: int) -> list[str]:
        return ["nsenter", f"--target={self.pids[host]}", "--net", "--mount", "--uts"]

    def shell(self, host: int, *commands: Sequence[object]) -> str:
        script = " && ".join(shlex.join(str(word) for word in words) for words in commands)
        return run(*self.enter(host), "sh", "-c", script).stdout

    def launcher(self, slots: Sequence[int]) -> Callable[..., subprocess.CompletedProcess[str]]:
        """Something like run(), which starts slots[i] ranks on host i."""
        places = {host: count for host, count in enumerate(slots) if count}

        def launch(*command: object, ranks: int, **how: Any) -> subprocess.CompletedProcess[str]:
            return run(*self.mpirun(places, ranks), *command, **how)

        return launch

    def mpirun(self, slots: dict[int, int], ranks: int | None = None) -> list[object]:
        """The words that start slots[host] ranks on each host, in the order of that dict."""
        places = ",".join(f"{self.addresses[host]}:{count}" for host, count in slots.items())
        settings = {
            "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
            "OMPI_MCA_btl_tcp_if_include": SUBNET,
            "OMPI_MCA_oob_tcp_if_include": SUBNET,
            "OMPI_MCA_plm_rsh_agent": str(self.agent),
            "PRTE_MCA_plm_ssh_agent": str(self.agent),
        }
        return [
            *self.enter(next(iter(slots))),
            *["env", *(f"{name}={value}" for name, value in settings.items())],
            *["mpirun", "--bind-to", "none", "--host", places, "-n", ranks or sum(slots.values())],
        ]

    def kill(self, host: int) -> None:
        """Ends all that has been started on a host, as if it had lost its power."""
        while processes := self._processes_on(host):
            for pid in processes:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def wipe(self, host: int) -> None:
        for path in self.disks[host].iterdir():
            shutil.rmtree(path)

    def _processes_on(self, host: int) -> list[int]:
        """Only this object's callers can have started them, in a namespace that it made."""
        own, found = os.readlink(f"/proc/{self.pids[host]}/ns/uts"), []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with suppress(OSError):  # It has ended.
                if pid != self.pids[host] and os.readlink(f"/proc/{pid}/ns/uts") == own:
                    found.append(pid)
        return found

    def _set_up(self) -> None:
        self.local.mkdir()
        self.shell(0, ["ip", "link", "add", "name", "eth0", "type", "bridge"])
        for host in range(1, len(self.pids)):
            peer = ["peer", "name", "eth0", "netns", self.pids[host]]
            self.shell(
                0,
                ["ip", "link", "add", "name", f"port{host}", "type", "veth", *peer],
                ["ip", "link", "set", f"port{host}", "master", "eth0", "up"],
            )
        cases = ""
        for host, (address, disk) in enumerate(zip(self.addresses, self.disks, strict=True)):
            disk.mkdir(parents=True)
            self.shell(
                host,
                ["hostname", f"host{host}"],
                ["ip", "address", "add", f"{address}/24", "dev", "eth0"],
                ["ip", "link", "set", "eth0", "up"],
                ["ip", "link", "set", "lo", "up"],
                ["mount", "--no-mtab", "--bind", disk, self.local],
                ["mount", "--no-mtab", "-t", "tmpfs", "none", disk.parent],
            )
            cases += f'{address}) shift; exec {shlex.join(self.enter(host))} sh -c "$*";;\n'
        self.agent.write_text(f'#!/bin/sh\ncase "$1" in\n{cases}esac\nexit 255\n')
        self.agent.chmod(0o755)


@contextmanager
def make_hosts(count: int, folder: Path) -> Iterator[Hosts]:
    with ExitStack() as holders:
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo ready && exec cat"]
        pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        pids = []
        try:
            for _ in range(count):
                holder = holders.enter_context(subprocess.Popen(command, text=True, **pipes))
                assert holder.stdout and holder.stderr
                if holder.stdout.readline() != "ready\n":
                    raise NoNamespacesError(holder.stderr.read().strip())
                pids.append(holder.pid)
            # Some kernels and containers have namespaces, but not what goes in them.
            probe = "ip link add name b0 type bridge && ip link add name v0 type veth peer name v1"
            result = run("unshare", "--net", "sh", "-c", probe, status=None)
        except FileNotFoundError as error:
            raise NoNamespacesError(error) from error
        if result.returncode != 0:
            raise NoNamespacesError(result.stderr.strip())
        hosts = Hosts(pids, folder)
        hosts._set_up()
        yield hosts
