"""Reads the reports of memory profiles, for their tests."""

import json
from pathlib import Path

import pytest

MIB = 2**20
FILES = {
    "index.html",
    "summary.json",
    "peak-memory.svg",
    "peak-memory-reversed.svg",
    "peak-memory.folded",
    "growth.folded",
    "ranks",
}


def about(mebibytes):
    return pytest.approx(mebibytes * MIB, rel=0.05)


def summary_in(folder):
    assert {path.name for path in folder.iterdir()} == FILES
    return json.loads((folder / "summary.json").read_text())


def only_rank_in(folder):
    [rank] = summary_in(folder)["ranks"]
    return rank


def marks(rank, measure):
    """Bytes by the comment that ends each blamed line, which is read here from the source."""
    found = {}
    for line in rank["lines"][measure]:
        if line["line"] > 0 and Path(line["file"]).is_file():
            text = Path(line["file"]).read_text().splitlines()[line["line"] - 1]
            assert line["code"] == text.strip()
            mark = text.replace("//", "#").partition("  # ")[2]
            found[mark] = found.get(mark, 0) + line["bytes"]
    return found


def assert_planted_is_found(folder):
    """500 MiB from before, 1 GiB untouched, 4 MiB a step, and 200 MiB in the second of 12 steps."""
    rank = only_rank_in(folder)
    assert rank["peak"] == about(208)
    assert marks(rank, "peak")["spike"] == about(200)
    assert not {"before", "mapping"} & set(marks(rank, "peak"))
    assert rank["growth_per_step"] == about(4)
    assert marks(rank, "growth")["leak"] == about(4)
    assert rank["peak_resident"] == about(208)
    assert rank["resident_before"] > 500 * MIB
    assert rank["peak_allocated"] == about(1024 + 208)
    assert marks(rank, "untouched")["mapping"] == about(1024)
    return rank
