"""The table that the performance page opens with. chart.py draws the same rows."""

import statistics
from dataclasses import dataclass

from runs import Run, slowest, spread


@dataclass(frozen=True)
class Comparison:
    """One job: Shardwright, its peers and the limit, in seconds for each round."""

    job: str
    ours: list[float]
    peers: dict[str, list[float]]
    # Empty where no bare loop does the same work.
    limit: list[float]
    # The most bytes that a rank gained beyond its target, or a save's copy of its state.
    peak: float

    @property
    def fastest_peer(self) -> tuple[str, float] | None:
        medians = {peer: statistics.median(seconds) for peer, seconds in self.peers.items()}
        return min(medians.items(), key=lambda item: item[1], default=None)


@dataclass(frozen=True)
class Result:
    """What one row of the benchmark adds to the summary, and to a table of its own kind."""

    comparisons: list[Comparison]
    details: list[dict[str, str]]


def compare(
    job: str, ours: list[Run], peers: dict[str, list[Run]], limits: list[list[Run]]
) -> Comparison:
    """The fastest of `limits` counts."""
    limit = min(map(slowest, limits), key=statistics.median, default=[])
    seconds = {peer: slowest(runs) for peer, runs in peers.items()}
    return Comparison(job, slowest(ours), seconds, limit, growth(ours))


def growth(runs: list[Run]) -> float:
    """The worst of any rank in any round. A rank's "new" bytes are those that it was to gain."""
    return max(rank["peak"] - rank["before"] - rank.get("new", 0) for run in runs for rank in run)


def mebibytes(size: float) -> str:
    return f"{max(size, 0) / 2**20:.0f}"


def summary_cells(row: Comparison) -> dict[str, str]:
    ours, peer = statistics.median(row.ours), row.fastest_peer
    return {
        "Job": row.job,
        "Shardwright, s": f"{ours:.3f}",
        "Fastest peer, s": f"`{peer[0]}` {peer[1]:.3f}" if peer else "",
        "Peer / ours": f"{peer[1] / ours:.1f}" if peer and ours > 0 else "",
        "Limit, s": f"{statistics.median(row.limit):.3f}" if row.limit else "",
        "Ours / limit": f"{ours / statistics.median(row.limit):.2f}" if row.limit else "",
        "Extra memory, MiB": mebibytes(row.peak),
    }


def contender_cells(row: str, runs: dict[str, list[Run]]) -> list[dict[str, str]]:
    """A line for each contender that runs in Python."""
    return [
        {
            "Row": row,
            "Contender": f"`{who}`",
            "Time, s": spread(slowest(results)),
            "First round, s": f"{slowest(results)[0]:.3f}",
            "Page faults": f"{statistics.median(run[0]['faults'] for run in results):,.0f}",
            "Extra memory, MiB": mebibytes(growth(results)),
        }
        for who, results in runs.items()
    ]
