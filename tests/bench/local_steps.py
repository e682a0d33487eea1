"""Steps on four hosts' own disks, beside a run folder that has a tenth of those disks' speed."""

import json
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from hosts import Hosts, make_hosts
from programs import program, run
from runs import Run, each_round, parse_run, slowest, spread
from workloads import Workload

# By how much the hosts' disks are slowed down.
ROWS = {"local-steps": 1, "local-steps-slow-disks": 4}
ALL_HOSTS, SURVIVORS = dict.fromkeys(range(4), 1), dict.fromkeys([0, 2, 3], 1)
SLOWER = 10


def evict(folder: Path) -> None:
    os.sync()
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Trial:
    """The hosts, and what each contender has taken in each round."""

    def __init__(self, hosts: Hosts, workload: Workload, folder: Path) -> None:
        self.hosts, self.folder = hosts, folder
        source = workload.checkpoint("safetensors")
        self.size = source.stat().st_size
        self.request = {"manifest": workload.manifest, "by": "rows", "path": source}
        self.request["cached"] = self.size // 2
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def start(self, slots: dict[int, int], **request: object) -> Run:
        argument = json.dumps(self.request | request, default=str)
        said = run(*self.hosts.mpirun(slots), program("bench_rank"), argument, timeout=1800).stdout
        return parse_run(said, len(slots))

    def clear(self) -> None:
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        for host in ALL_HOSTS:
            self.hosts.wipe(host)
        os.sync()

    def measure_disks(self, slowed: int) -> dict[str, float]:
        """Returns the rates to which the run folder, and perhaps each disk, are then held."""
        self.clear()
        for disk in self.hosts.disks:
            (disk / "bare").mkdir()
        out = self.hosts.local / "bare"
        [write] = slowest([self.start(ALL_HOSTS, operation="save", how="bare_write", out=out)])
        files = [next((disk / "bare").iterdir()) for disk in self.hosts.disks]
        ranges = [[[out / file.name, 0, file.stat().st_size]] for file in files]
        evict(self.folder)
        how = {"ranges": ranges, "target": self.size // 4, "checksum": False, "parts": 1}
        [read] = slowest([self.start(ALL_HOSTS, operation="bare_read", mapped=False, **how)])
        rates = {}
        for what, seconds in {"write": write * slowed, "read": read * slowed}.items():
            self.seconds[f"bare {what}"].append(seconds)
            rates[f"{what}_rate"] = self.size / seconds / SLOWER
            if slowed > 1:
                rates[f"disk_{what}_rate"] = self.size / seconds / len(ALL_HOSTS)
        return rates

    def measure_tier(self, who: str, **request: object) -> None:
        self.clear()
        request |= {"operation": "run", "run": self.folder / "run"}
        ranks = self.start(ALL_HOSTS, how="save", **request)
        self.seconds[f"{who} stall"] += slowest([ranks])
        self.seconds[f"{who} safe"].append(max(rank["safe_seconds"] for rank in ranks))
        if who == "draining":
            return
        self.hosts.wipe(1)
        evict(self.folder)
        self.seconds[f"{who} resume"] += slowest([self.start(SURVIVORS, how="resume", **request)])

    def cells(self, job: str, ours: str, durable: str, limit: str = "") -> dict[str, str]:
        # The disks' speed swings, and each round has its own rates. So ratios are taken by round.
        ratios = [b / a for a, b in zip(self.seconds[ours], self.seconds[durable], strict=True)]
        return {
            "Job": job,
            "Local, s": spread(self.seconds[ours]),
            "Run folder, s": spread(self.seconds[durable]),
            "Run folder / local": f"{statistics.median(ratios):.2f}",
            "The disks, one copy, s": spread(self.seconds[limit]) if limit else "",
        }


def measure(name: str, workload: Workload, rounds: int) -> list[dict[str, str]]:
    workload.checkpoint("safetensors")
    with (
        tempfile.TemporaryDirectory(dir=workload.folder) as folder,
        make_hosts(len(ALL_HOSTS), Path(folder)) as hosts,
    ):
        trial = Trial(hosts, workload, Path(folder))
        for _ in each_round(name, rounds):
            rates = trial.measure_disks(ROWS[name])
            trial.measure_tier("local", local=hosts.local, **rates)
            trial.measure_tier("draining", local=hosts.local, draining=True, **rates)
            trial.measure_tier("durable", **rates)
    rows = [
        trial.cells("Stall of `async_save`", "local stall", "durable stall"),
        trial.cells("The same, during a drain", "draining stall", "durable stall"),
        trial.cells("Until a step is safe", "local safe", "durable safe", "bare write"),
        trial.cells("The same, during a drain", "draining safe", "durable safe", "bare write"),
        trial.cells("Resume after losing a host", "local resume", "durable resume", "bare read"),
    ]
    return [{"Row": name} | row for row in rows]
