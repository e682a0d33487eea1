"""An installed Shardwright, moved elsewhere, and a user's project with tests built against it."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from programs import BUILD, ROOT, run

OUTSIDE = Path(__file__).with_name("outside")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture(scope="module")
def project(prefix, tmp_path_factory):
    build = tmp_path_factory.mktemp("outside")
    run("cmake", "-S", OUTSIDE, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build, timeout=600)
    return build


def run_faults(project, tests, *arguments, deadline=60, status=1):
    command = [project / "faults", f"--gtest_filter={tests}", *arguments]
    environment = {"SHARDWRIGHT_TEST_DEADLINE": str(deadline)}
    return run(*command, ranks=3, status=status, env=environment, timeout=50)


def line_of(text):
    lines = (OUTSIDE / "faults_test.cpp").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def configure(folder, prefix, lines, *options, status):
    header = "cmake_minimum_required(VERSION 3.22)\nproject(user LANGUAGES CXX)\n"
    (folder / "CMakeLists.txt").write_text(header + lines)
    options = ("-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", *options)
    return run("cmake", "-S", folder, "-B", folder / "build", *options, status=status).stderr


def test_only_public_headers_are_installed_and_they_need_no_others(prefix):
    installed = {path.name for path in (prefix / "include").rglob("*") if path.is_file()}
    assert installed == {path.name for path in ROOT.glob("*/include/shardwright/*.h")}
    for header in (prefix / "include/shardwright").iterdir():
        assert '#include "' not in header.read_text(), header


def test_nothing_installed_points_back_at_the_build(prefix):
    for file in prefix.rglob("*.cmake"):
        assert str(ROOT) not in file.read_text(), file
        assert str(BUILD) not in file.read_text(), file
    for file in [prefix / "bin/shardwright", *prefix.rglob("*.so")]:
        assert str(BUILD) not in run("readelf", "--dynamic", file).stdout, file


def test_a_program_with_its_own_mpi_init_and_split_communicators(prefix, project, tmp_path):
    lines = run(project / "own_mpi", ranks=4, cwd=tmp_path).stdout.splitlines()
    assert sorted(lines) == [
        f"rank {rank} loaded {rank % 2} {rank % 2 + 2} and received {100 + rank}"
        for rank in range(4)
    ]
    report = run(prefix / "bin/shardwright", "load", tmp_path / "half-1", "--json", ranks=2).stdout
    assert len(json.loads(report)["ranks"]) == 2


def test_ctest_passes_the_good_tests_and_fails_the_frozen_one(project):
    log = run("ctest", "--output-on-failure", cwd=project, status=8).stdout
    assert re.findall(r"Test +#\d+: (\S+) \.+ *\**(\w+)", log) == [
        ("resume_test.np2", "Passed"),
        ("resume_test.np3", "Passed"),
        ("faults.np3", "Failed"),
    ]
    assert "Hangs.OneRankSleeps did not end by its deadline" in log
    assert re.search(r"ranks 0, 2: in P?MPI_Barrier, called from faults\+0x", log)
    assert "rank 1: in sleep" in log
    first = json.loads(run("ctest", "--show-only=json-v1", cwd=project).stdout)["tests"][0]
    assert {"name": "TIMEOUT", "value": 100} in first["properties"]


def test_one_log_and_one_report_say_which_rank_failed_and_where(project, tmp_path):
    report = tmp_path / "report.xml"
    log = run_faults(project, "Ends.*:BadSuite.*", f"--gtest_output=xml:{report}").stdout
    source = OUTSIDE / "faults_test.cpp"
    assert log.count("[ RUN      ] Ends.OneRankFails") == 1
    assert f"Failure on rank 2 at {source}:{line_of('only here')}\n" in log
    assert f"Failure on ranks 0-2 at {source}:{line_of('everywhere alike')}\n" in log
    assert log.count("everywhere alike") == 1
    assert re.search(r'Failure on rank 1 .*\n.*"thrown here"', log)
    assert "Skipped on rank 1" in log
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = {case.get("name") for case in cases if case.find("failure") is not None}
    assert failed == {"OneRankFails", "AllRanksFail", "OneRankThrows", "First", "Second"}
    assert "Failure on rank 2" in cases[0].find("failure").text
    assert "[       OK ] Ends.Passes" in log


def test_googletests_flags_keep_the_ranks_in_step(project):
    log = run_faults(project, "Ends.*", "--gtest_fail_fast").stdout
    assert " 1 FAILED TEST" in log
    shuffled = ["--gtest_shuffle", "--gtest_repeat=5"]
    run_faults(project, "Ends.Passes:Ends.OneRankSkips", *shuffled, status=0)
    listing = run_faults(project, "Ends.*", "--gtest_list_tests", status=0).stdout
    assert listing.count("OneRankFails") == 1


def test_a_test_may_ask_for_more_time(project):
    run_faults(project, "Slow.*", deadline=2, status=0)


@pytest.mark.parametrize(
    ("test", "deadline", "expected"),
    [
        ("OneRankAssertsOut", 1000, ["left early", "fatal failure on rank 1", "rank 1: left it"]),
        ("OneRankThrows", 2, ["left early", "ranks 1-2: in shardwright::Group::barrier"]),
        ("OneRankSkips", 2, ["Skipped on rank 1", "rank 1: left it"]),
        ("OneRankIsStopped", 2, ["rank 2: does not answer"]),
        ("RankZeroIsStopped", 2, ["rank 0: does not answer"]),
        ("OneRankIsKilled", 1000, ["[ RUN      ] Hangs.OneRankIsKilled", "rank 1", "signal 9"]),
    ],
)
def test_a_test_that_would_hang_fails_and_names_the_rank(project, test, deadline, expected):
    result = run_faults(project, f"Hangs.{test}", deadline=deadline, status=None)
    assert result.returncode != 0
    for text in expected:
        assert text in result.stdout + result.stderr


def test_ranks_that_run_different_tests_are_stopped(project):
    first = [project / "faults", "--gtest_filter=Ends.Passes"]
    second = ["-n", 1, project / "faults", "--gtest_filter=Slow.*"]
    log = run(*first, ":", *second, ranks=2, status=1).stdout
    assert "ranks 0-1: before Ends.Passes\n  rank 2: before Slow.AsksForMoreTime" in log


@pytest.mark.parametrize(("test", "rank"), [("OnRankZero", 0), ("OnRankTwo", 2)])
def test_a_groups_own_timeout_names_the_silent_rank(project, test, rank):
    errors = run_faults(project, f"GroupTimeout.{test}", status=2).stderr
    assert f"rank {rank} showed no progress for 1 s while waiting at a barrier" in errors


def test_a_deadline_that_is_no_number_is_refused(project):
    assert "must be a number" in run_faults(project, "Ends.Passes", deadline="soon").stderr


def test_the_library_needs_no_googletest_but_the_kit_says_that_it_does(prefix, tmp_path):
    hidden = "-DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON"
    configure(tmp_path, prefix, "find_package(shardwright REQUIRED)", hidden, status=0)
    lines = "find_package(shardwright REQUIRED COMPONENTS testing)"
    assert "GoogleTest" in configure(tmp_path, prefix, lines, hidden, status=1)


def test_ranks_that_are_no_numbers_are_refused(prefix, tmp_path):
    shutil.copy(OUTSIDE / "resume_test.cpp", tmp_path)
    lines = "find_package(shardwright REQUIRED)\nshardwright_add_mpi_test(resume_test RANKS two)"
    assert "RANKS takes numbers" in configure(tmp_path, prefix, lines, status=1)
