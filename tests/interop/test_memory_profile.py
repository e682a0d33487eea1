"""The memory profile in C++, the command and the trainer; and our own bounds, measured with it."""

import json
import signal

import pytest
import torch
from safetensors.torch import save_file

from harness import refusal, shardwright
from profiles import MIB, about, assert_planted_is_found, marks, only_rank_in, summary_in
from programs import program, run


def play(scene, folder, *arguments, **how):
    return run(program("planted_memory"), scene, folder, *arguments, **how)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """96 MiB."""
    path = tmp_path_factory.mktemp("profiled") / "model.safetensors"
    save_file({"large": torch.ones(4096, 4096), "small": torch.ones(2048, 4096)}, path)
    return path


def test_a_spike_and_a_leak_are_named_and_nothing_else_is_blamed(tmp_path):
    done = play("planted", tmp_path)
    rank = assert_planted_is_found(tmp_path)
    assert json.loads(done.stdout).items() <= rank.items()
    peak, growth, rest = done.stderr.splitlines()
    assert rank["lines"]["peak"][0]["place"] in peak
    assert "4.00 MiB a step" in growth
    assert rest.endswith(f"{tmp_path}/index.html")
    stacks = (tmp_path / "peak-memory.folded").read_text().splitlines()
    assert sum(int(stack.rpartition(" ")[2]) for stack in stacks) == rank["peak"]


def test_a_loop_that_leaks_nothing_has_a_warm_up_and_no_growth(tmp_path):
    assert "Growth: none in 40 steps" in play("steady", tmp_path).stderr
    rank = only_rank_in(tmp_path)
    assert (rank["growth_per_step"], rank["warm_up_steps"]) == (0, 6)
    assert marks(rank, "warm_up")["cache"] == about(12)


def test_every_way_to_allocate_counts_once(tmp_path):
    play("every_kind", tmp_path)
    expected = {f"{size} MiB": about(size) for size in range(1, 9)}
    assert marks(only_rank_in(tmp_path), "peak") == {**expected, "mapping": about(9)}


def test_children_forked_among_busy_threads_neither_hang_nor_count(tmp_path):
    play("forks_among_threads", tmp_path, timeout=60)
    rank = only_rank_in(tmp_path)
    assert rank["steps"] == 30
    assert 0 < rank["peak"] < MIB / 2


def test_an_exception_still_gives_a_report(tmp_path):
    assert "An exception ended" in play("throws", tmp_path, status=2).stderr
    assert marks(only_rank_in(tmp_path), "peak")["held"] == about(8)


def test_crossing_the_limit_writes_the_report_before_the_kill(tmp_path):
    assert "limit of 48.0 MiB" in play("is_killed", tmp_path, status=-signal.SIGKILL).stderr
    rank = only_rank_in(tmp_path)
    assert rank["ending"] == "limit"
    assert marks(rank, "peak")["runaway"] + rank["resident_before"] > 44 * MIB


def test_our_own_memory_is_told_by_phase_and_tensor(checkpoint, tmp_path):
    play("reads", tmp_path, checkpoint)
    rank = only_rank_in(tmp_path)
    tensors = {item["name"]: item["bytes"] for item in rank["peak_by_tensor"]}
    assert tensors == {"large": about(64), "small": about(32)}
    assert rank["peak_by_phase"][0] == {"name": "matching names", "bytes": about(96)}


def test_ranks_are_side_by_side_and_an_earlier_job_is_left_out(checkpoint, tmp_path):
    for ranks in (3, 2):
        done = shardwright("load", checkpoint, "--profile-memory", tmp_path, "--json", ranks=ranks)
        assert len(json.loads(done.stdout)["ranks"]) == ranks
        assert done.stderr.count("shardwright: ") == 3
        found = summary_in(tmp_path)["ranks"]
        assert [rank["rank"] for rank in found] == list(range(ranks))
        for rank in found:
            assert rank["peak_by_tensor"][0] == {"name": "large", "bytes": about(64 / ranks)}


def test_one_rank_alone_in_its_scope_waits_for_no_other(tmp_path):
    launcher = {"TORCHELASTIC_RUN_ID": "a", "RANK": "1", "WORLD_SIZE": "2"}
    play("steady", tmp_path, env=launcher)
    assert "covers 1 of 2 ranks" in summary_in(tmp_path)["verdict"][2]
    play("throws", tmp_path, env={**launcher, "RANK": "0"}, status=2)
    assert [rank["ending"] for rank in summary_in(tmp_path)["ranks"]] == ["exception", "finished"]
    play("steady", tmp_path, env={**launcher, "TORCHELASTIC_RUN_ID": "b"})
    assert only_rank_in(tmp_path)["rank"] == 1


@pytest.mark.parametrize("command", ["inspect", "convert", "diff", "verify"])
def test_a_command_stays_within_its_memory(command, checkpoint, tmp_path):
    memory = ["--memory", "4MiB"]
    arguments = {
        "inspect": [],
        "convert": [tmp_path / "out.pt", "--no-sync", *memory],
        "diff": [checkpoint, *memory],
        "verify": memory,
    }
    shardwright(command, checkpoint, *arguments[command], "--profile-memory", tmp_path / "profile")
    assert 0 < only_rank_in(tmp_path / "profile")["peak_allocated"] < 5 * MIB


def test_the_trainer_leaks_nothing(tmp_path):
    arguments = ["--checkpoint", tmp_path / "run", "--profile-memory", tmp_path / "profile"]
    run(program("shardwright-train"), *arguments, "--steps", 100, "--save-every", 10, ranks=2)
    ranks = summary_in(tmp_path / "profile")["ranks"]
    assert [(rank["steps"], rank["growth_per_step"]) for rank in ranks] == [(100, 0)] * 2


def test_what_cannot_work_is_refused_before_the_job(checkpoint, tmp_path):
    assert str(checkpoint) in refusal("verify", checkpoint, "--profile-memory", checkpoint / "x")
    assert "requires --profile-memory" in refusal("verify", checkpoint, "--profile-limit", "1GiB")
    low = ["--profile-memory", tmp_path, "--profile-limit", "1KiB"]
    assert "already" in refusal("verify", checkpoint, *low)
