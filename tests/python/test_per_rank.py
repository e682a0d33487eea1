"""PerRank values on another mesh, or on another number of ranks, under real torchrun."""

from pathlib import Path

from programs import run_on_gloo


def test_on_four_ranks_and_fewer(tmp_path):
    script = Path(__file__).parent / "per_rank_ranks.py"
    assert run_on_gloo(script, tmp_path, ranks=4, forked=True).stdout.count("passed") == 4 * 5
